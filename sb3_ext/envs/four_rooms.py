"""The four rooms of Sutton, Precup and Singh (1999), as in the Option-Critic paper."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext.envs.drawing import draw_grid

WALLS = np.ones((13, 13), bool)
WALLS[1:12, 1:6] = WALLS[1:12, 7:12] = False
WALLS[6, :6] = WALLS[7, 7:] = True
for _doorway in ((3, 6), (10, 6), (6, 2), (7, 9)):
    WALLS[_doorway] = False
# An observation is an index into this list of (row, column).
CELLS = [(row, column) for row, column in np.argwhere(~WALLS).tolist()]
# Up, down, left and right.
MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
EAST_DOORWAY = (7, 9)
SLIP_PROB = 1 / 3

_INDEX = {cell: index for index, cell in enumerate(CELLS)}
_SUCCESSORS = [
    [_INDEX.get((row + down, column + right), _INDEX[row, column]) for down, right in MOVES] for row, column in CELLS
]


class FourRoomsEnv(gym.Env[Any, Any]):
    """Reach the goal from a random cell, for a reward of 1. A third of all moves go to a random free neighbour instead.

    :param goal: Its (row, column). The agent doesn't observe it.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, goal: Sequence[int] = EAST_DOORWAY, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = spaces.Discrete(len(CELLS))
        self.action_space = spaces.Discrete(len(MOVES))
        self.move_goal(goal)
        self.position = 0

    def move_goal(self, goal: Sequence[int] | None = None) -> None:
        """To this (row, column), or to a random cell of the lower right room."""
        if goal is None:
            goal = self.np_random.integers((8, 7), (12, 12)).tolist()
        if tuple(goal) not in _INDEX:
            raise ValueError(f"goal must be the (row, column) of a free cell, such as {EAST_DOORWAY}, got {goal!r}")
        self.goal = _INDEX[goal[0], goal[1]]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = (self.goal + int(self.np_random.integers(1, len(CELLS)))) % len(CELLS)
        return self.position, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        successors = _SUCCESSORS[self.position]
        if self.np_random.random() < SLIP_PROB:
            neighbours = [cell for cell in successors if cell != self.position]
            self.position = neighbours[self.np_random.integers(len(neighbours))]
        else:
            self.position = successors[action]
        arrived = self.position == self.goal
        return self.position, float(arrived), arrived, False, {"is_success": arrived}

    def render(self) -> Any:
        return draw_grid(WALLS, CELLS[self.goal], CELLS[self.position]) if self.render_mode == "rgb_array" else None
