"""Brings the names and shapes under which people save episodes into the one flat layout."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ext.common.spaces import concatenate, map_parts, parts, take

Fields = dict[str, Any]

_NAMES = {
    "observations": ("obs", "observation", "states", "state"),
    "next_observations": ("next_obs", "next_observation", "next_states", "next_state"),
    "actions": ("acts", "action"),
    "rewards": ("rews", "reward"),
    "terminations": ("terminals", "terminated", "is_terminal"),
    "truncations": ("timeouts", "truncated", "time_outs"),
    # These do not say whether the task ended or the time ran out.
    "dones": ("done", "terminal", "is_last"),
    "episode_starts": ("episode_start", "is_first"),
    "episode_ids": ("episode", "episodes", "episode_id", "episode_index", "episode_number", "traj_id", "trajectory_id"),
    "episode_lengths": ("lengths", "ep_lengths"),
    "episode_ends": (),
}
CANONICAL = {other: name for name, others in _NAMES.items() for other in (name, *others)}
_MARKS = tuple(_NAMES)[4:]
_SOUNDS_LIKE_A_MARK = re.compile("done|term|trunc|time|end|start|first|last|epis|traj|reset|step|run|batch")


def _renamed(fields: Mapping[str, Any]) -> Fields:
    renamed: Fields = {}
    for given, value in fields.items():
        stem, dot, key = str(given).partition(".")
        # Ours wins over a synonym, which then counts as an array that is not understood.
        name = CANONICAL.get(stem, stem) + dot + key
        if name != given and (name in fields or name in renamed):
            name = str(given)
        if isinstance(value, Mapping) and name.endswith("observations"):
            renamed |= {f"{name}.{key}": part for key, part in value.items()}
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Mapping) and name.endswith("observations"):
            renamed |= {f"{name}.{key}": [step.get(key) for step in value] for key in value[0]}
        else:
            renamed[name] = value
    return renamed


def _is_per_step(name: str) -> bool:
    return name.partition(".")[0] in _NAMES and name not in ("episode_lengths", "episode_ends")


def _laid_end_to_end(fields: Fields, space: spaces.Space) -> Fields:
    """If the arrays have an axis of episodes, or are lists with an array for each."""
    key, part = next(iter(parts(space).items()))
    seen = fields.get(f"observations.{key}".removesuffix("."))
    shape = part.shape or ()
    try:
        first = np.shape(seen[0])  # type: ignore[index]
    except (TypeError, IndexError, ValueError):
        return fields
    if len(first) != len(shape) + 1 or first[1:] != shape or np.prod(first) == np.prod(shape):
        return fields
    counted = fields["actions"] if fields.get("actions") is not None else seen
    try:
        joined = {
            name: np.concatenate(list(value)) for name, value in fields.items() if _is_per_step(name) and value is not None
        }
        lengths = np.array([len(episode) for episode in counted])  # type: ignore[union-attr]
    except (TypeError, ValueError) as error:
        raise ValueError(f"observations has an axis of episodes, but not every other array has ({error})") from error
    if fields.get("episode_lengths") is not None and not np.array_equal(fields["episode_lengths"], lengths):
        raise ValueError("its episodes are padded to one length. Give a list of arrays, each cut to its episode_lengths")
    return fields | joined | {"episode_lengths": lengths}


def _flags(name: str, value: Any, n_steps: int) -> np.ndarray:
    array = np.asarray(value)
    if array.size != n_steps or array.dtype.kind not in "biuf" or not np.isin(array, (0, 1)).all():
        raise ValueError(f"{name} must hold a 0 or a 1 for each of the {n_steps} steps, but has shape {array.shape}")
    return array.ravel().astype(bool)


def _marked_ends(fields: Fields, n_steps: int) -> dict[str, np.ndarray]:
    """For each array that marks episodes without saying how they ended, the (steps,) flags of their last steps."""
    found = {}
    if fields.get("dones") is not None:
        found["dones"] = _flags("dones", fields["dones"], n_steps)
    if fields.get("episode_starts") is not None:
        found["episode_starts"] = np.append(_flags("episode_starts", fields["episode_starts"], n_steps)[1:], False)
    if fields.get("episode_ids") is not None:
        ids = np.ravel(fields["episode_ids"])
        if len(ids) != n_steps or len(np.unique(ids)) != 1 + (ids[1:] != ids[:-1]).sum():
            raise ValueError(f"episode_ids must name the episode of each of the {n_steps} steps, with its steps together")
        found["episode_ids"] = np.append(ids[1:] != ids[:-1], False)
    for name in {"episode_lengths", "episode_ends"} & {name for name in fields if fields[name] is not None}:
        ends = np.ravel(fields[name]).astype(int)
        ends = ends.cumsum() if name == "episode_lengths" else ends
        if len(ends) == 0 or ends[-1] != n_steps or (np.diff(ends, prepend=0) < 1).any():
            raise ValueError(f"{name} does not divide the {n_steps} steps into episodes")
        found[name] = np.isin(np.arange(1, n_steps + 1), ends)
    return found


def _refuse_unread_marks(fields: Fields, ends: np.ndarray, has_marks: bool) -> None:
    """An array that is not understood may hold flags, episode numbers or a step counter."""
    for name, value in fields.items():
        if (
            name.partition(".")[0] in _NAMES
            or not isinstance(value, np.ndarray | list | tuple)
            or len(np.atleast_1d(value)) != len(ends)
        ):
            continue
        array = np.asarray(value, dtype=object if isinstance(value[0], list | tuple | Mapping) else None)
        if array.size != len(ends) or array.dtype.kind not in "biuf" or (array != np.round(array)).any():
            continue
        array = array.ravel().astype(float)
        change = np.diff(array)
        if np.isin(array, (0, 1)).all():
            rare = array == (array.mean() < 0.5)
            readings = [rare[:-1], rare[1:]]
        elif (change >= 0).all():
            readings = [(change > 0) & (change == 0).any()]
        else:
            readings = [(change < 0) & (change > 0).mean().round().astype(bool)]
        if any(not (reading & ~ends[:-1]).any() for reading in readings):
            continue
        problem = f"it has an array {name}, which may mark episodes but is not understood"
        if not has_marks or _SOUNDS_LIKE_A_MARK.search(name.lower()):
            raise ValueError(f"{problem}. Name it terminations, truncations, dones or episode_ids, or leave it out")
        warnings.warn(f"In the demonstrations, {problem}. The ends of episodes are taken from the other arrays.", stacklevel=5)


def _breaks(fields: Fields, n_steps: int) -> np.ndarray:
    """Where a step's next observation is not the next step's observation."""
    breaks = np.zeros(n_steps, bool)
    for name in (name for name in fields if name.startswith("next_observations")):
        seen, following = np.asarray(fields[name.removeprefix("next_")]), np.asarray(fields[name])
        breaks[:-1] |= (seen[1:] != following[:-1]).reshape(n_steps - 1, -1).any(1)
    return breaks


def _with_final_observations(fields: Fields, ends: np.ndarray) -> Fields:
    after = np.flatnonzero(ends) + 1
    for name in [name for name in fields if name.startswith("next_observations")]:
        seen, following = np.asarray(fields[name.removeprefix("next_")]), np.asarray(fields.pop(name))
        fields[name.removeprefix("next_")] = np.insert(seen, after, following[after - 1], 0)
    return fields


def _rlds_finals(given: Mapping[str, Any], fields: Fields, ends: np.ndarray) -> Fields:
    """In RLDS, an episode's last row holds its final observation, with a blank for the action."""
    actions = np.asarray(fields.get("actions"))
    is_short = (np.diff(np.flatnonzero(ends), prepend=-1) < 2).any()
    if "is_last" not in given or actions.dtype.kind != "f" or is_short or np.nan_to_num(actions[ends]).any():
        return fields
    steps = {name: np.asarray(fields[name])[~ends] for name in ("actions", "rewards") if fields.get(name) is not None}
    return fields | steps | {name: np.roll(fields[name], -1)[~ends] for name in ("terminations", "truncations")}


