"""Pools running statistics that started equal on all workers, and have since seen different data."""

from typing import NamedTuple

import numpy as np


class Moments(NamedTuple):
    """``mean`` and ``var`` have one shape."""

    count: float  # type: ignore[assignment]
    mean: np.ndarray
    var: np.ndarray


def news(shared: Moments, own: Moments) -> np.ndarray:
    """What ``own`` has seen beyond ``shared``, as one flat array that adds up over workers.

    It holds the count, then the sums of the deviations from the shared mean, then the sums of their squares.
    """
    shift = np.ravel(own.mean).astype(np.float64) - np.ravel(shared.mean)
    squares = own.count * (np.ravel(own.var) + shift**2) - shared.count * np.ravel(shared.var)
    return np.concatenate([[own.count - shared.count], own.count * shift, squares])


def pooled(shared: Moments, all_news: np.ndarray) -> Moments:
    """The moments of the shared data and of every worker's own, from the sum of their ``news``."""
    if all_news[0] == 0:
        # To the last bit, which an exact resume depends on.
        return shared
    count, (sums, squares) = shared.count + all_news[0], all_news[1:].reshape(2, *np.shape(shared.mean))
    shift = sums / count
    return Moments(count, shared.mean + shift, np.maximum((shared.count * shared.var + squares) / count - shift**2, 0))
