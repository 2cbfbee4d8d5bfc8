"""The smallest goal task that has to be solved from pixels."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext.common.arguments import require_integers
from sb3_ext.envs.drawing import draw

MAX_STEP, TOLERANCE, RADIUS = 0.15, 0.1, 0.16
BACKGROUND, PUCK, DECOY = np.array([[60, 60, 60], [230, 70, 60], [60, 130, 230]])


class PixelReachEnv(gym.Env):
    """A red puck must reach a goal in the square [-1, 1]². The reward is 0 within 0.1 of it, and otherwise -1.

    The image shows the puck and a blue decoy that stands still. It does not show the goal, so that HER can replace that.

    :param image_size: The side of the image, in pixels.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, image_size: int = 36, render_mode: str | None = None) -> None:
        self.image_size, self.render_mode = image_size, render_mode
        require_integers(self, 8, "image_size")
        goals = {key: spaces.Box(-1, 1, (2,)) for key in ("achieved_goal", "desired_goal")}
        self.observation_space = spaces.Dict(
            {"observation": spaces.Box(0, 255, (image_size, image_size, 3), np.uint8), **goals}
        )
        self.action_space = spaces.Box(-1, 1, (2,))
        self.puck, self.decoy, self.goal = np.zeros((3, 2), np.float32)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        """Of one pair of goals, or of a batch."""
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) <= TOLERANCE).astype(np.float32) - 1

    def _observe(self) -> dict[str, np.ndarray]:
        axis, pixel = np.linspace(-1 - RADIUS, 1 + RADIUS, self.image_size, retstep=True)
        image = BACKGROUND
        for (x, y), colour in ((self.decoy, DECOY), (self.puck, PUCK)):
            # A soft edge shows a move of less than a pixel.
            cover = (0.5 + (RADIUS - np.hypot(axis - x, axis[::-1, None] - y)) / pixel).clip(0, 1)[..., None]
            image = image + cover * (colour - image)
        return {"observation": image.astype(np.uint8), "achieved_goal": self.puck.copy(), "desired_goal": self.goal.copy()}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.puck, self.decoy, self.goal = self.np_random.uniform(-0.9, 0.9, (3, 2)).astype(np.float32)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.puck = (self.puck + MAX_STEP * np.clip(action, -1, 1)).clip(-1, 1).astype(np.float32)
        reward = float(self.compute_reward(self.puck, self.goal, {}))
        return self._observe(), reward, False, False, {"is_success": reward == 0}

    def render(self) -> Any:
        discs = (self.goal, TOLERANCE, (77, 179, 77)), (self.decoy, RADIUS, DECOY), (self.puck, RADIUS, PUCK)
        strokes = [(complex(*at), complex(*at), radius, (red, green, blue)) for at, radius, (red, green, blue) in discs]
        return draw(strokes) if self.render_mode == "rgb_array" else None


def go_to_goal(obs: dict[str, np.ndarray]) -> np.ndarray:
    """A controller that solves it from the true position, for a batch of observations."""
    return ((obs["desired_goal"] - obs["achieved_goal"]) / MAX_STEP).clip(-1, 1)
