"""Score the final policies of a sweep on Pendulum from the same 20 starts, since a score there depends much on them.

python scripts/pendulum_starts.py logs/pendulum
"""

import sys
from pathlib import Path

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import HMBSAC

if __name__ == "__main__":
    for path in sorted(Path(sys.argv[1]).rglob("Pendulum-v1.zip")):
        print(path, round(evaluate_policy(HMBSAC.load(path), make_vec_env("Pendulum-v1", 20, seed=9000), 20)[0]))
