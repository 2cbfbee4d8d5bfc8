"""Makes steps of the rows of one or more tables, and says what became of the rest."""

import codecs
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sb3_ext.common.spaces import Batch, map_parts, parts, take
from sb3_ext.demonstrations.readings import CODES, find_codes, rounding_errors
from sb3_ext.demonstrations.splitting import breaks, count, places, without_steps
from sb3_ext.demonstrations.tables import sources
from sb3_ext.demonstrations.tables.csv_file import Notation
from sb3_ext.demonstrations.tables.names import Columns, listed
from sb3_ext.demonstrations.tables.timeline import Timeline, as_written, in_time
from sb3_ext.demonstrations.tables.timestamps import read_clock

# Observations stay in double precision if single precision would blur their changes by more than this share.
MAX_ROUNDING = 0.01
MAX_COLUMNS_NAMED = 10


class Roles(NamedTuple):
    """The names of the columns, as ``Demonstrations.from_table`` takes them."""

    observations: Columns | Mapping[str, Columns]
    next_observations: Columns | Mapping[str, Columns] | None
    actions: Columns | None
    reward: str | None
    terminated: str | None
    truncated: str | None

    def names(self) -> list[Any]:
        return list(dict.fromkeys(name for role in self for part in parts(role).values() for name in listed(part)))


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {str(error).strip().rstrip('.')}.") from error


class Rows:
    """The rows of all the tables, one after the other, as they were read."""

    def __init__(self, source: Any, names: list[Any], episode: Any, time: Any, notation: Notation) -> None:
        found = sources.expanded(source)
        self.sources = [str(each) if isinstance(each, Path) else f"table {number}" for number, each in enumerate(found, 1)]
        self.title = f"{len(found)} tables" if len(found) > 1 else str(found[0]) if isinstance(found[0], Path) else "The table"
        tables: list[sources.Table] = []
        n_rows = 0
        for name, each in zip(self.sources, found, strict=True):
            with _blaming(name if len(found) > 1 else self.title):
                tables.append(table := sources.read_columns(each, names, episode, time, notation))
                if (n_rows := n_rows + len(table.rows)) > sources.MAX_ROWS:
                    raise ValueError(f"it brings the rows to more than {sources.MAX_ROWS:,}, which is the limit")
                if (table.times is None) != (tables[0].times is None):
                    raise ValueError(f"only one of it and {self.sources[0]} has a column of times. Give time, or time=False")
        self.indices = [table.rows for table in tables]
        self.files = np.repeat(np.arange(len(tables)), list(map(len, self.indices)))
        with _blaming(self.title):
            self.numbers = {name: np.concatenate([table.numbers.pop(name) for table in tables]) for name in names}
        self.texts = {name: max(table.texts[name] for table in tables) for name in names}
        self.jumps = np.concatenate([table.jumps for table in tables])
        self.labels = None if episode is None else pd.concat([table.labels for table in tables], ignore_index=True)
        self.times = None if tables[0].times is None else pd.concat([table.times for table in tables], ignore_index=True)
        self.time_name = None if tables[0].times is None else tables[0].times.name

    def label(self, row: int) -> str:
        file = self.files[row]
        label = self.indices[file][row - np.searchsorted(self.files, file)]
        return f"{label} of {self.sources[file]}" if len(self.sources) > 1 else str(label)

    def where(self, row: int) -> str:
        return f"row {self.label(row)}"

    def places(self, rows: np.ndarray) -> str:
        return places("row", np.sort(rows), self.label)


def read_table(
    source: Any,
    roles: Roles,
    episode: str | None,
    time: Any,
    dayfirst: bool | None,
    bad_values: Sequence[float] | None,
    notation: Notation,
) -> dict[str, Any]:
    """The fields of ``Demonstrations``."""
    with _blaming("The arguments of from_table"):
        if not parts(roles.observations) or not all(map(listed, parts(roles.observations).values())):
            raise ValueError("observations must name at least one column")
        names, notation = roles.names(), _checked(notation)
    rows = Rows(source, names, episode, time, notation)
    with _blaming(rows.title):
        losses = _blank_bad_cells(rows, roles, bad_values)
        timeline, notes = _timeline(rows, episode, time is not None, dayfirst, losses)
        fields = _steps(rows, roles, timeline)
    n_episodes = (fields["terminations"] | fields["truncations"]).sum()
    kept = f"{count(len(fields['terminations']), 'step')} in {count(n_episodes, 'episode')}"
    summary = "\n  ".join([f"{rows.title}: kept {kept}, of {count(len(rows.files), 'row')}.", *notes, *losses])
    if losses:
        warnings.warn(summary, stacklevel=3)
    return fields | {"summary": summary}


