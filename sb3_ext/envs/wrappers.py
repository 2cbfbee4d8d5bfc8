"""Small wrappers that a Zoo entry can name."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

__all__ = [
    "NameTask",
    "ObserveReward",
    "PadAction",
    "PadObservation",
    "ReverseAction",
    "ReverseObservation",
    "SuccessIfRewarded",
]

StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


class ReverseObservation(gym.ObservationWrapper):
    """Gives a vector's entries in reverse order. Its bounds are infinite, so ``reverse=False`` has the same space.

    :param reverse: False keeps the order.
    """

    def __init__(self, env: gym.Env, reverse: bool = True) -> None:
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, spaces.Box) or len(space.shape) != 1:
            raise ValueError(f"ReverseObservation only supports vectors, got {space}.")
        self.reverse = reverse
        self.observation_space = spaces.Box(-np.inf, np.inf, space.shape, np.float32)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return (observation[::-1] if self.reverse else observation).astype(np.float32)


class ReverseAction(gym.ActionWrapper):
    """Numbers discrete actions from the other end."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        if not isinstance(env.action_space, spaces.Discrete):
            raise ValueError(f"ReverseAction only supports Discrete actions, got {env.action_space}.")
        self.first_plus_last = int(2 * env.action_space.start + env.action_space.n - 1)

    def action(self, action: Any) -> Any:
        return self.first_plus_last - action


class ObserveReward(gym.Wrapper):
    """Adds ``last_reward`` to a Dict observation. Any other is first put under ``observation``."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = spaces.Dict(self._joined(env.observation_space, spaces.Box(-np.inf, np.inf, (1,))))

    def _joined(self, observation: Any, reward: Any) -> dict[str, Any]:
        is_dict = isinstance(self.env.observation_space, spaces.Dict)
        return (dict(observation) if is_dict else {"observation": observation}) | {"last_reward": reward}

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return self._joined(obs, np.zeros(1, np.float32)), info

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return self._joined(obs, np.array([reward], np.float32)), reward, terminated, truncated, info


class SuccessIfRewarded(gym.Wrapper):
    """Reports ``is_success`` for tasks, such as MiniGrid's, that end with a positive reward when they are solved."""

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info | {"is_success": terminated and float(reward) > 0}


class NameTask(gym.Wrapper):
    """Reports ``info["task"]``, by which ``SuccessLogCallback`` tells environments apart.

    :param name: The task's name.
    """

    def __init__(self, env: gym.Env, name: str) -> None:
        super().__init__(env)
        self.name = name

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info | {"task": self.name}


def _require_vector(space: spaces.Space | None, size: int, what: str) -> spaces.Box:
    if not isinstance(space, spaces.Box) or len(space.shape) != 1 or space.shape[0] > size:
        raise ValueError(f"Padding to {size} needs {what} to be a vector of at most that size, got {space}.")
    return space


class PadObservation(gym.ObservationWrapper):
    """Appends zeros to a vector, or to the entry ``key`` of a Dict, up to ``size``. Its bounds become infinite.

    :param size: The length of the padded vector.
    :param key: The entry to pad, if the observation is a Dict.
    """

    def __init__(self, env: gym.Env, size: int, key: str = "observation") -> None:
        super().__init__(env)
        space, padded = env.observation_space, spaces.Box(-np.inf, np.inf, (size,))
        self.size, self.key = size, key if isinstance(space, spaces.Dict) else None
        if isinstance(space, spaces.Dict):
            _require_vector(space.get(key), size, f"the observation's {key!r}")
            self.observation_space = spaces.Dict(dict(space) | {key: padded})
        else:
            _require_vector(space, size, "the observation")
            self.observation_space = padded

    def observation(self, observation: Any) -> Any:
        vector, padded = observation if self.key is None else observation[self.key], np.zeros(self.size, np.float32)
        padded[: len(vector)] = vector
        return padded if self.key is None else observation | {self.key: padded}


class PadAction(gym.ActionWrapper):
    """Takes ``size`` numbers in [-1, 1], drops those that the environment lacks, and scales the rest to its bounds.

    :param size: The length of an action.
    """

    def __init__(self, env: gym.Env, size: int) -> None:
        super().__init__(env)
        space = _require_vector(env.action_space, size, "the action")
        if not space.is_bounded():
            raise ValueError(f"PadAction needs bounded actions, got {space}.")
        self.centre, self.radius = (space.high + space.low) / 2, (space.high - space.low) / 2
        self.action_space = spaces.Box(-1, 1, (size,))

    def action(self, action: np.ndarray) -> np.ndarray:
        return self.centre + self.radius * action[: len(self.centre)]
