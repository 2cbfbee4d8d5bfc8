"""Rainbow (Hessel et al. 2018)."""

import math
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from torch import Tensor
from torch.nn import functional as F

from sb3_ext.common.arguments import arguments_for, require_between, require_booleans, require_integers, require_numbers
from sb3_ext.common.losses import at_greedy_action, of_index
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.offpolicy.q_learning import ExtDQN
from sb3_ext.rainbow import losses
from sb3_ext.rainbow.buffers import DictPrioritizedReplayBuffer, PrioritizedReplayBuffer
from sb3_ext.rainbow.policies import HEAD_ARGUMENTS, RainbowCnnPolicy, RainbowMultiInputPolicy, RainbowPolicy
from sb3_ext.rainbow.ranges import Range, covering_range

# Updates between two looks at the returns.
RANGE_INTERVAL = 100


class Rainbow(ExtDQN):
    """DQN with six improvements. With ``n_atoms=1``, ``n_steps=1`` and the four switches off, its update is DQN's.

    Any argument not listed here is DQN's.

    :param double: The online network picks the next action, and the target network values it.
    :param dueling: Learn the state's value and the actions' advantages apart.
    :param n_atoms: Learn the distribution of the return, on this many points from ``v_min`` to ``v_max``. 1 learns its mean.
    :param prioritized: Replay transitions with probability ∝ error^``priority_alpha``.
    :param priority_beta: How fully the bias of that is corrected, or its schedule.
    :param noisy: Explore with noise in the weights, whose size starts at ``noise_std``. Epsilon then defaults to 0, and
        otherwise to DQN's.
    :param v_min: The lowest point. By default, it follows the discounted returns in the replay buffer.
    :param v_max: The highest point, which does the same.
    :param priority_alpha: At 0, replay is uniform.
    :param noise_std: The first size of the noise in the weights.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": RainbowPolicy,
        "CnnPolicy": RainbowCnnPolicy,
        "MultiInputPolicy": RainbowMultiInputPolicy,
    }
    _fixed_at_load: ClassVar[tuple[str, ...]] = ("policy_kwargs", "n_steps", "prioritized", "priority_alpha", *HEAD_ARGUMENTS)
    policy: RainbowPolicy

    def __init__(
        self,
        policy: str | type[RainbowPolicy],
        env: GymEnv | str | None,
        *,
        double: bool = True,
        dueling: bool = True,
        n_atoms: int = 51,
        v_min: float | None = None,
        v_max: float | None = None,
        n_steps: int = 3,
        prioritized: bool = True,
        priority_alpha: float = 0.5,
        priority_beta: ScheduleLike = "lin_0.4_1",
        noisy: bool = True,
        noise_std: float = 0.5,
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
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float | None = None,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self.double, self.dueling, self.noisy, self.noise_std = double, dueling, noisy, noise_std
        self.n_atoms, self.v_min, self.v_max = n_atoms, v_min, v_max
        self.prioritized, self.priority_alpha, self.priority_beta = prioritized, priority_alpha, priority_beta
        if exploration_initial_eps is None:
            exploration_initial_eps = 0.0 if noisy else 1.0
        if exploration_final_eps is None:
            exploration_final_eps = 0.0 if noisy else 0.05
        super().__init__(**arguments_for(DQN, locals()))

    def _check_settings(self) -> None:
        super()._check_settings()
        require_booleans(self, "double", "dueling", "prioritized", "noisy")
        require_integers(self, 1, "n_atoms")
        require_between("priority_beta", self._now("priority_beta"), 0, 1)
        require_numbers(self, -1e30, 1e30, "v_min", "v_max", unless=(None,))
        if self.v_min is not None and self.v_max is not None:
            require_between("v_max - v_min", self.v_max - self.v_min, 1e-9, math.inf)

    def _setup_model(self) -> None:
        self._check_settings()
        self._share_with_policy(*HEAD_ARGUMENTS)
        if self.prioritized or self.n_steps > 1:
            self._choose_buffer()
        super()._setup_model()

    def _choose_buffer(self) -> None:
        is_dict = isinstance(self.observation_space, spaces.Dict)
        self.replay_buffer_class = self.replay_buffer_class or (
            DictPrioritizedReplayBuffer if is_dict else PrioritizedReplayBuffer
        )
        if not issubclass(self.replay_buffer_class, PrioritizedReplayBuffer):
            raise ValueError(f"replay_buffer_class={self.replay_buffer_class.__name__} needs prioritized=False and n_steps=1.")
        own = {"alpha": self.priority_alpha if self.prioritized else 0.0, "n_steps": self.n_steps, "gamma": self.gamma}
        self.replay_buffer_kwargs = self.replay_buffer_kwargs | own

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        if self.n_atoms > 1:
            if None in (self.v_min, self.v_max) and -self._n_updates % RANGE_INTERVAL < gradient_steps:
                self._follow_returns()
            self.logger.record("train/v_min", self.policy.q_net.atoms[0].item())
            self.logger.record("train/v_max", self.policy.q_net.atoms[-1].item())
        super().train(gradient_steps, batch_size)

    def _follow_returns(self) -> None:
        buffer: Any = self.replay_buffer
        network, rows = self.policy.q_net, np.arange(buffer.pos - buffer.size(), buffer.pos)
        rewards, dones, timed_out = buffer.rewards[rows], buffer.dones[rows] > 0, buffer.timeouts[rows] > 0
        rewards = buffer._normalize_reward(rewards, self._vec_normalize_env).astype(float)
        present = Range(*network.atoms[[0, -1]].tolist()) if network.has_range else None
        if (wanted := covering_range(present, rewards, dones & ~timed_out, dones & timed_out, self.gamma)) is not None:
            for each in (network, self.policy.q_net_target):
                each.move_atoms(*wanted, keep_predictions=self._n_updates > 0)

    def _losses(self, batch_size: int) -> dict[str, Tensor]:
        buffer: Any = self.replay_buffer
        if not self.prioritized:
            errors, _, figures = self._errors(buffer.sample(batch_size, self._vec_normalize_env))
            return {"loss": errors.mean()} | figures
        batch, weights, indices = buffer.sample_weighted(batch_size, self._now("priority_beta"), self._vec_normalize_env)
        errors, priorities, figures = self._errors(batch)
        buffer.update_priorities(indices, priorities.detach().cpu().numpy())
        return {"loss": (weights * errors).mean()} | figures

    def _errors(self, batch: Any) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Each sample's loss and priority, and figures to log."""
        online, target = self.policy.q_net, self.policy.q_net_target
        with th.no_grad():
            following = target.outputs(batch.next_observations, with_noise=True)
            chooser = online.outputs(batch.next_observations, with_noise=True) if self.double else following
            following = at_greedy_action(following, online.values(chooser))
        predicted = of_index(online.outputs(batch.observations, with_noise=True), batch.actions[:, 0].long())
        if self.n_atoms == 1:
            returns = batch.rewards[:, 0] + self._discounts(batch) * following[:, 0]
            return F.smooth_l1_loss(predicted[:, 0], returns, reduction="none"), predicted[:, 0] - returns, {}
        returns, clipped = losses.categorical_target(
            following.softmax(1), batch.rewards[:, 0], self._discounts(batch), online.atoms
        )
        errors = losses.categorical_kl(predicted, returns)
        return errors, errors, {"clipped_mass": clipped.mean()}
