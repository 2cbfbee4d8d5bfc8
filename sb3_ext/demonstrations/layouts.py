"""Brings the ways in which people mark episodes into the one flat layout."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext.demonstrations.episodes import laid_end_to_end
from sb3_ext.demonstrations.names import NAMES, Fields, is_per_step, observation_names, renamed
from sb3_ext.demonstrations.splitting import breaks


def _flags(name: str, value: Any, n_steps: int) -> np.ndarray:
    array = np.asarray(value)
    if array.size != n_steps or array.dtype.kind not in "biuf" or not np.isin(array, (0, 1)).all():
        raise ValueError(f"{name} must hold a 0 or a 1 for each of the {n_steps} steps, but has shape {array.shape}")
    return array.ravel().astype(bool)


def _marked_ends(fields: Fields, n_steps: int) -> dict[str, np.ndarray]:
    """For each array that marks episodes without saying how they ended, the (steps,) flags of their last steps."""
    given = {name for name in fields if fields[name] is not None}
    found: dict[str, np.ndarray] = {
        name: _flags(name, fields[name], n_steps) for name in ("dones", "is_last") if name in given
    }
    for name in sorted({"episode_starts", "is_first"} & given):
        found[name] = np.append(_flags(name, fields[name], n_steps)[1:], False)
    if "episode_ids" in given:
        ids = np.ravel(fields["episode_ids"])
        if len(ids) != n_steps or len(np.unique(ids)) != 1 + (ids[1:] != ids[:-1]).sum():
            raise ValueError(f"episode_ids must name the episode of each of the {n_steps} steps, with its steps together")
        found["episode_ids"] = np.append(ids[1:] != ids[:-1], False)
    for name in sorted({"episode_lengths", "episode_ends"} & given):
        ends = np.ravel(fields[name]).astype(int)
        ends = ends.cumsum() if name == "episode_lengths" else ends
        if len(ends) == 0 or ends[-1] != n_steps or (np.diff(ends, prepend=0) < 1).any():
            raise ValueError(f"{name} does not divide the {n_steps} steps into episodes")
        found[name] = np.isin(np.arange(1, n_steps + 1), ends)
    return found


def _refuse_unknown_arrays(fields: Fields, ends: np.ndarray) -> None:
    """Whole numbers or labels for each step may mark episodes, unless they hold still or count on within the known ones."""
    is_inner = ~(ends | np.roll(ends, 1) | np.roll(ends, -1))[:-1]
    unknown = []
    for name, value in fields.items():
        is_list = isinstance(value, list | tuple) and len(value) > 0 and np.isscalar(value[0])
        if name.partition(".")[0] in NAMES or not (is_list or isinstance(value, np.ndarray)) or np.size(value) != len(ends):
            continue
        array = np.ravel(value)
        if array.dtype.kind in "SU":
            array = np.cumsum(np.append(False, array[1:] != array[:-1]))
        is_whole = array.dtype.kind in "biuf" and (array == np.round(array)).all()
        if is_whole and len(np.unique(np.diff(array.astype(float))[is_inner])) > 1:
            unknown.append(name)
    if unknown:
        raise ValueError(
            f"it has an array {', and one '.join(unknown[:10])}, which may mark episodes but is not understood. Name it "
            "terminations, truncations, dones or episode_ids, or leave it out"
        )


def _without_padding(fields: Fields, n_steps: int) -> Fields:
    """Less the rows that ``mask`` hides. An episode ends before each."""
    keep = _flags("mask", fields.pop("mask"), n_steps)
    if keep.all():
        return fields
    seen = [np.asarray(fields[name]) for name in observation_names(fields)]
    hidden = [np.nan_to_num(part[~keep]).reshape((~keep).sum(), -1) for part in seen if len(part) == n_steps]
    # Some libraries mean by a mask that the step did not terminate. Padding is all alike.
    if not keep.any() or not hidden or any((rows != rows[0, 0]).any() for rows in hidden):
        raise ValueError("mask hides rows that are not blank. If it is 0 where the task ended, give terminations in its place")
    marked = _marked_ends(fields, n_steps)
    ends = np.logical_or.reduce([np.append(~keep[1:], True), *marked.values()])
    per_step = [name for name, value in fields.items() if isinstance(value, np.ndarray) and value.shape[:1] == (n_steps,)]
    fields |= {name: np.asarray(fields[name])[keep] for name in fields if name in per_step or _is_given_per_step(fields, name)}
    return fields | {"episode_lengths": None, "episode_ends": np.flatnonzero(ends[keep]) + 1}


def _is_given_per_step(fields: Fields, name: str) -> bool:
    return is_per_step(name) and fields[name] is not None


def _breaks(fields: Fields, n_steps: int) -> np.ndarray:
    """(steps,) flags, which are all false if no next observations are given."""
    following = {name.removeprefix("next_"): np.asarray(fields[name]) for name in observation_names(fields, "next_")}
    if not following:
        return np.zeros(n_steps, bool)
    for name in dict.fromkeys([*observation_names(fields), *following]):
        if (shape := np.shape(fields.get(name, 0))) != np.shape(following.get(name, 0)) or shape[:1] != (n_steps,):
            raise ValueError(f"next_{name} must have the shape of {name}, with a row for each of the {n_steps} steps")
    return breaks({name: np.asarray(fields[name]) for name in following}, following)


def _with_final_observations(fields: Fields, ends: np.ndarray) -> Fields:
    after = np.flatnonzero(ends) + 1
    for name in observation_names(fields, "next_"):
        seen, following = np.asarray(fields[name.removeprefix("next_")]), np.asarray(fields.pop(name))
        fields[name.removeprefix("next_")] = np.insert(
            seen.astype(np.result_type(seen, following)), after, following[after - 1], 0
        )
    return fields


def _steps_between_rows(fields: Fields, ends: np.ndarray) -> Fields:
    """RLDS and Dreamer keep a row for each observation. One leaves the last row's action blank, the other the first's."""
    starts, names = np.roll(ends, 1), observation_names(fields)
    given = {name: np.asarray(fields[name]) for name in ("actions", "rewards") if fields.get(name) is not None}
    if any(len(fields[name]) != len(ends) for name in names) or any(len(a) != len(ends) for a in given.values()):
        return fields
    # A recording that stopped in the middle of an episode has no blank there.
    closed = np.ravel(fields["is_last"]) == 1 if np.any(fields.get("is_last")) else ends
    blank = {
        name: tuple(array.dtype.kind in "biuf" and not np.nan_to_num(array[rows]).any() for rows in (starts, closed))
        for name, array in given.items()
    }
    first_reward, last_reward = blank.get("rewards", (True, True))
    first, last = blank.get("actions", (False, True))
    # The first action of every episode may be zero by chance, but hardly its reward too.
    first &= first_reward
    if not (first or last):
        return fields
    if first and last and last_reward and given["actions"].any():
        raise ValueError(
            "every episode's first and last actions are both blank, so a row's action may come before its observation or "
            "after it. Give one action for each step, with one more observation in each episode"
        )
    is_late = {"actions": first and not last, "rewards": first_reward and (not last_reward or (first and not last))}
    if (starts & ends).any():
        fields |= {name: np.asarray(fields[name])[~(starts & ends)] for name in names}
    steps = {name: array[~starts if is_late[name] else ~ends] for name, array in given.items()}
    return fields | steps | {name: fields[name][~starts] for name in ("terminations", "truncations")}


def _count_steps(fields: Fields) -> int:
    names = ("actions", "rewards", *filter(is_per_step, tuple(NAMES)[4:]), *observation_names(fields))
    arrays = (fields[name] for name in names if name in fields)
    return next((len(array) for array in arrays if isinstance(array, list | tuple) or np.ndim(array) > 0), 0)


def flat_layout(given: Mapping[str, Any], space: spaces.Space, time_limit: int | None) -> Fields:
    """``given`` under this package's names, with ``terminations`` and ``truncations`` from whatever marks its episodes."""
    fields = laid_end_to_end(renamed(given), space)
    if fields.get("mask") is not None:
        fields = _without_padding(fields, _count_steps(fields))
    n_steps = _count_steps(fields)
    known = [name for name in ("terminations", "truncations") if fields.get(name) is not None]
    if n_steps == 0 or any(np.size(fields[name]) != n_steps or not np.isin(fields[name], (0, 1)).all() for name in known):
        # The checks that follow say what is wrong with it.
        return fields
    terminations, truncations = (
        _flags(name, fields[name], n_steps) if name in known else np.zeros(n_steps, bool)
        for name in ("terminations", "truncations")
    )
    marked, is_cut = _marked_ends(fields, n_steps), _breaks(fields, n_steps)
    if (is_shuffled := is_cut.mean() > 0.5) and not known and time_limit and marked.get("dones", is_cut[:0]).any():
        raise ValueError(
            "its steps are not in order, so dones may be terminations or time-outs. Give terminations in its place"
        )
    if not known and not marked and is_cut.any() and not is_shuffled:
        marked["next_observations"] = is_cut
    ends = np.logical_or.reduce([terminations, truncations, *marked.values()])
    if marked and "terminations" not in known:
        terminations = _assumed_terminations(marked, ends, truncations if known else None, time_limit, is_shuffled)
    elif time_limit is not None and not known and not marked and not is_shuffled and n_steps > time_limit:
        _refuse_unknown_arrays(fields, ends := np.arange(1, n_steps + 1) % time_limit == 0)
        warnings.warn(f"The demonstrations mark no episodes, so each is assumed to last {time_limit} steps.", stacklevel=5)
    ends |= is_cut
    ends[-1] = True
    _refuse_unknown_arrays(fields, ends)
    fields |= {"terminations": terminations, "truncations": ends & ~terminations}
    if marked.keys() & {"is_first", "is_last"} and not observation_names(fields, "next_"):
        return _steps_between_rows(fields, ends)
    return _with_final_observations(fields, ends)


def _assumed_terminations(
    marked: dict[str, np.ndarray], ends: np.ndarray, truncations: np.ndarray | None, time_limit: int | None, is_shuffled: bool
) -> np.ndarray:
    is_done = marked.get("dones", marked.get("is_last"))
    if is_shuffled:
        # Lengths then say nothing.
        return (np.zeros_like(ends) if is_done is None else is_done) & (True if truncations is None else ~truncations)
    if truncations is not None:
        return ends & ~truncations
    last_steps = np.flatnonzero(ends)
    is_short = np.diff(last_steps, prepend=-1) < (time_limit or (0 if is_done is None else np.inf))
    # A recording may simply have stopped.
    is_short &= (last_steps < len(ends) - 1) | (is_done is not None and is_done[-1])
    basis = f"those under the time limit of {time_limit} steps" if time_limit else "the environment has no time limit"
    warnings.warn(
        f"The demonstrations mark episodes by {' and '.join(marked)}, which does not tell a termination from a time-out. "
        f"{is_short.sum()} of them are assumed to have terminated ({basis}). To say otherwise, add terminations.",
        stacklevel=6,
    )
    return np.isin(np.arange(len(ends)), last_steps[is_short])
