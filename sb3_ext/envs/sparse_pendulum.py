"""The swing-up task of H-UCRL (Curi et al. 2020): rewarded only at the top, and charged for trying."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from torch import Tensor

from sb3_ext.envs.drawing import draw

__all__ = ["SparsePendulumEnv", "reward", "start_states"]

MASS, LENGTH, FRICTION, GRAVITY, TIME_STEP = 0.3, 0.5, 0.005, 9.81, 1 / 80


def _tolerance(value: Any, low: float, high: float, width: float) -> Any:
    """1 within [low, high], and 0.1 at ``width`` outside it. For arrays and tensors alike."""
    return 0.1 ** (((value - value.clip(low, high)) / width) ** 2)


def reward(obs: Any, action: Any, next_obs: Any, action_cost: float = 0.2, skip: int = 1) -> Any:
    """The reward of one step, as a ``reward_fn``. For an action held ``skip`` steps, the last one stands for them all.

    :param obs: A batch of observations before a step.
    :param action: The actions.
    :param next_obs: The observations after it.
    :param action_cost: As in the environment.
    :param skip: The steps for which an action is held.
    """
    at_top = _tolerance(next_obs[..., 0], 0.95, 1, 0.1) * _tolerance(next_obs[..., 2], -0.5, 0.5, 0.5)
    return skip * (at_top + action_cost * (_tolerance(action[..., 0], -0.1, 0.1, 0.1) - 1))


def start_states(n: int) -> Tensor:
    """Uniform angles and speeds of up to 2 rad/s, as a ``start_state_fn``.

    :param n: How many to draw.
    """
    angle = 2 * math.pi * th.rand(n)
    return th.stack([angle.cos(), angle.sin(), 4 * th.rand(n) - 2], dim=1)


class SparsePendulumEnv(gym.Env[np.ndarray, np.ndarray]):
    """A pendulum that starts hanging at rest, too heavy to lift in one swing. It observes cos θ, sin θ and θ̇.

    :param action_cost: What a torque well beyond ±0.1 costs per step. The top pays 1.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 80}  # noqa: RUF012

    def __init__(self, action_cost: float = 0.2, render_mode: str | None = None) -> None:
        self.action_cost = float(action_cost)
        self.render_mode = render_mode
        high = np.array([1, 1, np.inf], dtype=np.float32)
        self.observation_space = spaces.Box(-high, high)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)
        self.angle, self.speed = math.pi, 0.0

    def _observe(self) -> np.ndarray:
        return np.array([math.cos(self.angle), math.sin(self.angle), self.speed], dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.angle, self.speed = math.pi, 0.0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, action = self._observe(), np.clip(action, -1, 1)
        torque = float(action[0]) - FRICTION * self.speed
        # Semi-implicit Euler, which unlike the explicit kind adds no energy of its own.
        self.speed += TIME_STEP * (GRAVITY / LENGTH * math.sin(self.angle) + torque / (MASS * LENGTH**2))
        self.angle += TIME_STEP * self.speed
        next_obs = self._observe()
        return next_obs, float(reward(obs, action, next_obs, self.action_cost)), False, False, {}

    def render(self) -> Any:
        tip = complex(math.sin(self.angle), math.cos(self.angle))
        return draw([(0, tip, 0.07, (204, 77, 77)), (0, 0, 0.04, (0, 0, 0))]) if self.render_mode == "rgb_array" else None
