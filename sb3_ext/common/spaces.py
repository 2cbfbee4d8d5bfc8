"""Spaces, and batches of observations that may be arrays or dicts of arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

# An array, or a dict of arrays for a Dict space. The first axis is the batch.
Batch = Any


def parts(value: Any) -> dict[str, Any]:
    """The entries of a Dict space or observation. Anything else is one entry, named ""."""
    return dict(value) if isinstance(value, Mapping) else {"": value}


def map_parts(function: Callable[..., Any], first: Batch, *others: Batch) -> Batch:
    """Apply a function to arrays, or key by key to dicts of them."""
    if isinstance(first, Mapping):
        return {key: function(part, *(other[key] for other in others)) for key, part in first.items()}
    return function(first, *others)


def take(batch: Batch, index: Any) -> Batch:
    return map_parts(lambda part: part[index], batch)


def length(batch: Batch) -> int:
    return len(next(iter(parts(batch).values())))


def concatenate(batches: list[Batch]) -> Batch:
    return map_parts(lambda *pieces: np.concatenate(pieces), *batches)


def stack(items: list[Batch]) -> Batch:
    return map_parts(lambda *pieces: np.stack(pieces), *items)


def refuse_shifted(owner: object, *given: spaces.Space) -> None:
    """SB3's policies count categories from 0, whatever the space says."""
    for space in (part for whole in given for part in parts(whole).values()):
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and np.any(space.start != 0):
            raise ValueError(f"{type(owner).__name__} only supports discrete spaces that start at 0, got {space}.")
