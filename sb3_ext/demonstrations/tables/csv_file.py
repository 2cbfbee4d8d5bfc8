"""Hands a CSV file to pandas, once it is sure that no value would be shifted, lost or misread."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import multimode
from typing import Any, NamedTuple, TextIO

import numpy as np
import pandas as pd

from sb3_ext.demonstrations.tables.cells import FLAG_WORDS, NUMBER_LIKE
from sb3_ext.demonstrations.tables.names import plain, positions

# The header and the notation are judged from this many characters.
HEAD_SIZE, MAX_TITLE_LINES = 1_000_000, 100
# Each piece has a cost for every column, so a wide file's pieces keep some height.
CELLS_AT_ONCE, LEAST_ROWS_AT_ONCE = 500_000, 1000
_MARKED = {mark: re.compile(rf"[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?") for mark in ".,"}
_STAMP = re.compile(r"\d\d[-/:]\d")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class Notation(NamedTuple):
    """The arguments of ``pandas.read_csv`` that a user may give."""

    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str | None = None


def _holds_number(cell: str) -> bool:
    return bool(NUMBER_LIKE.fullmatch(cell)) or cell.strip().lower() in FLAG_WORDS


def _is_remark(cell: str) -> bool:
    return not re.search(r"\d", cell) and cell.lower() not in FLAG_WORDS


def _is_units(row: list[str], used: set[int]) -> bool:
    """A row with a timestamp is a sample, however bad its other cells are."""
    has_number = any(_holds_number(cell) and cell[0] not in "[(" for column, cell in enumerate(row) if column in used)
    return not has_number and not any(map(_STAMP.search, row))


def _find_header(head: list[str], names: Sequence[Any], separators: str) -> tuple[list[str], str, int]:
    """The first line that holds the most of ``names``, the separator that gives that, and the line's number."""
    wanted = set(map(plain, names))
    options = (
        (next(csv.reader([line.removeprefix("# ")], delimiter=sep, skipinitialspace=True), []), sep, number)
        for number, line in enumerate(head[:MAX_TITLE_LINES], 1)
        for sep in separators
    )
    best = max(options, key=lambda option: len(wanted.intersection(map(plain, option[0]))), default=None)
    if best is None or wanted.isdisjoint(map(plain, best[0])):
        raise ValueError(
            f"no line near its top names any of the columns {', '.join(map(str, names[:10]))}. It begins with "
            f"{''.join(head[:5]).strip()[:100]!r}. Give sep, if that is none of , ; | and tab"
        )
    return best


