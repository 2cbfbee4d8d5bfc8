"""The typical size of a return, so that critics, margins and bonuses need no ``VecNormalize``."""

from typing import NamedTuple

import numpy as np

# Within an episode, a reward counts as at most this many times the median of those in its batch that are not 0.
LARGEST = 100.0
# The steps that a return is taken to sum at most.
MAX_HORIZON = 1000


class RewardTotals(NamedTuple):
    """Of all steps so far: their number, the sum of their absolute rewards, the episodes that ended, and the squares' sum."""

    n_steps: int = 0
    size: float = 0.0
    n_endings: int = 0
    squares: float = 0.0

    def plus(self, rewards: np.ndarray, dones: np.ndarray) -> "RewardTotals":
        """One bad reading must not set the unit for good. A large reward at an episode's end is taken to be meant."""
        sizes = np.abs(rewards).astype(float)
        if sizes.any():
            sizes = np.where(dones, sizes, sizes.clip(max=LARGEST * np.median(sizes[sizes > 0])))
        added = sizes.size, float(sizes.sum()), int(dones.sum()), float(np.square(sizes).sum())
        return RewardTotals._make(total + more for total, more in zip(self, added, strict=True))

    def unit(self, gamma: float) -> float:
        """The mean absolute reward, times the steps that the discount and the endings let count. It is 1 before any reward.

        It is at least the mean of the rewards weighted by their size. Otherwise a rare success would count as many units.
        """
        if self.size == 0:
            return 1.0
        return max(self.size / (self.n_steps * fading(gamma) + self.n_endings), self.squares / self.size)

    @classmethod
    def of_unit_one(cls, n_steps: int, gamma: float) -> "RewardTotals":
        """For a model whose critics have learned from so many rewards as they came. Its unit moves away from 1 slowly."""
        return cls(n_steps, n_steps * fading(gamma), 0)


def fading(gamma: float) -> float:
    """One over the steps that a discounted return sums."""
    return max(1 - gamma, 1 / MAX_HORIZON)


def totals_of_old_model(saved: dict) -> dict[str, RewardTotals]:
    """The attribute that a trained model lacks if it was saved before its class kept totals."""
    if "_reward_totals" in saved or saved["_n_updates"] == 0:
        return {}
    return {"_reward_totals": RewardTotals.of_unit_one(saved["num_timesteps"], saved["gamma"])}