def _checked(notation: Notation) -> Notation:
    notation = notation._replace(sep={r"\t": "\t", r"\s+": " "}.get(notation.sep or "", notation.sep))
    for name in ("sep", "decimal", "thousands"):
        if (mark := getattr(notation, name)) is not None and not (isinstance(mark, str) and len(mark) == 1):
            raise ValueError(f"{name} must be one character, got {mark!r}")
    if notation.decimal is not None and notation.decimal == notation.thousands:
        raise ValueError(f"decimal and thousands must differ, got {notation.decimal!r} for both")
    try:
        codecs.lookup(notation.encoding or "utf-8")
    except LookupError as error:
        raise ValueError(f"encoding={notation.encoding!r} is not known") from error
    return notation


def _blank_bad_cells(rows: Rows, roles: Roles, bad_values: Sequence[float] | None) -> list[str]:
    """Put NaN in place of every value that is no reading, and return a line for each column that has some."""
    lines, flags = [], listed(roles.terminated) + listed(roles.truncated)
    for name, numbers in rows.numbers.items():
        is_code = find_codes(numbers, CODES) if bad_values is None else np.isin(numbers, bad_values)
        if name == roles.reward and roles.terminated is not None and bad_values is None:
            is_code &= rows.numbers[roles.terminated] != 1  # A penalty for failing.
        example = f"the code {numbers[is_code][0]:g}" if is_code.any() else rows.texts[name] and repr(rows.texts[name][:50])
        numbers[is_code | ~(np.abs(numbers) <= np.finfo(np.float32).max)] = np.nan
        bad, such = np.flatnonzero(np.isnan(numbers).any(1)), f", such as {example}" if example else ""
        if 2 * len(bad) > len(numbers):
            raise ValueError(f"most of column {name!r} holds no readings{such}: {rows.places(bad)}")
        if name in flags and (is_other := (np.nan_to_num(numbers) != (numbers == 1)).any(1)).any():
            where, value = rows.where(is_other.argmax()), numbers[is_other][0, 0]
            raise ValueError(f"{where}, column {name!r}, holds '{value:g}', which is not 0, 1, true or false")
        if len(bad) > 0:
            lines.append(f"Split at {count(len(bad), 'row')} with no reading of {name!r}{such}: {rows.places(bad)}.")
    more = len(lines) - MAX_COLUMNS_NAMED
    return lines if more <= 0 else [*lines[:MAX_COLUMNS_NAMED], f"The same goes for {count(more, 'other column')}."]


def _labels(rows: Rows, episode: Any, losses: list[str]) -> np.ndarray:
    """(rows,) numbers. A row without a label is made a bad one."""
    if rows.labels is None:
        return np.zeros(len(rows.files), int)
    codes, labels = pd.factorize(rows.labels)
    codes = np.append(pd.factorize(labels.astype(str).str.strip())[0], -1)[codes]
    if len(bad := np.flatnonzero(codes < 0)) > len(codes) / 2:
        raise ValueError(f"most of column {episode!r} is empty: {rows.places(bad)}. Every row needs its episode's label")
    if len(bad) > 0:
        losses.append(f"Split at {count(len(bad), 'row')} with no label in {episode!r}: {rows.places(bad)}.")
        for numbers in rows.numbers.values():
            numbers[bad] = np.nan
    return pd.Series(codes).mask(codes < 0).ffill().bfill().to_numpy(int)


