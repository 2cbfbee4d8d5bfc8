"""Finds a table's column of times, and turns it into seconds."""

import re
import warnings
from collections.abc import Callable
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
    r"\d\d/\d\d +\d\d?:",
)
_HAS_DATE = re.compile(rf"([A-Za-z]+,? )?({'|'.join(_DATES)})")
_CLOCK = re.compile(r"\d+:\d\d(:\d\d([.,]\d+)?)?( ?[AaPp][Mm])?$")
_ELAPSED = re.compile(r"\d+ days? \d\d:")
_OTHER_STAMP = re.compile(r"\d{8}T\d|.*\d:\d\d")
_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+([eE][+-]?\d+)?$")
# What stands before the time of day, its hours, minutes, seconds and half of the day, and what stands after it.
_PARTS = r"^(.*?)(?:[T_]?(\d+):(\d\d)(?::(\d\d(?:[.,:]\d+)?))? ?(?i:([ap])m)?(.*))?$"
_NO_YEAR = r"^(\d\d?|[A-Za-z]{3})([-/.]| +)(\d\d?)\.? +00:00$"
_DAY_AND_MONTH = r"^(?:00:00)?\D*(\d\d?)([-/.])(\d\d?)[-/.]\d\d"
# pandas refuses most names of zones, and turns round the sign in GMT+2. Only the change to summer time matters.
_ZONE = r"(?:GMT|UTC)(?=[+-])|[(\[].*|\b(?:[A-Z]{2,3}T|MES?Z|[A-Z]\w+/\w+)$"
_SUMMER = r"\b(?:[A-Z]{1,2}DT|[CEW]EST|BST|MESZ)$"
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


def obvious_time_columns(sample: pd.DataFrame, taken: set[int]) -> list[int]:
    """The position of the finest column of dates or times, or those of a date and a time of day."""
    dates, clocks, counters = [], [], []
    for column, (name, cells) in enumerate(sample.items()):
        is_named = bool(_NAME.fullmatch(plain(name)))
        if column in taken or (cells.dtype.kind in "biuf" and not is_named):
            continue
        if _mostly(_CLOCK, cells):
            clocks += [(is_named, -column)] if is_named or column <= 1 else []
        elif cells.dtype.kind in "mM" or _mostly(_HAS_DATE, cells) or (is_named and _mostly(_OTHER_STAMP, cells)):
            dates.append((cells.nunique(), is_named, -column))
        elif is_named and _mostly(_NUMBER, cells) and _counts_time(_numbers(cells)):
            counters.append(column)
    date, clock = [-max(found)[-1] if found else None for found in (dates, clocks)]
    if date is None:
        return counters[:1] if clock is None else [clock]
    days = sample.iloc[:, date].dropna()
    if days.astype(str).str.contains(r":|\dT\d").any():
        return [date]
    if clock is not None:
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
    if times.dtype.kind == "M":
        times = pd.DatetimeIndex(pd.to_datetime(times, utc=True)) - pd.Timestamp(0, unit="s", tz="UTC")
    return np.array(pd.TimedeltaIndex(times) / pd.Timedelta(seconds=1))


def _parsed(text: pd.Series, **options: Any) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _seconds(pd.to_datetime(text, utc=True, errors="coerce", **options))


def read_clock(cells: pd.Series, dayfirst: bool | None, date_format: str | None, label: Callable[[int], str]) -> Clock:
    """:param label: Names a row by its position."""
    if _mostly(_ELAPSED, cells):
        cells = pd.to_timedelta(cells, errors="coerce")
    if cells.dtype.kind in "mM":
        return Clock(_seconds(cells), cells.dtype.kind == "M")
    text = cells if cells.dtype.kind in "iuf" and not date_format else cells.astype(str).str.strip().where(cells.notna())
    if date_format:
        return Clock(_parsed(text, format=date_format), True)
    if cells.dtype.kind in "iuf" or _mostly(_NUMBER, cells):
        numbers = _numbers(cells)
        return Clock(numbers, bool((numbers > EPOCH_TIMES).mean() > 0.5), "")
    times = _parsed(text.where(text.str.match(r"\d{4}-|\d{8}T", na=False)), format="ISO8601")
    if len(rest := text[np.isnan(times)].dropna()) == 0:
        return Clock(times, True)
    is_of_day = _mostly(_CLOCK, text)
    # Reading any other notation is slow, and pandas has no hour 24. So it reads each day once, and the time of day is added.
    before, hours, minutes, seconds, half, after = (part for _, part in rest.str.extract(_PARTS).items())
    codes, days = pd.factorize((before + " 00:00 " + after).fillna(before).str.strip())
    days = pd.Series(days)
    has_no_year = days.str.match(_NO_YEAR)
    year, n_days = (2000, 366) if days[has_no_year].str.match(r"0?2\D29|29\D0?2|Feb +29").any() else (2001, 365)
    stamps = days.str.replace(_NO_YEAR, rf"\1\2\3\g<2>{year}", regex=True).str.replace(_ZONE, "", regex=True)
    # A lone word or number, such as "May" or "now", is no time.
    stamps = stamps.where(days.str.contains(r"\d\W|\W\d")).mask(days == "00:00", "1970-01-01" if is_of_day else None)
    in_hours = np.where(half.isna(), _numbers(hours), _numbers(hours) % 12 + 12 * half.isin(["p", "P"]))
    within = np.nansum([3600 * in_hours, 60 * _numbers(minutes), _numbers(seconds.str.replace(":", "."))], 0)
    # This is how EnergyPlus writes its dates, with the month first.
    dayfirst = False if dayfirst is None and before.str.fullmatch(r"\d\d/\d\d  ").all() else dayfirst
    firsts = rest.iloc[np.unique(codes, return_index=True)[1]]
    midnights = _midnights(
        stamps, dayfirst, lambda code: f"row {label(firsts.index[code])} has the date {firsts.iloc[code]!r}"
    )
    times[rest.index] = (midnights - 3600 * days.str.contains(_SUMMER).to_numpy(bool))[codes] + within
    if not (cycle := DAY if is_of_day else n_days * DAY * (has_no_year[codes].mean() > 0.5)):
        return Clock(times, True)
    if np.nanmax(in_hours, initial=0) <= 24:
        times[np.isfinite(times)] = np.unwrap(times[np.isfinite(times)], period=cycle)
    return Clock(times, False)


def _midnights(stamps: pd.Series, dayfirst: bool | None, quote: Callable[[Any], str]) -> np.ndarray:
    first, mark, second = (column for _, column in stamps.str.extract(_DAY_AND_MONTH).items())
    needs = {True: _numbers(first) > 12, False: _numbers(second) > 12}
    if dayfirst is None and (needs[True].any() or needs[False].any() or (mark == ".").any()):
        dayfirst = not needs[False].any()
    # Within one day, both readings give the same steps.
    if (
        dayfirst is None
        and (differs := np.abs(_numbers(first) - _numbers(second)) > 0).any()
        and (first + mark + second).nunique() > 1
    ):
        raise ValueError(f"{quote(differs.argmax())}, which may begin with the day or the month. Give dayfirst=True or False")
    if dayfirst is not None and needs[not dayfirst].any():
        part = "day" if dayfirst else "month"
        raise ValueError(f"{quote(needs[not dayfirst].argmax())}, but the dates are read with the {part} first (dayfirst)")
    # Told that the day comes first, pandas would put it before the month even after a leading year.
    return np.where(first.isna(), _parsed(stamps, format="mixed"), _parsed(stamps, format="mixed", dayfirst=bool(dayfirst)))
