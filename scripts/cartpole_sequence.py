"""Four CartPole variants in turn: a progressive network, against fine-tuning one double DQN and training each from scratch.

Episodes last at most 200 steps. A task is trained until 20 episodes all last that long, or for the entry's n_timesteps.
It is then scored on 100 other episodes, and again after the last task.
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import ProgressiveDQN
from sb3_ext._registry import ALGORITHMS
from sb3_ext.common.yaml_files import read_mapping
from sb3_ext.envs.wrappers import ReverseAction, ReverseObservation

# Whether observations and actions are reversed.
TASKS = {
    "observations reversed": (True, False),
    "plain": (False, False),
    "both reversed": (True, True),
    "actions reversed": (False, True),
}
METHODS = ("progressive", "fine-tuning", "scratch")
MAX_RETURN, EVAL_FREQ = 200, 1000
PROBES = np.random.default_rng(0).normal(size=(256, 4)).astype(np.float32)


def make_env(task, n_envs, seed):
    def wrap(env):
        env = ReverseObservation(env, TASKS[task][0])
        return ReverseAction(env) if TASKS[task][1] else env

    return make_vec_env("CartPole-v1", n_envs, seed, env_kwargs={"max_episode_steps": MAX_RETURN}, wrapper_class=wrap)


def score(model, column, task):
    actor = SimpleNamespace(predict=partial(model.predict, task=column))
    return float(evaluate_policy(actor, make_env(task, 25, seed=10_000), 100)[0])


def run(method, seed, n_steps):
    settings = read_mapping(ALGORITHMS["pnn"].hyperparams)["CartPole-v1"]
    n_envs, n_timesteps, _ = (settings.pop(name) for name in ("n_envs", "n_timesteps", "env_wrapper"))
    model, rows, q_values = None, [], []
    for index, task in enumerate(TASKS):
        env, last = make_env(task, n_envs, seed), model
        if method == "progressive" and model is not None:
            model.add_task(env)
        else:
            # With one column it is a plain double DQN. Like a new column, it gets an empty buffer and explores again.
            model = ProgressiveDQN(env=env, seed=seed + 1000 * index, **settings)
            if method == "fine-tuning" and last is not None:
                model.set_parameters(last.get_parameters())
        stop = StopTrainingOnRewardThreshold(MAX_RETURN)
        evaluation = EvalCallback(
            make_env(task, 20, seed + 5000), stop, n_eval_episodes=20, eval_freq=EVAL_FREQ // n_envs, verbose=0
        )
        model.learn(n_steps or n_timesteps, evaluation)
        steps = model.num_timesteps if evaluation.best_mean_reward == MAX_RETURN else None
        rows.append({"method": method, "seed": seed, "task": task, "steps": steps, "learned": score(model, -1, task)})
        q_values.append(model.q_values(PROBES))
    for index, row in enumerate(rows if method != "scratch" else []):
        column = index if method == "progressive" else -1
        row["final"] = score(model, column, row["task"])
        row["identical"] = np.array_equal(model.q_values(PROBES, column), q_values[index])
    return rows


def print_table(rows):
    print("| Method | Task | Steps to 200 | Return once learned | Median | Median after the last task | Q-values unchanged |")
    print("|---" * 7 + "|")
    for method, task in dict.fromkeys((row["method"], row["task"]) for row in rows):
        runs = [row for row in rows if (row["method"], row["task"]) == (method, task)]
        cells = [" / ".join(f"{run['steps']:,}" if run["steps"] else "never" for run in runs)]
        cells.append(" / ".join(f"{run['learned']:.0f}" for run in runs))
        cells += [
            f"{statistics.median(run[key] for run in runs):.1f}" if key in runs[0] else "" for key in ("learned", "final")
        ]
        cells.append(f"{sum(run['identical'] for run in runs)} of {len(runs)}" if "identical" in runs[0] else "")
        print(f"| {method} | {task} | {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    parser.add_argument("--steps", type=int, help="the most for each task")
    parser.add_argument("--save", type=Path, help="write the per-seed results to this JSON file")
    args = parser.parse_args()
    th.set_num_threads(1)
    results = [row for method in args.methods for seed in args.seeds for row in run(method, seed, args.steps)]
    print_table(results)
    if args.save:
        args.save.write_text("[\n" + ",\n".join(map(json.dumps, results)) + "\n]\n")
