"""The base of the DQN subclasses."""

import math
from abc import abstractmethod
from typing import Any

import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor

from sb3_ext.common.arguments import arguments_for, require_between, require_integers
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.common.spaces import refuse_shifted
from sb3_ext.offpolicy.base import ExtOffPolicy


class ExtDQN(ExtOffPolicy, DQN):
    """DQN's loop around a loss that the subclass supplies. Its defaults suit small tasks, where DQN's are Atari's."""

    _with_weights = ("_n_calls",)

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: ScheduleLike = 1e-3,
        buffer_size: int = 100_000,
        learning_starts: int = 1000,
        batch_size: int = 128,
        target_update_interval: int = 200,
        *,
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
        super().__init__(**arguments_for(DQN, locals()))

    def _check_settings(self) -> None:
        refuse_shifted(self, self.observation_space, self.action_space)
        require_integers(self, 1, "batch_size", "buffer_size", "n_steps", "target_update_interval")
        for name in ("gamma", "tau", "exploration_initial_eps", "exploration_final_eps"):
            require_between(name, getattr(self, name), 0, 1)
        require_between("exploration_fraction", self.exploration_fraction, 0, math.inf)

    def _discounts(self, batch: Any) -> Tensor:
        """(batch,): the weight of the next state's value, which is 0 after a termination."""
        return ((1 - batch.dones) * (self.gamma if batch.discounts is None else batch.discounts))[:, 0]

    @abstractmethod
    def _losses(self, batch_size: int) -> dict[str, Tensor]:
        """Of one minibatch: the "loss" to descend, and any other figure to log."""

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        history, parameters = [], self.policy.optimizer.param_groups[0]["params"]
        for _ in range(gradient_steps):
            figures = self._losses(batch_size)
            self.policy.optimizer.zero_grad()
            figures["loss"].backward()
            th.nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
            self.policy.optimizer.step()
            history.append(th.stack(list(figures.values())).detach())
        self._n_updates += gradient_steps
        for name, mean in zip(figures, th.stack(history).mean(0).tolist(), strict=True):
            self.logger.record(f"train/{name}", mean)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")


def policy_defaults(policy_kwargs: dict[str, Any], extractor: type[BaseFeaturesExtractor] | None) -> dict[str, Any]:
    """A ``DQNPolicy``'s arguments, with this feature extractor and the quicker form of Adam unless others are given."""
    defaults: dict[str, Any] = {"features_extractor_class": extractor} if extractor else {}
    return defaults | ({} if "optimizer_class" in policy_kwargs else {"optimizer_kwargs": {"fused": True}}) | policy_kwargs
