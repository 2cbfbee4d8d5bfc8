"""Reads the named columns of one table, of any kind."""

import csv
import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sb3_ext.common.extras import import_extra
from sb3_ext.demonstrations.tables.cells import to_numbers
from sb3_ext.demonstrations.tables.csv_file import CsvFile, Notation
from sb3_ext.demonstrations.tables.names import listed, positions
from sb3_ext.demonstrations.tables.timestamps import obvious_time_columns

MAX_BYTES, MAX_ROWS = 1024**3, 10_000_000
SAMPLE_ROWS = 200
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", *PARQUET_SUFFIXES)


class Table(NamedTuple):
    """
    :param rows: What a user finds each row by: its number in a spreadsheet, or its label in a DataFrame.
    :param numbers: (rows, width) for each name. NaN stands for a cell with no number.
    :param texts: For a name, a text that was found in place of a number.
    :param jumps: (rows,): rows were empty or are missing before this one.
    """

    rows: pd.Index
    numbers: dict[Any, np.ndarray]
    texts: dict[Any, str]
    labels: pd.Series | None
    times: pd.Series | None
    jumps: np.ndarray


def _refuse_length(n_rows: int) -> None:
    if n_rows > MAX_ROWS:
        raise ValueError(f"it has more than {MAX_ROWS:,} rows, which is the limit")


class _Typed:
    """What ``CsvFile`` finds out about its text, for a table that has none."""

    decimal: str | None = None
    texts: Mapping[int, list[str]] = {}
    jumps: np.ndarray | bool = False


class _Frame(_Typed):
    """The levels of its index count as columns, unless they only number the rows."""

    def __init__(self, frame: pd.DataFrame) -> None:
        _refuse_length(len(frame))
        levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
        levels = [level for level in levels if level.dtype.kind not in "iu" or level.name is not None]
        levels = [level for level in levels if level.name not in frame.columns]
        self.header = [*("index" if level.name is None else level.name for level in levels), *frame.columns]
        columns = [*(level.array for level in levels), *(column.array for _, column in frame.items())]
        whole = pd.DataFrame(dict(enumerate(columns)), frame.index, copy=False)
        rows = np.flatnonzero(whole.notna().any(axis=1))
        self.frame = whole if len(rows) == len(whole) else whole.iloc[rows]
        self.jumps = _jumps(frame.index)[rows] | (np.diff(rows, prepend=rows[:1]) > 1)
        self.sample = self.frame.iloc[:SAMPLE_ROWS]

    def pieces(self, *_: Any) -> Iterator[pd.DataFrame]:
        yield self.frame


class _ParquetFile(_Typed):
    def __init__(self, path: Path) -> None:
        self.path, self.parquet = path, import_extra("pyarrow.parquet", "parquet")
        with self.parquet.ParquetFile(path) as file:
            _refuse_length(file.metadata.num_rows)
            self.header = file.schema_arrow.names
            first = next(file.iter_batches(SAMPLE_ROWS), file.schema_arrow.empty_table())
        self.sample = first.to_pandas(ignore_metadata=True)

    def pieces(self, numeric: Sequence[int], others: Sequence[int], _: int) -> Iterator[pd.DataFrame]:
        wanted = sorted({*numeric, *others})
        with self.parquet.ParquetFile(self.path) as file:
            table = file.read([self.header[column] for column in wanted])
        yield table.to_pandas(ignore_metadata=True).set_axis(wanted, axis=1)


def expanded(source: Any) -> list[Any]:
    """The DataFrames and files that a list, a folder or a pattern stands for."""
    if isinstance(source, pd.DataFrame):
        return [source]
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_dir():
            found = glob.glob(os.path.join(glob.escape(str(path)), "**"), recursive=True)
            found = [name for name in found if name.lower().endswith(TABLE_SUFFIXES) and os.path.isfile(name)]
            if not found:
                raise ValueError(f"The folder {path} holds no file that ends in {', '.join(TABLE_SUFFIXES)}.")
        else:
            found = [] if path.exists() else glob.glob(str(path), recursive=True)
        return [Path(name) for name in sorted(found)] or [path]
    if not isinstance(source, list | tuple | Iterator) or not (items := list(source)):
        raise ValueError(f"Give a CSV or Parquet file, a folder, a DataFrame or a list of those, not {source!r:.80}.")
    return [table for item in items for table in expanded(item)]


