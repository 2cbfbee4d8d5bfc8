"""Turns a column's cells into numbers. A cell that holds none becomes NaN."""

import re

import numpy as np
import pandas as pd

FLAG_WORDS = {"true": 1.0, "yes": 1.0, "on": 1.0, "false": 0.0, "no": 0.0, "off": 0.0}
# Digits among marks alone are a number in another notation. To drop such cells would drop all the large or negative values.
NUMBER_LIKE = re.compile(r"[^\w<>]*\d(?:[\W\d_]|[eE][+-]?\d)*")


def to_numbers(column: pd.Series, decimal: str, thousands: str | None) -> tuple[np.ndarray, list[str]]:
    """(rows, width) numbers, and the texts that stood in place of some."""
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)[:, None], []
    if column.dtype.kind in "mM":
        raise ValueError(f"column {column.name!r} holds times, not numbers")
    if (is_filled := column.notna().to_numpy()).any() and np.ndim(column.iloc[is_filled.argmax()]) > 0:
        return _vectors(column, is_filled), []
    codes, cells = pd.factorize(column)
    text = pd.Series(cells.astype(str)).str.replace("\N{MINUS SIGN}", "-", regex=False)
    if thousands:
        text = text.str.replace(thousands, "", regex=False)
    if decimal != ".":
        text = text.str.replace(".", "'", regex=False).str.replace(decimal, ".", regex=False)
    numbers = pd.to_numeric(text, errors="coerce").astype(float)
    words = text[numbers.isna()].str.strip().str.lower()
    if odd := [code for code, word in words.items() if NUMBER_LIKE.fullmatch(word)]:
        raise ValueError(
            f"row {column.index[np.argmax(codes == odd[0])]}, column {column.name!r}, holds {str(cells[odd[0]])[:50]!r}, "
            f"which is no number with {decimal=} and {thousands=}. Give those two as the file has them, or save plain numbers"
        )
    # A word such as FALSE is a number only in a column of flags. Among measurements, it is a failed formula.
    flags = np.append(numbers.fillna(words.map(FLAG_WORDS)), np.nan)[codes]
    is_flags = 2 * np.isin(flags, (0, 1)).sum() > np.isfinite(flags).sum()
    texts = [str(cells[code]) for code, word in words.items() if not (is_flags and word in FLAG_WORDS)]
    return (flags if is_flags else np.append(numbers, np.nan)[codes])[:, None], texts


def _vectors(column: pd.Series, is_filled: np.ndarray) -> np.ndarray:
    sizes = (cells := column[is_filled]).map(np.size).to_numpy()
    if (row := np.argmax(sizes != sizes[0])) > 0:
        raise ValueError(f"row {cells.index[row]}, column {column.name!r}, holds {sizes[row]} numbers, not {sizes[0]}")
    numbers = np.full((len(column), sizes[0]), np.nan)
    try:
        numbers[is_filled] = np.array(cells.tolist(), float).reshape(len(cells), -1)
    except (TypeError, ValueError) as error:
        raise ValueError(f"column {column.name!r} must hold numbers, or flat lists of them ({error})") from error
    return numbers
