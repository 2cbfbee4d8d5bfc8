"""Puts rows in the order of time, and finds where one does not follow from the last."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_ext.demonstrations.tables.timestamps import Clock

# As shares of the period: how far jitter may move one step, and the mean of ``WINDOW`` steps.
JITTER, DRIFT, WINDOW = 0.5, 0.15, 20
NO_ROWS = np.zeros(0, int)


class Timeline(NamedTuple):
    """Rows are given by their positions as they were read.

    :param order: The rows that stay, oldest first.
    :param starts: For each of those: it does not follow from the one before.
    :param gaps: The rows that start anew only because time is missing before them.
    :param clashes: Rows that share their time with another that has other values.
    :param period: None if the times do not tell the steps apart, or there are none.
    """

    order: np.ndarray
    starts: np.ndarray
    gaps: np.ndarray = NO_ROWS
    repeats: np.ndarray = NO_ROWS
    clashes: np.ndarray = NO_ROWS
    period: float | None = None


def _changes(*columns: np.ndarray) -> np.ndarray:
    return np.append(True, np.logical_or.reduce([column[1:] != column[:-1] for column in columns]))


def _duplicated(*columns: np.ndarray, keep: str | bool = "first") -> np.ndarray:
    return pd.DataFrame(dict(enumerate(columns))).duplicated(keep=keep).to_numpy()


def as_written(files: np.ndarray, labels: np.ndarray, jumps: np.ndarray, where: Callable[[int], str]) -> Timeline:
    """For a table without times."""
    starts = _changes(files, labels)
    if (is_back := starts & _duplicated(files, labels)).any():
        raise ValueError(
            f"{where(is_back.argmax())} goes back to an earlier episode. Without a column of times, each episode's rows "
            "must stand together"
        )
    return Timeline(np.arange(len(files)), starts | jumps, np.flatnonzero(jumps & ~starts))


def in_time(
    clock: Clock, files: np.ndarray, labels: np.ndarray, contents: np.ndarray, where: Callable[[int], str]
) -> Timeline:
    """All arrays are (rows,). ``contents`` is equal for rows with equal values."""
    rows = np.flatnonzero(np.isfinite(clock.times))
    if np.sign(np.diff(clock.times[rows])).sum() < 0:
        rows = rows[np.lexsort((-rows, files[rows]))]
    times, labels, contents = clock.times[rows], labels[rows], contents[rows]
    runs = pd.factorize(files[rows] * (labels.max() + 1) + labels)[0]
    if not clock.is_absolute:
        runs = _with_restarts(runs, times, contents)
    is_repeat = _duplicated(labels if clock.is_absolute else runs, times, contents)
    is_clash = np.zeros(len(rows), bool)
    is_clash[~is_repeat] = _duplicated(runs[~is_repeat], times[~is_repeat], keep=False)
    if is_clash.sum() > 0.5 * (~is_repeat).sum():
        elapsed = np.diff(times)
        tick = np.median(elapsed[elapsed > 0]) if (elapsed > 0).any() else 0
        is_gap = np.append(False, (elapsed < 0) | (elapsed > (1 + JITTER) * tick))
        is_new = _changes(runs) | np.append(False, np.abs(np.diff(rows)) > 1)
        return Timeline(rows, is_new | is_gap, rows[is_gap & ~is_new], clashes=rows[is_clash])

    order = np.flatnonzero(~is_repeat & ~is_clash)
    ranks = pd.Series(times[order]).groupby(runs[order]).transform("min").to_numpy() if clock.is_absolute else runs[order]
    order = order[np.lexsort((times[order], runs[order], ranks))]
    elapsed, is_within = np.diff(times[order]), ~_changes(runs[order])[1:]
    follows, period = np.zeros(len(elapsed), bool), math.nan
    if is_within.any():
        period, later = float(np.quantile(elapsed[is_within], 0.5, method="lower")), rows[order[1:]][is_within]
        # One file may go on where another stops.
        follows = ~_changes(labels[order])[1:] & (np.abs(elapsed / period - 1) <= JITTER)
        follows[is_within] = is_regular(elapsed[is_within] / period)
        _require_one_period(elapsed[is_within], follows[is_within], clock.unit, lambda step: where(later[step]))
    gaps = rows[order[1:]][is_within & ~follows]
    return Timeline(rows[order], np.append(True, ~follows), gaps, rows[is_repeat], rows[is_clash], period)


def _with_restarts(runs: np.ndarray, times: np.ndarray, contents: np.ndarray) -> np.ndarray:
    """A clock that falls back to its first value starts another run, unless the rows then only repeat themselves."""
    order = np.argsort(runs, kind="stable")
    runs, times, elapsed = runs[order], times[order], np.diff(times[order])
    if not (elapsed > 0).any():
        return runs[np.argsort(order)]
    is_early = times < pd.Series(times).groupby(runs).transform("min").to_numpy() + JITTER * np.median(elapsed[elapsed > 0])
    is_new, is_repeat = _changes(runs), _duplicated(runs, times, contents[order])
    restarts = is_early & ~np.roll(is_early, 1) & is_early[is_new][runs]
    is_overlap = is_repeat.any() and (is_repeat == _duplicated(runs, times)).all()
    # In shuffled rows, the time falls as often as it rises.
    if is_overlap or (elapsed < 0).sum() > 2 * (restarts | is_new).sum() + 0.1 * len(times):
        restarts[:] = False
    return (np.cumsum(is_new | restarts) - 1)[np.argsort(order)]


def is_regular(lengths: np.ndarray) -> np.ndarray:
    """Flags of the steps, given in periods, that took one period up to jitter.

    A late stamp makes one step long and the next one short. After a missing row, the stamps stay late: the three
    after the step are compared with the three before it.
    """
    around = np.convolve(lengths - 1, np.array([1, 2, 3, 2, 1]) / 3)[2:-2]
    return (np.abs(lengths - 1) <= JITTER) | ((np.abs(around) <= JITTER) & (lengths < 1.9))


def _require_one_period(elapsed: np.ndarray, is_usual: np.ndarray, unit: str, where: Callable[[int], str]) -> None:
    change = _other_period(elapsed, is_usual)
    if change is None and (drift := _drifted_period(elapsed[is_usual])) is not None:
        change = int(np.flatnonzero(is_usual)[drift])
    if change is not None:
        before, after = (np.median(some) for some in (elapsed[max(change - 5, 0) : change], elapsed[change : change + 5]))
        raise ValueError(
            f"the sampling period changes from {before:.5g}{unit} to {after:.5g}{unit} at {where(change)}. A step must "
            "always take the same time: resample the rows, or keep those of one period"
        )
    is_even = np.abs(elapsed / np.quantile(elapsed, 0.5, method="lower") - 1) <= JITTER
    if is_even.mean() < 0.5:
        raise ValueError(
            f"the rows are not evenly spaced in time, from {where(int(is_even.argmin()))} on. Resample them to one period, "
            "or give time=False to take each as one step"
        )


def _other_period(elapsed: np.ndarray, is_usual: np.ndarray) -> int | None:
    """The first step of another period. That shows as more odd steps of one length in a row than lost rows would give."""
    goes_on = np.append(False, ~is_usual[1:] & ~is_usual[:-1] & (np.abs(np.diff(np.log(elapsed))) < 0.35))
    firsts = np.flatnonzero(~goes_on)
    lengths, is_odd = np.diff(firsts, append=len(elapsed)), ~is_usual[firsts]
    chance = max(is_odd.sum(), 1) / (len(firsts) + 1)
    is_long = is_odd & (lengths >= 3) & (len(elapsed) * chance ** lengths.astype(float) < 1e-2)
    if not is_long.any():
        return None
    return int(firsts[is_long.argmax()] or lengths[0])


def _drifted_period(elapsed: np.ndarray) -> int | None:
    """The same for a change so small that each single step could be jitter."""
    if (window := min(WINDOW, len(elapsed) // 2)) < 5:
        return None
    means = np.convolve(elapsed, np.ones(window) / window, "valid")
    limit = max(DRIFT * means[0], 8 * np.abs(np.diff(elapsed)).mean() / math.sqrt(window))
    if not (is_off := np.abs(means - means[0]) > limit).any():
        return None
    first = max(int(is_off.argmax()), 1)
    return first + int((np.abs(elapsed[first : first + window] - means[0]) > limit).argmax())
