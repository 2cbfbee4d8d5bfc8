"""Reads logs that have a row for each step and named columns: CSV, Parquet or a DataFrame."""

import csv
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sb3_ext.common.arguments import refuse_unknown
from sb3_ext.common.extras import import_extra

MAX_BYTES, MAX_ROWS = 1024**3, 10_000_000
# The header is looked for in this many characters, and the decimal mark is judged from them.
HEAD_SIZE = 1_000_000
MAX_TITLE_LINES = 100
CELLS_AT_ONCE = 2_000_000
_FLAGS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")

Columns = str | Sequence[str]


class Layout(NamedTuple):
    """How a CSV file is written. ``header_line`` counts from 1."""

    separator: str
    header_line: int
    header: list[str]


def _plain(name: object) -> str:
    return str(name).strip().casefold()


def _position(name: str, header: Sequence[object]) -> int:
    """A name in another letter case will do, unless that leaves a choice."""
    for matches in (
        [i for i, c in enumerate(header) if c == name],
        [i for i, c in enumerate(header) if _plain(c) == _plain(name)],
    ):
        if len(matches) > 1:
            raise ValueError(f"it has {len(matches)} columns named {name!r}")
        if matches:
            return matches[0]
    refuse_unknown([name], (str(column).strip() for column in header), "its header")
    raise AssertionError


def _find_layout(head: str, names: Sequence[str]) -> Layout:
    """The header is the first line that holds the most of ``names``, under whichever separator gives that."""
    wanted = set(map(_plain, names))
    lines = enumerate(islice(io.StringIO(head), MAX_TITLE_LINES), 1)
    options = [
        Layout(mark, number, next(csv.reader([line], delimiter=mark, skipinitialspace=True), []))
        for number, line in lines
        for mark in ",;\t|"
    ]
    best = max(options, key=lambda option: len(wanted & set(map(_plain, option.header))), default=None)
    if best is None or not wanted & set(map(_plain, best.header)):
        first_line = head.lstrip().partition("\n")[0][:200]
        raise ValueError(f"no line near its top names any of the columns {', '.join(names)}. It begins with {first_line!r}")
    return best


def _decimal_mark(head: str, layout: Layout, positions: Sequence[int]) -> str:
    rows = csv.reader(islice(io.StringIO(head), layout.header_line, None), delimiter=layout.separator, skipinitialspace=True)
    cells = {row[position].strip() for row in rows for position in positions if position < len(row)}
    with_comma = sorted(cell for cell in cells if _DECIMAL_COMMA.fullmatch(cell))
    if not with_comma:
        return "."
    # Where commas are decimal marks, spreadsheets separate with semicolons.
    may_be_thousands = layout.separator != ";" and all(map(_THOUSANDS.fullmatch, with_comma))
    if may_be_thousands or any("." in cell for cell in cells):
        raise ValueError(f"the comma in {with_comma[0]!r} may mark decimals or thousands. Save it with one mark, for decimals")
    return ","


