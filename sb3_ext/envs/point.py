"""The smallest task that a model-based agent can be tried on."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext.envs.drawing import draw

MAX_STEP = 0.1


class PointEnv(gym.Env[np.ndarray, np.ndarray]):
    """A point starts on the unit circle, moves by up to 0.1 per axis, and pays its squared distance from the origin."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = spaces.Box(-MAX_STEP, MAX_STEP, (2,), np.float32)
        self.position = np.zeros(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.position = np.array([np.cos(angle), np.sin(angle)])
        return self.position.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.position = self.position + np.clip(action, -MAX_STEP, MAX_STEP)
        return self.position.astype(np.float32), -float(self.position @ self.position), False, False, {}

    def render(self) -> Any:
        point = complex(*self.position)
        return (
            draw([(0, 0, 0.04, (0, 0, 0)), (point, point, 0.07, (204, 77, 77))]) if self.render_mode == "rgb_array" else None
        )
