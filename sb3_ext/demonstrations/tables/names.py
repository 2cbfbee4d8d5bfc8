"""Matches the names that a user gives to a table's columns."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sb3_ext.common.arguments import refuse_unknown

Columns = str | Sequence[str]


def listed(columns: Any) -> list[Any]:
    if isinstance(columns, set | frozenset):
        raise ValueError(f"the order of the columns matters, and the set {columns} has none. Give a list")
    return [] if columns is None or columns is False else [columns] if np.isscalar(columns) else list(columns)


def plain(name: object) -> str:
    """Without what spreadsheets and NumPy put around a name."""
    return str(name).lstrip("\ufeff# ").strip().casefold()


def positions(names: Iterable[Any], header: Sequence[Any]) -> dict[Any, int]:
    """A name in another letter case will do, unless that leaves a choice."""
    alike: dict[str, list[int]] = {}
    for position, column in enumerate(header):
        alike.setdefault(plain(column), []).append(position)
    found = {}
    for name in names:
        if not (matches := alike.get(plain(name), [])):
            refuse_unknown([name], (str(column).strip() for column in header), "its header")
        found[name], *others = [position for position in matches if header[position] == name] or matches
        if others:
            raise ValueError(f"it has {1 + len(others)} columns named {name!r}")
    return found
