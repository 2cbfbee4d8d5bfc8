"""Pools running statistics that started equal on all workers, and have since seen different data."""

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd


def news(shared: RunningMeanStd, own: RunningMeanStd) -> np.ndarray:
    """What ``own`` has seen beyond ``shared``, as one flat array that adds up over workers.

    It holds the count, then the sums of the deviations from the shared mean, then the sums of their squares.
    """
    shift = np.ravel(own.mean).astype(np.float64) - np.ravel(shared.mean)
    squares = own.count * (np.ravel(own.var) + shift**2) - shared.count * np.ravel(shared.var)
    return np.concatenate([[own.count - shared.count], own.count * shift, squares])


def add_news(shared: RunningMeanStd, all_news: np.ndarray) -> None:
    """Count in the sum of every worker's ``news``. If there is none, no bit changes, which an exact resume depends on."""
    if (count := all_news[0]) > 0:
        mean, square = all_news[1:].reshape(2, *np.shape(shared.mean)) / count
        shared.update_from_moments(shared.mean + mean, np.maximum(square - mean**2, 0), count)
