"""A distillation column with two coupled loops, dead times and an unmeasured feed, and PI controllers for it.

The transfer functions are those of Wood and Berry's methanol column (Chemical Engineering Science 28, 1973).
"""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext.envs.drawing import draw_gauges
from sb3_ext.envs.logs import controller_logs

__all__ = ["ColumnEnv", "ColumnPI", "pi_logs", "reward"]

# From the reflux, the steam and the feed (columns) to the top and the bottom (rows). The feed's dead times are rounded.
GAINS = np.array([[12.8, -18.9, 3.8], [6.6, -19.4, 4.9]])
POLES = np.exp(-1 / np.array([[16.7, 21.0, 14.9], [10.9, 14.4, 13.2]]))
DELAYS = np.array([[1, 3, 8], [7, 3, 3]])
# The bottom works at 1.5% and not at the paper's 0.5%, so that the linear model stays positive.
COMPOSITIONS, FLOWS, FLOW_SPAN = np.array([96.25, 1.5]), np.array([1.95, 1.71]), 0.5
JUMP_SIZES, JUMP_CHANCE, SENSOR_NOISE = np.array([0.5, 0.5, 0.1]), 1 / 150, 0.02
OBSERVATIONS, ACTIONS = ["top", "bottom", "top_setpoint", "bottom_setpoint"], ["reflux", "steam"]


def reward(obs: Any, action: Any, next_obs: Any) -> Any:
    """The task's reward for a batch of steps, as a ``reward_fn``."""
    return -((next_obs[:, :2] - obs[:, 2:]) ** 2).sum(1)


class ColumnEnv(gym.Env[np.ndarray, np.ndarray]):
    """It observes the compositions at the top and the bottom, with their setpoints, and sets the reflux and the steam.

    A step of one minute costs the squared errors. The setpoints and the feed, which is not measured, jump at random.

    :param script: In place of those jumps, it gives both setpoints and the feed at each minute, as deviations from the
        operating point.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, script: Callable[[int], Sequence[float]] | None = None, render_mode: str | None = None) -> None:
        self.script, self.render_mode = script, render_mode
        self.observation_space = spaces.Box(np.tile([85, -10], 2), np.tile([110, 15], 2), dtype=np.float32)
        self.action_space = spaces.Box(*np.array([FLOWS - FLOW_SPAN, FLOWS + FLOW_SPAN], np.float32))
        self._rest()

    def _rest(self) -> None:
        self.minute, self.lags, self.inputs = 0, np.zeros((2, 3)), np.zeros((DELAYS.max() + 1, 3))
        self.outside = np.array(self.script(0), float) if self.script else np.zeros(3)

    def _observe(self) -> np.ndarray:
        measured = self.lags.sum(1) + self.np_random.normal(0, SENSOR_NOISE, 2)
        return np.concatenate([COMPOSITIONS + measured, COMPOSITIONS + self.outside[:2]], dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._rest()
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        flows, setpoints = np.clip(action - FLOWS, -FLOW_SPAN, FLOW_SPAN), COMPOSITIONS + self.outside[:2]
        self.inputs = np.vstack([np.append(flows, self.outside[2]), self.inputs[:-1]])
        self.lags = POLES * self.lags + (1 - POLES) * GAINS * self.inputs[DELAYS, np.arange(3)]
        self.minute += 1
        jumps, values = self.np_random.random(3) < JUMP_CHANCE, self.np_random.uniform(-1, 1, 3) * JUMP_SIZES
        self.outside = np.array(self.script(self.minute), float) if self.script else np.where(jumps, values, self.outside)
        obs = self._observe()
        return obs, -float(np.square(obs[:2] - setpoints).sum()), False, False, {}

    def render(self) -> Any:
        if self.render_mode != "rgb_array":
            return None
        return draw_gauges(*((level, [setpoint]) for level, setpoint in zip(self.lags.sum(1), self.outside[:2], strict=True)))


class ColumnPI:
    """The top on the reflux, and the bottom on the steam. Call it with one observation, and ``reset`` it between episodes.

    :param gains: In lb/min for 1% of error. The defaults are the cheapest of a search on the true plant.
    :param reset_times: In minutes.
    """

    def __init__(self, gains: Sequence[float] = (0.292, -0.111), reset_times: Sequence[float] = (14.2, 10.4)) -> None:
        self.gains, self.reset_times = np.array(gains), np.array(reset_times)
        self.reset()

    def reset(self) -> None:
        self.integral = np.zeros(2)

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        push = self.gains * (obs[2:] - obs[:2])
        self.integral = np.clip(self.integral + push / self.reset_times, -FLOW_SPAN, FLOW_SPAN)
        return (FLOWS + np.clip(push + self.integral, -FLOW_SPAN, FLOW_SPAN)).astype(np.float32)


class _DitheredPI(ColumnPI):
    """Luyben's BLT tuning, with a binary dither that switches about every five minutes."""

    def __init__(self, dither: float, seed: int) -> None:
        super().__init__((0.375, -0.075), (8.29, 23.6))
        self.dither, self.rng = np.full(2, dither), np.random.default_rng([seed, 1])

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        self.dither = np.where(self.rng.random(2) < 0.2, -self.dither, self.dither)
        return super().__call__(obs) + self.dither


def pi_logs(n_steps: int = 4000, seed: int = 0, dither: float = 0.02) -> Any:
    """A DataFrame of one unbroken record of two PI loops, with a binary dither on both flows.

    :param n_steps: The rows.
    :param seed: Of the plant and the dither.
    :param dither: In lb/min. The default is about 1% of each flow.
    """
    controller, names = _DitheredPI(dither, seed), OBSERVATIONS + ACTIONS
    return controller_logs("SB3Ext/Column-v0", controller, n_steps, seed, 0, names, max_episode_steps=-1)[[*names, "reward"]]
