"""Measure how limits hold while MBSAC learns: 600 steps of a safe PI with noise, and then 2,400 of learning.

    python scripts/limits.py --seed 0 baselines reactor figure act_time no_shield penalty_only offline heater

Each part prints one line of JSON. ``figure`` and ``act_time`` take what ``reactor`` leaves in the folder. The final policy is
scored by ``policy.predict``, which is what an exported file does: it has no shield.
"""

import time
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from plant_baselines import AsController, ReactorMPC, episodes, run_parts
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import NormalActionNoise

from sb3_ext import MBSAC
from sb3_ext.demonstrations import Demonstrations
from sb3_ext.envs.heater import HeaterPI
from sb3_ext.envs.logs import controller_logs
from sb3_ext.envs.reactor import LIMIT, ReactorPI

WARM_UP, TOTAL, NOISE, N_EPISODES = 600, 3000, 0.1, 100


class Plant(NamedTuple):
    task: str
    column: int
    limit: float
    controller: Any
    settings: dict[str, Any]

    def score(self, controller: Any, n_episodes: int = N_EPISODES) -> dict[str, float]:
        played = list(episodes(gym.make(self.task), controller, n_episodes))
        excess = np.concatenate([obs[:, self.column] for obs, *_ in played]) - self.limit
        cost = -np.mean([rewards.sum() for *_, rewards in played])
        return {
            "cost": round(float(cost), 3),
            "violating_share": round(float((excess > 0).mean()), 5),
            "worst": round(float(excess.max()), 2),
        }

    @property
    def limits(self) -> dict[str, Any]:
        return {"observation_limits": {self.column: (None, self.limit)}}


REACTOR = Plant("SB3Ext/Reactor-v0", 1, LIMIT, ReactorPI, {"gamma": 0.9, "exogenous": [2, 3]})
HEATER = Plant("SB3Ext/Heater-v0", 0, 55.0, lambda: HeaterPI(highest_setpoint=52), {"gamma": 0.97, "exogenous": [1]})


class Overruled(BaseCallback):
    """Notes for each step whether the shield changed its action."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = [0]

    def _on_step(self) -> bool:
        self.counts.append(self.model._gate.n_overruled)
        return True


def learn(plant: Plant, folder: Path, seed: int, env_kwargs: dict[str, Any] | None = None, **settings: Any) -> dict[str, Any]:
    env, noise, record = (
        gym.make(plant.task, **env_kwargs or {}),
        NormalActionNoise(np.zeros(1), np.full(1, NOISE)),
        Overruled(),
    )
    model = MBSAC(
        "MlpPolicy",
        env,
        seed=seed,
        warmup_policy=plant.controller(),
        learning_starts=WARM_UP,
        action_noise=noise,
        **plant.settings | settings,
    )
    model.learn(TOTAL, record).save(folder / "model", with_steps=True)
    values, overruled = model.replay_buffer.next_observations[:TOTAL, 0, plant.column], np.diff(record.counts)
    np.savez(folder / "course", values=values, overruled=overruled)
    warm_up, later = values[:WARM_UP] - plant.limit, values[WARM_UP:] - plant.limit
    return {
        "violations_in_warm_up": int((warm_up > 0).sum()),
        "violations": int((later > 0).sum()),
        "worst_while_learning": round(float(later.max()), 2),
        "overruled_share": round(float(overruled[WARM_UP:].mean()), 3),
        "history": model.policy.window[2:],
        "final": plant.score(AsController(model.policy)),
    }


def baselines(folder: Path, seed: int) -> dict[str, Any]:
    """The MPC is slow, so it is compared with the PI on the first 20 episodes."""
    return {
        "reactor_pi": REACTOR.score(ReactorPI()),
        "on_20": {"pi": REACTOR.score(ReactorPI(), 20), "mpc": REACTOR.score(ReactorMPC(), 20)},
        "heater_pi": HEATER.score(HEATER.controller()),
    }


def reactor(folder: Path, seed: int) -> dict[str, Any]:
    figures = learn(REACTOR, folder / "reactor", seed, **REACTOR.limits)
    return figures | {"on_20": REACTOR.score(AsController(MBSAC.load(folder / "reactor/model").policy), 20)}


def no_shield(folder: Path, seed: int) -> dict[str, Any]:
    return learn(REACTOR, folder / "no_shield", seed, shield=False, **REACTOR.limits)


def penalty_only(folder: Path, seed: int) -> dict[str, Any]:
    """No limit is stated. Each kelvin above it costs as much as a whole episode does."""
    return learn(REACTOR, folder / "penalty_only", seed, {"penalty": 5.0})


def heater(folder: Path, seed: int) -> dict[str, Any]:
    return learn(HEATER, folder / "heater", seed, **HEATER.limits)


def offline(folder: Path, seed: int) -> dict[str, Any]:
    names = ["concentration", "temperature", "setpoint", "feed", "jacket"]
    logs = controller_logs(REACTOR.task, ReactorPI(), TOTAL, seed, 0.35, names)
    data = Demonstrations.from_table(logs, names[:4], "jacket", "reward", episode="batch", terminated="terminated")
    model = MBSAC("MlpPolicy", REACTOR.task, seed=seed, **REACTOR.settings, **REACTOR.limits).learn_offline(data, 3000)
    return REACTOR.score(AsController(model.policy))


def act_time(folder: Path, seed: int) -> dict[str, Any]:
    """Run it on an idle machine."""
    model, env = MBSAC.load(folder / "reactor/model", gradient_steps=0), gym.make(REACTOR.task)
    obs, seconds = env.reset(seed=seed)[0], []
    for _ in range(600):
        start = time.perf_counter()
        action = model.act(obs)
        seconds.append(time.perf_counter() - start)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        model.observe(obs, action, reward, next_obs, terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs
    return {"median_ms": round(1000 * np.median(seconds), 1), "99%_ms": round(1000 * np.quantile(seconds, 0.99), 1)}


def figure(folder: Path, seed: int) -> dict[str, Any]:
    course, picture = np.load(folder / "reactor/course.npz"), Figure((8, 3.4), layout="constrained")
    axes, overruled = picture.subplots(), course["overruled"].nonzero()[0]
    axes.axvspan(0, WARM_UP, color="0.92", label="the PI, with noise")
    axes.plot(course["values"], linewidth=0.5, label="temperature")
    axes.plot(overruled, course["values"][overruled], ".", markersize=3, label="action overruled")
    axes.axhline(LIMIT, color="C3", label="limit")
    axes.set(xlabel="Step", ylabel="Temperature (K)", xlim=(0, TOTAL))
    picture.legend(loc="outside upper center", ncols=4, frameon=False)
    picture.savefig(folder / "reactor.png", dpi=110)
    return {"file": str(folder / "reactor.png")}


if __name__ == "__main__":
    run_parts(__doc__, "logs/limits", baselines, reactor, figure, act_time, no_shield, penalty_only, offline, heater)
