"""Measure HMBSAC on sparse goal tasks, beside SAC with HER. It needs Gymnasium-Robotics.

    python scripts/goal_tasks.py --seed 43 reach reach_her reach_no_new_goals maze maze_her push push_her

Each part prints one line of JSON, with the share of 50 episodes that end at the goal, after each number of steps.
"""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium_robotics.utils import mujoco_utils
from plant_baselines import run_parts
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import HMBSAC
from sb3_ext.plants import goals

TASKS = {
    "reach": ("FetchReach-v4", [1000, 2000]),
    "maze": ("PointMaze_UMaze-v3", [5000, 10_000]),
    "push": ("FetchPush-v4", [20_000, 40_000]),
}
N_EPISODES, N_AT_ONCE = 50, 10
# Gymnasium-Robotics 1.4 looks for integers among MuJoCo's types of joints, which MuJoCo 4 no longer finds equal.
JOINTS = SimpleNamespace(**{name: int(kind) for name, kind in mujoco.mjtJoint.__members__.items()})
mujoco_utils.mujoco = SimpleNamespace(**vars(mujoco) | {"mjtJoint": JOINTS})


def success(model: BaseAlgorithm, task: str) -> float:
    env, normalizer, outcomes = make_vec_env(task, N_AT_ONCE, seed=9000), model.get_vec_normalize_env(), []
    obs, state, dones = env.reset(), None, np.ones(N_AT_ONCE, bool)
    while len(outcomes) < N_EPISODES:
        actions, state = model.predict(normalizer.normalize_obs(obs) if normalizer else obs, state, dones, deterministic=True)
        obs, _, dones, infos = env.step(actions)
        outcomes += [info.get("is_success", info.get("success")) for info, done in zip(infos, dones, strict=True) if done]
    return round(float(np.mean(outcomes)), 2)


def ours(task: str, seed: int) -> BaseAlgorithm:
    return HMBSAC("MultiInputPolicy", task, seed=seed, torch_compile=True)


def her(task: str, seed: int) -> BaseAlgorithm:
    """The Zoo's entry for FetchReach, with HMBSAC's warm-up. HER needs a whole episode first."""
    warm_up = max(HMBSAC("MultiInputPolicy", task).learning_starts, gym.spec(task).max_episode_steps + 1)
    return SAC(
        "MultiInputPolicy",
        VecNormalize(make_vec_env(task, seed=seed), gamma=0.95),
        learning_rate=1e-3,
        learning_starts=warm_up,
        gamma=0.95,
        replay_buffer_class=HerReplayBuffer,
        policy_kwargs={"net_arch": [64, 64]},
        seed=seed,
    )


def part(name: str, suffix: str, build: Callable[[str, int], BaseAlgorithm], new_goals: bool = True) -> Any:
    task, marks = TASKS[name]

    def run(folder: Path, seed: int) -> dict[str, Any]:
        model = build(task, seed)
        with mock.patch.object(goals, "in_hindsight", goals.in_hindsight if new_goals else lambda _, steps, __: steps):
            return {str(n): success(model.learn(n - model.num_timesteps, reset_num_timesteps=False), task) for n in marks}

    run.__name__ = name + suffix
    return run


if __name__ == "__main__":
    variants = ("", ours), ("_her", her), ("_no_new_goals", ours, False)
    run_parts(__doc__, "logs/goal_tasks", *(part(name, *variant) for name in TASKS for variant in variants))
