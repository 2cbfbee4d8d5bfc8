"""Puts rewards of any size into a form that a network can learn, and back."""

from typing import NamedTuple

import torch as th
from torch import Tensor

# The rewards that count as the best. A rare one above them is compressed, as the worst are.
BEST_QUANTILE = 0.999
# The least width, as a share of the rewards' deviation. If most rewards are the best, their median distance from it is 0.
MIN_WIDTH = 0.1
# The largest error that one reward counts as, in the code.
MAX_ERROR = 20.0


class RewardCode(NamedTuple):
    """A reward is learned as asinh((r − best) / width), which is precise near the best rewards and calm far from them.

    :param low: The lowest reward of the steps that did not terminate, and ``high`` the highest.
    """

    best: Tensor
    width: Tensor
    low: Tensor
    high: Tensor

    def encode(self, reward: Tensor) -> Tensor:
        return ((reward.clamp(self.low, self.high) - self.best) / self.width).asinh()

    def decode(self, code: Tensor) -> Tensor:
        return self.best + self.width * code.clamp(self.encode(self.low), self.encode(self.high)).sinh()

    def disturb(self, reward: Tensor, error: Tensor) -> Tensor:
        """A predicted reward with a ``code_error`` added."""
        return (reward + error * th.hypot(self.width, reward - self.best)).clamp(self.low, self.high)


def code_error(predicted: Tensor, actual: Tensor) -> Tensor:
    """The error of a reward, in the code's units at the prediction. It is 0 on average where the mean reward is predicted.

    The plain difference of the codes would be so at the mean of the code, which underrates rare large costs.
    """
    predicted = predicted.clamp(-30, 30)
    return ((actual.sinh() - predicted.sinh()) / predicted.cosh()).clamp(-MAX_ERROR, MAX_ERROR)


def trimmed(rewards: Tensor) -> Tensor:
    """(n,) rewards, with the few most extreme at each end moved to the next, so that one of them sets no scale."""
    ranked, n_cut = rewards.sort().values, min(int((1 - BEST_QUANTILE) * len(rewards)) + 1, (len(rewards) - 1) // 2)
    return rewards.clamp(ranked[n_cut], ranked[-1 - n_cut])


def fit_reward_code(rewards: Tensor) -> RewardCode:
    """From the (n,) rewards of steps that did not terminate. Its parts scale with the rewards' unit."""
    usual = trimmed(rewards)
    best, (low, high) = usual.max(), rewards.aminmax()
    widths = th.maximum((best - usual).median(), MIN_WIDTH * usual.std(correction=0)), MIN_WIDTH * (high - low), best.abs()
    return RewardCode(best, next((width for width in widths if width > 0), th.ones_like(best)), low, high)
