"""The maths of the dynamics model, as pure tensor functions."""

import math
from typing import NamedTuple

import torch as th
from torch import Tensor
from torch.nn import functional as F

LOG_VARIANCE_MIN, LOG_VARIANCE_MAX = -12.0, 1.0
OUTLIER = 2.0
FAMILIAR_QUANTILE = 0.9
# Resampled errors are cut at this many deviations. They are widened toward this variance, by this factor at most.
LARGEST_ERROR, WIDENED_VARIANCE, MAX_WIDENING = 10.0, 0.07, 1.75
# Prizes begin this many widths of the tail above it. The least width is a share of the rewards' deviation.
PRIZE, LEAST_TAIL = 4.0, 0.1
# From this many prizes on, their repeats make up this share of a sample.
ENOUGH_PRIZES, PRIZE_SHARE = 8, 0.25


class Moments(NamedTuple):
    """A model's prediction. Each tensor is (batch, outputs)."""

    mean: Tensor
    epistemic_std: Tensor
    aleatoric_std: Tensor

    @property
    def total_std(self) -> Tensor:
        return th.hypot(self.epistemic_std, self.aleatoric_std)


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


def robust_loss(mean: Tensor, log_variance: Tensor | None, target: Tensor) -> Tensor:
    """``regression_loss``, but growing only linearly beyond ``OUTLIER`` deviations (a pseudo-Huber loss).

    Each output is weighted by its deviation (Seitzer et al. 2022). Otherwise those that are already fitted best would
    have the steepest gradients, and take all of the network.
    """
    log_variance = th.zeros_like(mean) if log_variance is None else log_variance
    squared_z = (mean - target).square() * th.exp(-log_variance)
    weight = (0.5 * log_variance.detach()).softmax(-1)
    return (weight * (OUTLIER**2 * ((1 + squared_z / OUTLIER**2).sqrt() - 1) + 0.5 * log_variance)).sum(-1).mean()


def ensemble_moments(means: Tensor, variances: Tensor) -> Moments:
    """Split a mixture of Gaussians, each (members, batch, outputs), into disagreement and predicted noise."""
    mean = means.mean(0)
    # The least variance keeps the gradient finite where the members agree exactly.
    return Moments(mean, (means - mean).square().mean(0).clamp(min=1e-30).sqrt(), variances.mean(0).sqrt())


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


def widened_z_scores(errors: Tensor, deviations: Tensor) -> Tensor:
    """A model's errors in its predicted deviations, and somewhat wider, since the actor seeks out the model's flaws.

    Errors that are large already, such as those of a noisy task, are widened less.

    :param errors: (n, size), in scaled units, like ``deviations``. Where a deviation is 0, so is the result.
    """
    z_scores = (errors / deviations).nan_to_num(0.0, 0.0, 0.0).clamp(-LARGEST_ERROR, LARGEST_ERROR)
    return z_scores * (WIDENED_VARIANCE / (z_scores * deviations).square().mean()).sqrt().clamp(1, MAX_WIDENING)


def resample_errors(z_scores: Tensor, rows: Tensor, normal: Tensor) -> Tensor:
    """Noise with the tails and the correlations of (n, size) real errors, and a mean of 0.

    :param rows: (...) indices into them. Whole rows are taken, since one jolt moves many columns.
    :param normal: (...) symmetric random numbers, whose signs the rows get.
    """
    return z_scores[rows] * normal.sign()[..., None]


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


def prize_rows(rewards: Tensor) -> Tensor:
    """Indices, with repeats, of the rare large ones among (n,) rewards: the rows to add to a sample so that they count.

    A prize lies far beyond the upper tail of the rest, as given by their 90% and 99% quantiles. The deviation would not do
    as a measure, since the costs of actions may make up most of it. Rewards with an ordinary tail have no prizes.
    """
    ranked = rewards.sort().values
    good, best = (ranked[int(level * (len(ranked) - 1))] for level in (0.9, 0.99))
    tail = th.maximum(best - good, LEAST_TAIL * rewards.std(correction=0))
    weights = ((rewards - good) / (PRIZE * tail) - 1).nan_to_num(0.0, 0.0, 0.0).clamp(0, 1)
    return th.repeat_interleave((PRIZE_SHARE * len(rewards) * weights / weights.sum().clamp(min=ENOUGH_PRIZES)).round().long())


def disagreement(epistemic_std: Tensor) -> Tensor:
    """One figure for each row of (batch, outputs) scaled deviations."""
    return epistemic_std.square().mean(-1).sqrt()


def familiar_deviations(epistemic_std: Tensor, quantile: float = FAMILIAR_QUANTILE) -> Tensor:
    """(outputs,) deviations that only a tenth of the real data's (n, outputs) exceed, in the sense of ``novelty``.

    Each output counts in units of its own mean, or the one that is hardest to fit would hide all others.
    """
    usual = epistemic_std.mean(0).clamp(min=1e-6)
    return usual * disagreement(epistemic_std / usual).quantile(quantile).clamp(min=1)


def trusted_deviations(epistemic_std: Tensor) -> Tensor:
    """The same for a hundredth, so that the rare transients in the data, where control matters most, cost nothing."""
    return familiar_deviations(epistemic_std, 0.99)


def novelty(epistemic_std: Tensor, familiar: Tensor) -> Tensor:
    """0 up to the deviations that are ``familiar`` from the data, and the logarithm of their ratio beyond them."""
    return disagreement(epistemic_std / familiar).clamp(min=1).log()


def error_against_no_change(predicted: Tensor, actual: Tensor) -> Tensor:
    """The squared error of (n, size) predicted changes, as a share of that of predicting none.

    It is the mean over the columns that change, each counted as 1 at most, and 0 if there are none.
    """
    baseline = actual.square().sum(0)
    shares = ((predicted - actual).square().sum(0) / baseline)[baseline > 0].clamp(max=1)
    return shares.sum() / max(len(shares), 1)
