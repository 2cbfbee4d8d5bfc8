"""Measure what HMBSAC's mechanisms contribute, for docs/hmbsac-method.md.

    python scripts/ablations.py --seed 43 no_eta no_bonus given_eta_alone given_mbsac no_horizon

Each part prints one line of JSON, with the final policy's return. The tasks and lengths are those of the Zoo's entries.
"""

from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from plant_baselines import run_parts
from rl_zoo3.wrappers import FrameSkip
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import HMBSAC, MBSAC
from sb3_ext.envs import sparse_pendulum

SKIP = 4
GIVEN = partial(sparse_pendulum.reward, skip=SKIP)


def swing_up(cls: type[MBSAC], seed: int, **settings: Any) -> dict[str, Any]:
    """The task and the policy are deterministic, so one episode evaluates."""
    env = make_vec_env(lambda: FrameSkip(gym.make("SB3Ext/SparsePendulum-v0"), SKIP), seed=seed)
    model = cls("MlpPolicy", env, seed=seed, torch_compile=True, **settings).learn(4000)
    return {"return": round(float(np.mean(evaluate_policy(model, env, 1)[0])))}


def no_eta(folder: Path, seed: int) -> dict[str, Any]:
    return swing_up(HMBSAC, seed, beta=0)


def no_bonus(folder: Path, seed: int) -> dict[str, Any]:
    return swing_up(HMBSAC, seed, novelty_coef=0)


def given_eta_alone(folder: Path, seed: int) -> dict[str, Any]:
    return swing_up(HMBSAC, seed, reward_fn=GIVEN, novelty_coef=0)


def given_mbsac(folder: Path, seed: int) -> dict[str, Any]:
    return swing_up(MBSAC, seed, reward_fn=GIVEN)


def no_horizon(folder: Path, seed: int) -> dict[str, Any]:
    """On Pendulum-v1, from the starts of pendulum_starts.py."""
    model = HMBSAC("MlpPolicy", "Pendulum-v1", seed=seed, torch_compile=True, gradient_horizon=0).learn(1000)
    return {"return": round(float(np.mean(evaluate_policy(model, make_vec_env("Pendulum-v1", 20, seed=9000), 20)[0])))}


if __name__ == "__main__":
    run_parts(__doc__, "logs/ablations", no_eta, no_bonus, given_eta_alone, given_mbsac, no_horizon)
