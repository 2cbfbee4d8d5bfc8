"""Finds the numbers in recorded data that are no readings, or that single precision would spoil."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from sb3_ext.common.outliers import find_spikes, usual_limits

# What loggers write for "no data". A simulator may well mean the positive ones, as "nothing in range".
NEGATIVE_CODES = (-999, -999.25, -999.9, -9999, -9999.9, -9999.99, -32767, -32768, -99999, -999999)
CODES = (*NEGATIVE_CODES, 9999, 9999.9, 9999.99, 32767, 65535, 99999, 999999)
# Bounds beyond this only stand for infinity.
HUGE = 1e9


def find_codes(rows: np.ndarray, codes: Sequence[float]) -> np.ndarray:
    """(steps, columns) flags of the codes that stand apart from the rest of their column. A counter may pass through one."""
    with np.errstate(over="ignore"):
        is_code = np.isin(rows.astype(np.float32), np.array(codes, np.float32)) | (np.abs(rows) >= 1e30)
    for column in np.flatnonzero(is_code.any(0)):
        values = rows[:, column].astype(float)
        others = values[~is_code[:, column] & np.isfinite(values)]
        if len(others) == 0:
            is_code[:, column] &= (values < 0) | (values >= 1e30)
            continue
        others = others[~find_spikes(others[:, None])[:, 0]]
        margin = 0.1 * np.ptp(others)
        is_code[:, column] &= (values < others.min() - margin) | (values > others.max() + margin)
    return is_code


def find_bad_readings(batch: np.ndarray, space: spaces.Space, with_spikes: bool = True) -> np.ndarray:
    """(steps, columns) flags of codes, of spikes, and of what lies far from both the bounds and the other readings.

    A number within finite bounds is believed.

    :param with_spikes: False to look for codes alone.
    """
    rows = batch.reshape(len(batch), -1)
    if not isinstance(space, spaces.Box) or rows.dtype == np.uint8:
        return np.zeros((len(rows), 1), bool)
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    is_doubted = (rows < low) | (rows > high) | ~(high / 2 - low / 2 < HUGE)
    columns = np.flatnonzero(is_doubted.any(0))
    some, low, high = rows[:, columns], low[columns], high[columns]
    is_bad = find_codes(some, NEGATIVE_CODES)
    if with_spikes:
        is_bad |= find_spikes(some)
        if (is_far := (some / 2 < low - high / 2) | (some / 2 > high - low / 2)).any():
            # An environment may overstep its own bounds, but it gets there by degrees.
            least, most = usual_limits(np.where(is_far, np.median(some, 0), some))
            is_bad |= is_far & ((some < least) | (some > most))
    is_doubted[:, columns] &= is_bad
    return is_doubted


def rounding_errors(rows: np.ndarray) -> np.ndarray:
    """(columns,) spacing of single precision, as a share of a column's usual change from one step to the next."""
    shares = np.zeros(rows.shape[1])
    steps = np.arange(len(rows) - 1)[:: len(rows) // 1000 + 1]
    for column, (values, changes) in enumerate(zip(rows[steps].T, np.abs(rows[steps + 1] - rows[steps]).T, strict=True)):
        if changes.any() and (values != values.astype(np.float32)).any():
            shares[column] = np.spacing(np.float32(np.median(np.abs(values)))) / np.median(changes[changes > 0])
    return shares
