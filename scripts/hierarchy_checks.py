"""Whether the goals of finished Feudal runs matter, for docs/feudal.md. Each line is one seed.

python scripts/hierarchy_checks.py logs/feudal_memory
"""

import argparse
from pathlib import Path

import numpy as np
import torch as th

from sb3_ext.feudal.views import play_with_goals
from sb3_ext.zoo.saved_runs import load_run

N_EPISODES = 50


def goals(model):
    played = play_with_goals(model, N_EPISODES)
    return "; ".join(f"{name}: {np.mean([e['reward'].sum() for e in episodes]):.2f}" for name, episodes in played.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", type=Path, nargs="+", help="the sweeps' folders")
    th.set_num_threads(1)
    for folder in parser.parse_args().logs:
        for summary in sorted(folder.glob("*/feudal*/seed_*/*/*/summary.json")):
            model, _ = load_run(summary.parent, seed=10_000)
            with th.no_grad():
                print(summary.parents[2].relative_to(folder), goals(model), flush=True)
