"""Finds the gains of QuadTank's PI controller, and prints its cost on other episodes."""

import gymnasium as gym
import numpy as np
from scipy.optimize import minimize

from sb3_ext.envs.quad_tank import QuadTankPI


def mean_cost(controller: QuadTankPI, seeds: range) -> float:
    env, total = gym.make("SB3Ext/QuadTank-v0").unwrapped, 0.0
    for seed in seeds:
        obs, _ = env.reset(seed=seed)
        controller.reset()
        for _ in range(200):
            obs, reward, overflow, _, _ = env.step(controller(obs))
            total -= float(reward)
            if overflow:
                break
    return total / len(seeds)


if __name__ == "__main__":
    start = np.log([2, 2, 0.02, 0.02])
    best = minimize(
        lambda log_gains: mean_cost(QuadTankPI(*np.exp(log_gains).reshape(2, 2)), range(100, 115)),
        start,
        method="Nelder-Mead",
        options={"xatol": 0.05, "fatol": 0.1, "initial_simplex": np.vstack([start, start + 0.5 * np.eye(4)])},
    )
    proportional, integral = np.exp(best.x).reshape(2, 2)
    print(f"proportional {proportional.round(2)}, integral {integral.round(3)}")
    for name, controller in (("these gains", QuadTankPI(proportional, integral)), ("the shipped gains", QuadTankPI())):
        print(f"{name}: {mean_cost(controller, range(100)):.1f} an episode")
