"""A heater behind a slow, coarse sensor and a dead time, and a PI controller for it.

The equations and their constants are those of the Temperature Control Lab's simulator (Kantor and Sandrock's ``tclab``).
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext.common.arguments import require_count
from sb3_ext.envs.drawing import draw
from sb3_ext.envs.logs import controller_logs

__all__ = ["HeaterEnv", "HeaterPI", "pi_logs"]

# Per second, for the rise above ambient of the heater, of its idle neighbour and of the sensor, and for 1% of power.
RATES = np.array([[-0.06, 0.01, 0, 200 / 5720], [0.01, -0.06, 0, 0], [1 / 140, 0, -1 / 140, 0], [0, 0, 0, 0]])
AMBIENT, SENSOR_NOISE, RESOLUTION = 21.0, 0.043, 0.3223
TIME_STEP, WARM_UP_STEPS, NOMINAL_POWER = 10, 60, 50.0
SETPOINT_RANGE, SETPOINT_CHANCE = (42.0, 58.0), 0.02
# One step, in Euler steps of a second.
TRANSITION = np.linalg.matrix_power(np.eye(4) + RATES, TIME_STEP)[:3]


class HeaterEnv(gym.Env[np.ndarray, np.ndarray]):
    """It observes the sensor's temperature and a setpoint that jumps at random, in °C, and sets the power in percent.

    A step of ten seconds costs the squared error. The heater's own temperature is hidden, and the sensor lags it by 140 s.

    :param delay: The steps before a new power takes effect.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, delay: int = 6, render_mode: str | None = None) -> None:
        require_count("delay", delay, 0)
        self.delay, self.render_mode = delay, render_mode
        self.observation_space = spaces.Box(0, 100, (2,), np.float32)
        self.action_space = spaces.Box(0, 100, (1,), np.float32)
        self.rises, self.pipe, self.setpoint = np.zeros(3), np.zeros(delay), 0.0

    def _measure(self) -> float:
        return (AMBIENT + self.rises[2] + self.np_random.normal(0, SENSOR_NOISE)) // RESOLUTION * RESOLUTION

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.rises, self.pipe = np.zeros(3), np.full(self.delay, NOMINAL_POWER)
        for _ in range(WARM_UP_STEPS):
            self.rises = TRANSITION @ np.append(self.rises, NOMINAL_POWER)
        self.setpoint = self.np_random.uniform(*SETPOINT_RANGE)
        return np.array([self._measure(), self.setpoint], np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        powers = np.append(self.pipe, np.clip(action, 0, 100))
        self.rises, self.pipe = TRANSITION @ np.append(self.rises, powers[0]), powers[1:]
        temperature = self._measure()
        cost = (temperature - self.setpoint) ** 2
        if self.np_random.random() < SETPOINT_CHANCE:
            self.setpoint = self.np_random.uniform(*SETPOINT_RANGE)
        return np.array([temperature, self.setpoint], np.float32), -float(cost), False, False, {}

    def render(self) -> Any:
        if self.render_mode != "rgb_array":
            return None
        foot, top, mark = (-0.9j + 1.8j * degrees / 100 for degrees in (0, AMBIENT + self.rises[2], self.setpoint))
        return draw(
            [
                (foot, 0.9j, 0.12, (220, 220, 220)),
                (foot, top, 0.1, (77, 130, 204)),
                (mark - 0.3, mark + 0.3, 0.015, (204, 77, 77)),
            ]
        )


class HeaterPI:
    """Call it with one observation, and ``reset`` it between episodes. The integral stops while the power is at a limit.

    :param gain: Percent per °C of error. The defaults are the best of a grid for six steps of dead time.
    :param reset_time: In seconds.
    :param highest_setpoint: It aims no higher than this, in °C.
    """

    def __init__(self, gain: float = 3.0, reset_time: float = 800.0, highest_setpoint: float = np.inf) -> None:
        self.gain, self.reset_time, self.highest_setpoint = gain, reset_time, highest_setpoint
        self.reset()

    def reset(self) -> None:
        self.integral = NOMINAL_POWER

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        error = min(float(obs[1]), self.highest_setpoint) - float(obs[0])
        wanted = self.gain * error + self.integral
        if 0 < wanted < 100:
            self.integral += self.gain * error * TIME_STEP / self.reset_time
        return np.array([min(max(wanted, 0), 100)], np.float32)


def pi_logs(n_steps: int = 4500, seed: int = 0, controller: HeaterPI | None = None, noise: float = 10.0) -> Any:
    """A DataFrame such as a plant's historian would give, of a PI controller with noise of this deviation on its power.

    :param n_steps: The rows.
    :param seed: Of the episodes and the noise.
    :param controller: By default, the tuned one.
    :param noise: In percent.
    """
    logs = controller_logs(
        "SB3Ext/Heater-v0", controller or HeaterPI(), n_steps, seed, noise, ["temperature", "setpoint", "power"]
    )
    return logs.drop(columns="terminated")
