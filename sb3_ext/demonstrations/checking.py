"""Turns the flat layout, as people really save it, into demonstrations that fit an environment."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext.common.spaces import Batch, length, parts, require_within, take
from sb3_ext.demonstrations.data import Demonstrations
from sb3_ext.demonstrations.formats import Fields

# Some environments overstep their own bounds now and then. More than this is other data, or normalised data.
MAX_SHARE_OUT_OF_BOUNDS = 0.1
_FLAG, _NUMBER = spaces.Discrete(2), spaces.Box(-np.inf, np.inf, ())


def checked(
    fields: Fields, observation_space: spaces.Space, action_space: spaces.Space, exact_actions: bool = False
) -> Demonstrations:
    observations = _observations(fields, observation_space)
    wanted = {"actions": action_space, "rewards": _NUMBER, "terminations": _FLAG, "truncations": _FLAG}
    steps = {name: _conformed(name, fields[name], space) for name, space in wanted.items() if fields.get(name) is not None}
    first, n_steps = next(((name, len(array)) for name, array in steps.items()), ("observations", length(observations)))
    for name, array in steps.items():
        if len(array) != n_steps:
            raise ValueError(f"{name} has shape {array.shape}, but {first} has shape {steps[first].shape}")

    terminations, truncations = (steps.get(name, np.zeros(n_steps)).astype(bool) for name in ("terminations", "truncations"))
    truncations[-1] = True
    observations, finals = _split_finals(observations, np.flatnonzero(terminations | truncations) + 1, first)
    actions = steps.get("actions")
    if actions is not None and isinstance(action_space, spaces.Box):
        if exact_actions or _are_in_other_units(actions, action_space):
            require_within("actions", actions, action_space)
        actions = actions.clip(action_space.low, action_space.high)
    env_id = str(fields["env_id"]) if fields.get("env_id") else None
    return Demonstrations(
        observations, actions, terminations, truncations & ~terminations, steps.get("rewards"), finals, env_id
    )


def _are_in_other_units(actions: np.ndarray, space: spaces.Box) -> bool:
    """An unclipped policy oversteps its bounds too, but not always on one side, nor mostly by half the range."""
    below, above, half = space.low - actions, actions - space.high, (space.high - space.low) / 2
    one_sided = (below > 0).all(0) | (above > 0).all(0)
    return bool((one_sided | ((np.maximum(below, above) > half).mean(0) > 0.5)).any())


def _observations(fields: Fields, space: spaces.Space) -> Batch:
    if isinstance(given := fields.get("observations"), Mapping):
        fields = {f"observations.{key}": part for key, part in given.items()}
    observations = {}
    for key, part_space in parts(space).items():
        name = f"observations.{key}".removesuffix(".")
        if fields.get(name) is None:
            raise ValueError(f"it has no {name}, only {', '.join(map(str, fields)) or 'nothing'}")
        observations[key] = _conformed(name, fields[name], part_space)
        if isinstance(part_space, spaces.Box):
            _refuse_out_of_bounds(name, observations[key], part_space)
    if len({len(part) for part in observations.values()}) > 1:
        raise ValueError(f"the observations' entries differ in length: { {key: p.shape for key, p in observations.items()} }")
    return observations if isinstance(space, spaces.Dict) else observations[""]


def _conformed(name: str, value: Any, space: spaces.Space) -> np.ndarray:
    """(steps, *space.shape), in the space's own type."""
    assert space.shape is not None and space.dtype is not None
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different shapes. Lay the episodes end to end ({error})") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, not {array.dtype}")
    if array.ndim == 0 or len(array) == 0:
        raise ValueError(f"{name} is empty")
    shape = (len(array), *space.shape)
    if array.shape != shape and not math.prod(space.shape) == math.prod(array.shape[1:]) == 1:
        raise ValueError(f"{name} has shape {array.shape}, but this environment needs {shape}")
    array = array.reshape(shape)
    with np.errstate(all="ignore"):
        converted = array.astype(space.dtype, copy=False)
    _refuse_rows(name, array, ~np.isfinite(converted if converted.dtype.kind == "f" else array), "a finite number")
    if converted.dtype.kind != "f":
        _refuse_rows(name, array, converted != array, f"a whole number of type {space.dtype}")
    if not isinstance(space, spaces.Box):
        counts = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", getattr(space, "n", None))
        index = converted - getattr(space, "start", 0)
        _refuse_rows(name, array, (index < 0) | (index >= counts), f"in {space}")
    return converted


def _refuse_rows(name: str, array: np.ndarray, bad: np.ndarray, wanted: str) -> None:
    if bad.any():
        where = np.unravel_index(bad.argmax(), bad.shape)
        raise ValueError(f"{name} has {array[where]} at step {where[0]}, which is not {wanted}")


def _refuse_out_of_bounds(name: str, array: np.ndarray, space: spaces.Box) -> None:
    slack = np.float32(1e-3)
    share = ((array < space.low - slack) | (array > space.high + slack)).reshape(len(array), -1).any(1).mean()
    if share > MAX_SHARE_OUT_OF_BOUNDS:
        raise ValueError(f"{share:.0%} of {name} lie outside {space}, so they are normalised or from another environment")


def _split_finals(observations: Batch, ends: np.ndarray, counted_from: str) -> tuple[Batch, Batch | None]:
    n_steps, n_seen = int(ends[-1]), length(observations)
    if n_seen == n_steps:
        return observations, None
    if n_seen != n_steps + len(ends):
        shape = next(iter(parts(observations).values())).shape
        raise ValueError(
            f"observations has shape {shape}, but {n_steps} {counted_from} in {len(ends)} episodes need "
            f"{(n_steps, *shape[1:])}, or {(n_steps + len(ends), *shape[1:])} with the final observations"
        )
    is_final = np.zeros(n_seen, bool)
    is_final[ends + np.arange(len(ends))] = True
    return take(observations, ~is_final), take(observations, is_final)
