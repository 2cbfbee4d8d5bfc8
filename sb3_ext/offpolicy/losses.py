"""The maths of SAC along rollouts, as pure tensor functions."""

import math

import torch as th
from torch import Tensor
from torch.nn import functional as F

# As in SB3's SAC.
LOG_STD_MIN, LOG_STD_MAX = -20.0, 2.0
# The steps that a value is taken to sum at most, which keeps its range finite at gamma = 1.
MAX_HORIZON = 1000
# The rewards that the range of values allows for lie within so many deviations of their mean.
VALUE_REACH = 2.5
# With this bend, the scale of values is as good as linear.
LEAST_BEND = 1e-3


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Turn standard normal noise into a tanh-squashed sample and its log-density per dimension. All are (batch, dim)."""
    log_std = log_std.clamp(LOG_STD_MIN, LOG_STD_MAX)
    raw = th.addcmul(mean, log_std.exp(), noise)
    # log(1 − tanh²) in a form that keeps its slope where tanh has saturated.
    return raw.tanh(), 2 * (raw + F.softplus(-2 * raw)) - log_std - (0.5 * noise.square() + math.log(32 * math.pi) / 2)


def returns_to_go(rewards: Tensor, discounts: Tensor, last_value: Tensor) -> Tensor:
    """G_t = r_t + d_t G_{t+1}, ending with the (batch,) value after the last step. The rest are (steps, batch)."""
    returns = [last_value]
    for reward, discount in zip(rewards.unbind()[::-1], discounts.unbind()[::-1], strict=True):
        returns.append(th.addcmul(reward, discount, returns[-1]))
    return th.stack(returns[::-1])


def reach_chances(survival: Tensor) -> Tensor:
    """(steps + 1, batch) chances that a rollout reaches each state, from the (steps, batch) chances of each step."""
    chances = [survival.new_ones(survival.shape[1])]
    for step in range(len(survival)):
        chances.append(chances[-1] * survival[step])
    return th.stack(chances)


def value_range(rewards: Tensor, discounts: Tensor, ending_pays: Tensor, unit: Tensor) -> Tensor:
    """(3,) the middle and the half width of the values of earning the usual ``rewards`` for good, or of an ending; and a bend.

    The bend grows as the median nears the top, which it does where costs span orders of magnitude.

    :param discounts: γ times each step's chance of going on. What an ending pays is earned only once.
    :param ending_pays: (2,) the least and the most that an ending pays, or (∞, −∞) without endings.
    :param unit: A small reward, by which the range is kept open.
    """
    values = rewards / (1 - discounts).clamp(min=1 / MAX_HORIZON)
    std, mean = th.std_mean(values, correction=0)
    low = th.minimum(th.maximum(mean - VALUE_REACH * std, values.amin()), ending_pays[0])
    high = th.maximum(th.minimum(mean + VALUE_REACH * std, values.amax()), ending_pays[1])
    bend = ((high - low) / ((high - values.median()).abs() + unit)).asinh()
    return th.stack([(high + low) / 2, (high - low + unit) / 2, bend])


def to_value(q: Tensor, values: Tensor) -> Tensor:
    """What a critic's output stands for: ±1 are the ends of a ``value_range``, whose bend makes the top finer."""
    bend = values[2].clamp(min=LEAST_BEND)
    return values[0] + values[1] * (1 - 2 * (bend * (1 - q.clamp(-3, 3)) / 2).sinh() / bend.sinh())


def from_value(value: Tensor, values: Tensor) -> Tensor:
    """The inverse of ``to_value``."""
    bend = values[2].clamp(min=LEAST_BEND)
    return 1 - 2 * (bend.sinh() * (1 - (value - values[0]) / values[1]) / 2).asinh() / bend


def critic_loss(q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Half the weighted sum of squared errors, summed over critics. ``q`` is (critics, rows), and the others (rows,)."""
    return 0.5 * (weight * (q - target).square()).sum()
