"""Hands a CSV file to pandas, once it is sure that no value would be shifted, lost or misread."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from statistics import multimode
from typing import Any, NamedTuple, TextIO

import numpy as np
import pandas as pd

from sb3_ext.demonstrations.tables.cells import FLAG_WORDS, NUMBER_LIKE
from sb3_ext.demonstrations.tables.names import plain

# The header and the notation are judged from this many characters.
HEAD_SIZE, MAX_TITLE_LINES = 1_000_000, 100
_MARKED = {mark: re.compile(rf"[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?") for mark in ".,"}
_STAMP = re.compile(r"\d\d[-/:]\d")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class Notation(NamedTuple):
    """The arguments of ``pandas.read_csv`` that a user may give."""

    sep: str | None
    decimal: str | None
    thousands: str | None
    encoding: str | None
    skiprows: int


def _holds_number(cell: str) -> bool:
    return bool(NUMBER_LIKE.fullmatch(cell)) or cell.strip().lower() in FLAG_WORDS


def _find_header(head: list[str], names: set[str], separators: str) -> tuple[int, str, list[str]]:
    """The number, separator and cells of the line that holds the most of ``names``. A title above it may list them too."""
    lines = [
        (number, sep, next(csv.reader([line.removeprefix("# ")], delimiter=sep, skipinitialspace=True), []))
        for number, line in enumerate(head[:MAX_TITLE_LINES], 1)
        for sep in separators
    ]
    scores = [len(names.intersection(map(plain, cells))) for *_, cells in lines]
    best = [line for line, score in zip(lines, scores, strict=True) if score == max(scores) > 0]
    if not best or sum(any(map(_holds_number, cells)) for *_, cells in best) > 2:
        # The names are wrong, or stand in the rows. The widest line's header shows which.
        if max((len(cells) for *_, cells in lines), default=0) > 1:
            return max(lines, key=lambda line: len(line[2]))
        raise ValueError(
            f"no line near its top names any of the columns. It begins with {''.join(head[:5]).strip()[:100]!r}. "
            "Give sep, if that is none of , ; | and tab"
        )
    below = (line for line in lines if line[0] > best[0][0] and line[1] == best[0][1])
    data = next((number for number, _, cells in below if sum(map(_holds_number, cells)) >= max(scores)), np.inf)
    return max((line for line in best if line[0] < data), key=lambda line: line[0])


def _decimal_mark(columns: list[set[str]], header: list[str], used: list[int], sep: str) -> str:
    marked = {mark: [list(filter(pattern.fullmatch, cells)) for cells in columns] for mark, pattern in _MARKED.items()}
    read = {mark: [cell for column in used for cell in cells[column]] for mark, cells in marked.items()}
    mark, other = ".," if read["."] or not any(marked[","]) or (sep == "," and not read[","]) else ",."
    for column in used if all(map(_GROUPED.fullmatch, read[mark])) else ():
        has_hundreds = sep != "," and any(re.fullmatch(r"[+-]?\d{3}", cell) for cell in columns[column])
        if (cells := marked[mark][column]) and (has_hundreds or any(marked[other]) or (mark == "," and sep != ";")):
            raise ValueError(
                f"the {mark!r} in {min(cells)!r}, in column {header[column]!r}, may mark decimals or thousands. "
                f"Give decimal={mark!r} or thousands={mark!r}"
            )
    return mark


def _lengths(file: TextIO, sep: str, n_above: int, width: int, usual: int, needed: int) -> Iterator[int]:
    """Of each row. pandas would pad a short one, and read on to the end of an open quote.

    :param needed: The cells up to the last number. A row may differ from the ``usual`` length only by the notes after those.
    """
    rows, last_line = csv.reader(file, delimiter=sep, skipinitialspace=True), 0
    for number, row in enumerate(rows, n_above + 1):
        if rows.line_num > last_line + 1 and any("\n" in cell and cell.count(sep) >= max(needed - 1, 1) for cell in row):
            raise ValueError(f"row {number} has a stray quote, which takes in the rows below it. Remove it")
        is_short = len(row) < usual and (len(row) < needed or not row[-1])
        is_long = any(row[width:]) or (len(row) > usual and any(map(_holds_number, row[min(usual, needed) :])))
        if (is_short or is_long) and any(row):
            raise ValueError(
                f"row {number} has {len(row)} values, and the header has {width} names. If {sep=} also stands inside numbers "
                "or notes, put those in quotes. If the first column holds row names, give it a heading"
            )
        last_line = rows.line_num
        yield len(row)


def _below(file: TextIO, n_lines: int) -> TextIO:
    """pandas would read the quotes in the lines that it skips."""
    file.seek(0)
    for _ in range(n_lines):
        file.readline()
    return file


def read_csv(path: Path, numeric: Sequence[Any], texts: Sequence[Any], notation: Notation, max_rows: int) -> pd.DataFrame:
    """With its rows numbered as in a spreadsheet, and its decimal mark among its ``attrs``. It has at most ``max_rows``."""
    numbers, words = set(map(plain, numeric)), set(map(plain, texts))
    with path.open(encoding=notation.encoding or "utf-8-sig") as file:
        head = [*("" for _ in islice(file, notation.skiprows)), *islice(file, 3), *file.readlines(HEAD_SIZE)]
        n_above, sep, header = _find_header(head[notation.skiprows :], numbers | words, notation.sep or ",;\t|")
        n_above += notation.skiprows
        rows = list(csv.reader(head[n_above:], delimiter=sep, skipinitialspace=True))
        # R puts row names in quotes, and may give them no heading.
        if rows and head[n_above].startswith('"') and all(len(row) == len(header) + 1 and row[-1] for row in rows[:3] if row):
            header = ["", *header]
        used = [column for column, name in enumerate(header) if plain(name) in numbers]
        # A first row with no number and no timestamp holds units.
        if len(rows) > 1 and not any(
            _STAMP.search(cell) or (column in used and _holds_number(cell) and cell[0] not in "[(")
            for column, cell in enumerate(rows[0])
        ):
            n_above, rows = n_above + 1, rows[1:]
        rows = list(filter(any, rows))
        columns = [cells[1:] for cells in zip_longest(header, *rows, fillvalue="")][: len(header)]
        decimal = notation.decimal or {",": ".", ".": ","}.get(notation.thousands or "")
        decimal = decimal or _decimal_mark([set(map(str.strip, cells)) for cells in columns], header, used, sep)
        is_numeric = [2 * sum(map(_holds_number, cells[:100])) >= len(cells[:100]) for cells in columns]
        usual = min(multimode(map(len, rows)), key=lambda length: abs(length - len(header)), default=len(header))
        needed = 1 + max([0, *used, *np.flatnonzero(is_numeric)])
        lengths = np.fromiter(islice(_lengths(_below(file, n_above), sep, n_above, len(header), usual, needed), max_rows), int)
        options: dict[str, Any] = dict(sep=sep, decimal=decimal, skipinitialspace=True, keep_default_na=False, na_values=[""])
        options |= dict(
            names=range(lengths.max(initial=len(header))), index_col=False, skip_blank_lines=False, low_memory=False
        )
        labels = {column: str for column, name in enumerate(header) if plain(name) in words - numbers}
        frame = pd.read_csv(_below(file, n_above), dtype=labels, nrows=max_rows, **options)
    frame = frame.iloc[:, : len(header)].set_axis(header, axis=1)
    frame.index, frame.attrs = frame.index + n_above + 1, {"decimal": decimal}
    # An empty line is only spacing, but a row of empty cells may stand for a sample that is missing.
    is_kept = (lengths[: len(frame)] > 1) | frame.iloc[:, 0].notna() | (len(header) == 1)
    return frame if is_kept.all() else frame[is_kept]
