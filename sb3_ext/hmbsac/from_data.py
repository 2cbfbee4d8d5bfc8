"""Starts MBSAC from a plant's logs or from its controller, instead of from random actions."""

from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.noise import ActionNoise
from torch import Tensor
from tqdm.auto import tqdm

from sb3_ext.common.arguments import FunctionLike, require_count
from sb3_ext.common.feedback import ControllerBank, make_controller
from sb3_ext.common.threads import training_threads
from sb3_ext.demonstrations.loading import DemonstrationsLike
from sb3_ext.hmbsac import rules
from sb3_ext.hmbsac.choosing import Choosing
from sb3_ext.offpolicy.cloning import clone_actor
from sb3_ext.offpolicy.own_loop import OwnLoop
from sb3_ext.offpolicy.transitions import RealData
from sb3_ext.robotics.preloading import preload_demonstrations

# Offline updates between rounds of rollouts, and between lines of the log.
OFFLINE_ROUND, OFFLINE_LOG_FREQ = 100, 500
# The most updates that the critics get before the cloned actor is first changed.
CRITICS_HEAD_START = 300

SelfFromData = TypeVar("SelfFromData", bound="FromData")


class FromData(Choosing, OwnLoop):
    """The settings are described in ``MBSAC``."""

    warmup_policy: FunctionLike | None
    _controllers: ControllerBank | None = None

    def _on_env_reset(self) -> None:
        super()._on_env_reset()
        self._controllers = None

    def _holds_real_trials(self) -> bool:
        """A user's own loop may apply other actions than those of the actor on trial."""
        return not self._loop_is_ready and super()._holds_real_trials()

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.warmup_policy is None or self._n_updates > 0:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        if self._controllers is None:
            controller = make_controller(self.warmup_policy, "warmup_policy")
            self._controllers = ControllerBank(controller, n_envs, self.policy.action_space.shape, "warmup_policy")
        action = self._controllers(self._last_obs if self._vec_normalize_env is None else self._last_original_obs)
        space = self.policy.action_space
        if action_noise is not None:
            action = (
                action
                + action_noise().reshape(action.shape[1:] if n_envs == 1 else action.shape) * (space.high - space.low) / 2
            )
        action = action.clip(space.low, space.high).astype(space.dtype)
        return action, self.policy.scale_action(action)

    def _store_transition(
        self, replay_buffer: Any, action: Any, new_obs: Any, reward: Any, dones: np.ndarray, infos: Any
    ) -> None:
        super()._store_transition(replay_buffer, action, new_obs, reward, dones, infos)
        if self._controllers is not None:
            self._controllers.reset(dones)

    def train(self, gradient_steps: int, batch_size: int) -> None:
        if self._controllers is not None and self._n_updates == 0 and self.gradient_horizon > 0:
            self._take_over(self._real_data())
        self._controllers = None
        super().train(gradient_steps, batch_size)

    def _take_over(self, real: RealData) -> None:
        """Follow the controller that gathered the data: clone it, and let the critics catch up before the actor moves."""
        self._starts_from_data = True
        self._update_scales(real)
        view = self.policy.view(self._normalizer())

        def sample(n: int) -> tuple[Tensor, Tensor]:
            steps = real.sample(n)
            return view.obs(steps.obs), steps.action

        clone_actor(self.policy.actor, self.policy.average_actor, sample, rules.cloning_steps(len(real)))
        self.policy.choose_average()
        if self._n_real(self.batch_size) < self.batch_size and real.buffer.size() >= 2:
            self._fit_model(real, rules.offline_fits(len(real)))
            self._imagine(real)
            self._update_agent(
                real, self._n_real(self.batch_size), min(len(real), CRITICS_HEAD_START), self.batch_size, with_actor=False
            )

    def learn_offline(
        self: SelfFromData,
        data: DemonstrationsLike,
        gradient_steps: int = 10_000,
        tb_log_name: str | None = None,
        progress_bar: bool = False,
    ) -> SelfFromData:
        """Learn from logs alone: fit the world model, and train a policy that distrusts it. ``learn`` goes on from there.

        :param data: Anything that ``load_demonstrations`` takes, with actions and rewards. It is added to the replay buffer.
        :param gradient_steps: Updates of the policy. At 0, the policy is a clone of the logged behaviour.
        """
        require_count("gradient_steps", gradient_steps, 0)
        if self.gradient_horizon == 0 or self._n_real(self.batch_size) == self.batch_size:
            raise ValueError(
                "learn_offline trains inside the model: it needs gradient_horizon above 0 and real_ratio below 1."
            )
        self._prepare_buffer()
        preload_demonstrations(self, data, exact_actions=True, min_steps=2 * self.n_envs)
        self._count_added()
        if not self._custom_logger:
            self._logger = self._new_logger(tb_log_name or f"{type(self).__name__}_offline")
        self._loop_is_ready, self._refilling, self._real_trials = False, False, None
        self._starts_from_data = self._is_continued = True
        if self._runner is None or not self._runner.compiled:
            self._choose_runner(gradient_steps)
        with training_threads(self.policy), tqdm(total=gradient_steps, disable=not progress_bar) as bar:
            real = self._real_data()
            if self._n_updates == 0:
                self._take_over(real)
            else:
                self._update_scales(real)
                self._watch_for_drift()
                self._fit_model(real := self._real_data(), rules.offline_fits(len(real)))
            self.logger.dump(self._n_updates)
            for done in range(0, gradient_steps, OFFLINE_ROUND):
                n_steps = min(OFFLINE_ROUND, gradient_steps - done)
                self._imagine(real)
                self._update_agent(real, self._n_real(self.batch_size), n_steps, self.batch_size)
                bar.update(n_steps)
                if (done + n_steps) % OFFLINE_LOG_FREQ == 0 or done + n_steps == gradient_steps:
                    self.logger.dump(self._n_updates)
        return self
