"""State that can be copied as it is: plain attributes and the global random generators."""

import enum
import random
from collections import deque
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.wrappers.utils import RunningMeanStd as GymRunningMeanStd
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations

_SCALARS = (type(None), bool, int, float, complex, str, bytes, enum.Enum, range, np.generic, np.dtype)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_HOLDERS = (np.ndarray, spaces.Space, RunningMeanStd, GymRunningMeanStd, StackedObservations)


def is_plain(value: Any) -> bool:
    """Whether a value is data through and through, with no tie to a file, a window or a simulator."""
    if isinstance(value, dict):
        return all(map(is_plain, value.values()))
    if isinstance(value, list | tuple | set | frozenset | deque):
        return all(map(is_plain, value))
    return isinstance(value, _SCALARS + _GENERATORS + _HOLDERS)


def has_protocol(owner: object) -> bool:
    """Whether an environment, wrapper, callback or model saves its own state."""
    return hasattr(type(owner), "get_checkpoint_state") and hasattr(type(owner), "set_checkpoint_state")


def capture_generators() -> dict[str, Any]:
    """As arrays: a tensor leaves a subprocess through a socket in the temporary folder, whose path may be too long."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": th.get_rng_state().numpy(),
        "cuda": [state.numpy() for state in th.cuda.get_rng_state_all()] if th.cuda.is_initialized() else [],
    }


def restore_generators(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    th.set_rng_state(th.as_tensor(state["torch"]))
    if state["cuda"] and th.cuda.is_available():
        th.cuda.set_rng_state_all(map(th.as_tensor, state["cuda"][: th.cuda.device_count()]))
