"""Puts rows in the order of time, and finds where one does not follow from the last."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_ext.demonstrations.splitting import count
from sb3_ext.demonstrations.tables.sources import MAX_UNITS, Rows
from sb3_ext.demonstrations.tables.timestamps import Clock

# As shares of the period: how far jitter may move one step, and nearly all of ``WINDOW`` steps.
JITTER, DRIFT, WINDOW = 0.5, 0.15, 20
# Whether units take turns is judged from this many rows.
LEAST_ROWS, MOST_ROWS = 20, 5000
_UNITS = "If they are from several units, give episode"


class Timeline(NamedTuple):
    """
    :param order: The positions of the rows that stay, oldest first.
    :param missed: For each of those, the samples that are missing before it. It is infinite where another run starts.
    :param is_gap: For each: it starts anew only because samples are missing.
    """

    order: np.ndarray
    missed: np.ndarray
    is_gap: np.ndarray


def _changes(*columns: np.ndarray) -> np.ndarray:
    return np.append(True, np.logical_or.reduce([column[1:] != column[:-1] for column in columns]))


def _duplicated(*columns: np.ndarray, keep: str | bool = "first") -> np.ndarray:
    return pd.DataFrame(dict(enumerate(columns))).duplicated(keep=keep).to_numpy()


def as_written(rows: Rows, labels: np.ndarray) -> Timeline:
    """For a table without times."""
    files, jumps = rows.frame["file"].to_numpy(), rows.frame["jump"].to_numpy()
    starts = _changes(files, labels)
    if (is_back := starts & _duplicated(files, labels)).any():
        raise ValueError(
            f"row {rows.label(is_back.argmax())} goes back to an earlier episode. Without a column of times, each episode's "
            "rows must stand together"
        )
    return Timeline(np.arange(len(files)), np.where(starts | jumps, np.inf, 0), jumps & ~starts)


def in_time(rows: Rows, labels: np.ndarray, clock: Clock) -> Timeline:
    kept, files = np.flatnonzero(np.isfinite(clock.times)), rows.frame["file"].to_numpy()
    if np.sign(np.diff(clock.times[kept])).sum() < 0:
        kept = kept[np.lexsort((-kept, files[kept]))]
    columns = pd.DataFrame(dict(enumerate(column for part in rows.numbers.values() for column in part.T)), copy=False)
    times, labels, contents = (
        clock.times[kept],
        labels[kept],
        pd.util.hash_pandas_object(columns, index=False).to_numpy()[kept],
    )
    runs = pd.factorize(files[kept] * (labels.max() + 1) + labels)[0]
    if not clock.is_absolute:
        runs = _with_restarts(runs, times, contents)
    order = np.flatnonzero(~(is_repeat := _duplicated(labels if clock.is_absolute else runs, times, contents)))
    is_clash = _duplicated(runs[order], times[order], keep=False)
    clashes, order = kept[order[is_clash]], order[~is_clash]
    ranks = pd.Series(times[order]).groupby(runs[order]).transform("min").to_numpy() if clock.is_absolute else runs[order]
    order = order[np.lexsort((runs[order], ranks))]
    by_time = np.lexsort((times[order], pd.factorize(runs[order])[0]))
    # In a table that is nearly in order, sorting weaves together the rows of series that overlap.
    is_woven = (np.diff(by_time, prepend=-1) != 1) & (len(order) >= LEAST_ROWS and (np.diff(times[order]) > 0).mean() > 0.9)
    if 2 * is_woven.sum() > len(order):
        raise ValueError(f"it holds one series of rows after another, for the same times. {_UNITS}")
    order = order[by_time]
    elapsed, is_within = np.diff(times[order], prepend=np.nan), np.diff(runs[order], prepend=-1) == 0
    missed, is_crowded = np.full(len(order), np.inf), np.zeros(len(order), bool)
    if len(clashes) <= len(order) and (is_plain := is_within & ~is_woven).any():
        period = _one_period(elapsed[is_plain], clock.unit, rows, kept[order[is_plain]])
        rows.notes.append(f"In the order of {rows.time_name!r}, with a step every {period:.5g}{clock.unit}.")
        # One file may go on where another stops.
        missed[~_changes(labels[order]) & (np.abs(elapsed / period - 1) <= JITTER)] = 0
        missed[is_within] = missed_samples(elapsed[is_within] / period)
        is_crowded = (missed < 0) | np.roll(missed < 0, -1)
        missed[np.roll(is_crowded, 1)] = np.inf
    if len(clashes := np.append(clashes, kept[order[is_crowded]])) > (~is_crowded).sum():
        raise ValueError(
            f"most rows share their {rows.time_name!r} with others: {rows.places(clashes)}. {_UNITS}. If the times are only "
            "too coarse, give time=False"
        )
    if is_repeat.any():
        rows.notes.append(f"Dropped {count(is_repeat.sum(), 'exact repeat')}: {rows.places(kept[is_repeat])}.")
    rows.lose("Dropped", clashes, "that share a time but differ")
    return Timeline(kept[order[~is_crowded]], missed[~is_crowded], (is_within & (missed > 0))[~is_crowded])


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


def missed_samples(lengths: np.ndarray) -> np.ndarray:
    """For steps that are given in periods. It is -1 for one that is too short, as where two series overlap.

    A late stamp makes one step long and the next one short. After a missing row, the stamps stay late, and after an extra
    one they stay early: the three after the step are compared with the three before it.
    """
    around = np.convolve(lengths - 1, np.array([1, 2, 3, 2, 1]) / 3)[2:-2]
    is_regular = (np.abs(lengths - 1) <= JITTER) | ((np.abs(around) <= JITTER) & (lengths < 1.9))
    is_short = (lengths < 0.75) & (~is_regular | (around < -0.75))
    return np.select([is_short, is_regular], [-1, 0], np.round(lengths) - 1)


def _one_period(elapsed: np.ndarray, unit: str, rows: Rows, later: np.ndarray) -> float:
    """:param later: The row that each step leads to."""
    period, window = float(np.quantile(elapsed, 0.5, method="lower")), max(min(WINDOW, len(elapsed) // 3), 5)
    sides = np.sign(elapsed - period) * (np.abs(elapsed / period - 1) > DRIFT)
    # Lost rows and jitter make single steps odd. Another period makes nearly all of them so, and in the same direction.
    is_off = pd.Series(sides).rolling(window).mean().abs().to_numpy()[window - 1 :] > 0.85
    if is_off.any():
        start = is_off.argmax()
        change = start + np.argmax(sides[start:] != 0) or np.argmax(sides == 0)
        before, after = (np.median(some) for some in (elapsed[max(change - 5, 0) : change], elapsed[change : change + 5]))
        raise ValueError(
            f"the sampling period changes from {before:.5g}{unit} to {after:.5g}{unit} at row {rows.label(later[change])}. "
            "A step must always take the same time: resample the rows, or keep those of one period"
        )
    if (is_even := np.abs(elapsed / period - 1) <= JITTER).mean() < 0.5:
        raise ValueError(
            f"the rows are not evenly spaced in time, from row {rows.label(later[is_even.argmin()])} on. Resample them to "
            f"one period, or give time=False to take each as one step. {_UNITS}"
        )
    return period


def refuse_turns(rows: Rows, timeline: Timeline, seen: np.ndarray) -> None:
    """Units that take turns show by a label that keeps changing, with readings nearer to its own last than to the last row's.

    :param seen: The observations, in the timeline's order.
    """
    frame, is_step = pd.DataFrame(seen[:MOST_ROWS]), timeline.missed[:MOST_ROWS] == 0
    candidates = {f"give episode={name!r}": cells.reindex(timeline.order[:MOST_ROWS]) for name, cells in rows.others.items()}
    since_gap = frame.groupby(timeline.is_gap[:MOST_ROWS].cumsum()).cumcount()
    candidates["add a column that names the unit, and give it as episode"] = since_gap.clip(upper=MAX_UNITS)
    for advice, cells in candidates.items() if len(frame) >= LEAST_ROWS else ():
        labels = pd.factorize(cells.astype(str))[0]
        if (lags := frame.index.to_series().groupby(labels).diff().dropna()).gt(1).sum() > len(frame) / 2:
            own, any_other = frame.groupby(labels).diff().abs().median(), frame.diff()[is_step].abs().median()
            # A label that comes at random and fixes the reading is another view of the same state.
            is_nearer = (own < any_other / 2) & ((own > 0) | ((lags == lags.median()).mean() > 0.7))
            if is_nearer.sum() > (any_other > 0).sum() / 2:
                raise ValueError(f"its rows seem to come from several units in turn, so none follows from the last: {advice}")
