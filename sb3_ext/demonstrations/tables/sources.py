"""Reads the named columns of one or more tables, of any kind."""

import csv
import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sb3_ext.common.extras import import_extra
from sb3_ext.demonstrations.splitting import count, places
from sb3_ext.demonstrations.tables.cells import to_numbers
from sb3_ext.demonstrations.tables.csv_file import Notation, read_csv
from sb3_ext.demonstrations.tables.names import listed, plain, positions
from sb3_ext.demonstrations.tables.timestamps import obvious_time_columns

MAX_BYTES, MAX_ROWS = 1024**3, 10_000_000
SAMPLE_ROWS, MAX_UNITS = 200, 20
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", *PARQUET_SUFFIXES)


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise ValueError(f"{name}: give its encoding, such as 'cp1252' or 'utf-16' ({error}).") from error
    except (csv.Error, pd.errors.ParserError) as error:
        raise ValueError(f"{name}: it has a quote that is never closed, or is not a CSV file ({error}).") from error
    except ValueError as error:
        raise ValueError(f"{name}: {str(error).strip().rstrip('.')}.") from error


class Rows:
    """The rows of all the tables, one after the other, and what has been done to them.

    ``numbers`` has a (rows, width) array for each name. ``frame`` has each row's "file" and "row", its "time" and "episode" if
    those are known, and "jump" if rows are missing before it. ``others`` are the columns that may tell several units apart.
    """

    def __init__(self, source: Any, names: list[Any], episode: Any, time: Any, notation: Notation) -> None:
        self.notes: list[str] = []
        self.losses: list[str] = []
        self.texts: dict[Any, str] = {}
        found, tables = self._expanded(source), []
        self.sources = [str(each) if isinstance(each, Path) else f"table {number}" for number, each in enumerate(found, 1)]
        self.title = f"{len(found)} tables" if len(found) > 1 else str(found[0]) if isinstance(found[0], Path) else "The table"
        room = MAX_ROWS
        for file, each in enumerate(found):
            with blaming(self.sources[file] if len(found) > 1 else self.title):
                table = _opened(each, names, [*listed(episode), *listed(time)], notation, room)
                if (room := room - len(table)) < 0:
                    raise ValueError(f"it brings the rows to more than {MAX_ROWS:,}, which is the limit")
                tables.append(self._columns(table, file, names, episode, time, notation))
                if ("time" in tables[-1][0]) != ("time" in tables[0][0]):
                    raise ValueError(f"only one of it and {self.sources[0]} has a column of times. Give time, or time=False")
        frames, others, numbers = zip(*tables, strict=True)
        self.frame, self.others = pd.concat(frames, ignore_index=True), pd.concat(others, ignore_index=True)
        with blaming(self.title):
            self.numbers = {name: np.concatenate([each.pop(name) for each in numbers]) for name in names}

    def _expanded(self, source: Any) -> list[Any]:
        """The DataFrames and files that a list, a folder or a pattern stands for."""
        if isinstance(source, pd.DataFrame):
            return [source]
        if not isinstance(source, str | os.PathLike):
            if not isinstance(source, list | tuple | Iterator) or not (items := list(source)):
                raise ValueError(f"Give a CSV or Parquet file, a folder, a DataFrame or a list of those, not {source!r:.80}.")
            return [table for item in items for table in self._expanded(item)]
        if not (path := Path(source).expanduser()).is_dir():
            return [Path(name) for name in sorted(glob.glob(str(path), recursive=True)) if not path.exists()] or [path]
        files = sorted(filter(os.path.isfile, glob.glob(os.path.join(glob.escape(str(path)), "**"), recursive=True)))
        others = [name for name in files if not name.lower().endswith(TABLE_SUFFIXES)]
        if len(others) == len(files):
            raise ValueError(f"The folder {path} holds no file that ends in {', '.join(TABLE_SUFFIXES)}. Give a pattern.")
        if others:
            self.losses.append(
                f"Left out {count(len(others), 'other file')}, which a pattern can name: {', '.join(others[:10])}."
            )
        return [Path(name) for name in files if name.lower().endswith(TABLE_SUFFIXES)]

    def _columns(self, table: pd.DataFrame, file: int, names: list[Any], episode: Any, time: Any, notation: Notation) -> Any:
        """One table's share of ``frame``, ``others`` and ``numbers``."""
        decimal = table.attrs.get("decimal") or notation.decimal or "."
        is_filled = table.notna().to_numpy().any(1)
        if not is_filled.any():
            raise ValueError("it has no rows")
        jumps = (_jumps(table) | np.append(False, ~is_filled[:-1]))[is_filled]
        table = _with_index(table if is_filled.all() else table[is_filled])
        header, sample = list(table.columns), table.iloc[:SAMPLE_ROWS]
        _refuse_long(table, names)
        where = positions([*names, *listed(episode), *listed(time)], header)
        clocks = obvious_time_columns(sample, set(where.values())) if time is None else [where[name] for name in listed(time)]
        numbers, headings = {}, set(map(plain, header)) - {""}
        for name in names:
            numbers[name], texts = to_numbers(table.iloc[:, where[name]].rename(name), decimal, notation.thousands)
            self.texts[name] = texts[0] if texts else self.texts.get(name, "")
            if swapped := [text for text in texts if plain(text) in headings and plain(text) != plain(name)]:
                raise ValueError(
                    f"row {table.index[np.argmax(table.iloc[:, where[name]] == swapped[0])]} is another header, with "
                    f"{swapped[0]!r} in place of {name!r}. Give skiprows to leave out what stands above it, or split the file"
                )
        frame = {"file": file, "row": table.index.to_flat_index(), "jump": jumps}
        if episode is not None:
            frame["episode"] = table.iloc[:, where[episode]].array
        if clocks:
            self.time_name = " and ".join(str(header[column]).strip() for column in clocks)
            first, *rest = (table.iloc[:, column].reset_index(drop=True) for column in clocks)
            frame["time"] = first.astype(str).str.cat([part.astype(str) for part in rest], " ") if rest else first
        taken = {*where.values(), *clocks}
        others = [column for column, (_, cells) in enumerate(sample.items()) if column not in taken and _may_be_units(cells)]
        return (
            pd.DataFrame(frame),
            pd.DataFrame({str(header[column]): table.iloc[:, column].array for column in others}),
            numbers,
        )

    def label(self, row: int) -> str:
        label = self.frame["row"][row]
        return f"{label} of {self.sources[self.frame['file'][row]]}" if len(self.sources) > 1 else str(label)

    def places(self, rows: np.ndarray) -> str:
        return places("row", np.sort(rows), self.label)

    def lose(self, verb: str, rows: np.ndarray, reason: str) -> None:
        if len(rows) > 0:
            self.losses.append(f"{verb} {count(len(rows), 'row')} {reason}: {self.places(rows)}.")


