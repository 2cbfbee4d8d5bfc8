"""The underwater task as a real vehicle has it: with a colour camera, and no depth sensor."""

import math
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from sb3_ext.envs import underwater_maths as maths
from sb3_ext.envs.underwater import UnderwaterNavEnv

__all__ = ["UnderwaterCameraEnv"]

PIXEL_NOISE = 0.01
# The ranges, by channel, from which each episode draws its colours.
WATER = (0.02, 0.25, 0.3), (0.15, 0.5, 0.6)
SAND = (0.55, 0.5, 0.3), (0.85, 0.75, 0.55)
ROCK = (0.1, 0.1, 0.1), (0.7, 0.6, 0.5)
SKY = np.array([0.75, 0.9, 1.0])


class UnderwaterCameraEnv(UnderwaterNavEnv):
    """``UnderwaterNavEnv`` with the newest RGB image as ``camera``, in place of the history of depth images.

    The other arguments and entries are the same, but visibility is random and observed by default. Each episode has its own
    colours of water, sand and rock.
    """

    def __init__(
        self,
        image_size: Sequence[int] = (16, 32),
        visibility: float | str = "random",
        observe_visibility: bool = True,
        history: int = 4,
        n_pillars: int = 6,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(image_size, visibility, observe_visibility, history, n_pillars, render_mode)
        self.keys.remove("depth")
        camera = spaces.Box(0, 255, (self.rows, self.columns, 3), np.uint8)
        self.observation_space = spaces.Dict({key: self.observation_space[key] for key in self.keys} | {"camera": camera})  # type: ignore[index]

    def _furnish(self) -> None:
        super()._furnish()
        uniform = self.np_random.uniform
        self.water, self.sand, self.rocks = uniform(*WATER), uniform(*SAND), uniform(*ROCK, (self.n_pillars, 3))

    def _look(self, distances: np.ndarray) -> dict[str, np.ndarray]:
        self.distances = np.minimum(distances, maths.FAR)
        headings, slopes = self.yaw + self.yaws[:-1], self.slopes[:-1, None]
        x, y = self.place[0] + self.distances * np.cos(headings), self.place[1] + self.distances * np.sin(headings)
        z = self.place[2] + self.distances * slopes
        colours = np.where((slopes < 0)[..., None], self.sand, SKY)
        if self.n_pillars > 0:
            gaps = np.hypot(x[..., None] - self.pillars[:, 0], y[..., None] - self.pillars[:, 1]) - self.pillars[:, 2]
            is_rock = (gaps.min(2) < 1e-6) & (z > 1e-6) & (z < maths.SURFACE - 1e-6)
            colours = np.where(is_rock[..., None], self.rocks[gaps.argmin(2)], colours)
        # A mottled texture, in a light that fades toward the seabed.
        shade = (1 + 0.2 * np.sin(5 * x + 3 * z) * np.sin(4 * y - 5 * z)) * (
            0.7 + 0.3 * z.clip(0, maths.SURFACE) / maths.SURFACE
        )
        seen = maths.through_water(colours * shade[..., None], self.water, self.true_depth(), self.episode_visibility)
        self.image = (255 * self.np_random.normal(seen, PIXEL_NOISE).clip(0, 1)).round().astype(np.uint8)
        return {}

    def _observation(self) -> dict[str, np.ndarray]:
        return self.seen | {"camera": self.image}

    def true_depth(self) -> np.ndarray:
        """(rows, columns): the metres along each ray of the newest image, up to 50 level metres."""
        return self.distances * np.hypot(1, self.slopes[:-1, None])

    def glimpse(self) -> tuple[np.ndarray, np.ndarray]:
        """An image and its true depth, from a random place in this episode's field that the vehicle could be in.

        It moves the vehicle there.
        """
        uniform = self.np_random.uniform
        while True:
            self.place = uniform([0, -3, maths.CRASH_HEIGHT], [self.goal[0], 3, maths.SURFACE - maths.CRASH_DEPTH])
            if maths.clearance(self.place, self.pillars) >= maths.CRASH_DISTANCE:
                break
        self.yaw = uniform(-math.pi / 2, math.pi / 2)
        self._sense(np.zeros(2))
        return self.image, self.true_depth()
