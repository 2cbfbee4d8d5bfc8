"""Whether the mechanisms of finished runs matter, for docs/options.md and docs/feudal.md. Each line is one seed.

python scripts/hierarchy_checks.py logs/four_rooms logs/feudal_memory
"""

import argparse
from pathlib import Path

import numpy as np
import torch as th

from sb3_ext import Feudal
from sb3_ext.feudal.views import play_with_goals
from sb3_ext.option_critic.usage import OptionUsage
from sb3_ext.option_critic.views import MIN_SHARE, four_rooms_actions
from sb3_ext.viewing import play_episode
from sb3_ext.zoo.saved_runs import load_run

N_EPISODES = 50


def goals(model):
    played = play_with_goals(model, N_EPISODES)
    return "; ".join(f"{name}: {np.mean([e['reward'].sum() for e in episodes]):.2f}" for name, episodes in played.items())


def options(model):
    """On FourRooms."""
    policy, usage = model.policy, OptionUsage(model.n_options)
    for _ in range(2 * N_EPISODES):
        usage.add(play_episode(policy, model.env))
    _, differing = four_rooms_actions(policy, np.flatnonzero(usage.shares >= MIN_SHARE).tolist())
    duration = usage.figures()["options/duration"]
    return f"mean duration: {duration:.1f}; least share: {usage.shares.min():.0%}; cells that differ: {differing:.0%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", type=Path, nargs="+", help="the sweeps' folders")
    th.set_num_threads(1)
    for folder in parser.parse_args().logs:
        for summary in sorted(folder.glob("*/*/seed_*/*/*/summary.json")):
            model, _ = load_run(summary.parent, seed=10_000)
            with th.no_grad():
                print(
                    summary.parents[2].relative_to(folder),
                    (goals if isinstance(model, Feudal) else options)(model),
                    flush=True,
                )
