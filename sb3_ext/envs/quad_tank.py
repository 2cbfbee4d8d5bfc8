"""The quadruple-tank process (Johansson 2000) at its minimum-phase operating point, and a PI controller for it."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext.envs.drawing import draw
from sb3_ext.envs.logs import controller_logs

__all__ = ["QuadTankEnv", "QuadTankPI", "pi_logs"]

# The paper's rig, in centimetres, seconds and volts. Tanks 1 and 2 are the lower ones; 3 drains into 1, and 4 into 2.
TANK_AREAS = np.array([28.0, 32.0, 28.0, 32.0])
OUTLET_AREAS = np.array([0.071, 0.057, 0.071, 0.057])
PUMP_GAINS = np.array([3.33, 3.35])
# The share of each pump's flow (columns) that each tank (rows) gets.
VALVES = np.array([[0.7, 0.0], [0.0, 0.6], [0.0, 0.4], [0.3, 0.0]])
GRAVITY, HEIGHT, NOMINAL_VOLTS = 981.0, 20.0, 3.0

MAX_VOLTS, TIME_STEP, SUBSTEPS = 10.0, 5.0, 5
SETPOINT_RANGE, SETPOINT_CHANCE = (8.0, 16.0), 0.02
PUMP_COST, OVERFLOW_COST = 0.01, 10_000.0


def level_rates(levels: np.ndarray, flows: np.ndarray) -> np.ndarray:
    """How fast the four levels rise, in cm/s, given the two pumps' flows in cm³/s."""
    outflows = OUTLET_AREAS * np.sqrt(2 * GRAVITY * levels)
    return (VALVES @ flows - outflows + np.array([outflows[2], outflows[3], 0, 0])) / TANK_AREAS


class QuadTankEnv(gym.Env[np.ndarray, np.ndarray]):
    """Two pumps hold the two lower tanks at setpoints that jump at random. It observes the four levels and the setpoints.

    A step costs the squared errors in cm², and a little for the pumps. An overflow ends the episode at a cost of 10,000.

    :param sensor_noise: The deviation of each measured level, in cm. The cost is that of the true levels.
    :param pump_efficiency: The share of its nominal flow that each pump delivers.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(
        self, sensor_noise: float = 0.1, pump_efficiency: Sequence[float] = (1.0, 1.0), render_mode: str | None = None
    ) -> None:
        if not sensor_noise >= 0:
            raise ValueError(f"sensor_noise must be at least 0 cm, got {sensor_noise!r}")
        if np.shape(pump_efficiency) != (2,) or not min(pump_efficiency) >= 0:
            raise ValueError(f"pump_efficiency must be two numbers of at least 0, got {pump_efficiency!r}")
        self.sensor_noise = sensor_noise
        self.pump_efficiency = np.array(pump_efficiency, dtype=float)
        self.render_mode = render_mode
        self.observation_space = spaces.Box(0, HEIGHT, (6,), np.float32)
        self.action_space = spaces.Box(0, MAX_VOLTS, (2,), np.float32)
        self.levels, self.setpoints = np.zeros(4), np.zeros(2)

    def _observe(self) -> np.ndarray:
        measured = self.levels + self.np_random.normal(0, self.sensor_noise, 4)
        return np.concatenate([measured.clip(0, HEIGHT), self.setpoints], dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.levels = np.concatenate([self.np_random.uniform(*SETPOINT_RANGE, 2), self.np_random.uniform(1, 3, 2)])
        self.setpoints = self.np_random.uniform(*SETPOINT_RANGE, 2)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        volts = np.clip(action, 0, MAX_VOLTS)
        for _ in range(SUBSTEPS):
            rates = level_rates(self.levels, self.pump_efficiency * PUMP_GAINS * volts)
            self.levels = np.maximum(self.levels + TIME_STEP / SUBSTEPS * rates, 0)
        overflow = bool(self.levels.max() >= HEIGHT)
        cost = np.square(self.levels[:2] - self.setpoints).sum() + PUMP_COST * np.square(volts - NOMINAL_VOLTS).sum()
        if self.np_random.random() < SETPOINT_CHANCE:
            self.setpoints = self.np_random.uniform(*SETPOINT_RANGE, 2)
        return self._observe(), -float(cost + OVERFLOW_COST * overflow), overflow, False, {}

    def render(self) -> Any:
        if self.render_mode != "rgb_array":
            return None
        floors, scale = np.array([-0.4 - 1j, 0.4 - 1j, -0.4 + 0.1j, 0.4 + 0.1j]), 0.8j / HEIGHT
        tanks = [(floor, floor + scale * HEIGHT, 0.12, (220, 220, 220)) for floor in floors]
        water = [(floor, floor + scale * level, 0.1, (77, 130, 204)) for floor, level in zip(floors, self.levels, strict=True)]
        marks = [(mark - 0.2, mark + 0.2, 0.015, (204, 77, 77)) for mark in floors[:2] + scale * self.setpoints]
        return draw([*tanks, *water, *marks])


class QuadTankPI:
    """One PI loop from each lower tank to its own pump. Call it with one observation, and ``reset`` it between episodes.

    The integral stops while its pump is at a limit. The default gains minimise the task's mean cost.

    :param proportional: Volts per centimetre of error, for each loop.
    :param integral: Volts per centimetre and second.
    """

    def __init__(self, proportional: Sequence[float] = (2.54, 2.63), integral: Sequence[float] = (0.1, 0.072)) -> None:
        self.proportional, self.integral = np.array(proportional), np.array(integral)
        self.reset()

    def reset(self) -> None:
        self.bias = np.full(2, NOMINAL_VOLTS)

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        error = obs[4:] - obs[:2]
        wanted = self.bias + self.proportional * error
        volts = wanted.clip(0, MAX_VOLTS)
        self.bias = self.bias + (volts == wanted) * self.integral * TIME_STEP * error
        return volts.astype(np.float32)


def pi_logs(n_steps: int = 10_000, seed: int = 0, controller: QuadTankPI | None = None, noise: float = 0.5) -> Any:
    """A DataFrame such as a plant's historian would give, of a PI controller with noise of this deviation on its volts.

    :param n_steps: The rows.
    :param seed: Of the episodes and the noise.
    :param controller: By default, the tuned one.
    :param noise: In volts.
    """
    names = [*(f"level_{tank}" for tank in range(1, 5)), "setpoint_1", "setpoint_2", "pump_1", "pump_2"]
    logs = controller_logs("SB3Ext/QuadTank-v0", controller or QuadTankPI(), n_steps, seed, noise, names)
    return logs.rename(columns={"terminated": "overflow"})