def _timeline(
    rows: Rows, episode: Any, is_named: bool, dayfirst: bool | None, losses: list[str]
) -> tuple[Timeline, list[str]]:
    """With notes on what was done and lost nothing. What was lost is added to ``losses``."""
    labels, name, notes = _labels(rows, episode, losses), rows.time_name, []
    clock = None if rows.times is None else read_clock(rows.times, dayfirst, is_named, rows.where)
    if clock is not None and len(bad := np.flatnonzero(np.isnan(clock.times))) > len(labels) / 2:
        problem = f"most of column {name!r} cannot be read as times, such as {rows.times[bad[0]]!r} in {rows.where(bad[0])}"  # type: ignore[index]
        if is_named:
            raise ValueError(f"{problem}. Convert it with pandas.to_datetime, and give the DataFrame")
        losses.append(f"Took the rows as they stand, since {problem}.")
        clock = None
    if clock is None:
        timeline = as_written(rows.files, labels, rows.jumps, rows.where)
    else:
        columns = pd.DataFrame(dict(enumerate(column for part in rows.numbers.values() for column in part.T)), copy=False)
        contents = pd.util.hash_pandas_object(columns, index=False).to_numpy()
        timeline = in_time(clock, rows.files, labels, contents, rows.where)
        if len(bad) > 0:
            losses.append(f"Dropped {count(len(bad), 'row')} with no time in {name!r}: {rows.places(bad)}.")
        notes, shared = _ordering_notes(rows, timeline, clock.unit), rows.places(timeline.clashes)
        if timeline.period is None:
            problem = f"most rows share their {name!r} with others: {shared}. If they are from several units, give episode"
            if is_named:
                raise ValueError(f"{problem}. If the times are only too coarse, give time=False")
            losses.append(f"Took each row as the next step, though {problem}.")
        elif len(timeline.clashes) > 0:
            losses.append(f"Dropped {count(len(timeline.clashes), 'row')} that share a time but differ: {shared}.")
    if len(timeline.gaps) > 0:
        losses.append(f"Split at {count(len(timeline.gaps), 'gap')}, before {rows.places(timeline.gaps)}.")
    return timeline, notes


def _ordering_notes(rows: Rows, timeline: Timeline, unit: str) -> list[str]:
    notes = []
    if timeline.period is not None and timeline.period > 0:
        notes.append(f"In the order of {rows.time_name!r}, with a step every {timeline.period:.5g}{unit}.")
    if len(timeline.repeats) > 0:
        notes.append(f"Dropped {count(len(timeline.repeats), 'exact repeat')}: {rows.places(timeline.repeats)}.")
    return notes


def _has_nan(batch: Batch) -> np.ndarray:
    return np.logical_or.reduce([np.isnan(part).any(1) for part in parts(batch).values()])


def _steps(rows: Rows, roles: Roles, timeline: Timeline) -> dict[str, Any]:
    def stacked(columns: Any) -> np.ndarray:
        return np.hstack([rows.numbers[name] for name in listed(columns)])[timeline.order]

    seen = map_parts(stacked, roles.observations)
    given = {name: stacked(getattr(roles, name)) for name in Roles._fields[2:] if listed(getattr(roles, name))}
    if wide := [name for name in given.keys() - {"actions"} if given[name].shape[1] > 1]:
        raise ValueError(f"{wide[0]} must be one number for each row, but has {given[wide[0]].shape[1]}")
    no_flags = np.zeros((len(timeline.order), 1))
    terminations, truncations = (given.get(name, no_flags)[:, 0] == 1 for name in ("terminated", "truncated"))
    ends = terminations | truncations | np.append(timeline.starts[1:], True)
    is_unseen, is_unusable = _has_nan(seen), _has_nan(given | {"": no_flags})
    fields: dict[str, Any] = {"actions": given.get("actions"), "rewards": given["reward"][:, 0] if "reward" in given else None}
    fields = {name: value if value is None else value.astype(np.float32) for name, value in fields.items()}
    if roles.next_observations is not None:
        following = map_parts(stacked, roles.next_observations)
        if map_parts(np.shape, following) != map_parts(np.shape, seen):
            raise ValueError("next_observations must name as many columns as observations, in the same way")
        ends |= breaks(seen, following)
        fields |= {"final_observations": take(following, ends), "missing_finals": _has_nan(following)}
    fields |= {"observations": seen, "terminations": terminations, "truncations": ends & ~terminations}
    fields = without_steps(fields, is_unseen, is_unusable)
    if "actions" in given and np.isnan(given["actions"][terminations]).all():
        # Those rows hold only final observations. It was the step before each that ended the task.
        fields["terminations"] = (np.roll(terminations, -1) & ~ends)[~(is_unseen | is_unusable)]
        fields["truncations"] &= ~fields["terminations"]
    if all(rounding_errors(part).max() <= MAX_ROUNDING for part in parts(fields["observations"]).values()):
        for name in ("observations", "final_observations"):
            fields[name] = map_parts(lambda part: part if part is None else part.astype(np.float32), fields[name])
    return fields