def _opened(source: Path | pd.DataFrame, numeric: Sequence[Any], texts: Sequence[Any], notation: Notation, room: int) -> Any:
    if isinstance(source, pd.DataFrame):
        return source
    if source.stat().st_size > MAX_BYTES:
        raise ValueError(f"it holds {source.stat().st_size / 1024**3:.1f} GiB, and the limit is {MAX_BYTES / 1024**3:g}")
    if source.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise ValueError("a workbook cannot be read. Save its sheet as CSV")
    if source.suffix.lower() not in PARQUET_SUFFIXES:
        return read_csv(source, numeric, texts, notation, room + 1)
    if import_extra("pyarrow.parquet", "parquet").read_metadata(source).num_rows > room:
        raise ValueError(f"it brings the rows to more than {MAX_ROWS:,}, which is the limit")
    return pd.read_parquet(source)


def _with_index(table: pd.DataFrame) -> pd.DataFrame:
    """The levels of its index count as columns, unless they only number the rows."""
    levels = map(table.index.get_level_values, range(table.index.nlevels))
    kept = [n for n, level in enumerate(levels) if (level.name or level.dtype.kind not in "iu") and level.name not in table]
    return table.reset_index(kept, allow_duplicates=True).set_axis(table.index) if kept else table


def _jumps(table: pd.DataFrame) -> np.ndarray:
    """Where row numbers skip some, as they do after a filter. A CSV file has them in a first column without a heading."""
    numbers = table.iloc[:, 0] if table.columns[0] in ("", "Unnamed: 0") else None if "decimal" in table.attrs else table.index
    if numbers is not None and numbers.dtype.kind in "iu" and len(changes := np.diff(numbers.to_numpy(np.int64))) > 0:
        step = pd.Series(changes).mode()[0]
        if step != 0 and ((changes == step).mean() > 0.5 or (abs(step) == 1 and (changes * step > 0).all())):
            return np.append(False, changes != step)
    return np.zeros(len(table), bool)


def _may_be_units(cells: pd.Series) -> bool:
    """More different numbers than ``MAX_UNITS`` are rather a counter, or the hour of the day."""
    most = {"i": MAX_UNITS, "u": MAX_UNITS, "O": SAMPLE_ROWS // 2}.get(cells.dtype.kind)
    return most is not None and 2 <= cells.astype(str).nunique() <= most


def _refuse_long(table: pd.DataFrame, names: Sequence[Any]) -> None:
    missing = set(map(plain, names)) - set(map(plain, table.columns))
    for tag, cells in table.items() if missing else ():
        if cells.dtype.kind == "O" and not missing.isdisjoint(map(plain, cells.astype(str).unique())):
            rest = table.drop(columns=tag)
            time = rest.columns[(obvious_time_columns(rest.iloc[:SAMPLE_ROWS], set()) or [0])[0]]
            value = max(rest.columns, key=lambda name: (name != time, "val" in plain(name), rest[name].dtype.kind == "f"))
            raise ValueError(
                f"it is a long table, with a row for each time and {tag!r}. Read it with pandas, and give "
                f"frame.pivot_table(index={time!r}, columns={tag!r}, values={value!r}, aggfunc='last')"
            )