def _csv_chunks(path: Path, names: Sequence[str], numeric: Sequence[str]) -> Iterator[pd.DataFrame]:
    with path.open(encoding="utf-8-sig") as file:
        head = file.read(HEAD_SIZE)
        layout = _find_layout(head, names)
        positions = {name: _position(name, layout.header) for name in names}
        decimal = _decimal_mark(head, layout, [positions[name] for name in numeric])
        file.seek(0)
        for _ in range(layout.header_line):
            file.readline()
        # One column more than the header has, which shows a row that is too long.
        width = len(layout.header)
        options: dict[str, Any] = dict(header=None, names=range(width + 1), index_col=False, skip_blank_lines=False)
        options |= dict(skipinitialspace=True, low_memory=False, chunksize=max(CELLS_AT_ONCE // width, 1))
        labels = {positions[name]: str for name in set(names) - set(numeric)}
        for chunk in pd.read_csv(file, sep=layout.separator, decimal=decimal, dtype=labels, **options):
            chunk.index += layout.header_line + 1
            if (too_long := chunk[width].notna()).any():
                raise ValueError(
                    f"row {too_long.idxmax()} has more values than the header has names, perhaps from decimal commas"
                )
            chunk = chunk.dropna(how="all")
            columns = {name: chunk[position] for name, position in positions.items()}
            if decimal == ",":
                texts = [name for name in numeric if not pd.api.types.is_numeric_dtype(columns[name])]
                columns |= {name: columns[name].replace(",", ".", regex=True) for name in texts}
            yield pd.DataFrame(columns)


def _chunks(source: Any, names: Sequence[str], numeric: Sequence[str]) -> Iterator[pd.DataFrame]:
    """The named columns, piece by piece, with each row's number or label as the index."""
    if not isinstance(source, pd.DataFrame):
        if not isinstance(source, str | os.PathLike):
            raise ValueError(f"give the path of a CSV or Parquet file, or a DataFrame, not a {type(source).__name__}")
        path = Path(source).expanduser()
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it holds {path.stat().st_size / 1024**3:.1f} GiB, and the limit is {MAX_BYTES / 1024**3:g}")
        if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
            raise ValueError("a workbook cannot be read. Save its sheet as CSV")
        if path.suffix.lower() not in (".parquet", ".pq"):
            yield from _csv_chunks(path, names, numeric)
            return
        with import_extra("pyarrow.parquet", "parquet").ParquetFile(path) as file:
            _refuse_length(file.metadata.num_rows)
            stored = file.schema_arrow.names
        source = pd.read_parquet(path, columns=sorted({stored[_position(name, stored)] for name in names}))
    _refuse_length(len(source))
    source = source.dropna(how="all")
    yield pd.DataFrame({name: source.iloc[:, _position(name, list(source.columns))].array for name in names}, source.index)


def _refuse_length(n_rows: int) -> None:
    if n_rows > MAX_ROWS:
        raise ValueError(f"it has more than {MAX_ROWS:,} rows, which is the limit")


def _refuse_cells(column: pd.Series, bad: Any, problem: str) -> None:
    if bad.any():
        row = np.argmax(bad)
        found = "has no value" if pd.isna(column.iloc[row]) else f"holds '{column.iloc[row]}', which is not {problem}"
        raise ValueError(f"row {column.index[row]}, column {column.name!r}, {found}")


def _numbers(column: pd.Series, is_flag: bool) -> np.ndarray:
    values = column
    if not pd.api.types.is_numeric_dtype(column):
        values = pd.to_numeric(column.astype(str).str.strip().str.lower().replace(_FLAGS), errors="coerce")
    with np.errstate(over="ignore"):
        numbers = values.to_numpy(np.float32, na_value=np.nan)
    if is_flag:
        _refuse_cells(column, ~np.isin(numbers, (0, 1)), "0, 1, true or false")
    _refuse_cells(column, ~np.isfinite(numbers), "a finite number")
    return numbers


def _episode_ends(labels: pd.Series) -> np.ndarray:
    _refuse_cells(labels, labels.isna(), "a label")
    codes = pd.factorize(labels)[0]
    _refuse_cells(labels, np.diff(codes, prepend=0) < 0, "new: each episode's rows must stand together, in the order of time")
    return np.diff(codes, append=-1) != 0


def _listed(columns: Columns | None) -> list[str]:
    return [] if columns is None else [columns] if isinstance(columns, str) else list(columns)


def read_table(
    source: Any,
    observations: Columns | Mapping[str, Columns],
    actions: Columns | None,
    reward: str | None,
    episode: str | None,
    terminated: str | None,
    truncated: str | None,
) -> dict[str, Any]:
    """The fields of ``Demonstrations``."""
    groups = {
        key: _listed(part) for key, part in (observations if isinstance(observations, Mapping) else {"": observations}).items()
    }
    if not groups or not all(groups.values()):
        raise ValueError("observations must name at least one column")
    flags = _listed(terminated) + _listed(truncated)
    numeric = list(
        dict.fromkeys([*(name for part in groups.values() for name in part), *_listed(actions), *_listed(reward), *flags])
    )
    pieces: dict[str, list[np.ndarray]] = {name: [] for name in numeric}
    labels, n_rows = [], 0
    try:
        for chunk in _chunks(source, list(dict.fromkeys(numeric + _listed(episode))), numeric):
            _refuse_length(n_rows := n_rows + len(chunk))
            for name in numeric:
                pieces[name].append(_numbers(chunk[name], name in flags))
            labels += [chunk[name].copy() for name in _listed(episode)]
    except UnicodeError as error:
        raise ValueError(f"it is not UTF-8 text. Save it as 'CSV UTF-8' ({error})") from error
    except pd.errors.ParserError as error:
        raise ValueError(
            f"a row has more values than the header has names, perhaps from decimal commas, or an open quote. "
            f"Counted from below the header: {error}"
        ) from error
    except csv.Error as error:
        raise ValueError(f"it is not a CSV file ({error})") from error
    if n_rows == 0:
        raise ValueError("it has no rows")

    def stacked(names: list[str]) -> np.ndarray:
        return np.stack([np.concatenate(pieces[name]) for name in names], axis=1)

    terminations, truncations = (
        np.zeros(n_rows, bool) if name is None else stacked([name])[:, 0] > 0 for name in (terminated, truncated)
    )
    if labels:
        truncations |= _episode_ends(pd.concat(labels))
    truncations[-1] = True
    seen = {key: stacked(names) for key, names in groups.items()}
    return {
        "observations": seen if isinstance(observations, Mapping) else seen[""],
        "actions": stacked(_listed(actions)) if _listed(actions) else None,
        "rewards": None if reward is None else stacked([reward])[:, 0],
        "terminations": terminations,
        "truncations": truncations & ~terminations,
    }
