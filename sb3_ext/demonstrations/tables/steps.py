"""Makes steps of the rows of one or more tables, and says what became of the rest."""

import codecs
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sb3_ext.common.arguments import require_count
from sb3_ext.common.spaces import Batch, map_parts, parts, take
from sb3_ext.demonstrations.readings import CODES, find_codes, rounding_errors
from sb3_ext.demonstrations.splitting import breaks, count, without_steps
from sb3_ext.demonstrations.tables.csv_file import Notation
from sb3_ext.demonstrations.tables.names import Columns, listed
from sb3_ext.demonstrations.tables.sources import Rows, blaming
from sb3_ext.demonstrations.tables.timeline import Timeline, as_written, in_time, refuse_turns
from sb3_ext.demonstrations.tables.timestamps import read_clock

# Observations stay in double precision if single precision would blur their changes by more than this share.
MAX_ROUNDING = 0.01
MAX_COLUMNS_NAMED = 10
# From this many episodes on, a summary with losses says how to avoid splits.
MANY_PIECES = 10


class Roles(NamedTuple):
    """The names of the columns, as ``Demonstrations.from_table`` takes them."""

    observations: Columns | Mapping[str, Columns]
    next_observations: Columns | Mapping[str, Columns] | None
    actions: Columns | None
    reward: str | None
    terminated: str | None
    truncated: str | None


def read_table(
    source: Any,
    roles: Roles,
    episode: str | None,
    time: Any,
    dates: tuple[bool | None, str | None],
    bad_values: Sequence[float] | None,
    fill_gaps: int,
    notation: Notation,
) -> dict[str, Any]:
    """The fields of ``Demonstrations``.

    :param dates: ``dayfirst`` and ``date_format``.
    """
    with blaming("The arguments of from_table"):
        if not parts(roles.observations) or not all(map(listed, parts(roles.observations).values())):
            raise ValueError("observations must name at least one column")
        require_count("fill_gaps", fill_gaps, 0)
        names = list(dict.fromkeys(name for role in roles for part in parts(role).values() for name in listed(part)))
        notation = _checked(notation)
    rows = Rows(source, names, episode, time, notation)
    with blaming(rows.title):
        _blank_bad_cells(rows, roles, bad_values)
        timeline = _timeline(rows, _labels(rows, episode), dates)
        if len(gaps := timeline.order[timeline.is_gap & (timeline.missed > fill_gaps)]) > 0:
            rows.losses.append(f"Split at {count(len(gaps), 'gap')}, before {rows.places(gaps)}.")
        numbers = {name: column[timeline.order] for name, column in rows.numbers.items()}
        refuse_turns(
            rows, timeline, np.hstack([numbers[name] for part in parts(roles.observations).values() for name in listed(part)])
        )
        starts = _fill(rows, numbers, timeline.missed, roles, fill_gaps) if fill_gaps else timeline.missed > 0
        fields = _steps(numbers, starts, roles)
    n_episodes = (fields["terminations"] | fields["truncations"]).sum()
    if not fill_gaps and rows.losses and n_episodes >= MANY_PIECES:
        rows.losses.append("To keep the log in fewer pieces, fill_gaps=N interpolates up to N missing samples in a row.")
    kept = f"{count(len(fields['terminations']), 'step')} in {count(n_episodes, 'episode')}"
    summary = "\n  ".join([f"{rows.title}: kept {kept}, of {count(len(rows.frame), 'row')}.", *rows.notes, *rows.losses])
    if rows.losses:
        warnings.warn(summary, stacklevel=3)
    return fields | {"summary": summary}


def _checked(notation: Notation) -> Notation:
    notation = notation._replace(sep={r"\t": "\t", r"\s+": " "}.get(notation.sep or "", notation.sep))
    require_count("skiprows", notation.skiprows, 0)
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


def _blank_bad_cells(rows: Rows, roles: Roles, bad_values: Sequence[float] | None) -> None:
    """Put NaN in place of every value that is no reading."""
    n_columns = 0
    for name, numbers in rows.numbers.items():
        is_code = find_codes(numbers, CODES) if bad_values is None else np.isin(numbers, bad_values)
        if name == roles.reward and roles.terminated is not None and bad_values is None:
            is_code &= rows.numbers[roles.terminated] != 1  # A penalty for failing.
        example = f"the code {numbers[is_code][0]:g}" if is_code.any() else rows.texts[name] and repr(rows.texts[name][:50])
        numbers[is_code | ~(np.abs(numbers) <= np.finfo(np.float32).max)] = np.nan
        bad, such = np.flatnonzero(np.isnan(numbers).any(1)), f", such as {example}" if example else ""
        if 2 * len(bad) > len(numbers):
            raise ValueError(f"most of column {name!r} holds no readings{such}: {rows.places(bad)}")
        if (
            name in (roles.terminated, roles.truncated)
            and (is_other := (np.nan_to_num(numbers) != (numbers == 1)).any(1)).any()
        ):
            row, value = rows.label(is_other.argmax()), numbers[is_other][0, 0]
            raise ValueError(f"row {row}, column {name!r}, holds '{value:g}', which is not 0, 1, true or false")
        if (n_columns := n_columns + (len(bad) > 0)) <= MAX_COLUMNS_NAMED:
            rows.lose("Split at", bad, f"with no reading of {name!r}{such}")
    if n_columns > MAX_COLUMNS_NAMED:
        rows.losses.append(f"The same goes for {count(n_columns - MAX_COLUMNS_NAMED, 'other column')}.")


