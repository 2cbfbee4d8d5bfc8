"""Show that time per step and memory stay flat over ten times the length of the shipped Pendulum run.

python scripts/bench_scaling.py
"""

import argparse
import resource
import time

import torch as th

from sb3_ext import HMBSAC
from sb3_ext._registry import ALGORITHMS
from sb3_ext.common.yaml_files import read_mapping


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, default=10, help="how many times the shipped run's length")
    args = parser.parse_args()
    th.set_num_threads(1)
    settings = read_mapping(ALGORITHMS["hmbsac"].hyperparams)["Pendulum-v1"]
    steps = settings.pop("n_timesteps")
    model = HMBSAC(env="Pendulum-v1", seed=0, device="cpu", **settings | {"torch_compile": True})
    model.learn(2 * model.learning_starts)  # Pays for the warm-up and for compiling.
    for _ in range(args.lengths):
        start = time.process_time()
        model.learn(steps, reset_num_timesteps=False)
        milliseconds = (time.process_time() - start) * 1000 / steps
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB.
        print(f"to step {model.num_timesteps:6}: {milliseconds:5.1f} ms of CPU a step, peak memory {peak:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
