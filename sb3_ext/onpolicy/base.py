"""The base of the on-policy algorithms."""

from typing import TypeVar

from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.common.arguments import require_integers, require_numbers
from sb3_ext.common.base import ExtAlgorithm
from sb3_ext.common.sb3_settings import AdjustableOnPolicy
from sb3_ext.common.spaces import refuse_shifted
from sb3_ext.common.threads import training_threads

SelfOnPolicy = TypeVar("SelfOnPolicy", bound="ExtOnPolicy")


class ExtOnPolicy(ExtAlgorithm, AdjustableOnPolicy):
    """SB3's on-policy loop, safe to kill, continue and adjust. To build on a stock algorithm, list that after this class."""

    batch_size: int
    n_epochs: int

    def _check_settings(self) -> None:
        super()._check_settings()
        refuse_shifted(self, self.observation_space, self.action_space)
        require_integers(self, 1, "n_steps", "batch_size", "n_epochs")
        require_numbers(self, 0, 1, "gamma", "gae_lambda")

    def _rollout_observer(self) -> BaseCallback | None:
        """A callback for one rollout, for an algorithm that needs more of it than SB3's buffer keeps."""
        return None

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        if (observer := self._rollout_observer()) is not None:
            # It goes first, so that it is done before another callback evaluates or saves the model.
            callback = CallbackList([observer, callback])
            callback.model = observer.model = self
        return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_rollout"]

    def learn(
        self: SelfOnPolicy,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfOnPolicy:
        """As in SB3. TensorBoard's folder is named after the class."""
        name = tb_log_name or type(self).__name__
        with training_threads(self.policy):
            return super().learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)
