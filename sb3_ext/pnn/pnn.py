"""ProgressiveDQN: double DQN on a progressive network."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces, get_parameters_by_name
from torch import Tensor
from torch.nn import functional as F

from sb3_ext.common.arguments import arguments_for, require_integers
from sb3_ext.common.losses import at_greedy_action, of_index
from sb3_ext.common.saved_models import ModelPath
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.common.spaces import Batch
from sb3_ext.offpolicy.q_learning import ExtDQN
from sb3_ext.pnn.policies import ProgressiveCnnPolicy, ProgressiveMultiInputPolicy, ProgressivePolicy


class ProgressiveDQN(ExtDQN):
    """Each task gets a column of its own, which can read the frozen columns of the earlier ones.

    Any argument not listed here is DQN's. All tasks must have the same spaces.

    :param n_tasks: Raise it by one at load, and the next ``learn`` starts a new task, as after ``add_task``.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": ProgressivePolicy,
        "CnnPolicy": ProgressiveCnnPolicy,
        "MultiInputPolicy": ProgressiveMultiInputPolicy,
    }
    _fixed_at_load: ClassVar[tuple[str, ...]] = ("policy_kwargs", "n_steps")
    policy: ProgressivePolicy

    def __init__(
        self,
        policy: str | type[ProgressivePolicy],
        env: GymEnv | str | None,
        *,
        n_tasks: int = 1,
        learning_rate: ScheduleLike = 1e-3,
        buffer_size: int = 100_000,
        learning_starts: int = 1000,
        batch_size: int = 128,
        target_update_interval: int = 200,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        if n_tasks != 1:
            raise ValueError(f"A new model starts with n_tasks=1, got {n_tasks!r}. Raise it when loading a trained one.")
        self.n_tasks = n_tasks
        super().__init__(**arguments_for(DQN, locals()))

    @classmethod
    def _migrate(cls, path: ModelPath, saved: dict[str, Any]) -> dict[str, Any]:
        changes = super()._migrate(path, saved)
        if saved["_sb3_ext_format"] < 3 and saved["_new_task_eps"] != saved["exploration_initial_eps"]:
            # A warm start in format 1 held epsilon by overwriting the setting, and kept a copy for the next task.
            changes |= {"exploration_initial_eps": saved["_new_task_eps"], "_holds_epsilon": True}
        return changes

    def _check_settings(self) -> None:
        super()._check_settings()
        require_integers(self, 1, "n_tasks")

    def _apply_overrides(self, previous: dict[str, Any]) -> None:
        if self.n_tasks - self._n_columns not in (0, 1):
            raise ValueError(
                f"This model has learned {self._n_columns} tasks, so n_tasks can be that or one more, not {self.n_tasks}."
            )
        super()._apply_overrides(previous)

    @property
    def _n_columns(self) -> int:
        return len(self.policy.q_net.columns)

    def add_task(self, env: GymEnv | str) -> None:
        """Freeze what was learned, and get ready to ``learn`` this environment. Steps and schedules count from 0 again."""
        wrapped = self._wrap_env(maybe_make_env(env, self.verbose), self.verbose)
        check_for_correct_spaces(wrapped, self.observation_space, self.action_space)
        self.n_envs = wrapped.num_envs
        self.set_env(wrapped)
        if self.seed is not None:
            wrapped.seed(self.seed + self._n_columns)
        self._start_task()

    def _start_task(self) -> None:
        self.policy.add_column(self.lr_schedule)
        self.n_tasks = self._n_columns
        vars(self)["policy_kwargs"] = self.policy_kwargs | {"n_columns": self._n_columns}
        self._create_aliases()
        self.batch_norm_stats = get_parameters_by_name(self.q_net, ["running_"])
        self.batch_norm_stats_target = get_parameters_by_name(self.q_net_target, ["running_"])
        self._renew_replay_buffer()
        self.exploration_rate = self.exploration_initial_eps
        self.num_timesteps = self._n_updates = self._n_calls = 0
        self._refilling, self._last_obs, self.ep_info_buffer, self.ep_success_buffer = False, None, None, None

    def _present_parameters(self, saved: dict[str, Any]) -> dict[str, Any]:
        while f"q_net.columns.{self._n_columns}.layers.0.weight" in saved.get("policy", ()):
            self._start_task()
        return saved

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        if self.n_tasks > self._n_columns:
            self._start_task()
        return super()._setup_learn(*args, **kwargs)

    def _losses(self, batch_size: int) -> dict[str, Tensor]:
        assert self.replay_buffer is not None
        batch = self.replay_buffer.sample(batch_size, self._vec_normalize_env)
        with th.no_grad():
            following = at_greedy_action(self.q_net_target(batch.next_observations), self.q_net(batch.next_observations))
        predicted = of_index(self.q_net(batch.observations), batch.actions[:, 0].long())
        return {"loss": F.smooth_l1_loss(predicted, batch.rewards[:, 0] + self._discounts(batch) * following)}

    @th.no_grad()
    def q_values(self, observation: Batch, task: int = -1) -> np.ndarray:
        """Of an observation or a batch of them. Tasks count from 0, and -1 is the latest."""
        if task not in range(-self._n_columns, self._n_columns):
            raise ValueError(f"task must be from 0 to {self._n_columns - 1}, got {task!r}")
        self.policy.set_training_mode(False)
        obs, is_batch = self.policy.obs_to_tensor(observation)
        return self.q_net(obs, task).cpu().numpy()[slice(None) if is_batch else 0]

    def predict(
        self,
        observation: Batch,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        task: int | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in DQN, for the latest task. Given a ``task``, it is that task's greedy action."""
        if task is None:
            return super().predict(observation, state, episode_start, deterministic)
        return np.asarray(self.q_values(observation, task).argmax(-1)), state
