"""The maths of the world model, as pure tensor functions."""

import math
from typing import NamedTuple

import torch as th
from torch import Tensor

# The logarithm of the noise's deviation lies within these, and within ``LOCAL_REACH`` of its level for all inputs.
LOG_STD_MIN, LOG_STD_MAX, LOCAL_REACH = -7.0, 2.0, 3.0
# That level is stored divided by this, so that Adam moves it as much faster.
NOISE_SPEEDUP, FIRST_NOISE_LEVEL = 10.0, -0.1
STRETCH = 8


class Moments(NamedTuple):
    """A model's prediction. Each tensor is (batch, outputs)."""

    mean: Tensor
    epistemic_std: Tensor
    aleatoric_std: Tensor

    @property
    def total_std(self) -> Tensor:
        return th.hypot(self.epistemic_std, self.aleatoric_std)


def log_deviation(level: Tensor, local: Tensor | None) -> Tensor:
    """From a learned level for each output, and a network's answer for each input if there is one."""
    log_std = NOISE_SPEEDUP * level
    return (log_std if local is None else log_std.add(local.tanh(), alpha=LOCAL_REACH)).clamp(LOG_STD_MIN, LOG_STD_MAX)


def weighted_nll(errors: Tensor, log_std: Tensor) -> Tensor:
    """Each error's Gaussian negative log-likelihood, up to a constant, times its own deviation (Seitzer et al. 2022).

    Without that weight, what is fitted best would have the steepest gradients, and an impact would pass for noise for good.
    """
    return log_std.detach().exp() * (0.5 * (errors * (-log_std).exp()).square() + log_std)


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


def ensemble_moments(means: Tensor, stds: Tensor) -> Moments:
    """Split a mixture of Gaussians, each (members, batch, outputs), into disagreement and predicted noise."""
    mean = means.mean(0)
    # The least variance keeps the gradient finite where the members agree exactly.
    return Moments(mean, (means - mean).square().mean(0).clamp(min=1e-30).sqrt(), stds.square().mean(0).sqrt())


def spaced(n: int, most: int) -> Tensor:
    """So many of ``n`` rows at the most, evenly spread."""
    return th.linspace(0, n - 1, min(n, most)).round().long()


def nearness(guesses: Tensor, counts: Tensor) -> Tensor:
    """(n,) weights of 1 at the best of the guessed rewards that count, 1/2 at their median, and less in proportion beyond.

    A cost can span orders of magnitude, and a controller lives at its small end. Weights that went by the real rewards
    would bias the fit.
    """
    gaps = (guesses.where(counts, guesses.amin()).amax() - guesses).abs()
    return 1 / (1 + gaps / gaps.median().clamp(min=1e-6))


def trimmed(rewards: Tensor) -> Tensor:
    """(n,) rewards with the extreme thousandth at each end moved to the next, so one sets no scale unless it alone can."""
    ranked, n_cut = rewards.sort().values, min(len(rewards) // 1000 + 1, (len(rewards) - 1) // 2)
    return rewards.clamp(ranked[n_cut], ranked[-1 - n_cut]) if ranked[n_cut] < ranked[-1 - n_cut] else rewards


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
