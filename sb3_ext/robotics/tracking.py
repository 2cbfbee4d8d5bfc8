"""Turns frozen experts into moving targets, for one policy to follow under noise."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext.common.arguments import require_between
from sb3_ext.common.spaces import parts, stack
from sb3_ext.envs.wrappers import StepResult
from sb3_ext.robotics.controllers import Controller, ControllerLike


class ExpertTracking(gym.Wrapper):
    """Each episode draws an expert. At each step, the target is the position plus ``step_size`` times the expert's action.

    The policy sees the sensors and the way to the target, both with noise, and never the task. The reward is minus the
    distance by which it misses, in units of ``step_size``. ``info["tracking_error"]`` has it in the position's own units.

    :param experts: Each is what ``Controller`` takes. It sees the clean observation, and acts in the position's space.
    :param step_size: How far an expert's action of 1 moves the target.
    :param sensor_noise: The deviation added to each reading, in its own units.
    :param action_noise: The same for actions.
    :param position_key: The Dict observation's entry that holds the position.
    :param sensor_key: The entry that holds the other readings.
    """

    def __init__(
        self,
        env: gym.Env,
        experts: Sequence[ControllerLike],
        step_size: float = 0.05,
        sensor_noise: float = 0.01,
        action_noise: float = 0.1,
        position_key: str = "achieved_goal",
        sensor_key: str = "observation",
    ) -> None:
        super().__init__(env)
        entries = parts(env.observation_space)
        if not {position_key, sensor_key} <= entries.keys() or not isinstance(env.action_space, spaces.Box):
            raise ValueError(f"ExpertTracking needs Box actions, and {position_key!r} and {sensor_key!r} in the observation.")
        if not isinstance(experts, list | tuple) or not experts:
            raise ValueError(f"experts must be a list of at least one, got {experts!r}")
        require_between("step_size", step_size, 1e-9, math.inf)
        require_between("sensor_noise", sensor_noise, 0, math.inf)
        require_between("action_noise", action_noise, 0, math.inf)
        shape = entries[position_key].shape
        self.experts = [Controller(expert, shape, f"experts[{index}]") for index, expert in enumerate(experts)]
        self.step_size, self.sensor_noise, self.action_noise = step_size, sensor_noise, action_noise
        self.position_key, self.sensor_key, self.bounds = (
            position_key,
            sensor_key,
            (env.action_space.low, env.action_space.high),
        )
        self.task, self.target = 0, np.zeros(shape)
        self.observation_space = spaces.Box(-np.inf, np.inf, (spaces.flatdim(entries[sensor_key]) + self.target.size,))

    def _observe(self, obs: dict[str, np.ndarray]) -> np.ndarray:
        way = self.step_size * self.experts[self.task](stack([obs]))[0]
        self.target = obs[self.position_key] + way
        return self.np_random.normal(np.append(obs[self.sensor_key], way), self.sensor_noise).astype(np.float32)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self.task = int(self.np_random.integers(len(self.experts)))
        return self._observe(obs), info

    def step(self, action: np.ndarray) -> StepResult:
        noisy = self.np_random.normal(action, self.action_noise).clip(*self.bounds).astype(self.action_space.dtype)
        obs, _, terminated, truncated, info = self.env.step(noisy)
        error = float(np.linalg.norm(obs[self.position_key] - self.target))
        info = info | {"tracking_error": error, "task": f"expert_{self.task}"}
        # That was the success of the task beneath, which is no longer the aim.
        info.pop("is_success", None)
        return self._observe(obs), -error / self.step_size, terminated, truncated, info

    def get_checkpoint_state(self) -> tuple[int, np.ndarray]:
        return self.task, self.target

    def set_checkpoint_state(self, state: tuple[int, np.ndarray]) -> None:
        self.task, self.target = state
