"""Turns a column's cells into numbers. A cell that holds none becomes NaN."""

import re

import numpy as np
import pandas as pd

FLAG_WORDS = {"true": 1.0, "yes": 1.0, "on": 1.0, "false": 0.0, "no": 0.0, "off": 0.0}
# Digits among marks alone are a number in another notation. To drop such cells would drop all the large or negative values.
NUMBER_LIKE = re.compile(r"[^\w<>]*\d(?:[\W\d_]|[eE][+-]?\d)*")


def to_numbers(column: pd.Series, decimal: str = ".", thousands: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """(rows, width) numbers, and (rows,) flags of those that were words such as "true"."""
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)[:, None], np.full(len(column), column.dtype.kind == "b")
    if column.dtype.kind in "mM":
        raise ValueError(f"column {column.name!r} holds times, not numbers")
    if (is_filled := column.notna().to_numpy()).any() and np.ndim(column.iloc[is_filled.argmax()]) > 0:
        return _vectors(column, is_filled), np.zeros(len(column), bool)
    text = column.astype(str).str.replace("\N{MINUS SIGN}", "-", regex=False)
    if thousands:
        text = text.str.replace(thousands, "", regex=False)
    if decimal != ".":
        text = text.str.replace(".", "'", regex=False).str.replace(decimal, ".", regex=False)
    numbers = pd.to_numeric(text, errors="coerce").to_numpy(float, copy=True, na_value=np.nan)
    others = np.flatnonzero(np.isnan(numbers) & is_filled)
    words = text.iloc[others].str.strip().str.lower()
    if odd := {word for word in words.unique() if NUMBER_LIKE.fullmatch(word)}:
        row = others[words.isin(odd).argmax()]
        raise ValueError(
            f"row {column.index[row]}, column {column.name!r}, holds {str(column.iloc[row])[:50]!r}, which is no number with "
            f"decimal={decimal!r} and thousands={thousands!r}. Give those two as the file has them, or save plain numbers"
        )
    numbers[others] = words.map(FLAG_WORDS).to_numpy(float, na_value=np.nan)
    is_word = np.zeros(len(column), bool)
    is_word[others] = ~np.isnan(numbers[others])
    return numbers[:, None], is_word


def _vectors(column: pd.Series, is_filled: np.ndarray) -> np.ndarray:
    cells = column[is_filled]
    sizes = np.array([np.size(cell) for cell in cells])
    if (differs := sizes != sizes[0]).any():
        row = differs.argmax()
        raise ValueError(f"row {cells.index[row]}, column {column.name!r}, holds {sizes[row]} numbers, not {sizes[0]}")
    numbers = np.full((len(column), sizes[0]), np.nan)
    try:
        numbers[is_filled] = np.array(cells.tolist(), float).reshape(len(cells), -1)
    except (TypeError, ValueError) as error:
        raise ValueError(f"column {column.name!r} must hold numbers, or flat lists of them ({error})") from error
    return numbers
