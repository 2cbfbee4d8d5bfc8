"""Time one SAC update here, in SB3 and in SBX, beside the time of its matrix products alone.

All use Hopper's sizes, two critics without layer norm, batch 256, policy_delay=1 and one thread. Each goes through
the library's own ``train``, so replay sampling and the entropy coefficient are included.

    python scripts/bench_update.py [--sbx-python PATH]

SBX needs an environment of its own: python -m venv sbx-env && sbx-env/bin/pip install sbx-rl
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.logger import Logger

OBS_DIM, ACTION_DIM, BATCH_SIZE = 11, 3, 256
# Updates per call of ``train``: what a model-based agent does per environment step.
UPDATES = 20
Timer = Callable[[], float]


class NoiseEnv(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (OBS_DIM,))
    action_space = gym.spaces.Box(-1, 1, (ACTION_DIM,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        return self.observation_space.sample(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        return self.observation_space.sample(), float(action.sum()), False, False, {}


def timer(updates: Callable[[], Any]) -> Timer:
    """Milliseconds per update, after a first call that pays for any compiling."""

    def measure() -> float:
        start = time.perf_counter()
        updates()
        return (time.perf_counter() - start) * 1000 / UPDATES

    updates()
    return measure


def library_timer(cls: Any, width: int, policy_kwargs: dict[str, Any] | None = None, **kwargs: Any) -> Timer:
    policy_kwargs = {"net_arch": [width, width], **(policy_kwargs or {})}
    model = cls(
        "MlpPolicy",
        NoiseEnv(),
        3e-4,
        buffer_size=2000,
        learning_starts=1000,
        policy_kwargs=policy_kwargs,
        device="cpu",
        **kwargs,
    )
    model.set_logger(Logger(None, []))
    model.learn(1000)
    # SBX reads its losses back to log them, so nothing is still running when ``train`` returns.
    return timer(lambda: model.train(gradient_steps=UPDATES, batch_size=BATCH_SIZE))


def floor_timer(width: int) -> Timer:
    """Every matrix product that an update cannot do without, into memory that is already there."""
    actor = [(1, OBS_DIM, width), (1, width, width), (1, width, 2 * ACTION_DIM)]
    critics = [(2, OBS_DIM + ACTION_DIM, width), (2, width, width), (2, width, 1)]
    forward = [(n, BATCH_SIZE, n_in, n_out) for n, n_in, n_out in 2 * actor + 3 * critics]
    to_weights = [(n, n_in, BATCH_SIZE, n_out) for n, n_in, n_out in actor + critics]
    to_inputs = [(n, BATCH_SIZE, n_out, n_in) for n, n_in, n_out in actor[1:] + critics[1:] + critics]
    tensors = {
        (n, a, b, c): (th.randn(n, a, b), th.randn(n, b, c), th.empty(n, a, c))
        for n, a, b, c in forward + to_weights + to_inputs
    }
    products = [tensors[shape] for shape in forward + to_weights + to_inputs]
    return timer(lambda: [th.bmm(left, right, out=out) for _ in range(UPDATES) for left, right, out in products])


def serve_sbx(width: int) -> None:
    """Runs in SBX's environment, and answers each line of input with one measurement."""
    import sbx

    measure = library_timer(sbx.SAC, width, policy_delay=1)
    print("ready", flush=True)
    for _ in sys.stdin:
        print(measure(), flush=True)


def sbx_timer(python: str, width: int) -> Timer:
    process = subprocess.Popen(
        [python, __file__, "--serve-sbx", str(width)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    if process.stdout.readline().strip() != "ready":
        sys.exit(f"SBX did not start under {python}")

    def measure() -> float:
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sbx-python", help="the interpreter of an environment with sbx-rl")
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--serve-sbx", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    th.set_num_threads(1)
    if args.serve_sbx:
        return serve_sbx(args.serve_sbx)
    if hasattr(os, "sched_setaffinity"):
        # JAX takes no thread count, but it sizes its pool by the cores that it inherits.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    from sb3_ext import MBSAC

    for width in args.widths:
        plain_sac = {"real_ratio": 1, "history": 0}
        ours = {"policy_kwargs": {"layer_norm": False, "activation_fn": "relu"}, **plain_sac}
        timers = {
            "SB3 SAC": library_timer(SAC, width),
            "sb3-ext, eager": library_timer(MBSAC, width, torch_compile=False, **ours),
            "sb3-ext, compiled": library_timer(MBSAC, width, torch_compile=True, **ours),
            **({"SBX": sbx_timer(args.sbx_python, width)} if args.sbx_python else {}),
            "matrix products": floor_timer(width),
        }
        # Taking turns lets a busy moment of the machine fall on all of them alike.
        rounds = [{name: measure() for name, measure in timers.items()} for _ in range(args.rounds)]
        times = {name: statistics.median(one_round[name] for one_round in rounds) for name in timers}
        print(f"2x{width}, median of {args.rounds} rounds")
        for name, value in times.items():
            print(f"  {name:18} {value:6.2f} ms  {value / times['sb3-ext, compiled']:5.2f}x the compiled time", flush=True)


if __name__ == "__main__":
    main()
