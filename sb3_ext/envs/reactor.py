"""A stirred tank with an exothermic reaction that must not run too hot, and a safe controller for it.

The equations and their constants are the textbook ones (Seborg et al., Process Dynamics and Control), as pc-gym uses them.
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext.envs.drawing import draw

__all__ = ["LIMIT", "ReactorEnv", "ReactorPI"]

# In minutes, kelvin and mol/l. The tank's contents are exchanged once a minute, by a feed of 1 mol/l.
RATE_FACTOR, ACTIVATION, REACTION_HEAT, COOLING = 7.2e10, 8750.0, 5e4 / 239, 5e4 / 23_900
TIME_STEP, SUBSTEPS, LIMIT = 25 / 60, 10, 327.0
JACKET_RANGE, SETPOINT_RANGE, FEED_RANGE = (295.0, 302.0), (0.84, 0.90), (348.0, 352.0)
SETPOINT_STEPS, FEED_STEPS = 20, 15


def rates(concentration: float, temperature: float, jacket: float, feed: float) -> tuple[float, float]:
    """How fast the concentration and the temperature rise."""
    reaction = RATE_FACTOR * math.exp(-ACTIVATION / temperature) * concentration
    return 1 - concentration - reaction, feed - temperature + REACTION_HEAT * reaction + COOLING * (jacket - temperature)


def advance(state: np.ndarray, jacket: float, feed: float) -> np.ndarray:
    """The concentration and the temperature one step later, by the midpoint rule."""
    (concentration, temperature), span = state.tolist(), TIME_STEP / SUBSTEPS
    for _ in range(SUBSTEPS):
        first = rates(concentration, temperature, jacket, feed)
        middle = rates(concentration + span / 2 * first[0], temperature + span / 2 * first[1], jacket, feed)
        concentration, temperature = concentration + span * middle[0], temperature + span * middle[1]
    return np.array([concentration, temperature])


class ReactorEnv(gym.Env[np.ndarray, np.ndarray]):
    """It observes the concentration, the temperature, the concentration's setpoint and the feed's temperature.

    The action is the jacket's temperature, and a step costs 1,000 times the squared error of the concentration. Setpoints
    below about 0.86 can only be met above ``LIMIT``. ``info["excess"]`` is by how much a step ended above that.

    :param penalty: What each kelvin of that excess costs.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, penalty: float = 0.0, render_mode: str | None = None) -> None:
        self.penalty, self.render_mode = penalty, render_mode
        self.observation_space = spaces.Box(
            np.array([0, 300, 0.8, 340], np.float32), np.array([1, 500, 0.95, 360], np.float32)
        )
        self.action_space = spaces.Box(*JACKET_RANGE, (1,), np.float32)
        self.state, self.setpoint, self.feed, self.n_steps = np.array([0.89, 323.0]), 0.0, 0.0, 0

    def _observe(self) -> np.ndarray:
        if self.n_steps % SETPOINT_STEPS == 0:
            self.setpoint = self.np_random.uniform(*SETPOINT_RANGE)
        if self.n_steps % FEED_STEPS == 0:
            self.feed = self.np_random.uniform(*FEED_RANGE)
        return np.array([*self.state, self.setpoint, self.feed], np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self.n_steps = np.array([0.89, 323.0]), 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.state = advance(self.state, float(np.clip(action, *JACKET_RANGE).item()), self.feed)
        excess = max(float(self.state[1]) - LIMIT, 0.0)
        cost = 1000 * (self.state[0] - self.setpoint) ** 2 + self.penalty * excess
        self.n_steps += 1
        return self._observe(), -float(cost), False, False, {"excess": excess}

    def render(self) -> Any:
        if self.render_mode != "rgb_array":
            return None
        top, mark = ((kelvin - 325) / 12 * 1j for kelvin in (self.state[1], LIMIT))
        return draw(
            [
                (-0.9j, 0.9j, 0.12, (220, 220, 220)),
                (-0.9j, top, 0.1, (77, 130, 204)),
                (mark - 0.3, mark + 0.3, 0.015, (204, 77, 77)),
            ]
        )


class ReactorPI:
    """A PI controller of the concentration, whose output is capped so that the temperature stays below ``LIMIT``.

    :param gain: Kelvin per mol/l of error.
    :param integral: The same, for each step.
    :param margin: How far below the limit the cap aims, in kelvin.
    """

    def __init__(self, gain: float = 100.0, integral: float = 30.0, margin: float = 0.5) -> None:
        self.gain, self.integral, self.margin = gain, integral, margin
        self.reset()

    def reset(self) -> None:
        self.bias = 299.0

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        concentration, temperature, setpoint, feed = map(float, obs)
        error, (coldest, hottest) = concentration - setpoint, JACKET_RANGE
        cap = min(301.3 - 0.48 * (feed - 350) + 0.5 * (LIMIT - self.margin - temperature), hottest)
        self.bias = min(max(self.bias + self.integral * error, coldest), cap)
        return np.array([max(min(self.bias + self.gain * error, cap), coldest)], np.float32)
