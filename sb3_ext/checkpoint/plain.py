"""State that can be copied as it is: plain attributes and the global random generators."""

import enum
import hashlib
import logging
import random
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.wrappers.utils import RunningMeanStd as GymRunningMeanStd
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations

_SCALARS = (type(None), bool, int, float, complex, str, bytes, enum.Enum, range, np.generic, np.dtype)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_HOLDERS = (np.ndarray, spaces.Space, RunningMeanStd, GymRunningMeanStd, StackedObservations)
_CONTAINERS = (list, tuple, set, frozenset, deque)
# What has no state, or is captured by itself.
_LINKS = (type, ModuleType, logging.Logger, Logger, spaces.Space, gym.Env, VecEnv, BaseAlgorithm, BaseCallback)
# Where objects, functions, their closures, methods and partial functions keep data.
_INSIDES = ("__dict__", "__closure__", "cell_contents", "__defaults__", "__self__", "func", "args", "keywords")


def is_plain(value: Any) -> bool:
    """Whether a value is data through and through, with no tie to a file, a window or a simulator."""
    if isinstance(value, dict):
        return all(map(is_plain, value.values()))
    if isinstance(value, _CONTAINERS):
        return all(map(is_plain, value))
    return isinstance(value, _SCALARS + _GENERATORS + _HOLDERS)


def fingerprint(values: Iterable[Any]) -> str:
    """Of the data inside functions and objects, which is not put back. If it is the same after a resume, none was lost."""
    found, seen, leaves = list(values), set(), []
    for value in found:
        if isinstance(value, np.ndarray | th.Tensor):
            leaves.append((value.numpy(force=True) if isinstance(value, th.Tensor) else value).tobytes())
        elif isinstance(value, _SCALARS + _GENERATORS):
            leaves.append(b"" if value is None else cloudpickle.dumps(value))
        elif id(value) not in seen and not isinstance(value, _LINKS):
            seen.add(id(value))
            found += value.values() if isinstance(value, dict) else value if isinstance(value, _CONTAINERS) else ()
            for name in (*_INSIDES, *getattr(type(value), "__slots__", ())):
                # A closure's cell may be empty, and a proxy would answer to every name.
                with suppress(AttributeError, ValueError):
                    found.append(object.__getattribute__(value, name))
    return hashlib.sha256(b"".join(sorted(leaves))).hexdigest()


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