def _count_steps(fields: Fields) -> int:
    names = ("actions", "rewards", *_MARKS[:5], *(name for name in fields if name.startswith("observations")))
    arrays = (fields[name] for name in names if name in fields)
    return next((len(array) for array in arrays if isinstance(array, list | tuple) or np.ndim(array) > 0), 0)


def flat_layout(given: Mapping[str, Any], space: spaces.Space, time_limit: int | None) -> Fields:
    """``given`` under this package's names, with ``terminations`` and ``truncations`` from whatever marks its episodes."""
    fields = _laid_end_to_end(_renamed(given), space)
    n_steps = _count_steps(fields)
    known = [name for name in ("terminations", "truncations") if fields.get(name) is not None]
    if n_steps == 0 or any(np.size(fields[name]) != n_steps or not np.isin(fields[name], (0, 1)).all() for name in known):
        # The checks that follow say what is wrong with it.
        return fields
    for name in [name for name in fields if name.startswith("next_observations")]:
        if fields[name] is None or np.shape(fields[name]) != np.shape(fields.get(name.removeprefix("next_"), ())):
            raise ValueError(f"{name} must have the shape of {name.removeprefix('next_')}")
    terminations, truncations = (
        _flags(name, fields[name], n_steps) if name in known else np.zeros(n_steps, bool)
        for name in ("terminations", "truncations")
    )
    marked = _marked_ends(fields, n_steps)
    if not marked and "truncations" not in known and (breaks := _breaks(fields, n_steps)).any():
        marked["next_observations"] = breaks
    ends = np.logical_or.reduce([terminations, truncations, *marked.values()])
    _refuse_unread_marks(fields, ends, bool(known or marked))
    if marked and "terminations" not in known:
        terminations = _assumed_terminations(marked, ends, truncations if known else None, time_limit)
    elif time_limit is not None and not known and not marked and n_steps > time_limit:
        ends = np.arange(1, n_steps + 1) % time_limit == 0
        warnings.warn(f"The demonstrations mark no episodes, so each is assumed to last {time_limit} steps.", stacklevel=4)
    ends[-1] = True
    fields |= {"terminations": terminations, "truncations": ends & ~terminations}
    return _rlds_finals(given, _with_final_observations(fields, ends), ends)