class CsvFile:
    """What the head of a file shows of its layout, and then its rows."""

    def __init__(self, path: Path, names: Sequence[Any], numeric: Sequence[Any], notation: Notation) -> None:
        self.path, self.encoding, self.thousands = path, notation.encoding or "utf-8-sig", notation.thousands
        with path.open(encoding=self.encoding) as file:
            head = [*islice(file, 3), *file.readlines(HEAD_SIZE)]
        self.header, self.sep, self.n_above = _find_header(head, names, notation.sep or ",;\t|")
        used = set(positions(numeric, self.header).values())
        rows = list(self._rows(head[self.n_above :]))
        if len(rows) > 1 and _is_units(rows[0], used):
            self.n_above, rows = self.n_above + 1, rows[1:]
        lengths = multimode(len(row) for row in rows if any(row))
        self.usual_length = len(self.header) if len(self.header) in lengths or not lengths else lengths[0]
        padded = [(row + [""] * len(self.header))[: len(self.header)] for row in rows if any(row)]
        self.sample = pd.DataFrame(padded, columns=range(len(self.header)), dtype=object)
        columns = [set(map(str.strip, cells)) for cells in self.sample.to_numpy().T]
        self.decimal = notation.decimal or {",": ".", ".": ","}.get(self.thousands or "") or self._decimal_mark(columns, used)
        # Known in advance, a historian's texts do not make pandas fall back to its slow reading of strings.
        self.texts = {column: [cell for cell in columns[column] if _is_remark(cell)] for column in used}
        # Notes at the end of a row may be left out. Numbers may not, since any of the cells could be the lost one.
        is_numeric = [2 * sum(map(_holds_number, cells)) >= len(cells) for cells in self.sample.to_numpy()[:100].T]
        self.needed_length = 1 + max([*used, *np.flatnonzero(is_numeric)])

    def _rows(self, lines: Any) -> Any:
        return csv.reader(lines, delimiter=self.sep, skipinitialspace=True)

    def _decimal_mark(self, columns: list[set[str]], used: set[int]) -> str:
        marked = {mark: [list(filter(pattern.fullmatch, cells)) for cells in columns] for mark, pattern in _MARKED.items()}
        is_read = {mark: any(cells[column] for column in used) for mark, cells in marked.items()}
        mark, other = ".," if is_read["."] or not any(marked[","]) or (self.sep == "," and not is_read[","]) else ",."
        is_sure = not all(_GROUPED.fullmatch(cell) for column in used for cell in marked[mark][column])
        for column in used:
            if (cells := marked[mark][column]) and all(map(_GROUPED.fullmatch, cells)):
                has_hundreds = self.sep != "," and any(re.fullmatch(r"[+-]?\d{3}", cell) for cell in columns[column])
                if not is_sure and (has_hundreds or any(marked[other]) or (mark == "," and self.sep != ";")):
                    raise ValueError(
                        f"the {mark!r} in {min(cells)!r}, in column {self.header[column]!r}, may mark decimals or thousands. "
                        f"Give decimal={mark!r} or thousands={mark!r}"
                    )
        return mark

    def _body(self) -> TextIO:
        file = self.path.open(encoding=self.encoding)
        for _ in range(self.n_above):
            file.readline()
        return file

    def _lengths(self) -> Iterator[int]:
        """Of each row, and negative if it is empty. pandas would pad a short row, and read on to the end of an open quote."""
        width, last_line = len(self.header), 0
        with self._body() as file:
            rows = self._rows(file)
            for number, row in enumerate(rows, self.n_above + 1):
                last_line += 1
                if rows.line_num > last_line:
                    last_line = rows.line_num
                    if any(self._holds_rows(column, cell) for column, cell in enumerate(row)):
                        raise ValueError(f"row {number} has a stray quote, which takes in the rows below it. Remove it")
                if (len(row) != self.usual_length or any(row[width:])) and any(row) and not self._is_aligned(row):
                    raise ValueError(
                        f"row {number} has {len(row)} values, and the header has {width} names. If sep={self.sep!r} also "
                        "stands inside numbers or notes, put those in quotes"
                    )
                yield len(row) if any(row) else -len(row)

    def _holds_rows(self, column: int, cell: str) -> bool:
        """Whether a cell of several lines starts with the rest of one row, and ends with the start of another."""
        counts = [line.count(self.sep) for line in cell.split("\n")]
        return len(counts) > 1 and counts[0] + column + 1 >= self.needed_length and max(counts[1:]) >= column

    def _is_aligned(self, row: list[str]) -> bool:
        """Whether a row of an unusual length only has more or fewer of the notes and empty cells at the end."""
        if len(row) < self.usual_length:
            return len(row) >= self.needed_length and row[-1] != ""
        surplus = row[min(self.usual_length, self.needed_length) :]
        return not any(row[len(self.header) :]) and not any(map(_holds_number, surplus))

    def pieces(self, numeric: Sequence[int], others: Sequence[int], max_rows: int) -> Iterator[pd.DataFrame]:
        """Columns by their positions, and rows by their numbers in a spreadsheet. ``others`` stay text."""
        lengths = np.fromiter(islice(self._lengths(), max_rows + 1), int)
        if len(lengths) > max_rows:
            raise ValueError(f"it has more than {max_rows:,} rows, which is the limit")
        if not (lengths > 0).any():
            return
        # An empty line is only spacing, but a row of empty cells may stand for a sample that is missing.
        n_missing = np.cumsum(-lengths >= (2 if len(self.header) > 1 else 0))[lengths > 0]
        self.jumps = np.diff(n_missing, prepend=n_missing[0]) > 0
        width = max(np.abs(lengths).max(), len(self.header))
        options: dict[str, Any] = dict(sep=self.sep, decimal=self.decimal, thousands=self.thousands, skipinitialspace=True)
        options |= dict(header=None, names=range(width), index_col=False, skip_blank_lines=False, low_memory=False)
        options |= dict(dtype=dict.fromkeys(others, str), chunksize=max(CELLS_AT_ONCE // width, LEAST_ROWS_AT_ONCE))
        blanks = {column: ["", *self.texts.get(column, [])] for column in range(width)}
        options |= dict(keep_default_na=False, na_values=blanks)
        with self._body() as file:
            for piece in pd.read_csv(file, **options):
                piece = piece.loc[lengths[piece.index] > 0, sorted({*numeric, *others})]
                yield piece.set_axis(piece.index + self.n_above + 1)
