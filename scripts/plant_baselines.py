"""MPC on the true equations of the heater and the reactor, and the scoring that the plants' scripts share."""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from scipy.linalg import solve_discrete_are
from scipy.optimize import lsq_linear, minimize

from sb3_ext.envs import heater, reactor


class HeaterMPC:
    """Linear MPC, with a Kalman filter for the hidden states and a predictor for the dead time."""

    def __init__(self, delay: int = 6, horizon: int = 20, move_cost: float = 1e-4) -> None:
        self.a, self.b, self.delay = heater.TRANSITION[:, :3], heater.TRANSITION[:, 3], delay
        p = solve_discrete_are(self.a.T, np.eye(3)[:, 2:], 1e-3 * np.eye(3), np.array([[0.01]]))
        self.kalman = p[:, 2] / (p[2, 2] + 0.01)
        powers = [np.linalg.matrix_power(self.a, k) for k in range(horizon + 1)]
        self.free = np.array([power[2] for power in powers[1:]])
        forced = [[(powers[i - j] @ self.b)[2] if j <= i else 0 for j in range(horizon)] for i in range(horizon)]
        self.root = move_cost**0.5
        self.matrix = np.vstack([forced, self.root * (np.eye(horizon) - np.eye(horizon, k=-1))])
        self.reset()

    def reset(self) -> None:
        self.last, self.pipe = heater.NOMINAL_POWER, [heater.NOMINAL_POWER] * self.delay
        self.x = np.linalg.solve(np.eye(3) - self.a, self.b) * self.last

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        measured, setpoint = obs + heater.RESOLUTION / 2 - heater.AMBIENT
        self.x = ahead = self.x + self.kalman * (measured - self.x[2])
        for queued in self.pipe:
            ahead = self.a @ ahead + self.b * queued
        target = np.r_[setpoint - self.free @ ahead, self.root * self.last, np.zeros(len(self.free) - 1)]
        self.last = lsq_linear(self.matrix, target, (0, 100), method="bvls").x[0]
        self.pipe.append(self.last)
        self.x = self.a @ self.x + self.b * self.pipe.pop(0)
        return np.float32([self.last]).clip(0, 100)


class ReactorMPC:
    """Nonlinear MPC by single shooting, with the limit as a hard constraint."""

    def __init__(self, horizon: int = 6) -> None:
        self.horizon = horizon
        self.reset()

    def reset(self) -> None:
        self.plan = np.full(self.horizon, 299.0)

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        known: dict[bytes, np.ndarray] = {}

        def course(plan: np.ndarray) -> np.ndarray:
            if plan.tobytes() not in known:
                states = [obs[:2].astype(float)]
                for jacket in plan:
                    states.append(reactor.advance(states[-1], jacket, float(obs[3])))
                known[plan.tobytes()] = np.array(states[1:])
            return known[plan.tobytes()]

        self.plan = minimize(
            lambda plan: 1e4 * np.square(course(plan)[:, 0] - obs[2]).sum(),
            np.r_[self.plan[1:], self.plan[-1]],
            method="SLSQP",
            bounds=[reactor.JACKET_RANGE] * self.horizon,
            constraints={"type": "ineq", "fun": lambda plan: reactor.LIMIT - 0.01 - course(plan)[:, 1]},
            options={"ftol": 1e-4},
        ).x
        return np.float32(self.plan[:1]).clip(*reactor.JACKET_RANGE)


class AsController:
    """A model's or a policy's deterministic ``predict``, with its state."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.reset()

    def reset(self) -> None:
        self.state = None

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        action, self.state = self.model.predict(obs, self.state, self.state is None, deterministic=True)
        return action


def episodes(env: gym.Env, controller: Any, n: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The observations after each step, the actions and the rewards, of the same ``n`` episodes for every controller."""
    for seed in range(1000, 1000 + n):
        obs, is_over, steps = env.reset(seed=seed)[0], False, []
        controller.reset()
        while not is_over:
            obs, reward, terminated, truncated, _ = env.step(action := controller(obs))
            steps.append((obs, action, reward))
            is_over = terminated or truncated
        observations, actions, rewards = map(np.array, zip(*steps, strict=True))
        yield observations, actions, rewards


def mean_cost(env: gym.Env, controller: Any, n: int) -> float:
    return round(float(np.mean([-rewards.sum() for *_, rewards in episodes(env, controller, n)])), 3)


def run_parts(doc: str | None, folder: str, *parts: Callable[[Path, int], dict[str, Any]]) -> None:
    """The command line of a script that prints one line of JSON for each of its parts."""
    parser, by_name = (
        argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter),
        {part.__name__: part for part in parts},
    )
    parser.add_argument("parts", nargs="+", choices=by_name)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path(folder))
    args = parser.parse_args()
    for name in args.parts:
        figures = by_name[name](args.folder / f"seed_{args.seed}", args.seed)
        print(json.dumps({"part": name, "seed": args.seed} | figures), flush=True)
