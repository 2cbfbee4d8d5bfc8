"""Puts rewards of any size into a form that a network can learn, and back."""

from typing import NamedTuple

import torch as th
from torch import Tensor, nn

from sb3_ext.offpolicy.transitions import Transitions

N_ENDINGS = 32
# The least width, as a share of the rewards' deviation. If most rewards are the best, their median distance from it is 0.
MIN_WIDTH = 0.1
# A termination that costs this many widths is a cliff.
CLIFF = 100.0


class RewardCode(NamedTuple):
    """A reward is learned as asinh((r - high) / width), which is precise near the best rewards and calm far from them.

    Rewards are held to the range of the steps that did not terminate. What a termination pays beyond that range is looked up
    in ``ending_rewards``: a network would smear such a jump over the states before the end.

    :param endings: (n, size) states in which episodes terminated.
    """

    width: Tensor
    low: Tensor
    high: Tensor
    endings: Tensor
    ending_rewards: Tensor

    def encode(self, reward: Tensor) -> Tensor:
        return ((reward.clamp(self.low, self.high) - self.high) / self.width).asinh()

    def decode(self, code: Tensor) -> Tensor:
        return self.high + self.width * code.clamp(min=self.encode(self.low)).clamp(max=0).sinh()

    def ending_reward(self, state: Tensor, scale: Tensor) -> Tensor:
        """What the nearest known termination paid beyond the range, for (batch, size) states with columns of this scale."""
        return self.ending_rewards[((state[:, None] - self.endings) / scale).square().sum(-1).argmin(1)]

    def has_cliff(self) -> bool:
        return bool(self.ending_rewards.min() < -CLIFF * self.width)


def fit_reward_code(data: Transitions) -> RewardCode:
    ended = data.terminated > 0
    ordinary = data.reward if ended.all() else data.reward[~ended]
    low, high = ordinary.aminmax()
    width = th.maximum((high - ordinary).median(), MIN_WIDTH * ordinary.std(correction=0))
    final = data.take(ended.nonzero().flatten()) if ended.any() else data
    final = final.take(th.linspace(0, len(final.obs) - 1, N_ENDINGS, device=ended.device).round().long())
    excess = final.reward - final.reward.clamp(low, high)
    return RewardCode(th.where(high > low, width, 1.0), low, high, final.next_obs, excess)


class SavedRewardCode(nn.Module):
    """Keeps a ``RewardCode`` with the model's weights."""

    def __init__(self, obs_dim: int) -> None:
        super().__init__()
        blank = RewardCode(th.ones(()), th.zeros(()), th.zeros(()), th.zeros(N_ENDINGS, obs_dim), th.zeros(N_ENDINGS))
        for name, value in blank._asdict().items():
            self.register_buffer(name, value)

    def frozen(self) -> RewardCode:
        return RewardCode(*(getattr(self, name) for name in RewardCode._fields))

    def fit(self, data: Transitions) -> None:
        th._foreach_copy_(self.frozen(), fit_reward_code(data))
