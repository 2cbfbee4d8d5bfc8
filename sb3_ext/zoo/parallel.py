"""The Zoo's runs on several workers. The leader makes the run, and tells the others what to build."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any

import cloudpickle
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.checkpoint import ResumableCallback
from sb3_ext.common.arguments import require_count
from sb3_ext.common.patching import shadowed
from sb3_ext.parallel import Workers, data_parallel, torchrun_workers
from sb3_ext.parallel.algorithms import require_supported
from sb3_ext.parallel.joining import is_under_torchrun
from sb3_ext.parallel.launching import leading
from sb3_ext.parallel.saving import SharedResumableCallback
from sb3_ext.zoo.manager import ResumableManager


@contextmanager
def team(n_workers: int | None) -> Iterator[Workers | None]:
    """The workers that torchrun has started, or else this many new ones on this machine. None stands for a single one."""
    if n_workers is not None:
        require_count("--n-workers", n_workers)
    if is_under_torchrun() and int(os.environ["WORLD_SIZE"]) > 1:
        with torchrun_workers() as workers:
            if n_workers not in (None, workers.size):
                raise ValueError(f"The run needs {n_workers} workers, but torchrun has started {workers.size}.")
            yield workers
    elif n_workers in (None, 1):
        yield None
    else:
        assert n_workers is not None
        with leading(n_workers, "sb3_ext.zoo.worker") as workers:
            yield workers


def give_order(workers: Workers, order: dict[str, Any]) -> None:
    """The leader tells the others what to do. The Zoo's arguments are code, so this goes by the stream that is signed."""
    for rank in range(1, workers.size):
        workers.send(rank, [cloudpickle.dumps(order)])


def take_order(workers: Workers) -> dict[str, Any]:
    return cloudpickle.loads(b"".join(workers.receive(0)))


def manager_class(workers: Workers | None) -> type[ResumableManager]:
    """The Zoo builds its manager itself, with arguments that have no place for the workers."""
    return ResumableManager if workers is None else type("ParallelManager", (ParallelManager,), {"workers": workers})


def own_arguments(leaders: dict[str, Any], scratch: Path) -> dict[str, Any]:
    """Those of another worker's manager, which neither logs nor evaluates, and saves when the leader does."""
    flags = copy(leaders["args"])
    flags.track = False
    quiet = {"tensorboard_log": "", "eval_freq": -1, "verbose": 0, "show_progress": False, "save_freq": 0}
    return leaders | quiet | {"args": flags, "log_folder": str(scratch)}


class ParallelManager(ResumableManager):
    workers: Workers

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        require_supported(ALGOS[self.algo])
        if self.optimize_hyperparameters:
            raise ValueError("-optimize cannot use several workers. Run several searches on one --storage instead.")
        # It is saved with the Zoo's flags, from which a report tells runs apart.
        self.args.n_workers = self.workers.size
        return super().setup_experiment()

    def _build(self, env: VecEnv) -> BaseAlgorithm:
        model = data_parallel(super()._build(env), self.workers)
        # Only now, so that an error in the settings is reported once.
        if self.workers.is_leader:
            give_order(self.workers, {"start": self._arguments})
        return model

    def _new_saver(self, *args: Any, **kwargs: Any) -> ResumableCallback:
        return SharedResumableCallback(self.workers, *args, **kwargs)

    def create_callbacks(self) -> None:
        # The Zoo turns steps into calls by this number.
        with shadowed(self, n_envs=self.n_envs * self.workers.size):
            super().create_callbacks()
