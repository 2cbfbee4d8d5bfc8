"""The statistics of a report."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

# With fewer seeds, a bootstrap interval covers far less than it claims.
SEEDS_FOR_INTERVAL = 10


def centre(values: np.ndarray, statistic: str, axis: int = 0) -> np.ndarray:
    """The "mean", "median" or "iqm": the mean of the middle half (Agarwal et al. 2021)."""
    if statistic == "iqm":
        return stats.trim_mean(values, 0.25, axis=axis)
    return np.mean(values, axis=axis) if statistic == "mean" else np.median(values, axis=axis)


def bootstrap_interval(values: np.ndarray, statistic: str) -> tuple[np.ndarray, np.ndarray]:
    """The 95% percentile interval of ``centre`` when the seeds, along the first axis, are resampled."""
    if len(values) < 2:
        return values[0], values[0]

    def of_draws(draws: np.ndarray, axis: int) -> np.ndarray:
        return centre(draws, statistic, axis)

    # The batches bound the memory that a long curve takes.
    options: dict[str, Any] = {"n_resamples": 2000, "batch": 100, "method": "percentile", "random_state": 0}
    low, high = stats.bootstrap((values,), of_draws, **options).confidence_interval
    return np.asarray(low), np.asarray(high)


def spread(values: np.ndarray, statistic: str) -> tuple[np.ndarray, np.ndarray]:
    """The range of a few seeds, or the interval of more. ``spread_name`` says which."""
    return bootstrap_interval(values, statistic) if len(values) >= SEEDS_FOR_INTERVAL else (values.min(0), values.max(0))


def spread_name(n_seeds: int) -> str:
    return "95% interval" if n_seeds >= SEEDS_FOR_INTERVAL else "range"


def steps_to_threshold(timesteps: Sequence[int], returns: Sequence[float], threshold: float) -> float:
    """The step of the first evaluation at or above the threshold; infinite if there is none."""
    return next((step for step, value in zip(timesteps, returns, strict=True) if value >= threshold), math.inf)
