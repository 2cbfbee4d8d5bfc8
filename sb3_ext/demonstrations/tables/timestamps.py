"""Finds a table's column of times, and turns it into seconds."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sb3_ext.demonstrations.tables.names import plain

_NAME = re.compile(r"(unix|epoch|elapsed)?[ _]?(date[ _/]?time|time[ _]?stamp|time)([ _](m?s|sec|min|h|utc)| ?[(\[].*)?")
_DATES = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/]\d\d?[-/]\d\d",
    r"\d\d?\.\d\d?\.(\d{4}|\d\d )",
    r"\d\d?\W{0,2}[A-Za-z]{3,9}\W\d\d",
    r"[A-Za-z]{3,9}  ?\d\d?,? (\d{4}|\d\d:)",
)
_HAS_DATE = re.compile(rf"([A-Za-z]+,? )?({'|'.join(_DATES)})")
_CLOCK = re.compile(r"\d+:\d\d(:\d\d([.,]\d+)?)?( ?[AaPp][Mm])?$")
_OTHER_STAMP = re.compile(r"\d{8}T\d|.*\d:\d\d")
_ZONE_NAME = r" [A-Z]{2,3}T$"
_DAY_AND_MONTH = r"^\D*(\d\d?)([-/.])(\d\d?)[-/.]\d\d"
_MINUTES = re.compile(r":(\d\d)(?::(\d\d(?:[.,]\d+)?))?")
_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+([eE][+-]?\d+)?$")
# Larger numbers count from 1970, and not from the start of a run.
EPOCH_TIMES = 1e9
DAY = 86_400


class Clock(NamedTuple):
    """
    :param times: (rows,) seconds, or a numeric column's own unit. NaN where a cell holds no time.
    :param is_absolute: The times hold across files and episodes, as dates do.
    :param unit: For messages.
    """

    times: np.ndarray
    is_absolute: bool
    unit: str = " s"


def _mostly(pattern: re.Pattern, cells: pd.Series) -> bool:
    some = [text for cell in cells.iloc[:: len(cells) // 50 + 1].dropna() if (text := str(cell).strip())]
    return 2 * sum(bool(pattern.match(text)) for text in some) > len(some)


def obvious_time_columns(header: Sequence[Any], sample: pd.DataFrame, taken: set[int]) -> list[int]:
    """The position of the finest column of dates or times, or those of a date and a time of day."""
    dates, clocks, counters = [], [], []
    for column, (_, cells) in enumerate(sample.items()):
        is_named = bool(_NAME.fullmatch(plain(header[column])))
        if column in taken or (cells.dtype.kind in "biuf" and not is_named):
            continue
        if cells.dtype.kind == "M" or _mostly(_HAS_DATE, cells):
            dates.append((cells.nunique(), is_named, -column))
        elif cells.dtype.kind == "m" or _mostly(_CLOCK, cells):
            clocks += [(is_named, -column)] if is_named or column <= 1 else []
        elif is_named and _mostly(_NUMBER, cells) and _counts_time(_numbers(cells)):
            counters.append(column)
        elif is_named and _mostly(_OTHER_STAMP, cells):
            dates.append((cells.nunique(), is_named, -column))
    date, clock = [-max(found)[-1] if found else None for found in (dates, clocks)]
    if date is None:
        return counters[:1] if clock is None else [clock]
    days = sample.iloc[:, date].dropna()
    if days.astype(str).str.contains(r":|\dT\d").any():
        return [date]
    if clock is not None and sample.iloc[:, clock].dtype.kind != "m":
        return [date, clock]
    return counters[:1] or [date]


def _counts_time(numbers: np.ndarray) -> bool:
    """A column of numbers named "time" may also hold how long something took."""
    numbers = numbers[np.isfinite(numbers)]
    signs = np.sign(np.diff(numbers))
    is_even = len(numbers) > 2 and np.ptp(spacing := np.diff(np.sort(numbers))) < 0.5 * spacing.min()
    return bool(is_even or abs(signs.sum()) >= np.abs(signs).sum() / 2 > 0 or (numbers > EPOCH_TIMES).all())


def _numbers(cells: pd.Series) -> np.ndarray:
    if cells.dtype.kind not in "iuf":
        cells = pd.to_numeric(cells.astype(str).str.replace(",", ".", regex=False), errors="coerce")
    numbers = cells.to_numpy(float, na_value=np.nan)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _seconds(times: Any) -> np.ndarray:
    origin = pd.Timedelta(0) if times.dtype.kind == "m" else pd.Timestamp(0, tz=getattr(times.dtype, "tz", None))
    return ((times - origin) / pd.Timedelta(seconds=1)).to_numpy(float, copy=True, na_value=np.nan)


def read_clock(cells: pd.Series, dayfirst: bool | None, is_named: bool, where: Callable[[int], str]) -> Clock:
    """
    :param is_named: The user chose the column. If not, a date may be ambiguous as long as both readings give the same steps.
    :param where: Names a row by its position.
    """
    if cells.dtype.kind in "mM":
        return Clock(_seconds(cells), cells.dtype.kind == "M")
    if cells.dtype.kind in "iuf" or _mostly(_NUMBER, cells):
        numbers = _numbers(cells)
        return Clock(numbers, bool((numbers > EPOCH_TIMES).mean() > 0.5), "")
    text = cells.astype(str).str.strip().where(cells.notna())
    times = _seconds(
        pd.to_datetime(text.where(text.str.match(r"\d{4}-|\d{8}T", na=False)), format="ISO8601", utc=True, errors="coerce")
    )
    if len(rest := np.flatnonzero(np.isnan(times) & cells.notna().to_numpy())) > 0:
        times[rest] = _written_out(text.iloc[rest], dayfirst, is_named, lambda row: where(rest[row]))
    if not _mostly(_CLOCK, text):
        return Clock(times, True)
    is_known = np.isfinite(times)
    times[is_known] = np.unwrap(times[is_known], period=DAY)
    return Clock(times, False)


def _written_out(text: pd.Series, dayfirst: bool | None, is_named: bool, where: Callable[[int], str]) -> np.ndarray:
    """Dates in any notation. Reading one is slow, so that is done once for each hour, and the rest is added."""
    unique: dict[str, int] = {}

    def split(cell: str) -> tuple[int, float]:
        if (found := _MINUTES.search(cell)) is None:
            return unique.setdefault(cell, len(unique)), 0
        hour = f"{cell[: found.start()]}:00{cell[found.end() :]}"
        return unique.setdefault(hour, len(unique)), 60 * int(found[1]) + float((found[2] or "0").replace(",", "."))

    codes, within_hour = np.fromiter(map(split, text.tolist()), np.dtype((float, 2)), len(text)).T
    codes, hours = codes.astype(int), pd.Series(list(unique))
    # A lone word or number, such as "May" or "now", is no time.
    hours = hours.where(hours.str.contains(r"\d\W|\W\d"))
    # pandas refuses names such as CET. Without them, these are local times.
    hours = hours.str.replace(_ZONE_NAME, "", regex=True)
    first, mark, second = (column for _, column in hours.str.extract(_DAY_AND_MONTH).items())

    def read(is_dayfirst: bool) -> np.ndarray:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Told that the day comes first, pandas would put it before the month even after a leading year.
            kinds = ((hours.where(first.notna()), is_dayfirst), (hours.where(first.isna()), False))
            readings = [pd.to_datetime(some, format="mixed", dayfirst=day, utc=True, errors="coerce") for some, day in kinds]
        return np.fmax(*map(_seconds, readings))[codes] + within_hour

    needs = {True: (_numbers(first) > 12)[codes], False: (_numbers(second) > 12)[codes]}
    if dayfirst is None and (needs[True].any() or needs[False].any() or first.isna().all() or (mark == ".").any()):
        dayfirst = not needs[False].any()
    if dayfirst is None:
        times, other = read(True), read(False)
        differs = np.nan_to_num(times - other) != 0
        if differs.any() and (is_named or np.nanmax(times - other) > np.nanmin(times - other) + 1):
            raise ValueError(
                f"{where(differs.argmax())} has the date {text.iloc[differs.argmax()]!r}, which may begin with the day or "
                "with the month. Give dayfirst=True or dayfirst=False"
            )
        return times
    if needs[not dayfirst].any():
        row, part = needs[not dayfirst].argmax(), "day" if dayfirst else "month"
        raise ValueError(
            f"{where(row)} has the date {text.iloc[row]!r}, but the dates are read with the {part} first (dayfirst)"
        )
    return read(dayfirst)
