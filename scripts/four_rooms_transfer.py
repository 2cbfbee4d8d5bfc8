"""How fast the option agents recover when the goal of FourRooms moves, beside the same agents with one option.

    python scripts/four_rooms_transfer.py --seeds 0 1 2 3 4 --figure transfer.png

The goal starts in the east doorway, and then moves to a cell of the lower right room, which depends on the seed alone. An
agent has recovered once its last 50 training episodes take less than twice the steps of an optimal policy. Each run prints a
line of JSON.
"""

import argparse
import ast
import json
from collections import deque
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext._registry import ALGORITHMS
from sb3_ext.envs.four_rooms import _SUCCESSORS, CELLS, SLIP_PROB
from sb3_ext.option_critic.usage import OptionUsage
from sb3_ext.option_critic.views import MIN_SHARE, four_rooms_actions
from sb3_ext.viewing import play_episode

TASK, N_ENVS, BEFORE, AFTER, WINDOW, N_EPISODES = "SB3Ext/FourRooms-v0", 16, 64_000, 128_000, 50, 100


def optimal_length(goal: int) -> float:
    """The mean over the starts, by value iteration."""
    successors, lengths = np.array(_SUCCESSORS), np.zeros(len(CELLS))
    is_free = successors != np.arange(len(CELLS))[:, None]
    for _ in range(1000):
        slipped = (lengths[successors] * is_free).sum(1) / is_free.sum(1)
        lengths = 1 + SLIP_PROB * slipped + (1 - SLIP_PROB) * lengths[successors].min(1)
        lengths[goal] = 0
    return float(lengths.sum() / (len(CELLS) - 1))


def use_of_options(model: Any, seed: int) -> dict[str, float]:
    """Of the deterministic policy."""
    usage, env = OptionUsage(model.n_options), make_vec_env(TASK, seed=seed)
    for _ in range(N_EPISODES):
        usage.add(play_episode(model.policy, env))
    differing = four_rooms_actions(model.policy, np.flatnonzero(usage.shares >= MIN_SHARE).tolist())[1]
    figures = usage.steps.sum() / N_EPISODES, usage.figures()["options/duration"], usage.shares.min(), differing
    return {
        name: round(float(value), 2)
        for name, value in zip(("length", "duration", "least_share", "differing"), figures, strict=True)
    }


def steps_to_recover(model: Any, seed: int) -> int | None:
    """None if ``AFTER`` steps are not enough."""
    goal = np.random.default_rng(seed).integers((8, 7), (12, 12)).tolist()
    model.env.env_method("move_goal", goal)
    most, lengths, start = 2 * optimal_length(CELLS.index(tuple(goal))), deque([np.inf], WINDOW), model.num_timesteps

    def goes_on(local: dict[str, Any], _: Any) -> bool:
        lengths.extend(info["episode"]["l"] for info in local["infos"] if "episode" in info)
        return bool(np.mean(lengths) >= most)

    model.learn(AFTER, goes_on, reset_num_timesteps=False)
    return model.num_timesteps - start if np.mean(lengths) < most else None


def draw(runs: list[dict[str, Any]], path: str) -> None:
    figure, groups = (
        Figure((7, 2.6), layout="constrained"),
        list(dict.fromkeys((run["algo"], run["n_options"]) for run in runs)),
    )
    axes = figure.subplots()
    for row, group in enumerate(groups):
        steps = [run["recovery"] or AFTER for run in runs if (run["algo"], run["n_options"]) == group]
        axes.barh(row, np.mean(steps), color="C0" if group[1] > 1 else "0.7")
        axes.plot(steps, [row] * len(steps), "k.")
    names = [f"{ALGORITHMS[algo].class_name}, {n} option{'s' * (n > 1)}" for algo, n in groups]
    axes.set_yticks(range(len(groups)), names)
    axes.set(xlabel=f"Steps to recover, up to {AFTER:,} (bar: mean; dots: seeds)", ylim=(len(groups) - 0.5, -0.5))
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--algos", nargs="+", default=["option_critic", "option_ppo"])
    parser.add_argument("--options", type=int, nargs="+", default=[4, 1])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="for an ablation")
    parser.add_argument("--figure")
    args = parser.parse_args()
    settings, runs = {name: ast.literal_eval(value) for name, value in (pair.split("=") for pair in args.set)}, []
    for algo in args.algos:
        for n_options in args.options:
            for seed in args.seeds:
                env = make_vec_env(TASK, N_ENVS, seed)
                model = ALGORITHMS[algo].cls("MlpPolicy", env, n_options=n_options, seed=seed, **settings).learn(BEFORE)
                run = {"algo": algo, "n_options": n_options, "seed": seed, "set": args.set} | use_of_options(model, seed)
                runs.append(run | {"recovery": steps_to_recover(model, seed)})
                print(json.dumps(runs[-1]), flush=True)
    if args.figure:
        draw(runs, args.figure)


if __name__ == "__main__":
    main()
