"""Tells a bad reading from a real move, whatever the units.

A column's usual range starts as its middle 80%, with every level that it held for ``LASTING`` steps in a row. It then takes in
each reading within ``REACH`` times its width, and grows by that, so a transient or a long tail belongs to it too. What is left
outside is a spike: brief, rare, and far from everything else.

``rows`` are (steps, ..., columns) finite numbers in the order of time. Axes in the middle are parallel environments. Rows in
any other order will do, except that a rare level then cannot be seen to last.
"""

import functools
import warnings

import numpy as np

LASTING, REACH = 5, 5.0
# A column that stands still has no width to judge by, and may well be a flag, a contact force or a sparse reward.
STILL_REACH = 1000.0


def _core(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(columns,) ends of the range that holds the middle readings and the lasting ones."""
    flat = rows.reshape(-1, rows.shape[-1])
    ranks = [len(flat) // 10, len(flat) - 1 - len(flat) // 10]
    low, high = np.partition(flat, ranks, axis=0)[ranks].astype(float)
    if len(rows) >= LASTING:
        runs = [rows[lag : len(rows) - LASTING + 1 + lag] for lag in range(LASTING)]
        axes = tuple(range(rows.ndim - 1))
        low = np.minimum(low, functools.reduce(np.maximum, runs).min(axes))
        high = np.maximum(high, functools.reduce(np.minimum, runs).max(axes))
    return low, high


def usual_limits(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(columns,) lowest and highest readings that would be no spike among these rows."""
    low, high = _core(rows)
    size = np.maximum(np.abs(low), np.abs(high))
    reach = np.where(high - low > 1e-6 * size + 1e-12, REACH * (high - low), np.maximum(REACH * size, STILL_REACH))
    flat, growing = rows.reshape(-1, rows.shape[-1]), np.arange(rows.shape[-1])
    while len(growing) > 0:
        some, before = flat[:, growing], reach[growing]
        is_near = (some >= low[growing] - before) & (some <= high[growing] + before)
        low[growing] = np.where(is_near, some, np.inf).min(0)
        high[growing] = np.where(is_near, some, -np.inf).max(0)
        reach = np.maximum(reach, REACH * (high - low))
        growing = growing[(reach[growing] > before) & ~is_near.all(0)]
    return low - reach, high + reach


def find_spikes(rows: np.ndarray) -> np.ndarray:
    """Flags in the shape of ``rows``. A move at their very end is a spike until it has lasted."""
    if rows.size == 0:
        return np.zeros(rows.shape, bool)
    low, high = usual_limits(rows)
    return (rows < low) | (rows > high)


def report_spikes(name: str, rows: np.ndarray, spikes: np.ndarray) -> None:
    """Warn of the flagged readings, if there are any."""
    if spikes.any():
        first = tuple(np.argwhere(spikes)[0])
        others = f", as do {spikes.sum() - 1} more" if spikes.sum() > 1 else ""
        warnings.warn(
            f"A reading of {rows[first]:g} in column {first[-1]} of {name} lies far from all the rest{others}. "
            "It is left out of the scales.",
            stacklevel=3,
        )


def without_spikes(name: str, rows: np.ndarray) -> np.ndarray:
    """``rows`` to take statistics from: each spike is reported, and replaced by the mean of its column's other readings."""
    if not (spikes := find_spikes(rows)).any():
        return rows
    report_spikes(name, rows, spikes)
    return np.where(spikes, rows.mean(tuple(range(rows.ndim - 1)), float, where=~spikes), rows).astype(rows.dtype)