def _opened(source: Path | pd.DataFrame, names: Sequence[Any], numeric: Sequence[Any], notation: Notation) -> Any:
    if isinstance(source, pd.DataFrame):
        return _Frame(source)
    if source.stat().st_size > MAX_BYTES:
        raise ValueError(f"it holds {source.stat().st_size / 1024**3:.1f} GiB, and the limit is {MAX_BYTES / 1024**3:g}")
    if source.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise ValueError("a workbook cannot be read. Save its sheet as CSV")
    return _ParquetFile(source) if source.suffix.lower() in PARQUET_SUFFIXES else CsvFile(source, names, numeric, notation)


def read_columns(source: Path | pd.DataFrame, numeric: Sequence[Any], episode: Any, time: Any, notation: Notation) -> Table:
    """:param time: Names of columns, None to look for an obvious one, or False."""
    try:
        return _read(source, numeric, episode, time, notation)
    except UnicodeError as error:
        encoding = notation.encoding or "UTF-8"
        raise ValueError(f"it is not {encoding} text. Give its encoding, such as 'cp1252' or 'utf-16' ({error})") from error
    except (csv.Error, pd.errors.ParserError) as error:
        raise ValueError(f"it has a quote that is never closed, or is not a CSV file ({error})") from error


def _read(source: Path | pd.DataFrame, numeric: Sequence[Any], episode: Any, time: Any, notation: Notation) -> Table:
    time_names = [] if time is False else listed(time)
    names = [*numeric, *listed(episode), *time_names]
    table = _opened(source, names, numeric, notation)
    where = positions(names, table.header)
    clocks = [where[name] for name in time_names]
    if time is None:
        clocks = obvious_time_columns(table.header, table.sample, set(where.values()))
    others = [*clocks, *(where[name] for name in listed(episode))]
    marks = table.decimal or notation.decimal or ".", notation.thousands

    found: dict[Any, list[tuple[np.ndarray, np.ndarray]]] = {name: [] for name in numeric}
    kept, texts = [], {name: max(table.texts.get(where[name], []), default="") for name in numeric}
    for piece in table.pieces([where[name] for name in numeric], others, MAX_ROWS):
        for name in numeric:
            found[name].append(to_numbers(piece[where[name]].rename(name), *marks))
            if not texts[name] and piece[where[name]].dtype.kind == "O":
                texts[name] = next(map(str, piece[where[name]][np.isnan(found[name][-1][0][:, 0])].dropna()), "")
        kept.append(piece[sorted(set(others))].copy())
    if sum(map(len, kept)) == 0:
        raise ValueError("it has no rows")
    rest = pd.concat(kept)
    times = rest[clocks[0]] if clocks else None
    for column in clocks[1:]:
        times = times.astype(str) + " " + rest[column].astype(str)  # type: ignore[union-attr]
    return Table(
        rest.index,
        {name: _joined(found.pop(name)) for name in numeric},
        texts,
        None if episode is None else rest[where[episode]],
        None if times is None else times.rename(" and ".join(str(table.header[column]).strip() for column in clocks)),
        np.broadcast_to(table.jumps, len(rest)),
    )


def _joined(pieces: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """A word such as FALSE is a number only in a column of flags. Among measurements, it is a failed formula."""
    numbers, is_word = map(np.concatenate, zip(*pieces, strict=True))
    if is_word.any() and 2 * np.isin(numbers, (0, 1)).sum() <= np.isfinite(numbers).sum():
        numbers[is_word] = np.nan
    return numbers


def _jumps(index: pd.Index) -> np.ndarray:
    """Where row numbers that mostly count up or down skip some, as they do after a filter or ``dropna``."""
    if index.dtype.kind in "iu" and len(index) > 1:
        changes = np.diff(index.to_numpy(np.int64))
        for step in (1, -1):
            if (changes == step).mean() > 0.5:
                return np.append(False, changes != step)
    return np.zeros(len(index), bool)
