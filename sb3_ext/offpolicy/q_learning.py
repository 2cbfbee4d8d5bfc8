"""The base of the DQN subclasses."""

import math
from abc import abstractmethod
from typing import Any

from stable_baselines3 import DQN
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor

from sb3_ext.common.arguments import require_integers, require_numbers
from sb3_ext.common.descent import descend
from sb3_ext.common.spaces import refuse_shifted
from sb3_ext.offpolicy.base import ExtOffPolicy


class ExtDQN(ExtOffPolicy, DQN):
    """DQN's loop around a loss that the subclass supplies."""

    _with_weights = ("_n_calls",)

    def _check_settings(self) -> None:
        refuse_shifted(self, self.observation_space, self.action_space)
        require_integers(self, 1, "batch_size", "buffer_size", "n_steps", "target_update_interval")
        require_numbers(self, 0, 1, "gamma", "tau", "exploration_initial_eps", "exploration_final_eps")
        require_numbers(self, 0, math.inf, "exploration_fraction")

    def _discounts(self, batch: Any) -> Tensor:
        """(batch,): the weight of the next state's value, which is 0 after a termination."""
        return ((1 - batch.dones) * (self.gamma if batch.discounts is None else batch.discounts))[:, 0]

    @abstractmethod
    def _losses(self, batch_size: int) -> dict[str, Tensor]:
        """Of one minibatch: the "loss" to descend, and any other figure to log."""

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        descend(self, ([self._losses(batch_size)] for _ in range(gradient_steps)))


def policy_defaults(policy_kwargs: dict[str, Any], extractor: type[BaseFeaturesExtractor] | None) -> dict[str, Any]:
    """A ``DQNPolicy``'s arguments, with this feature extractor and the quicker form of Adam unless others are given."""
    defaults: dict[str, Any] = {"features_extractor_class": extractor} if extractor else {}
    return defaults | ({} if "optimizer_class" in policy_kwargs else {"optimizer_kwargs": {"fused": True}}) | policy_kwargs
