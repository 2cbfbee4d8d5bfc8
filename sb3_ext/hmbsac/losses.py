"""The maths of returns along rollouts, as pure tensor functions."""

import torch as th
from torch import Tensor

# The steps that a value is taken to sum at most, which keeps its scale finite at gamma = 1.
MAX_HORIZON = 1000
CLIFF = 1.5
# Where most rollouts earn the same, the spread of values is these shares of their mean deviation and of a reward's.
OF_MEAN, OF_REWARD = 0.1, 0.3


def returns_to_go(rewards: Tensor, discounts: Tensor, last_value: Tensor) -> Tensor:
    """G_t = r_t + d_t G_{t+1}, ending with the (batch,) value after the last step. The rest are (steps, batch)."""
    returns = [last_value]
    for step in reversed(range(len(rewards))):
        returns.append(rewards[step] + discounts[step] * returns[-1])
    return th.stack(returns[::-1])


def reach_chances(survival: Tensor) -> Tensor:
    """(steps + 1, batch) chances that a rollout reaches each state, from the (steps, batch) chances of each step."""
    chances = [survival.new_ones(survival.shape[1])]
    for step in range(len(survival)):
        chances.append(chances[-1] * survival[step])
    return th.stack(chances)


def value_horizon(gamma: float) -> float:
    """The value of earning 1 on every step."""
    return 1 / max(1 - gamma, 1 / MAX_HORIZON)


def value_range(rewards: Tensor, survival: Tensor, gamma: float, reward_unit: Tensor) -> tuple[Tensor, Tensor]:
    """A typical value and a typical spread of values, from (steps, batch) rollouts.

    Each rollout is taken to go on earning what it did in its second half. The spread is the median deviation: a few
    costly endings would make any other so large that the critics were too coarse for a precise policy.
    """
    lasting = value_horizon(gamma) * rewards[len(rewards) // 2 :].mean(0)
    values = returns_to_go(rewards, gamma * survival, lasting)[0]
    deviations = (values - values.median()).abs()
    return values.median(), th.hypot(deviations.median(), OF_MEAN * deviations.mean() + OF_REWARD * reward_unit)


def cliff_weights(losses: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Weights in (0, 1] with which no loss counts as more than ``CLIFF`` typical values. All else counts in full.

    An ending may cost hundreds of times what a whole episode does. The few rows that meet one would drown all others, and
    the policy would never become precise.

    :param losses: In units of ``scale``, which is the spread of the values. ``shift`` is the typical value.
    """
    return 1 / (losses / CLIFF * (1 + (shift / scale).square()).rsqrt()).clamp(min=1)
