"""The maths of the dynamics model, as pure tensor functions."""

import math
from typing import NamedTuple

import torch as th
from torch import Tensor
from torch.nn import functional as F

LOG_VARIANCE_MIN, LOG_VARIANCE_MAX = -12.0, 1.0
OUTLIER = 2.0
STRETCH = 8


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


def regression_loss(errors: Tensor, log_variance: Tensor | None, robust: Tensor) -> Tensor:
    """The Gaussian negative log-likelihood of (..., outputs) errors, up to a constant. Those that are NaN do not count.

    Each output is weighted by its deviation (Seitzer et al. 2022). Otherwise those that are already fitted best would
    have the steepest gradients, and take all of the network.

    :param log_variance: None means unit variance.
    :param robust: (outputs,) where the loss grows only linearly beyond ``OUTLIER`` deviations (a pseudo-Huber loss).
    """
    log_variance = th.zeros_like(errors) if log_variance is None else log_variance
    counts = errors == errors
    squared_z = th.where(counts, errors, 0).square() * th.exp(-log_variance)
    cost = th.where(robust, OUTLIER**2 * ((1 + squared_z / OUTLIER**2).sqrt() - 1), 0.5 * squared_z)
    return (counts * (0.5 * log_variance.detach()).softmax(-1) * (cost + 0.5 * log_variance)).sum(-1).mean()


def linear_fits(inputs: Tensor, targets: Tensor, n_fits: int) -> Tensor:
    """(n_fits, inputs, outputs) ridge regressions of (n, outputs) on (n, inputs).

    Each leaves out other stretches of the rows, so that they disagree where the data does not decide.
    """
    inputs, targets = inputs.double(), targets.double()
    folds = th.arange(len(inputs), device=inputs.device) // STRETCH % max(n_fits, 2)
    left_out = [(folds == fit) & (n_fits > 1) for fit in range(n_fits)]
    grams = inputs.T @ inputs - th.stack([inputs[rows].T @ inputs[rows] for rows in left_out])
    moments = inputs.T @ targets - th.stack([inputs[rows].T @ targets[rows] for rows in left_out])
    return th.linalg.solve(grams + th.eye(inputs.shape[1], device=inputs.device), moments).float()


def ensemble_moments(means: Tensor, variances: Tensor) -> Moments:
    """Split a mixture of Gaussians, each (members, batch, outputs), into disagreement and predicted noise."""
    return Moments(means.mean(0), spread(means), variances.mean(0).sqrt())


def spread(means: Tensor) -> Tensor:
    """The deviation of (members, batch, outputs) predictions."""
    # The least variance keeps the gradient finite where the members agree exactly.
    return (means - means.mean(0)).square().mean(0).clamp(min=1e-30).sqrt()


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


def disagreement(epistemic_std: Tensor) -> Tensor:
    """One figure for each row of (batch, outputs) scaled deviations."""
    return epistemic_std.square().mean(-1).sqrt()


def familiar_deviations(epistemic_std: Tensor, quantile: float) -> Tensor:
    """(outputs,) deviations that this share of the real data's (n, outputs) stay within, in the sense of ``novelty``.

    Each output counts in units of its own mean, or the one that is hardest to fit would hide all others.
    """
    usual = epistemic_std.mean(0).clamp(min=1e-6)
    return usual * disagreement(epistemic_std / usual).quantile(quantile).clamp(min=1)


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
