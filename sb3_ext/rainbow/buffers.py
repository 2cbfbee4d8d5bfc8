"""Prioritised replay (Schaul et al. 2016) of n-step transitions, for any number of environments."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from sb3_ext.common.arguments import require_between, require_integers
from sb3_ext.common.replay import read_transitions
from sb3_ext.rainbow.sum_tree import SumTree

# Added to every priority, so that no transition is shut out for good.
MIN_PRIORITY = 1e-6


class PrioritizedReplayBuffer(ReplayBuffer):
    """Draws each transition with probability ∝ priority^alpha. A new one gets the largest priority so far.

    Any argument not listed here is ``ReplayBuffer``'s.

    :param alpha: At 0, it draws uniformly.
    :param n_steps: The rewards summed, with the discount ``gamma``, into each sample. It stops at an episode's end.
    :param gamma: The discount within those sums.
    """

    def __init__(self, *args: Any, alpha: float = 0.5, n_steps: int = 1, gamma: float = 0.99, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.alpha, self.n_steps, self.gamma = alpha, n_steps, gamma
        require_between("alpha", alpha, 0, math.inf)
        require_integers(self, 1, "n_steps")
        if self.optimize_memory_usage:
            raise ValueError("Prioritised and n-step replay don't support optimize_memory_usage=True.")
        self.reset()

    def reset(self) -> None:
        super().reset()
        self.tree, self.max_priority = SumTree(self.buffer_size * self.n_envs), 1.0

    def add(self, *args: Any, **kwargs: Any) -> None:
        self.tree[self.pos * self.n_envs + np.arange(self.n_envs)] = self.max_priority**self.alpha
        super().add(*args, **kwargs)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        return self.sample_weighted(batch_size, 0.0, env)[0]

    def sample_weighted(
        self, batch_size: int, beta: float, env: VecNormalize | None = None
    ) -> tuple[ReplayBufferSamples, Tensor, np.ndarray]:
        """Samples, their (batch,) importance weights, and the indices for ``update_priorities``.

        :param beta: The weights are ∝ probability^−beta, and the largest in the batch is 1.
        """
        if self.size() == 0:
            raise ValueError("The replay buffer is empty.")
        indices = self.tree.find((np.arange(batch_size) + np.random.random(batch_size)) / batch_size)
        weights = self.tree[indices] ** -beta
        steps, envs = np.divmod(indices, self.n_envs)
        samples = read_transitions(self, steps, envs, env, self.n_steps, self.gamma)
        return samples, self.to_torch((weights / weights.max()).astype(np.float32)), indices

    def update_priorities(self, indices: np.ndarray, errors: np.ndarray) -> None:
        """A priority is the size of the error."""
        priorities = np.abs(errors, dtype=float) + MIN_PRIORITY
        if not np.isfinite(priorities).all():
            raise ValueError("A priority is NaN or infinite: training has diverged.")
        self.tree[indices] = priorities**self.alpha
        self.max_priority = max(self.max_priority, float(priorities.max()))


class DictPrioritizedReplayBuffer(PrioritizedReplayBuffer, DictReplayBuffer):  # type: ignore[misc]
    """The same for Dict observations."""
