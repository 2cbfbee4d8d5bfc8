"""An electrically heated house under a time-of-day tariff, and a thermostat for it.

The equations are the two-capacity model of Bacher and Madsen (Energy and Buildings 43, 2011). The constants are our own.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy.linalg import expm

from sb3_ext.envs.drawing import draw_gauges
from sb3_ext.envs.logs import controller_logs

__all__ = ["COMFORT", "BuildingEnv", "BuildingPI", "known_future", "pi_logs", "reward"]

# Capacities in kWh/K, and conductances in kW/K.
AIR, MASS, AIR_TO_MASS, AIR_TO_OUTSIDE = 3.0, 25.0, 1.0, 0.12
POWER, MOST_GAINS, SENSOR_NOISE, COMFORT = 6.0, 0.3, 0.03, (20.0, 24.0)
TARIFF = np.repeat([0.1, 0.2, 0.5, 0.2, 0.1], [6, 10, 4, 2, 2])
OBSERVATIONS, ACTIONS = ["room", "outdoor", "outdoor_in_6h", "price", "price_in_2h", "clock_sin", "clock_cos"], ["heat"]
# Per hour, for the air, the mass, the outdoor temperature and the heat.
RATES = np.zeros((4, 4))
RATES[0] = np.array([-AIR_TO_MASS - AIR_TO_OUTSIDE, AIR_TO_MASS, AIR_TO_OUTSIDE, 1]) / AIR
RATES[1] = np.array([AIR_TO_MASS, -AIR_TO_MASS, 0, 0]) / MASS
TRANSITION = expm(RATES)[:2]


def reward(obs: Any, action: Any, next_obs: Any) -> Any:
    """The task's reward for a batch of steps, as a ``reward_fn``."""
    return -obs[:, 3] * action[:, 0]


def _calendar(hour: Any) -> list[Any]:
    return [TARIFF[hour % 24], TARIFF[(hour + 2) % 24], np.sin(hour * np.pi / 12), np.cos(hour * np.pi / 12)]


def known_future(obs: np.ndarray, n_steps: int = 48) -> np.ndarray:
    """(n_steps, 6) what an observation tells of all its columns but the room, after each of the next steps.

    :param obs: Its clock gives the tariff. The weather runs straight to its forecast, and then stays.
    :param n_steps: The hours ahead.
    """
    ahead, hour = np.arange(1, n_steps + 1), round(np.arctan2(obs[5], obs[6]) * 12 / np.pi)
    return np.column_stack([np.interp(ahead, [0, 6], obs[1:3]), np.full(n_steps, obs[2]), *_calendar(hour + ahead)])


class BuildingEnv(gym.Env[np.ndarray, np.ndarray]):
    """It observes the room, the weather and the price with their forecasts, and the clock. It sets the heat, in kW.

    A step of one hour costs its bill. The room should stay within ``COMFORT``, which is no part of the reward. Neither the
    temperature of the building's mass nor the heat from its occupants is measured.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = spaces.Box(
            np.array([5, -25, -25, 0, 0, -1, -1], np.float32), np.array([40, 30, 30, 1, 1, 1, 1], np.float32)
        )
        self.action_space = spaces.Box(0, POWER, (1,), np.float32)
        self._rest()

    def _rest(self) -> None:
        self.hour, self.temperatures, self.gains, self.fronts = 0, np.full(2, 21.0), MOST_GAINS / 2, [0.0]

    def _outdoor(self, ahead: int = 0) -> float:
        while len(self.fronts) <= ahead:
            self.fronts.append(0.98 * self.fronts[-1] + self.np_random.normal(0, 0.5))
        return 3 + self.fronts[ahead] + 4 * np.cos((self.hour + ahead - 15) * np.pi / 12)

    def _observe(self) -> np.ndarray:
        room = self.temperatures[0] + self.np_random.normal(0, SENSOR_NOISE)
        return np.array([room, self._outdoor(), self._outdoor(6), *_calendar(self.hour)], np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._rest()
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        heat = float(np.clip(action, 0, POWER).item())
        self.gains = np.clip(self.gains + self.np_random.normal(0, 0.04), 0, MOST_GAINS)
        self.temperatures = TRANSITION @ [*self.temperatures, self._outdoor(), heat + self.gains]
        bill = float(TARIFF[self.hour % 24] * heat)
        self.hour, self.fronts = self.hour + 1, self.fronts[1:]
        return self._observe(), -bill, False, False, {}

    def render(self) -> Any:
        if self.render_mode != "rgb_array":
            return None
        room, *band = (np.array([self.temperatures[0], *COMFORT]) - 22) / 4
        return draw_gauges((room, band))


class BuildingPI:
    """A thermostat. Call it with one observation, and ``reset`` it between episodes.

    :param setpoint: In °C. The default is as low as it can be without leaving the band.
    :param gain: In kW for each kelvin of error.
    :param reset_time: In hours.
    """

    def __init__(self, setpoint: float = 20.4, gain: float = 2.0, reset_time: float = 3.0) -> None:
        self.setpoint, self.gain, self.reset_time = setpoint, gain, reset_time
        self.reset()

    def reset(self) -> None:
        self.integral = 2.0

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        push = self.gain * (self.setpoint - float(obs[0]))
        self.integral = np.clip(self.integral + push / self.reset_time, 0, POWER)
        return np.array([np.clip(push + self.integral, 0, POWER)], np.float32)


class _RestlessPI(BuildingPI):
    def __init__(self, seed: int) -> None:
        super().__init__(21.0)
        self.rng = np.random.default_rng([seed, 1])

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        if self.rng.random() < 1 / 12:
            self.setpoint = self.rng.uniform(20.4, 23.2)
        return super().__call__(obs)


def pi_logs(n_steps: int = 2000, seed: int = 0, noise: float = 0.6) -> Any:
    """A DataFrame of one unbroken record of the thermostat, whose setpoint is changed about twice a day.

    :param n_steps: The rows.
    :param seed: Of the weather, the setpoints and the noise.
    :param noise: Its deviation on the heat, in kW.
    """
    names = OBSERVATIONS + ACTIONS
    logs = controller_logs("SB3Ext/Building-v0", _RestlessPI(seed), n_steps, seed, noise, names, max_episode_steps=-1)
    return logs[[*names, "reward"]]
