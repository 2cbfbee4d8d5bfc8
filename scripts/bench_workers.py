"""Training steps per second of two workers against one. Run it on an idle machine.

    python scripts/bench_workers.py

Each worker has the same settings as the single one. The time is that of training, as in ``summary.json``, without start-up.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

# The flags of sb3-ext train, and the steps of one worker.
CASES = {
    "DDPG with HER, the arm": (["--algo", "ddpg", "--env", "SB3Ext/ArmReach-v0", "-conf", "shipped:arm_her"], 4000),
    "SAC, Pendulum-v1": (["--algo", "sac", "--env", "Pendulum-v1"], 800),
    "PPO, Pendulum-v1": (["--algo", "ppo", "--env", "Pendulum-v1"], 20_480),
}


def steps_per_second(flags: list[str], n_steps: int, n_workers: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        sizes = ["-n", str(n_steps * n_workers), "--n-workers", str(n_workers), "--num-threads", "1"]
        quiet = ["--eval-freq", "-1", "--save-freq", "0", "--verbose", "0", "--seed", "0", "-f", folder]
        subprocess.run(
            [sys.executable, "-m", "sb3_ext.cli", "train", *flags, *sizes, *quiet], check=True, stdout=subprocess.DEVNULL
        )
        summary = json.loads(next(Path(folder).glob("*/*/summary.json")).read_bytes())
    return summary["num_timesteps"] / summary["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for name, case in CASES.items():
        rounds = [[steps_per_second(*case, n_workers) for n_workers in (1, args.workers)] for _ in range(args.rounds)]
        one, several = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {one:,.0f} | {several:,.0f} | {several / one:.2f} |", flush=True)


if __name__ == "__main__":
    main()
