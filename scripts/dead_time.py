"""Measure HMBSAC on the heater with six steps of dead time.

    python scripts/dead_time.py --seed 0 baselines offline returns figure scratch no_history

Each part prints one line of JSON. ``returns`` and ``figure`` take the model that ``offline`` leaves in the folder.
"""

import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from plant_baselines import AsController, HeaterMPC, episodes, mean_cost, run_parts
from scipy.stats import spearmanr

from sb3_ext import HMBSAC
from sb3_ext.demonstrations import Demonstrations
from sb3_ext.envs.heater import HeaterPI, pi_logs

TASK, N_EPISODES = "SB3Ext/Heater-v0", 30
SETTINGS: dict[str, Any] = {"gamma": 0.97, "exogenous": [1]}


def cost(controller: Any) -> float:
    return mean_cost(gym.make(TASK), controller, N_EPISODES)


def baselines(folder: Path, seed: int) -> dict[str, Any]:
    grid = {(gain, time): cost(HeaterPI(gain, time)) for gain in (2, 3, 4, 6) for time in (200, 400, 800, 1600)}
    best = min(grid, key=grid.__getitem__)
    return {"best_pi": [*best, grid[best]], "default_pi": cost(HeaterPI()), "mpc": cost(HeaterMPC())}


def from_logs(seed: int, **settings: Any) -> HMBSAC:
    data = Demonstrations.from_table(pi_logs(4500, seed), ["temperature", "setpoint"], "power", "reward", episode="batch")
    return HMBSAC("MlpPolicy", TASK, seed=seed, **SETTINGS | settings).learn_offline(data, 3000)


def scored(model: HMBSAC) -> dict[str, Any]:
    return {"cost": cost(AsController(model)), "history": model.policy.window[2:]}


def offline(folder: Path, seed: int) -> dict[str, Any]:
    (model := from_logs(seed)).save(folder / "offline")
    return scored(model)


def no_history(folder: Path, seed: int) -> dict[str, Any]:
    return scored(from_logs(seed, history=0))


def scratch(folder: Path, seed: int) -> dict[str, Any]:
    model = HMBSAC("MlpPolicy", TASK, seed=seed, **SETTINGS)
    return {
        f"at_{total}": scored(model.learn(total - model.num_timesteps, reset_num_timesteps=False)) for total in (1000, 3000)
    }


def returns(folder: Path, seed: int) -> dict[str, Any]:
    """The last three controllers are unstable."""
    model, env = HMBSAC.load(folder / "offline"), gym.make(TASK)
    starts = np.array([env.reset(seed=1000 + episode)[0] for episode in range(100)])
    tunings = [(3, 800), (2, 200), (4, 200), (1, 200), (0.5, 400), (0.1, 800), (6, 200), (12, 100), (3, 25), (30, 100)]
    true = np.array([-mean_cost(env, HeaterPI(*tuning), 100) for tuning in tunings])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        estimates = [model.estimate_return(HeaterPI(*tuning), starts, 150) for tuning in tunings]
    low, mean, high = np.array(estimates).T
    return {
        "inside": int(((low <= true) & (true <= high)).sum()),
        "rank_correlation": round(spearmanr(true, mean).statistic, 3),
        "in_doubt": [bool(estimate.doubts) for estimate in estimates],
        "true_low_mean_high": np.stack([true, low, mean, high], 1).round().astype(int).tolist(),
    }


def figure(folder: Path, seed: int) -> dict[str, Any]:
    picture = Figure((7.5, 4.8), layout="constrained")
    top, bottom = picture.subplots(2, sharex=True, height_ratios=(3, 2))
    for name, controller in {
        "PI": HeaterPI(),
        "MPC": HeaterMPC(),
        "HMBSAC": AsController(HMBSAC.load(folder / "offline")),
    }.items():
        [(obs, actions, rewards)] = episodes(gym.make(TASK), controller, 1)
        minutes = np.arange(1, len(obs) + 1) / 6
        top.plot(minutes, obs[:, 0], label=f"{name}, cost {-rewards.sum():,.0f}")
        bottom.step(minutes, actions[:, 0], linewidth=1)
    top.step(minutes, obs[:, 1], "k:", where="post", label="setpoint")
    top.set(ylabel="Temperature (°C)")
    top.legend()
    bottom.set(xlabel="Minutes", ylabel="Power (%)")
    picture.savefig(folder / "heater.png", dpi=110)
    return {"file": str(folder / "heater.png")}


if __name__ == "__main__":
    run_parts(__doc__, "logs/dead_time", baselines, offline, returns, figure, scratch, no_history)
