"""The statistics of a report."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats


def centre(values: np.ndarray, statistic: str, axis: int = 0) -> np.ndarray:
    """The "mean", "median" or "iqm": the mean of the middle half (Agarwal et al. 2021)."""
    if statistic == "iqm":
        return stats.trim_mean(values, 0.25, axis=axis)
    return np.mean(values, axis=axis) if statistic == "mean" else np.median(values, axis=axis)


def bootstrap_interval(values: np.ndarray, statistic: str) -> tuple[np.ndarray, np.ndarray]:
    """The 95% percentile interval of ``centre`` when the seeds, along the first axis, are resampled."""
    draws = np.random.default_rng(0).integers(len(values), size=(2000, len(values)))
    columns = values.reshape(len(values), -1).T
    low, high = np.transpose([np.percentile(centre(column[draws], statistic, axis=1), [2.5, 97.5]) for column in columns])
    return low.reshape(values.shape[1:]), high.reshape(values.shape[1:])


def steps_to_threshold(timesteps: Sequence[int], returns: Sequence[float], threshold: float) -> float:
    """The step of the first evaluation at or above the threshold; infinite if there is none."""
    return next((step for step, value in zip(timesteps, returns, strict=True) if value >= threshold), math.inf)
