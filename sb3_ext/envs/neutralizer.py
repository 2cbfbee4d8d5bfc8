"""A tank in which a base neutralises a buffered acid, and a PI controller for it.

The reaction invariants and the constants are those of Hall and Seborg's rig (Henson and Seborg, IEEE Transactions on Control
Systems Technology 2, 1994), with the level held constant.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy.optimize import brentq

from sb3_ext.envs.drawing import draw_gauges
from sb3_ext.envs.logs import controller_logs

__all__ = ["NeutralizerEnv", "NeutralizerPI", "pi_logs", "reward"]

# The charge and the carbonate (rows) of the acid, the buffer and the base (columns), in mol/l. Flows are in ml/s.
STREAMS = np.array([[3e-3, -3e-2, -3.05e-3], [0, 3e-2, 5e-5]])
ACID, BUFFER, BASE, MOST_BASE = 16.6, 0.55, 15.6, 30.0
VOLUME, PK1, PK2, TIME_STEP, SENSOR_NOISE = 2900.0, 6.35, 10.25, 15.0, 0.02
SETPOINT_RANGE, SETPOINT_CHANCE, ACID_SPAN, ACID_CHANCE = (6.0, 9.0), 1 / 40, 0.3, 1 / 100
OBSERVATIONS, ACTIONS = ["ph", "setpoint"], ["base"]


def reward(obs: Any, action: Any, next_obs: Any) -> Any:
    """The task's reward for a batch of steps, as a ``reward_fn``."""
    return -((next_obs[:, 0] - obs[:, 1]) ** 2)


def mixture(base: float, acid: float = ACID) -> np.ndarray:
    """The two invariants at which the tank comes to rest."""
    return STREAMS @ [acid, BUFFER, base] / (acid + BUFFER + base)


def ph_of(invariants: np.ndarray) -> float:
    """The pH at which the charges balance."""
    charge, carbonate = invariants.tolist()

    def imbalance(ph: float) -> float:
        acid, base = 10 ** (PK1 - ph), 10 ** (ph - PK2)
        return charge + 10 ** (ph - 14) - 10**-ph + carbonate * (1 + 2 * base) / (1 + acid + base)

    return brentq(imbalance, 0, 14)


class NeutralizerEnv(gym.Env[np.ndarray, np.ndarray]):
    """It observes the pH and a setpoint that jumps at random, and sets the flow of base in ml/s.

    A step of 15 seconds costs the squared error. The flow of acid, which is not measured, jumps too. Over the setpoints'
    range, the plant's gain changes tenfold.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = spaces.Box(0, 14, (2,), np.float32)
        self.action_space = spaces.Box(0, MOST_BASE, (1,), np.float32)
        self.invariants, self.acid, self.setpoint = mixture(BASE), ACID, 7.0

    def _measure(self) -> float:
        return ph_of(self.invariants) + self.np_random.normal(0, SENSOR_NOISE)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.invariants, self.acid, self.setpoint = mixture(BASE), ACID, 7.0
        return np.array([self._measure(), self.setpoint], np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        base = float(np.clip(action, 0, MOST_BASE).item())
        rest, kept = mixture(base, self.acid), np.exp(-TIME_STEP * (self.acid + BUFFER + base) / VOLUME)
        self.invariants = rest + kept * (self.invariants - rest)
        ph = self._measure()
        cost = (ph - self.setpoint) ** 2
        if self.np_random.random() < SETPOINT_CHANCE:
            self.setpoint = self.np_random.uniform(*SETPOINT_RANGE)
        if self.np_random.random() < ACID_CHANCE:
            self.acid = ACID + self.np_random.uniform(-ACID_SPAN, ACID_SPAN)
        return np.array([ph, self.setpoint], np.float32), -float(cost), False, False, {}

    def render(self) -> Any:
        return draw_gauges((ph_of(self.invariants) / 7 - 1, [self.setpoint / 7 - 1])) if self.render_mode else None


class NeutralizerPI:
    """Call it with one observation, and ``reset`` it between episodes.

    :param gain: In ml/s for each unit of pH. The defaults are the best of a grid.
    :param reset_time: In seconds.
    """

    def __init__(self, gain: float = 3.5, reset_time: float = 60.0) -> None:
        self.gain, self.reset_time = gain, reset_time
        self.reset()

    def reset(self) -> None:
        self.integral = BASE

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        push = self.gain * float(obs[1] - obs[0])
        self.integral = np.clip(self.integral + push * TIME_STEP / self.reset_time, 0, MOST_BASE)
        return np.array([np.clip(push + self.integral, 0, MOST_BASE)], np.float32)


def pi_logs(n_steps: int = 4000, seed: int = 0, noise: float = 1.0) -> Any:
    """A DataFrame of one unbroken record of the PI controller, with noise on its flow.

    :param n_steps: The rows.
    :param seed: Of the plant and the noise.
    :param noise: Its deviation, in ml/s.
    """
    names = OBSERVATIONS + ACTIONS
    logs = controller_logs("SB3Ext/Neutralizer-v0", NeutralizerPI(), n_steps, seed, noise, names, max_episode_steps=-1)
    return logs[[*names, "reward"]]
