"""The robotics figures that need a finished run to be played under other conditions.

    python scripts/evaluate_robotics.py underwater logs/underwater
    python scripts/evaluate_robotics.py camera logs/underwater_camera
    python scripts/evaluate_robotics.py arms logs/multi_arm

Each cell is the success rate of every seed, on the same episodes.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch as th
from rl_zoo3.utils import get_wrapper_class
from stable_baselines3 import DDPG, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.checkpoint import warm_start
from sb3_ext.checkpoint.warm_starting import saved_beside
from sb3_ext.envs.underwater import head_for_goal
from sb3_ext.robotics import Controller
from sb3_ext.zoo.saved_runs import saved_settings

UNDERWATER, ARMS = "SB3Ext/UnderwaterNav-v0", "SB3Ext/MultiArmReach-v0"
CAMERA = "SB3Ext/UnderwaterCamera-v0"
VISIBILITIES = (3, 10.8, 39)
RETRAINING_STEPS = 12_000


def successes(actor, env_id, statistics, n_episodes, wrapper=None, **env_kwargs):
    """By task, and over all episodes."""
    env, outcomes = make_vec_env(env_id, 25, 10_000, wrapper_class=wrapper, env_kwargs=env_kwargs), defaultdict(list)
    if statistics is not None:
        env = VecNormalize.load(statistics, env)
        env.training = False

    def note(step, _):
        if step["done"]:
            for task in dict.fromkeys((step["info"].get("task", "all"), "all")):
                outcomes[task].append(step["info"]["is_success"])

    evaluate_policy(actor, env, n_episodes, callback=note)
    return {task: np.mean(outcomes[task]) for task in sorted(outcomes)}


def underwater(models, _):
    yield "heading for the goal", "any", successes(Controller(head_for_goal, (2,)), UNDERWATER, None, 200)["all"]
    for path in models:
        model, statistics = PPO.load(path), saved_beside(path, "vecnormalize")
        observes = "visibility" in model.observation_space.spaces
        for visibility in VISIBILITIES:
            rates = successes(model, UNDERWATER, statistics, 200, visibility=visibility, observe_visibility=observes)
            yield path.parents[3].name, f"{visibility} m", rates["all"]


def camera(models, _):
    for path in models:
        model, statistics = PPO.load(path), saved_beside(path, "vecnormalize")
        wrapper = get_wrapper_class(saved_settings(path.with_suffix(""))[0])
        for visibility in VISIBILITIES:
            rates = successes(model, CAMERA, statistics, 100, wrapper, visibility=visibility)
            yield path.parents[3].name, f"{visibility} m", rates["all"]


def arms(models, scratch):
    for path in models:
        env = make_vec_env(ARMS, 6, env_kwargs={"arms": "unseen"})
        model, statistics = warm_start(DDPG, path, env, tensorboard_log=None), saved_beside(path, "vecnormalize")
        for which in ("train", "unseen"):
            yield from ((which, *item) for item in successes(model, ARMS, statistics, 300, arms=which).items())
        model.learn(RETRAINING_STEPS).get_vec_normalize_env().save(scratch)
        yield from (("retrained", *item) for item in successes(model, ARMS, scratch, 300, arms="unseen").items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("underwater", "camera", "arms"))
    parser.add_argument("logs", type=Path, help="the sweep's folder")
    args = parser.parse_args()
    th.set_num_threads(1)
    if not (paths := sorted(args.logs.glob("*/*/seed_*/*/*/SB3Ext-*.zip"))):
        parser.error(f"{args.logs} holds no finished run")
    table = defaultdict(list)
    for *key, rate in {"underwater": underwater, "camera": camera, "arms": arms}[args.what](
        paths, args.logs / "retrained_statistics.pkl"
    ):
        table[" | ".join(key)].append(f"{rate:.2f}")
    print("\n".join(f"| {key} | {' / '.join(rates)} |" for key, rates in table.items()))
