"""Measure the way from logs to a controller on the quadruple tank, for docs/logs.md.

    python scripts/quad_tank_logs.py --seed 0 offline bands returns online drift

Each part prints one line of JSON. The later ones start from the model that ``offline`` leaves in the folder.
"""

import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from compare_quad_tank import score, score_model
from plant_baselines import run_parts
from scipy.optimize import minimize
from scipy.stats import spearmanr
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext import BC, GAIL, HMBSAC
from sb3_ext._registry import ALGORITHMS
from sb3_ext.common.yaml_files import read_mapping
from sb3_ext.demonstrations import Demonstrations
from sb3_ext.envs.quad_tank import QuadTankPI, pi_logs

TASK, WORN = "SB3Ext/QuadTank-v0", {"pump_efficiency": (0.7, 1.0)}
UPDATES = 3000
# The limits of the soak: on the lower tanks' levels in cm, and on a pump's change in volts.
HIGHEST, MOST_CHANGE = 17.0, 4.0
# What the part "retune" finds.
RETUNED = (3.177, 2.499), (0.156, 0.063)
COLUMNS: dict[str, Any] = dict(
    observations=["level_1", "level_2", "level_3", "level_4", "setpoint_1", "setpoint_2"],
    actions=["pump_1", "pump_2"],
    reward="reward",
    episode="batch",
    terminated="overflow",
)


def scaled_pi(proportional: float, integral: float) -> QuadTankPI:
    tuned = QuadTankPI()
    return QuadTankPI(proportional * tuned.proportional, integral * tuned.integral)


def against(baseline: float, model: Any, **env_kwargs: Any) -> dict[str, float]:
    cost, n_overflows = score_model(model, **env_kwargs)
    return {"cost_ratio": round(cost / baseline, 3), "overflows": n_overflows}


def from_logs(controller: QuadTankPI, seed: int) -> tuple[HMBSAC, dict[str, Any]]:
    data = Demonstrations.from_table(pi_logs(10_000, seed, controller), **COLUMNS)
    baseline = score(lambda: controller)[0]
    clone = HMBSAC("MlpPolicy", TASK, seed=seed, model_gradient_steps=1).learn_offline(data, 0)
    model = HMBSAC("MlpPolicy", TASK, seed=seed).learn_offline(data, UPDATES)
    return model, {"logged_pi_cost": round(baseline, 1), "clone": against(baseline, clone), "policy": against(baseline, model)}


def offline(folder: Path, seed: int) -> dict[str, Any]:
    model, figures = from_logs(QuadTankPI(), seed)
    model.save(folder / "offline", with_steps=True)
    return figures


def limited(folder: Path, seed: int) -> dict[str, Any]:
    """The model that soak.py starts from."""
    limits = {"observation_limits": dict.fromkeys((0, 1), (None, HIGHEST)), "max_action_change": MOST_CHANGE}
    model = HMBSAC("MlpPolicy", TASK, seed=seed, backup_policy=QuadTankPI(), **limits)
    model.learn_offline(Demonstrations.from_table(pi_logs(10_000, seed), **COLUMNS), UPDATES)
    model.save(folder / "limited", with_steps=True)
    return against(score(QuadTankPI)[0], model.policy)


