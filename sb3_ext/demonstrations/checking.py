"""Turns the flat layout, as people really save it, into demonstrations that fit an environment."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext.common.spaces import Batch, length, parts, require_within, take
from sb3_ext.demonstrations.data import Demonstrations
from sb3_ext.demonstrations.names import Fields
from sb3_ext.demonstrations.readings import find_bad_readings, rounding_errors
from sb3_ext.demonstrations.splitting import count, places, without_steps

# Some environments overstep their own bounds now and then. More than this is other data, or normalised data.
MAX_SHARE_OUT_OF_BOUNDS = 0.1
# Single precision may blur a large value's changes by this share without a word. Beyond 1, it wipes them out.
MAX_ROUNDING, LARGE = 0.1, 1e4
MAX_NAMES = 12
_FLAG, _NUMBER = spaces.Discrete(2), spaces.Box(-np.inf, np.inf, ())


def checked(
    fields: Fields, observation_space: spaces.Space, action_space: spaces.Space, exact_actions: bool = False
) -> Demonstrations:
    observations = _observations(fields, observation_space)
    wanted = {"actions": action_space, "rewards": _NUMBER, "terminations": _FLAG, "truncations": _FLAG}
    wanted["missing_finals"] = _FLAG
    steps = {name: _conformed(name, fields[name], space) for name, space in wanted.items() if fields.get(name) is not None}
    first, n_steps = next(((name, len(array)) for name, array in steps.items()), ("observations", length(observations)))
    for name, array in steps.items():
        if len(array) != n_steps:
            raise ValueError(f"{name} has shape {array.shape}, but {first} has shape {steps[first].shape}")

    terminations, truncations = (steps.get(name, np.zeros(n_steps)).astype(bool) for name in ("terminations", "truncations"))
    truncations[-1] = True
    observations, finals = _split_finals(observations, np.flatnonzero(terminations | truncations) + 1, first)
    env_id = str(fields["env_id"]) if fields.get("env_id") else None
    missing = steps["missing_finals"].astype(bool) if "missing_finals" in steps else None
    flags = terminations, truncations & ~terminations
    data = Demonstrations(observations, steps.get("actions"), *flags, steps.get("rewards"), finals, env_id, missing)
    data = _without_bad_readings(data, observation_space, action_space)
    if data.actions is None or not isinstance(action_space, spaces.Box):
        return data
    if exact_actions or _are_in_other_units(data.actions, action_space):
        require_within("actions", data.actions, action_space)
    return replace(data, actions=data.actions.clip(action_space.low, action_space.high))


def _without_bad_readings(data: Demonstrations, observation_space: spaces.Space, action_space: spaces.Space) -> Demonstrations:
    """The same data if it has none. Otherwise it is split at them, and its ``summary`` says where."""
    is_final = np.zeros(len(data), bool)
    if data.final_observations is not None:
        is_final = np.insert(is_final, data.ends, True)
    # A final observation counts as part of the step that led to it.
    step_of, lines, fields = np.cumsum(~is_final) - 1, [], data.fields()

    def flagged(name: str, space: spaces.Space, steps: np.ndarray, is_judged: Any = True, **options: bool) -> np.ndarray:
        if name not in fields:
            return np.zeros(len(steps), bool)
        is_bad = find_bad_readings(fields[name], space, **options)
        if (rows := is_bad.any(1) & is_judged).any():
            column = is_bad[rows.argmax()].argmax()
            example = f"{np.ravel(fields[name][rows.argmax()])[column]:g} in column {column}"
            if rows.mean() > 0.5:
                raise ValueError(f"most of {name} are no readings, such as {example}")
            lines.append(f"Split at bad {name}, such as {example}: {places('step', np.unique(steps[rows]))}.")
        return rows

    seen = [flagged(f"observations.{key}".removesuffix("."), part, step_of) for key, part in parts(observation_space).items()]
    is_unseen, steps = np.logical_or.reduce(seen), np.arange(len(data))
    # A rare action or reward that is far from the others may well be meant, and a penalty for failing may look like a code.
    is_unusable = flagged("actions", action_space, steps, with_spikes=False)
    is_unusable |= flagged("rewards", _NUMBER, steps, ~data.terminations, with_spikes=False)
    if not lines:
        return data
    missing = np.isin(steps, step_of[is_unseen & is_final]) | (False if data.missing_finals is None else data.missing_finals)
    kept = Demonstrations(**without_steps(vars(data) | {"missing_finals": missing}, is_unseen[~is_final], is_unusable))
    return replace(kept, summary="\n  ".join([f"kept {len(kept):,} of {count(len(data), 'step')}.", *lines]))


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
            more = f" and {len(fields) - MAX_NAMES} more" if len(fields) > MAX_NAMES else ""
            raise ValueError(f"it has no {name}, only {', '.join(map(str, list(fields)[:MAX_NAMES])) or 'nothing'}{more}")
        observations[key] = _conformed(name, fields[name], part_space)
        if isinstance(part_space, spaces.Box):
            _refuse_out_of_bounds(name, observations[key], part_space)
            _guard_small_changes(name, np.asarray(fields[name]), part_space)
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


def _guard_small_changes(name: str, given: np.ndarray, space: spaces.Box) -> None:
    if given.dtype.itemsize <= 4 or space.dtype.kind != "f":
        return
    rows = given.reshape(len(given), -1)
    columns = np.flatnonzero(np.abs(rows[len(rows) // 2]) >= LARGE)
    if len(columns) == 0 or (errors := rounding_errors(rows[:, columns])).max() <= MAX_ROUNDING:
        return
    column = columns[errors.argmax()]
    problem = (
        f"column {column} of {name} is near {rows[len(rows) // 2, column]:.7g}, where float32 is too coarse for its changes. "
        "Subtract a fixed offset from it, in the data and in the environment"
    )
    if errors.max() > 1 and space.dtype.itemsize <= 4:
        raise ValueError(problem)
    warnings.warn(f"In the demonstrations, {problem}: networks compute in float32.", stacklevel=5)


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