def _assumed_terminations(
    marked: dict[str, np.ndarray], ends: np.ndarray, truncations: np.ndarray | None, time_limit: int | None
) -> np.ndarray:
    if truncations is not None:
        return ends & ~truncations
    last_steps = np.flatnonzero(ends)
    is_short = np.diff(last_steps, prepend=-1) < (time_limit or (np.inf if "dones" in marked else 0))
    # A recording may simply have stopped.
    is_short &= (last_steps < len(ends) - 1) | marked.get("dones", np.zeros_like(ends))[-1]
    basis = f"those under the time limit of {time_limit} steps" if time_limit else "the environment has no time limit"
    warnings.warn(
        f"The demonstrations mark episodes by {' and '.join(marked)}, which does not tell a termination from a time-out. "
        f"{is_short.sum()} of them are assumed to have terminated ({basis}). To say otherwise, add terminations.",
        stacklevel=5,
    )
    return np.isin(np.arange(len(ends)), last_steps[is_short])


def from_episodes(episodes: Sequence[Mapping[str, Any]]) -> Fields:
    """A list with a dict of arrays for each episode."""
    renamed = [_renamed(episode) for episode in episodes]
    return {name: [episode.get(name) for episode in renamed] for name in renamed[0] if _is_per_step(name)}


def from_replay_buffer(buffer: ReplayBuffer) -> Fields:
    """Each environment's steps, oldest first, with the actions back in the environment's units."""
    rows = (
        np.arange(buffer.pos + (buffer.optimize_memory_usage and buffer.full) - buffer.size(), buffer.pos) % buffer.buffer_size
    )
    if len(rows) == 0:
        raise ValueError("the replay buffer is empty")

    def flat(stored: Any, rows: np.ndarray = rows) -> Any:
        return concatenate([take(stored, (rows, env)) for env in range(buffer.n_envs)])

    space, observations = buffer.action_space, flat(buffer.observations)
    actions = flat(buffer.actions).reshape(-1, *(space.shape or ()))
    if isinstance(space, spaces.Box):
        actions = space.low + (actions + 1) / 2 * (space.high - space.low)
    dones, timeouts = flat(buffer.dones) > 0, flat(buffer.timeouts) > 0
    cut = np.arange(len(dones)) % len(rows) == len(rows) - 1
    fields = {
        "actions": actions,
        "rewards": flat(buffer.rewards),
        "terminations": dones & ~timeouts,
        "truncations": timeouts | cut,
    }
    # With optimize_memory_usage, the next episode's first observation has overwritten each final one.
    following = {} if buffer.optimize_memory_usage else {"next_observations": flat(buffer.next_observations)}
    return fields | {"observations": map_parts(np.asarray, observations)} | following
