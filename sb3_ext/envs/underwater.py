"""A vehicle that must reach a goal beyond a field of pillars, seeing through murky water."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext.common.arguments import require_between, require_integers
from sb3_ext.envs import underwater_maths as maths
from sb3_ext.envs.drawing import draw

__all__ = ["UnderwaterNavEnv", "head_for_goal"]

SPEED, MAX_CLIMB, MAX_TURN = 0.3, 0.23, math.radians(30)
SONAR_RANGE = 4.0
VISIBILITY_RANGE = (3.0, 39.0)
GOAL_DISTANCE = 10.0
DEPTH_NOISE, VISIBILITY_NOISE = 0.02, 0.1


class UnderwaterNavEnv(gym.Env):
    """An action is (climb, turn). Each entry of an observation holds the last ``history`` steps, oldest first.

    :param image_size: (rows, columns) of the depth image, which spans 60° by 90°.
    :param visibility: In metres, or "random": log-uniform from 3 to 39, drawn for each episode.
    :param observe_visibility: Add a noisy reading of its logarithm to the observation.
    :param history: The steps in an observation.
    :param n_pillars: The obstacles between the start and the goal.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(
        self,
        image_size: Sequence[int] = (8, 16),
        visibility: float | str = 10.8,
        observe_visibility: bool = False,
        history: int = 4,
        n_pillars: int = 6,
        render_mode: str | None = None,
    ) -> None:
        if np.shape(image_size) != (2,):
            raise ValueError(f"image_size must be (rows, columns), got {image_size!r}")
        self.rows, self.columns = image_size
        self.visibility, self.history, self.n_pillars, self.render_mode = visibility, history, n_pillars, render_mode
        require_integers(self, 1, "rows", "columns", "history")
        require_integers(self, 0, "n_pillars")
        if visibility != "random":
            require_between('visibility, unless it is "random",', visibility, 0.01, 1000)
        # The last of each is the sonar's ray.
        self.yaws = np.append(np.linspace(math.pi / 4, -math.pi / 4, self.columns), 0)
        self.slopes = np.append(np.tan(np.linspace(math.pi / 6, -math.pi / 6, self.rows)), 0)
        boxes = {
            "depth": spaces.Box(0, 1, (history, self.rows, self.columns)),
            "goal": spaces.Box(-np.inf, np.inf, (history, 3)),
            "sonar": spaces.Box(0, SONAR_RANGE, (history, 1)),
            "action": spaces.Box(-1, 1, (history, 2)),
        }
        if observe_visibility:
            boxes["visibility"] = spaces.Box(-np.inf, np.inf, (history, 1))
        self.keys = list(boxes)
        self.observation_space, self.action_space = spaces.Dict(dict(boxes)), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._furnish()
        self.seen = {key: np.repeat(part, self.history, 0) for key, part in self._sense(np.zeros(2)).items()}
        return self._observation(), {}

    def _furnish(self) -> None:
        """Draw the episode's start, goal, pillars and water."""
        uniform = self.np_random.uniform
        self.place, self.yaw = np.array([0, 0, uniform(1, 3)]), uniform(-0.5, 0.5)
        self.goal = np.array([GOAL_DISTANCE, uniform(-1, 1), uniform(1, 3)])
        self.pillars = uniform([2.5, -3, 0.2, 2], [GOAL_DISTANCE - 2, 3, 0.5, 6], (self.n_pillars, 4))
        drawn = math.exp(uniform(*np.log(VISIBILITY_RANGE)))
        self.episode_visibility = drawn if self.visibility == "random" else float(self.visibility)

    def _observation(self) -> dict[str, np.ndarray]:
        return dict(self.seen)

    def _look(self, distances: np.ndarray) -> dict[str, np.ndarray]:
        """The camera's readings, given how far ahead each pixel's ray ends."""
        return {"depth": self.np_random.normal(maths.seen_depth(distances, self.episode_visibility), DEPTH_NOISE).clip(0, 1)}

    def _goal_reading(self) -> np.ndarray:
        x, y, offset = self.goal - self.place
        return np.array([math.hypot(x, y), offset, math.remainder(math.atan2(y, x) - self.yaw, math.tau)])

    def _sense(self, action: np.ndarray) -> dict[str, np.ndarray]:
        distances = maths.cast_rays(self.place, self.yaw + self.yaws, self.slopes, self.pillars)
        readings = self._look(distances[:-1, :-1]) | {
            "goal": self._goal_reading(),
            "sonar": distances[-1, -1:].clip(0, SONAR_RANGE),
            "action": action,
            "visibility": self.np_random.normal(math.log(self.episode_visibility), VISIBILITY_NOISE, 1),
        }
        return {key: readings[key][None].astype(np.float32) for key in self.keys}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action = np.clip(action, -1, 1)
        climb = MAX_CLIMB * float(action[0])
        self.yaw += MAX_TURN * float(action[1])
        self.place = self.place + np.array([SPEED * math.cos(self.yaw), SPEED * math.sin(self.yaw), climb])
        self.seen = {key: np.concatenate([self.seen[key][1:], part]) for key, part in self._sense(action).items()}
        reward, ending = maths.outcome(self._goal_reading(), climb, self.place[2], maths.clearance(self.place, self.pillars))
        return self._observation(), reward, ending is not None, False, {"is_success": ending == "arrival"}

    def render(self) -> Any:
        """From above. Pillars low enough to pass over are pale."""
        scale = 2.2 / GOAL_DISTANCE
        vehicle, goal, *pillars = (scale * complex(*at[:2]) - 1.1 for at in (self.place, self.goal, *self.pillars))
        strokes = [(goal, goal, scale * maths.ARRIVAL_DISTANCE, (77, 179, 77))]
        for at, (_, _, radius, height) in zip(pillars, self.pillars, strict=True):
            strokes.append((at, at, scale * radius, (70, 70, 70) if height > self.place[2] else (190, 190, 190)))
        strokes.append((vehicle - 0.1 * np.exp(1j * self.yaw), vehicle, 0.03, (204, 77, 77)))
        return draw(strokes) if self.render_mode == "rgb_array" else None


def head_for_goal(obs: dict[str, Any]) -> np.ndarray:
    """A controller that ignores obstacles, for a batch of observations.

    :param obs: A batch of observations.
    """
    return (obs["goal"][:, -1, 1:] / [MAX_CLIMB, MAX_TURN]).clip(-1, 1)
