"""The maths of SAC, as pure tensor functions."""

import math

import torch as th
from torch import Tensor

# The same three constants as SB3's SAC.
LOG_STD_MIN, LOG_STD_MAX = -20.0, 2.0
SQUASH_EPSILON = 1e-6


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Turn standard normal noise into a tanh-squashed sample and its log-density per dimension. All are (batch, dim)."""
    log_std = log_std.clamp(LOG_STD_MIN, LOG_STD_MAX)
    sample = th.tanh(mean + log_std.exp() * noise)
    log_gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    return sample, log_gaussian - th.log(1 - sample.square() + SQUASH_EPSILON)


def soft_target(reward: Tensor, discount: Tensor, next_q: Tensor, next_log_prob: Tensor, ent_coef: Tensor) -> Tensor:
    """The soft Bellman target. ``next_q`` is (critics, batch), the rest (batch,); ``discount`` is 0 at a termination."""
    return reward + discount * (next_q.amin(0) - ent_coef * next_log_prob)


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
