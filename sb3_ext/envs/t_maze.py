"""A test of memory, after Bakker (2001)."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext.common.arguments import require_integers
from sb3_ext.envs.drawing import draw_grid

FORWARD, LEFT, RIGHT = range(3)
# What can be seen. An observation is one of these, one-hot.
CUE_LEFT, CUE_RIGHT, CORRIDOR, JUNCTION, LEFT_ARM, RIGHT_ARM = range(6)
STEPS_PER_CELL = 5


class TMazeEnv(gym.Env[np.ndarray, Any]):
    """The first observation tells which arm pays 1. The junction is ``length`` steps forward, and a turn there ends it.

    Any other move stays in place. The episode times out after 5 × (length + 1) steps.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, length: int = 10, render_mode: str | None = None) -> None:
        self.length, self.render_mode = length, render_mode
        require_integers(self, 1, "length")
        self.observation_space = spaces.Box(0, 1, (6,), np.float32)
        self.action_space = spaces.Discrete(3)
        self.position, self.age, self.good_turn, self.turn = 0, 0, LEFT, FORWARD

    def _see(self, sight: int) -> np.ndarray:
        return (np.arange(6) == sight).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.age, self.good_turn, self.turn = 0, 0, int(self.np_random.choice([LEFT, RIGHT])), FORWARD
        return self._see(CUE_LEFT if self.good_turn == LEFT else CUE_RIGHT), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.age += 1
        if self.position == self.length and action != FORWARD:
            self.turn = int(action)
            success = self.turn == self.good_turn
            return self._see(LEFT_ARM if action == LEFT else RIGHT_ARM), float(success), True, False, {"is_success": success}
        self.position = min(self.position + int(action == FORWARD), self.length)
        timed_out = self.age >= STEPS_PER_CELL * (self.length + 1)
        return self._see(JUNCTION if self.position == self.length else CORRIDOR), 0.0, False, timed_out, {"is_success": False}

    def render(self) -> Any:
        walls = np.ones((5, self.length + 3), bool)
        walls[2, 1:-1] = walls[1:4, -2] = False
        rows = {FORWARD: 2, LEFT: 1, RIGHT: 3}
        goal, agent = (rows[self.good_turn], self.length + 1), (rows[self.turn], self.position + 1)
        return draw_grid(walls, goal, agent) if self.render_mode == "rgb_array" else None
