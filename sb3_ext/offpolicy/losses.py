"""The maths of SAC, as pure tensor functions."""

import math

import torch as th
from torch import Tensor

# The same three constants as SB3's SAC.
LOG_STD_MIN, LOG_STD_MAX = -20.0, 2.0
SQUASH_EPSILON = 1e-6
# The steps that a value is taken to sum at most, which keeps its scale finite at gamma = 1.
MAX_HORIZON = 1000


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Turn standard normal noise into a tanh-squashed sample and its log-density per dimension. All are (batch, dim)."""
    log_std = log_std.clamp(LOG_STD_MIN, LOG_STD_MAX)
    sample = th.tanh(mean + log_std.exp() * noise)
    log_gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    return sample, log_gaussian - th.log(1 - sample.square() + SQUASH_EPSILON)


def soft_target(reward: Tensor, discount: Tensor, next_q: Tensor, next_log_prob: Tensor, ent_coef: Tensor) -> Tensor:
    """The soft Bellman target. ``next_q`` is (critics, batch), the rest (batch,); ``discount`` is 0 at a termination."""
    return reward + discount * (next_q.amin(0) - ent_coef * next_log_prob)


def n_step_returns(rewards: Tensor, terminated: Tensor, gamma: float, n: int) -> tuple[Tensor, Tensor]:
    """Sum up to ``n`` rewards along rollouts, stopping at a termination or at the rollout's end. All are (steps, batch).

    :return: The discounted sums, and the weight, beyond one factor of gamma, of the value that follows each.
    """
    returns, carry = rewards.clone(), 1 - terminated
    for k in range(1, min(n, len(rewards))):
        carry[:-k] *= gamma
        returns[:-k] += carry[:-k] * rewards[k:]
        carry[:-k] *= 1 - terminated[k:]
    return returns, carry


def returns_to_go(rewards: Tensor, discounts: Tensor, last_value: Tensor) -> Tensor:
    """G_t = r_t + d_t G_{t+1}, from the (batch,) value after the last step. The rest are (steps, batch)."""
    returns = [last_value]
    for step in reversed(range(len(rewards))):
        returns.append(rewards[step] + discounts[step] * returns[-1])
    return th.stack(returns[:0:-1])


def reach_chances(survival: Tensor) -> Tensor:
    """The chance that a rollout reaches each step, from the chance that it survives each. Both are (steps, batch)."""
    chances = [th.ones_like(survival[0])]
    for step in range(len(survival) - 1):
        chances.append(chances[-1] * survival[step])
    return th.stack(chances)


def value_horizon(gamma: float) -> float:
    """The value of earning 1 on every step."""
    return 1 / max(1 - gamma, 1 / MAX_HORIZON)


def value_range(rewards: Tensor, terminated: Tensor, late: Tensor, gamma: float, reward_unit: Tensor) -> tuple[Tensor, Tensor]:
    """A typical value and a typical spread of values, from the (n,) steps of a policy's rollouts.

    Too large a spread makes the critics too coarse for a precise policy, so only what lasts is summed over the horizon.

    :param late: Whether each step is far enough into its rollout for its reward to be one that lasts.
    """
    horizon = value_horizon(gamma)
    ordinary = th.where(terminated > 0, rewards.median(), rewards)
    lasting = ordinary[late] if late.any() else ordinary
    typical = horizon * lasting.median()
    # A termination changes the values of some ten states before it, by what it pays less what it forgoes.
    from_endings = 10 * (terminated * (rewards - typical).abs()).mean()
    parts = horizon / 4 * lasting.std(correction=0), 2 * ordinary.std(correction=0), from_endings, reward_unit
    return typical, th.stack(parts).norm()


def outlier_weights(deviations: Tensor) -> Tensor:
    """Weights in (0, 1] that keep the size of every deviation within three times the median size."""
    knee = 3 * deviations.abs().median()
    return th.where(knee > 0, knee / th.hypot(knee, deviations), 1.0)


def expectile_weights(surprises: Tensor, expectile: float) -> Tensor:
    """Weights for the squares of target - prediction, whose sum is then least at this expectile. At 0.5, all are 1."""
    return 2 * th.where(surprises > 0, expectile, 1 - expectile)


def critic_loss(q: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    """Half the mean squared error, summed over critics. ``q`` is (critics, batch), and the others broadcast to that."""
    errors = (q - target).square()
    return 0.5 * (errors if weight is None else weight * errors).mean(1).sum()


def actor_loss(q: Tensor, log_prob: Tensor, ent_coef: Tensor) -> Tensor:
    """Minus the soft value under the most pessimistic critic. ``q`` is (critics, batch), ``log_prob`` (batch,)."""
    return (ent_coef * log_prob - q.amin(0)).mean()


def ent_coef_loss(log_ent_coef: Tensor, log_prob: Tensor, target_entropy: float) -> Tensor:
    """Raise the coefficient while the entropy is under its target. ``log_prob`` is (batch,)."""
    return -(log_ent_coef * (log_prob.detach() + target_entropy)).mean()
