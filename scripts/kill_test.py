"""SIGKILL a run at random moments, and check that no completed checkpoint is ever lost.

The run saves every few steps, so it spends much of its time saving. At the end, its weights and replay buffer must
equal those of a run that was never killed.

    python scripts/kill_test.py --kills 50
"""

import argparse
import contextlib
import os
import random
import signal
import sys
import tempfile
import time
import traceback
import zipfile
from pathlib import Path

import numpy as np
import torch as th
from stable_baselines3 import SAC

from sb3_ext.checkpoint import ResumableCallback, resume

ENV = "Pendulum-v1"


def new_model(seed: int) -> SAC:
    return SAC(
        "MlpPolicy", ENV, learning_starts=10, batch_size=16, policy_kwargs={"net_arch": [128, 128]}, seed=seed, device="cpu"
    )


def checkpoint_steps(folder: Path) -> list[int]:
    return sorted(int(path.stem.removeprefix("step_")) for path in folder.glob("checkpoints/*.ckpt"))


def run_and_kill(folder: Path, seed: int, delay: float) -> list[int]:
    """Train in a child until ``delay`` seconds after its first save. Returns the steps that it reported as saved."""
    reading, writing = os.pipe()
    # A fork spares each of the children the seconds of importing torch.
    child = os.fork()
    if child == 0:
        try:
            with open(writing, "w", buffering=1) as pipe, contextlib.redirect_stdout(pipe):
                if checkpoint_steps(folder):
                    resume(folder, ENV)
                else:
                    new_model(seed).learn(10**6, ResumableCallback(2, folder, verbose=1))
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(writing)
    with open(reading) as pipe:
        lines = [pipe.readline()]
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
        lines += pipe
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL or not lines[0]:
        sys.exit("The run failed by itself")
    return [int(Path(line.strip()).stem.removeprefix("step_")) for line in lines if line.endswith(".ckpt\n")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    th.set_num_threads(1)
    new_model(args.seed).learn(12)  # Gets torch's lazy imports done before the forks.
    delays, mid_write = random.Random(args.seed), 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kill in range(args.kills):
            reported = run_and_kill(folder, args.seed, delays.uniform(0, 0.3))
            mid_write += any(folder.glob("checkpoints/.*.partial"))
            if max(reported) not in checkpoint_steps(folder):
                sys.exit(f"Kill {kill}: step {max(reported)} was saved, but the folder holds {checkpoint_steps(folder)}")
            for path in folder.glob("checkpoints/*.ckpt"):
                with zipfile.ZipFile(path) as archive:
                    if archive.testzip() is not None:
                        sys.exit(f"Kill {kill}: {path.name} is damaged")
        total = checkpoint_steps(folder)[-1] + 20
        survivor = resume(folder, ENV, ResumableCallback(0, folder), total_timesteps=total)
    unbroken = new_model(args.seed).learn(total)
    np.testing.assert_array_equal(survivor.policy.parameters_to_vector(), unbroken.policy.parameters_to_vector())
    np.testing.assert_array_equal(survivor.replay_buffer.observations, unbroken.replay_buffer.observations)
    print(f"{args.kills} kills, {mid_write} of them in mid-write: nothing lost, and bit-identical at step {total}")


if __name__ == "__main__":
    main()
