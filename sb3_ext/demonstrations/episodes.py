"""Lays episodes end to end that are stored apart, or side by side with padding."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext.common.spaces import parts
from sb3_ext.demonstrations.names import Fields, is_per_step, observation_names, renamed

_FLAGS = ("terminations", "truncations", "dones", "is_last")


def holds_a_set(arrays: Mapping[str, Any]) -> bool:
    """Whether a dict in a list is a set of demonstrations by itself, and not just one episode."""
    if isinstance(arrays, np.lib.npyio.NpzFile) or "indices" in arrays or "env_id" in arrays:
        return True
    fields = renamed(arrays)
    has_inner_end = any(np.any(np.ravel(fields.get(name, 0))[:-1] == 1) for name in _FLAGS)
    return has_inner_end or "episode_lengths" in fields or "episode_ends" in fields


def from_episodes(episodes: Sequence[Mapping[str, Any]]) -> Fields:
    """A list with a dict of arrays for each episode."""
    each = [renamed(episode) for episode in episodes]
    names = dict.fromkeys(name for episode in each for name in episode if episode[name] is not None)
    return _joined({name: [episode.get(name) for episode in each] for name in names})


def _sizes(value: Any) -> list[int] | None:
    """The length of each episode, if the value has an entry with a length for each."""
    if not isinstance(value, np.ndarray | list | tuple):
        return None
    try:
        return [len(episode) for episode in value]
    except TypeError:
        return None


def _joined(fields: Fields) -> Fields:
    counted = next((name for name in ("actions", *observation_names(fields)) if fields.get(name) is not None), None)
    lengths, joined = _sizes(fields.get(counted or "")), {}
    for name, value in fields.items():
        if value is not None and is_per_step(name):
            try:
                joined[name] = np.concatenate(list(value))
            except (TypeError, ValueError) as error:
                raise ValueError(f"{name} must have an array for each episode, as observations does ({error})") from error
        elif _sizes(value) == lengths is not None and all(isinstance(episode, np.ndarray) for episode in value):
            joined[name] = np.concatenate([episode.ravel() for episode in value])
    # Lengths that differ by other amounts could add up to the right total, with steps in the wrong episodes.
    for name in filter(is_per_step, joined):
        if len(set(np.subtract(_sizes(fields[name]) or 0, lengths or 0).ravel())) > 1:
            raise ValueError(f"{name} and {counted} do not differ in length by the same amount in every episode")
    return joined | {"episode_lengths": lengths, "env_id": fields.get("env_id")}


def laid_end_to_end(fields: Fields, space: spaces.Space) -> Fields:
    """If the arrays have an axis of episodes, or are lists with an array for each."""
    key, part = next(iter(parts(space).items()))
    seen: Any = fields.get(f"observations.{key}".removesuffix("."))
    shape = part.shape or ()
    try:
        first = np.shape(seen[0])
    except (TypeError, IndexError, ValueError):
        return fields
    if len(first) != len(shape) + 1 or first[1:] != shape or max(_sizes(seen) or [1]) == 1:
        return fields
    sizes = _sizes(fields["actions"] if fields.get("actions") is not None else seen) or []
    lengths = fields.get("episode_lengths")
    if lengths is None and isinstance(seen, np.ndarray) and len(sizes) == len(seen):
        lengths = _unpadded_lengths(fields, seen, sizes[0], isinstance(part, spaces.Box))
    if lengths is not None and not np.array_equal(lengths := np.ravel(lengths).astype(int), sizes):
        if len(lengths) != len(sizes) or (lengths > sizes).any():
            raise ValueError(
                f"episode_lengths does not fit the {len(sizes)} episodes of at most {max(sizes, default=0)} steps"
            )
        fields = fields | {
            name: [rows[: len(rows) - size + n] for rows, size, n in zip(value, sizes, lengths, strict=True) if n > 0]
            for name, value in fields.items()
            if len(_sizes(value) or ()) == len(sizes)
        }
    return _joined(fields)


def _unpadded_lengths(fields: Fields, seen: np.ndarray, n_steps: int, is_box: bool) -> np.ndarray | None:
    """Of episodes that stand side by side in one array."""
    size = (len(seen), n_steps)
    is_flagged = np.zeros(size, bool)
    for name in _FLAGS:
        if fields.get(name) is not None and np.size(fields[name]) == is_flagged.size:
            is_flagged |= np.reshape(fields[name], size) == 1
    if np.size(fields.get("mask", 0)) == is_flagged.size > 1:
        mask = np.reshape(fields["mask"], size) != 0
        # A mask that hides more than the ends of the rows, or a flagged step, is judged in the flat layout.
        is_tail = (mask[:, 1:] <= mask[:, :-1]).all() and not (is_flagged & ~mask)[:, 1:][mask[:, :-1]].any()
        return mask.sum(1) if is_tail else None
    if seen.dtype.kind not in "biuf":
        return None
    rows = seen.reshape(*seen.shape[:2], -1)[:, -n_steps:]
    _refuse_steps_first(fields, rows, is_flagged)
    is_nan = np.isnan(rows).all(2)
    is_blank = is_nan | ~rows.any(2)
    if fields.get("actions") is not None and np.asarray(fields["actions"]).dtype.kind in "biuf":
        is_blank &= is_nan | ~np.reshape(fields["actions"], (*size, -1)).any(2)
    n_blank, n_repeated = (np.cumprod(flags[:, ::-1], 1).sum(1) for flags in (is_blank, (rows == rows[:, -1:]).all(2)))
    # After an episode's flagged end, rows that are blank or never change are padding.
    n_idle = np.maximum(n_blank, np.where(n_repeated > 1, n_repeated, 0))
    is_end = is_flagged & (np.arange(n_steps) >= n_steps - 1 - n_idle[:, None])
    lengths = np.where(is_end.any(1), is_end.argmax(1) + 1, n_steps - n_blank * is_nan[:, -1])
    if is_box and (is_unclear := ~is_end.any(1) & ~is_nan[:, -1] & (n_blank > 0) & (n_blank < n_steps)).any():
        raise ValueError(f"episode {is_unclear.argmax()} ends in rows of zeros, which may be padding. Add episode_lengths")
    return lengths


def _refuse_steps_first(fields: Fields, rows: np.ndarray, is_flagged: np.ndarray) -> None:
    """A vectorised environment gives (steps, environments, ...), which has the same shape as (episodes, steps, ...)."""
    if observation_names(fields, "next_") or len(rows) < 2 or rows.shape[1] < 2 or is_flagged[:, -1].all():
        return
    if len(rows) > rows.shape[1] or is_flagged[:, :-1].any():
        some = np.nan_to_num(rows[:200, :200, :100].astype(float))
        down, across = (np.abs(np.diff(some, axis=axis)).mean((0, 1)) for axis in (0, 1))
        if (down < 0.75 * across).sum() > (across > 0).sum() / 2:
            raise ValueError(
                "observations change less along their first axis than along their second, as (steps, environments, ...) "
                "does. Swap those two axes in every array or, if the first does count episodes, add episode_lengths"
            )
