"""The maths of SAC and of the dynamics model, as pure tensor functions."""

import math
from typing import NamedTuple

import torch as th
from torch import Tensor
from torch.nn import functional as F

# The same three constants as SB3's SAC.
LOG_STD_MIN, LOG_STD_MAX = -20.0, 2.0
SQUASH_EPSILON = 1e-6

LOG_VARIANCE_MIN, LOG_VARIANCE_MAX = -12.0, 1.0


class Moments(NamedTuple):
    """A model's prediction. Each tensor is (batch, outputs)."""

    mean: Tensor
    epistemic_std: Tensor
    aleatoric_std: Tensor

    @property
    def total_std(self) -> Tensor:
        return th.hypot(self.epistemic_std, self.aleatoric_std)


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


def critic_loss(q: Tensor, target: Tensor) -> Tensor:
    """Half the mean squared error, summed over critics. ``q`` is (critics, batch), ``target`` (batch,)."""
    return 0.5 * (q - target).square().mean(1).sum()


def actor_loss(q: Tensor, log_prob: Tensor, ent_coef: Tensor) -> Tensor:
    """Minus the soft value under the most pessimistic critic. ``q`` is (critics, batch), ``log_prob`` (batch,)."""
    return (ent_coef * log_prob - q.amin(0)).mean()


def ent_coef_loss(log_ent_coef: Tensor, log_prob: Tensor, target_entropy: float) -> Tensor:
    """Raise the coefficient while the entropy is under its target. ``log_prob`` is (batch,)."""
    return -(log_ent_coef * (log_prob.detach() + target_entropy)).mean()


def bound_log_variance(raw: Tensor) -> Tensor:
    """Keep a log-variance within its limits without ever cutting its gradient (Chua et al. 2018, appendix A.1)."""
    capped = LOG_VARIANCE_MAX - F.softplus(LOG_VARIANCE_MAX - raw)
    return LOG_VARIANCE_MIN + F.softplus(capped - LOG_VARIANCE_MIN)


def regression_loss(mean: Tensor, log_variance: Tensor | None, target: Tensor) -> Tensor:
    """Gaussian negative log-likelihood up to a constant, averaged over everything. No variance means unit variance."""
    squared_error = (mean - target).square()
    if log_variance is None:
        return 0.5 * squared_error.mean()
    return 0.5 * (squared_error * th.exp(-log_variance) + log_variance).mean()


def ensemble_moments(means: Tensor, variances: Tensor) -> Moments:
    """Split a mixture of Gaussians, each (members, batch, outputs), into disagreement and predicted noise."""
    mean = means.mean(0)
    return Moments(mean, (means - mean).square().mean(0).sqrt(), variances.mean(0).sqrt())


def coverage(z_scores: Tensor, levels: Tensor) -> Tensor:
    """The share of errors inside a Gaussian's central interval of each probability in ``levels``.

    :param z_scores: (..., n) errors divided by their predicted standard deviation.
    :return: (..., levels)
    """
    half_widths = (math.sqrt(2) * th.erfinv(levels)).expand(*z_scores.shape[:-1], -1).contiguous()
    return th.searchsorted(z_scores.abs().sort().values, half_widths) / z_scores.shape[-1]


def calibration_score(z_scores: Tensor) -> Tensor:
    """Sum over p = 0, 0.1 ... 1 of (coverage at p - p)², from (..., n) to (...). 0 is perfect and 2.85 the worst."""
    levels = th.linspace(0, 1, 11, device=z_scores.device)
    return (coverage(z_scores, levels) - levels).square().sum(-1)


def fit_temperature(z_scores: Tensor) -> Tensor:
    """The factor on the standard deviation, from 0.1 to 10, that gives (n,) ``z_scores`` the best calibration score."""
    candidates = th.logspace(-1, 1, 41, device=z_scores.device)
    # Quantiles carry all that the score needs, so its cost does not follow n.
    quantiles = z_scores.abs().quantile(th.linspace(0.001, 0.999, 500, device=z_scores.device))
    return candidates[calibration_score(quantiles / candidates[:, None]).argmin()]


def terminal_bonus(rewards: Tensor, terminated: Tensor) -> Tensor:
    """What terminating pays beyond an ordinary step, on average, from (n,) of each.

    It is 0 unless it exceeds the whole spread of the ordinary rewards. A smaller difference may be due to the states,
    and a penalty does no harm when it is smeared over them.
    """
    final, ordinary = rewards[terminated > 0], rewards[terminated == 0]
    if len(final) == 0 or len(ordinary) == 0:
        return rewards.new_zeros(())
    bonus = final.mean() - ordinary.mean()
    return bonus * (bonus > ordinary.max() - ordinary.min())
