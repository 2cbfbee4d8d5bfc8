"""Cuts steps out of episodes, so that what stood on either side of them is never joined."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_ext.common.spaces import Batch, length, map_parts, parts, take

MAX_PLACES = 8


def breaks(observations: Batch, next_observations: Batch) -> np.ndarray:
    """(steps,) flags of the steps whose next observation is not the next step's observation."""
    flags = np.zeros(length(observations), bool)
    for key, seen in parts(observations).items():
        following = parts(next_observations)[key]
        if seen.dtype != following.dtype:
            seen, following = seen.astype(np.float32), following.astype(np.float32)
        flags[:-1] |= (seen[1:] != following[:-1]).any(tuple(range(1, seen.ndim)))
    return flags


def without_steps(fields: dict[str, Any], is_unseen: np.ndarray, is_unusable: np.ndarray) -> dict[str, Any]:
    """The fields of ``Demonstrations``, less some steps. An episode times out before each hole, and another starts after it.

    :param is_unseen: (steps,): the observation is bad, so the step before has no outcome either.
    :param is_unusable: (steps,): something else of the step is bad.
    """
    keep, ends = ~(is_unseen | is_unusable), fields["terminations"] | fields["truncations"]
    if not keep.any():
        raise ValueError("every step has a bad value")
    is_last = keep & (ends | ~np.append(keep[1:], False))
    last = np.flatnonzero(is_last)
    is_known = ~ends[last] & ~np.append(is_unseen, True)[last + 1]
    finals = take(fields["observations"], last + is_known)
    if fields.get("final_observations") is not None:
        is_given = ends[last] if fields.get("missing_finals") is None else (ends & ~fields["missing_finals"])[last]
        for key, part in parts(finals).items():
            part[is_given] = parts(fields["final_observations"])[key][np.cumsum(ends)[last[is_given]] - 1]
        is_known |= is_given
    missing = np.zeros(len(keep), bool)
    missing[last[~is_known]] = True
    steps = {name: fields.get(name) for name in ("observations", "actions", "rewards", "terminations")}
    steps |= {"truncations": is_last & ~fields["terminations"], "missing_finals": None}
    if is_known.any() and not is_known.all():
        steps["missing_finals"] = missing
    kept = {name: map_parts(lambda part: part if part is None else part[keep], value) for name, value in steps.items()}
    return fields | kept | {"final_observations": finals if is_known.any() else None}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def places(noun: str, rows: np.ndarray, label: Callable[[int], str] = str) -> str:
    """Such as "rows 3, 10 to 14, and 2 other places", for sorted positions."""
    firsts, lasts = rows[np.diff(rows, prepend=-2) > 1], rows[np.diff(rows, append=np.iinfo(int).max) > 1]
    spans = zip(firsts[:MAX_PLACES], lasts, strict=False)
    named = ", ".join(label(first) if first == last else f"{label(first)} to {label(last)}" for first, last in spans)
    more = f", and {count(len(firsts) - MAX_PLACES, 'other place')}" if len(firsts) > MAX_PLACES else ""
    return f"{noun}{'' if len(rows) == 1 else 's'} {named}{more}"
