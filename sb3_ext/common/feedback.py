"""Controllers for one environment, which may have a state, as a PI controller has."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterable
from typing import Any

import cloudpickle
import numpy as np

from sb3_ext.common.arguments import FunctionLike, resolve_function
from sb3_ext.common.controller_copies import copy_controller
from sb3_ext.common.spaces import Batch, length, map_parts, take


def make_controller(source: FunctionLike, name: str) -> Any:
    """A function or an object that is called with one observation. A class, as YAML may name one, is instantiated."""
    found = resolve_function(source, name)
    return found() if inspect.isclass(found.func if isinstance(found, functools.partial) else found) else found


def try_controller(source: FunctionLike, name: str) -> None:
    """Raise unless it takes one observation. It is not called, since that could change its state."""
    controller = make_controller(source, name)
    try:
        # Compiled functions may have no signature.
        with contextlib.suppress(ValueError):
            inspect.signature(controller).bind(None)
    except TypeError as error:
        raise ValueError(f"{name} must return an action when called as {name}(obs), but {error}") from error


def pickled(controller: Any) -> bytes | None:
    """None for a controller that holds what cannot be saved, such as a solver or a connection."""
    with contextlib.suppress(Exception):
        return cloudpickle.dumps(controller)
    return None


class ControllerBank:
    """The controller itself for the first environment, and a copy of it for each other one.

    :param shape: Of one action. Any other answer is an error.
    :param name: What errors call it.
    """

    def __init__(self, controller: Any, n_envs: int, shape: tuple[int, ...], name: str) -> None:
        self.controllers = [controller, *(copy_controller(controller, name) for _ in range(n_envs - 1))]
        self.shape, self.name = shape, name
        self.reset(np.ones(n_envs, bool))

    def copies(self, indices: Iterable[int]) -> "ControllerBank":
        """Of these controllers as they are now."""
        twin = copy.copy(self)
        twin.controllers = [copy_controller(self.controllers[index], self.name) for index in indices]
        return twin

    def reset(self, episode_starts: np.ndarray) -> None:
        for index in np.flatnonzero(episode_starts):
            if hasattr(self.controllers[index], "reset"):
                self.controllers[index].reset()

    def ask(self, index: int, obs: Batch) -> np.ndarray:
        """The action of one environment's controller, for one observation."""
        action = np.asarray(self.controllers[index](map_parts(np.array, obs)), np.float32)
        if action.size != np.prod(self.shape):
            raise ValueError(f"{self.name} must turn one observation into shape {self.shape}, but gave {action.shape}.")
        if not np.isfinite(action).all():
            raise ValueError(f"{self.name} gave a NaN or infinite action.")
        return action.reshape(self.shape)

    def __call__(self, obs: Batch) -> np.ndarray:
        return np.stack([self.ask(index, take(obs, index)) for index in range(length(obs))])
