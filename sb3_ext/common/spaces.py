"""Spaces, and batches of observations that may be arrays or dicts of arrays."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

# An array, or a dict of arrays for a Dict space. The first axis is the batch.
Batch = Any
# Standardised observations are clipped to this, as by VecNormalize.
FEATURE_LIMIT = 10.0


class SpacesOnly(gym.Env):
    """Stands in for an environment where only its spaces are looked at."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return map_parts(lambda part: np.zeros(part.shape, part.dtype), self.observation_space), {}


def default_policy(observation_space: spaces.Space) -> str:
    return "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy"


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


def count_actions(space: spaces.Space) -> float:
    """The different actions in a space. A Box is taken to have infinitely many."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return math.prod(space.nvec.flatten().tolist())
    return 2 ** spaces.flatdim(space) if isinstance(space, spaces.MultiBinary) else math.inf


def refuse_shifted(owner: object, *given: spaces.Space) -> None:
    """Refuse what SB3's policies get wrong. They count categories from 0, and fail in training on two other shapes.

    :param given: The observation space first.
    """
    for space in parts(given[0]).values():
        if isinstance(space, spaces.Box) and space.shape == ():
            raise ValueError(f"{type(owner).__name__} only supports observations with an axis. Give {space} the shape (1,).")
    for space in (part for whole in given for part in parts(whole).values()):
        if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim != 1:
            raise ValueError(f"{type(owner).__name__} only supports a MultiDiscrete with one axis. Flatten {space}.")
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and np.any(space.start != 0):
            raise ValueError(f"{type(owner).__name__} only supports discrete spaces that start at 0, got {space}.")


def conform(name: str, value: Any, space: spaces.Space, batched: bool = False, finite: bool = True) -> Batch:
    """A user's value as arrays of the space's shape and type, or a batch of them. Any other is refused by name."""
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or value.keys() != space.keys():
            raise ValueError(f"{name} must be a dict with the keys {', '.join(space.keys())}, got {value!r}")
        return {key: conform(f"{name}[{key!r}]", value[key], part, batched, finite) for key, part in space.items()}
    assert space.shape is not None
    try:
        array = np.array(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers, in an array of shape {space.shape}: {error}") from error
    leading = array.shape[:1] if batched else ()
    is_scalar = math.prod(space.shape) == 1 and array.size == math.prod(leading)
    if (batched and leading in ((), (0,))) or (array.shape != (*leading, *space.shape) and not is_scalar):
        raise ValueError(f"{name} must have shape {('n', *space.shape) if batched else space.shape}, got {array.shape}")
    if (finite or np.dtype(space.dtype).kind != "f") and not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise ValueError(f"{name} holds NaN or infinity: {array}")
    if isinstance(space, spaces.Discrete) and not np.isin(array, np.arange(space.n) + space.start).all():
        raise ValueError(f"{name} must be in {space}, got {value!r}")
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        first, n = (space.start, space.nvec) if isinstance(space, spaces.MultiDiscrete) else (0, 2)
        if not ((array % 1 == 0) & (array >= first) & (array < first + n)).all():
            raise ValueError(f"{name} must be in {space}, got {value!r}")
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.integer) and (array % 1).any():
        raise ValueError(f"{name} must hold whole numbers, as {space} does, got {value!r}")
    return array.reshape((*leading, *space.shape)).astype(space.dtype)


def require_within(name: str, actions: np.ndarray, space: spaces.Space) -> None:
    """Raise unless a batch of actions lies in a Box, up to rounding."""
    if isinstance(space, spaces.Box):
        slack = 1e-3 * (space.high - space.low)
        outside = ((actions < space.low - slack) | (actions > space.high + slack)).reshape(len(actions), -1).any(1)
        if outside.any():
            where = f" at step {outside.argmax()}, and on {outside.mean():.0%} of all steps" if len(actions) > 1 else ""
            raise ValueError(f"{name} {actions[outside.argmax()]} lie outside {space}{where}, so they may be in other units.")
