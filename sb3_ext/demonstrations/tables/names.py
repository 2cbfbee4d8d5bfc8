"""Matches the names that a user gives to a table's columns."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sb3_ext.common.arguments import refuse_unknown

Columns = str | Sequence[str]


def listed(columns: Any) -> list[Any]:
    if isinstance(columns, set | frozenset):
        raise ValueError(f"the order of the columns matters, and the set {columns} has none. Give a list")
    return [] if columns is None else [columns] if np.isscalar(columns) else list(columns)


def plain(name: object) -> str:
    """Without what spreadsheets and NumPy put around a name."""
    return str(name).lstrip("\ufeff# ").strip().casefold()


def positions(names: Iterable[Any], header: Sequence[Any]) -> dict[Any, int]:
    """A name in another letter case will do, unless that leaves a choice."""
    exact: dict[Any, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for position, column in enumerate(header):
        exact.setdefault(column, []).append(position)
        loose.setdefault(plain(column), []).append(position)
    found = {}
    for name in names:
        if not (matches := exact.get(name) or loose.get(plain(name), [])):
            refuse_unknown([name], (str(column).strip() for column in header), "its header")
        if len(matches) > 1:
            raise ValueError(f"it has {len(matches)} columns named {name!r}")
        found[name] = matches[0]
    return found