def faulty_logs(folder: Path, seed: int) -> dict[str, Any]:
    """The logs of ``offline`` as a historian might export them: 2% bad rows, five gaps, and the newest row first."""
    logs, rng = pi_logs(10_000, seed), np.random.default_rng(seed)
    logs["time"] = pd.date_range("2025-03-01", periods=len(logs), freq="5s")
    logs = logs.astype(dict.fromkeys(COLUMNS["observations"], object))
    for index, row in enumerate(rng.choice(len(logs), len(logs) // 50, replace=False)):
        logs.loc[row, rng.choice(COLUMNS["observations"])] = ("Bad Input", -9999, None)[index % 3]
    gaps = (rng.choice(len(logs) - 60, 5)[:, None] + np.arange(60)).ravel()
    folder.mkdir(parents=True, exist_ok=True)
    logs.drop(index=np.unique(gaps))[::-1].to_csv(folder / "faulty.csv", index=False)
    data = Demonstrations.from_table(folder / "faulty.csv", **COLUMNS)
    return against(score(QuadTankPI)[0], HMBSAC("MlpPolicy", TASK, seed=seed).learn_offline(data, UPDATES))


def bad_logs(folder: Path, seed: int) -> dict[str, Any]:
    return from_logs(scaled_pi(0.1, 0.1), seed)[1]


def trusting(folder: Path, seed: int) -> dict[str, Any]:
    """The ablation: the same training, with a cost for leaving the data that is too small to matter."""
    data = Demonstrations.from_table(pi_logs(10_000, seed), **COLUMNS)
    return against(score(QuadTankPI)[0], HMBSAC("MlpPolicy", TASK, seed=seed, pessimism=1e-9).learn_offline(data, UPDATES))


def imitation(folder: Path, seed: int) -> dict[str, Any]:
    """For docs/imitation.md: the same logs, without their rewards."""
    data, baseline = Demonstrations.from_table(pi_logs(10_000, seed), **COLUMNS), score(QuadTankPI)[0]
    entry = read_mapping(ALGORITHMS["gail"].hyperparams)["default"]
    del entry["n_timesteps"]
    gail = GAIL(env=make_vec_env(TASK, entry.pop("n_envs")), demonstrations=data, seed=seed, **entry).learn(100_000)
    return {"bc": against(baseline, BC("MlpPolicy", TASK, data, seed=seed).learn()), "gail": against(baseline, gail)}


def bands(folder: Path, seed: int) -> dict[str, Any]:
    model, logs = HMBSAC.load(folder / "offline"), pi_logs(4000, 1000 + seed)
    obs, actions = (logs[COLUMNS[name]].to_numpy().reshape(20, 200, -1) for name in ("observations", "actions"))
    inside, widths = [], []
    for episode, start in np.ndindex(20, 7):
        particles = model.simulate(obs[episode, 25 * start], actions[episode, 25 * start : 25 * (start + 1)]).observations
        (low, high), real = np.quantile(particles[:, -1], [0.025, 0.975], axis=0), obs[episode, 25 * (start + 1)]
        inside.append((low <= real) & (real <= high))
        widths.append(high - low)
    return {"coverage": np.mean(inside, 0).round(3).tolist(), "width_cm": np.mean(widths, 0, float).round(2).tolist()}


def returns(folder: Path, seed: int) -> dict[str, Any]:
    model, env = HMBSAC.load(folder / "offline"), gym.make(TASK)
    starts = np.array([env.reset(seed=episode)[0] for episode in range(100)])
    gains = [(1, 1), (0.6, 0.6), (2, 2), (0.4, 1), (0.3, 0.3), (1, 0), (0.2, 0.1), (0.1, 0.1), (0.2, 0), (0.05, 0)]
    true = np.array([-score(lambda pair=pair: scaled_pi(*pair))[0] for pair in gains])
    low, mean, high = np.array([model.estimate_return(scaled_pi(*pair), starts, 200) for pair in gains]).T
    return {
        "inside": int(((low <= true) & (true <= high)).sum()),
        "rank_correlation": round(spearmanr(true, mean).statistic, 3),
        "true_low_mean_high": np.stack([true, low, mean, high], 1).round().astype(int).tolist(),
    }


def continued(folder: Path, seed: int, **env_kwargs: Any) -> HMBSAC:
    return HMBSAC.load(folder / "offline", gym.make(TASK, **env_kwargs), seed=seed + 2000)


def overflows_in_training(model: HMBSAC) -> int:
    return int((model.replay_buffer.dones * (1 - model.replay_buffer.timeouts)).sum())


def online(folder: Path, seed: int) -> dict[str, Any]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = continued(folder, seed).learn(2000)
    alarms = sum("drift" in str(warning.message) for warning in caught)
    return against(score(QuadTankPI)[0], model) | {
        "overflows_on_the_way": overflows_in_training(model),
        "false_alarms": alarms,
    }


def retune(folder: Path, seed: int) -> dict[str, Any]:
    """The PI's gains for the worn pump, on other episodes than those that score it."""

    def cost(log_gains: np.ndarray) -> float:
        return score(lambda: QuadTankPI(*np.exp(log_gains).reshape(2, 2)), range(1000, 1020), **WORN)[0]

    first = np.log([*QuadTankPI().proportional, *QuadTankPI().integral])
    simplex = np.vstack([first, first + 0.3 * np.eye(4)])
    found = minimize(cost, first, method="Nelder-Mead", options={"maxfev": 80, "initial_simplex": simplex})
    return {"gains": np.exp(found.x).round(3).tolist()}


def drift(folder: Path, seed: int, with_buffer: bool = True) -> dict[str, Any]:
    baseline = score(lambda: QuadTankPI(*RETUNED), **WORN)[0]
    model = continued(folder, seed, **WORN)
    if not with_buffer:
        model.replay_buffer.reset()
    figures: dict[str, Any] = {"retuned_pi_cost": round(baseline, 1), "before": against(baseline, model, **WORN)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n_steps in (300, 700):
            model.learn(n_steps, reset_num_timesteps=False)
            figures[f"after_{model.num_timesteps}"] = against(baseline, model, **WORN)
    return figures | {
        "alarms": sum("drift" in str(w.message) for w in caught),
        "overflows_on_the_way": overflows_in_training(model),
    }


def drift_without_buffer(folder: Path, seed: int) -> dict[str, Any]:
    return drift(folder, seed, with_buffer=False)


if __name__ == "__main__":
    later = bands, returns, online, retune, drift, drift_without_buffer
    run_parts(__doc__, "logs/quad_tank_logs", offline, limited, faulty_logs, bad_logs, trusting, imitation, *later)