def _labels(rows: Rows, episode: Any) -> np.ndarray:
    """(rows,) numbers. A row without a label is made a bad one."""
    if episode is None:
        return np.zeros(len(rows.frame), int)
    codes, labels = pd.factorize(rows.frame["episode"])
    codes = np.append(pd.factorize(labels.astype(str).str.strip())[0], -1)[codes]
    if len(bad := np.flatnonzero(codes < 0)) > len(codes) / 2:
        raise ValueError(f"most of column {episode!r} is empty: {rows.places(bad)}. Every row needs its episode's label")
    rows.lose("Split at", bad, f"with no label in {episode!r}")
    for numbers in rows.numbers.values():
        numbers[bad] = np.nan
    return pd.Series(codes).mask(codes < 0).ffill().bfill().to_numpy(int)


def _timeline(rows: Rows, labels: np.ndarray, dates: tuple[bool | None, str | None]) -> Timeline:
    if "time" not in rows.frame:
        return as_written(rows, labels)
    clock = read_clock(rows.frame["time"], *dates, rows.label)
    if len(bad := np.flatnonzero(np.isnan(clock.times))) > len(labels) / 2:
        raise ValueError(
            f"most of column {rows.time_name!r} cannot be read as times, such as {rows.frame['time'][bad[0]]!r} in row "
            f"{rows.label(bad[0])}. Give date_format, or time=False to take the rows as they stand"
        )
    rows.lose("Dropped", bad, f"with no time in {rows.time_name!r}")
    return in_time(rows, labels, clock)


def _fill(rows: Rows, numbers: dict[Any, np.ndarray], missed: np.ndarray, roles: Roles, limit: int) -> np.ndarray:
    """Interpolate short holes within episodes, in place, and return the flags of the rows that start anew."""
    flags = [numbers[name][:, 0] == 1 for name in listed(roles.terminated) + listed(roles.truncated)]
    is_start = np.logical_or.reduce([missed > limit, *(np.roll(flag, 1) for flag in flags)])
    places = np.cumsum(np.where(is_start, 0, missed).astype(int) + 1) - 1
    starts, n_made = np.isin(np.arange(places[-1] + 1), places[is_start]), 0
    for name, given in numbers.items():
        column = pd.DataFrame(given, places).reindex(range(len(starts)))
        known = (0 * column).add(column.index, axis=0).groupby(starts.cumsum())
        # Actions and whole numbers hold their last value.
        is_held = name in listed(roles.actions) or not np.nansum(given % 1)
        filled = (column.ffill() if is_held else column.interpolate()).where(known.bfill() - known.ffill() <= limit + 1)
        numbers[name], n_made = filled.to_numpy(), n_made + (filled.count() - column.count()).sum()
    rows.notes.append(
        f"Filled in {count(n_made, 'value')}, in place of splitting where at most {count(limit, 'row')} lack them."
    )
    return starts


def _has_nan(batch: Batch) -> np.ndarray:
    return np.logical_or.reduce([np.isnan(part).any(1) for part in parts(batch).values()])


def _steps(numbers: dict[Any, np.ndarray], starts: np.ndarray, roles: Roles) -> dict[str, Any]:
    def stacked(columns: Any) -> np.ndarray:
        return np.hstack([numbers[name] for name in listed(columns)])

    seen = map_parts(stacked, roles.observations)
    given = {name: stacked(getattr(roles, name)) for name in Roles._fields[2:] if listed(getattr(roles, name))}
    if wide := [name for name in given.keys() - {"actions"} if given[name].shape[1] > 1]:
        raise ValueError(f"{wide[0]} must be one number for each row, but has {given[wide[0]].shape[1]}")
    no_flags = np.zeros((len(starts), 1))
    terminations, truncations = (given.get(name, no_flags)[:, 0] == 1 for name in ("terminated", "truncated"))
    ends = terminations | truncations | np.append(starts[1:], True)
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
