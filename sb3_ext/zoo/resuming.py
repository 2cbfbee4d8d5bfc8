"""Resumes a Zoo run from nothing but its folder."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.checkpoint.resuming import finished_message, remaining_steps, restore_model
from sb3_ext.checkpoint.store import Checkpoint, CheckpointError, CheckpointStore
from sb3_ext.common.run_summary import read_summary
from sb3_ext.parallel import Workers
from sb3_ext.parallel.algorithms import attach
from sb3_ext.parallel.saving import hand_out
from sb3_ext.zoo import register
from sb3_ext.zoo.manager import ResumableManager
from sb3_ext.zoo.parallel import give_order, manager_class, team
from sb3_ext.zoo.tracking import resume_tracking


def resume_run(
    run_folder: Path,
    total_timesteps: int | None = None,
    device: str | None = None,
    n_workers: int | None = None,
    workers: Workers | None = None,
) -> None:
    """Train to the run's end, or to a new total, and save as the Zoo does.

    :param n_workers: If given, it must be the number that the run had.
    :param workers: Those that are running already, and that this process leads. By default, any that are needed are started.
    """
    store = CheckpointStore(run_folder)
    checkpoint = store.claim_latest()
    try:
        for asked in (n_workers, workers and workers.size):
            if asked not in (None, checkpoint.n_workers):
                raise CheckpointError(
                    f"{run_folder} was trained by {checkpoint.n_workers} worker(s), and cannot be resumed by {asked}. "
                    "To change their number, warm-start from a saved model with -i."
                )
        steps = remaining_steps(checkpoint, total_timesteps)
        # Without a summary, the run was killed between its last checkpoint and the saving of its model.
        if steps == 0 and read_summary(run_folder) is not None:
            print(finished_message(run_folder, checkpoint, "-n"))
            if workers is not None:
                give_order(workers, {})
            return
        with team(checkpoint.n_workers) if workers is None else nullcontext(workers) as workers:
            manager, model = _restore(checkpoint, run_folder, steps, device, workers)
            if workers is not None:
                give_order(workers, {"resume": (steps, device)})
                hand_out(checkpoint, workers)
            print(f"Resuming {run_folder} at step {model.num_timesteps} of {model.num_timesteps + steps}")
            manager.learn(model)
            manager.save_trained_model(model)
    finally:
        store.unlock()


def resume_part(scratch: Path, workers: Workers, steps: int, device: str | None) -> None:
    """The same for another worker, whose part of the checkpoint is in ``scratch``."""
    store = CheckpointStore(scratch)
    checkpoint = store.claim_latest()
    manager, model = _restore(checkpoint, scratch, steps, device, workers)
    checkpoint.path.unlink()
    manager.learn(model)


def _restore(
    checkpoint: Checkpoint, run_folder: Path, steps: int, device: str | None, workers: Workers | None
) -> tuple[ResumableManager, BaseAlgorithm]:
    # The state may name classes from the user's modules.
    if (folder := checkpoint.manifest.get("working_folder")) and folder not in sys.path:
        sys.path.append(folder)
    state = checkpoint.state()
    if state["config"] is None:
        raise CheckpointError(f"{run_folder} was started from Python: resume it with sb3_ext.checkpoint.resume.")
    manager = _rebuild_manager(manager_class(workers), state["config"], run_folder, steps)
    with _keeping_monitor_files(run_folder):
        env = manager.create_envs(1 if manager.algo == "ars" else manager.n_envs)
    model = restore_model(checkpoint, state, env, manager._saver, device or manager.device)
    if workers is not None:
        attach(model, workers)
    return manager, model


@contextmanager
def _keeping_monitor_files(run_folder: Path) -> Iterator[None]:
    """A new monitor empties its file."""
    contents = {path: path.read_bytes() for path in run_folder.glob("*monitor.csv")}
    try:
        yield
    finally:
        for path, content in contents.items():
            path.write_bytes(content)


def apply_flags(flags: Any) -> None:
    """What the Zoo's ``train`` does before it builds its manager."""
    register()
    for module in getattr(flags, "gym_packages", ()):
        importlib.import_module(module)
    if getattr(flags, "num_threads", -1) > 0:
        th.set_num_threads(flags.num_threads)


def _rebuild_manager(cls: type[ResumableManager], config: dict[str, Any], run_folder: Path, steps: int) -> ResumableManager:
    """The manager as it stood before it built the training environment."""
    apply_flags(flags := config["arguments"]["args"])
    resume_tracking(flags, config.get("tracked_run"))
    manager = cls(**config["arguments"])
    manager._move_to(run_folder)
    manager.env_kwargs, manager._hyperparams_as_read = config["env_kwargs"], config["hyperparams"]
    _, manager.env_wrapper, manager.callbacks, manager.vec_env_wrapper = manager._preprocess_hyperparams(
        deepcopy(config["hyperparams"])
    )
    manager.n_timesteps, manager._episode_limit = steps, config.get("episode_limit")
    manager.create_callbacks()
    return manager
