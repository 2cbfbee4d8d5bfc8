"""Time HMBSAC with its shipped Hopper config. Run it on an idle machine, with no thread count set.

    python scripts/bench_model_based.py [--only hopper | history]

It compares a step with stock SAC's, an update with its own matrix products, and PyTorch's default threads with one
thread while another program keeps a core busy. On Pendulum, it compares a step with a history of 8 and one without. The
rivals take turns, so that a slow moment falls on all of them alike.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_ext import HMBSAC
from sb3_ext._registry import ALGORITHMS
from sb3_ext.common.threads import training_threads
from sb3_ext.common.yaml_files import read_mapping

ENV = "Hopper-v5"
# About one fit of the model.
STEPS = 250
UPDATES = 50
# From this many steps on, a step has the cost that it keeps for the rest of a run.
WARM_UP = 2000
PRODUCTS = (th.ops.aten.bmm, th.ops.aten.mm)


def compare(title: str, jobs: dict[str, Callable[[], Any]], repeats: int, n_rounds: int) -> None:
    """Print the median time of each job, which does something ``repeats`` times, and the first one's ratio to the last."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(n_rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - start)
    times = [1000 * statistics.median(rounds) / repeats for rounds in seconds.values()]
    figures = ", ".join(f"{name} {value:.2f} ms" for name, value in zip(jobs, times, strict=True))
    print(f"{title}: {figures}, ratio {times[0] / times[-1]:.2f}", flush=True)


def steps(model: BaseAlgorithm, n_threads: int | None) -> Callable[[], None]:
    """A job that trains ``model``, as for a user who chose this number of threads, or none."""

    def job() -> None:
        default = th.get_num_threads()
        th.set_num_threads(n_threads or default)
        model.learn(STEPS, reset_num_timesteps=False)
        th.set_num_threads(default)

    return job


class ProductRecorder(TorchDispatchMode):
    """Notes the shapes of the matrix products that are made."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[tuple[th.Size, th.Size]] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.overloadpacket in PRODUCTS:
            self.shapes.append((args[0].shape, args[1].shape))
        return function(*args, **(kwargs or {}))


def products_of_an_update(settings: dict[str, Any]) -> Callable[[], None]:
    """A job of only the matrix products of ``UPDATES`` updates, into memory that is already there."""
    model = HMBSAC(env=ENV, device="cpu", torch_compile=False, learning_starts=100, **settings).learn(105)
    with ProductRecorder() as recorder:
        model.train(1, model.batch_size)
    tensors = {(a, b): (th.randn(a), th.randn(b), th.empty(*a[:-1], b[-1])) for a, b in recorder.shapes}
    products = [tensors[shapes] for shapes in recorder.shapes]

    def job() -> None:
        for left, right, out in UPDATES * products:
            th.matmul(left, right, out=out)

    return job


def hopper(n_rounds: int) -> None:
    settings = read_mapping(ALGORITHMS["hmbsac"].hyperparams)[ENV]
    del settings["n_timesteps"]
    ours = HMBSAC(env=ENV, seed=0, device="cpu", torch_compile=True, learning_starts=WARM_UP, **settings)
    stock = SAC("MlpPolicy", ENV, seed=0, device="cpu", learning_starts=WARM_UP)
    for model in (ours, stock):
        model.set_logger(Logger(None, []))
        model.learn(WARM_UP + 10)

    compare("A step with all its learning", {"HMBSAC": steps(ours, 1), "stock SAC": steps(stock, 1)}, STEPS, n_rounds)
    with training_threads(ours.policy):
        jobs = {"compiled": lambda: ours.train(UPDATES, ours.batch_size), "its products": products_of_an_update(settings)}
        compare("An update", jobs, UPDATES, n_rounds)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            compare("Beside a busy core", {"default threads": steps(ours, None), "one": steps(ours, 1)}, STEPS, n_rounds)
        finally:
            busy.kill()
    # Linux counts in KiB.
    print(f"Peak memory, with SAC in the same process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")


def history(n_rounds: int) -> None:
    """The task needs none, so that both models fit it and make the usual number of updates."""
    jobs = {}
    for length in (8, 0):
        model = HMBSAC("MlpPolicy", "Pendulum-v1", seed=0, torch_compile=True, learning_starts=WARM_UP, history=length)
        jobs[f"history={length}"] = steps(model.learn(WARM_UP + 10), 1)
    compare("A step on Pendulum", jobs, STEPS, n_rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["hopper", "history"])
    args = parser.parse_args()
    for part in (hopper, history):
        if args.only in (None, part.__name__):
            part(args.rounds)


if __name__ == "__main__":
    main()
