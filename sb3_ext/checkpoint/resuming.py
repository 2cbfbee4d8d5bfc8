"""Lets a run go on from its latest checkpoint."""

import io
import warnings
from pathlib import Path
from typing import Any

import torch as th
from sb3_contrib import ARS
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_ext.checkpoint.callback import ResumableCallback
from sb3_ext.checkpoint.callback_state import walk
from sb3_ext.checkpoint.environments import restore_env
from sb3_ext.checkpoint.model_state import capture_buffer, loose_tensors, restore_buffer, restore_logger, take_out_arrays
from sb3_ext.checkpoint.store import Checkpoint, CheckpointError, CheckpointStore
from sb3_ext.common.safeguards import safeguarded


def resume(
    save_path: str | Path,
    env: GymEnv | str,
    callback: MaybeCallback = None,
    total_timesteps: int | None = None,
    progress_bar: bool = False,
    logger: Logger | None = None,
    device: th.device | str = "auto",
) -> BaseAlgorithm:
    """Train a run that ``ResumableCallback`` saved to its end, and return the model.

    :param save_path: The folder that the callback was given.
    :param env: The environment, newly built in the same way, wrappers and ``VecNormalize`` included.
    :param callback: The run's callbacks, newly built. They get their state back. A ``ResumableCallback`` is added.
    :param total_timesteps: A new total, counted from the run's start, to extend it.
    :param logger: For a run that had a custom one. By default, logging goes on in the same TensorBoard folder.
    :param progress_bar: Show one, as ``learn`` does.
    :param device: Where the model goes on training.
    """
    store = CheckpointStore(save_path)
    checkpoint = store.claim_latest()
    try:
        if checkpoint.n_workers > 1:
            raise CheckpointError(f"{store.run_folder} was trained by several workers: resume it with sb3-ext resume.")
        steps, state = remaining_steps(checkpoint, total_timesteps), checkpoint.state()
        if steps == 0:
            print(finished_message(store.run_folder, checkpoint, "total_timesteps"))
        if not isinstance(callback, list):
            callback = [callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)]
        callbacks = CallbackList(list(callback))
        saver = next((c for c in walk(callbacks) if isinstance(c, ResumableCallback)), None)
        if saver is None:
            saver = ResumableCallback(save_path=save_path, **state["settings"])
            callbacks.callbacks.append(saver)
        model, log_interval = restore_model(checkpoint, state, maybe_make_env(env, 0), saver, device), state["log_interval"]
        del state  # In format 1, it holds a copy of the replay buffer.
        if logger is not None:
            model.set_logger(logger)
        return model.learn(steps, callbacks, log_interval, reset_num_timesteps=False, progress_bar=progress_bar)
    finally:
        store.unlock()


def remaining_steps(checkpoint: Checkpoint, total_timesteps: int | None) -> int:
    done = checkpoint.manifest["num_timesteps"]
    if total_timesteps is None:
        return 0 if checkpoint.manifest["finished"] else checkpoint.manifest["total_timesteps"] - done
    if total_timesteps < min(done, checkpoint.manifest["total_timesteps"]):
        raise CheckpointError(
            f"The run is at step {done}, past {total_timesteps}. Give the new total, counted from its start."
        )
    return max(total_timesteps - done, 0)


def finished_message(run_folder: Path, checkpoint: Checkpoint, option: str) -> str:
    return f"{run_folder} is finished, at step {checkpoint.manifest['num_timesteps']}. A larger {option} extends it."


def restore_model(
    checkpoint: Checkpoint, state: dict[str, Any], env: GymEnv, saver: ResumableCallback, device: th.device | str
) -> BaseAlgorithm:
    """The model as it was, ready for ``learn(reset_num_timesteps=False)`` with ``saver`` among its callbacks.

    No file of the run has changed yet: ``saver`` sees to that once training is under way.
    """
    model = safeguarded(state["algorithm"]).load(io.BytesIO(checkpoint.model), env, device, force_reset=False)
    if not state.get("safeguarded", True):
        # The stock class ran its schedules over the whole count, whatever an earlier run had left in these.
        model._schedule_start, model._schedule_horizon, model._restarts_schedules = 0, model._total_timesteps, False
    missing = restore_env(model.env, state["env"])
    for name, tensors in loose_tensors(model).items():
        for tensor, saved in zip(tensors, state["tensors"][name], strict=True):
            tensor.data = saved.to(tensor.device)
    if state["buffer"] is not None:
        restore_buffer(model.replay_buffer, state["buffer"])
        checkpoint.fill(take_out_arrays(capture_buffer(model.replay_buffer)))
        model._refilling = state["refilling"]
    if state["own"] is not None:
        model.set_checkpoint_state(state["own"])
    if missing:
        warnings.warn(
            f"The resume is not bit-exact: the state of {', '.join(missing)} could not be captured, so the "
            "environment is reset. Define get_checkpoint_state and set_checkpoint_state there to make it exact.",
            stacklevel=3,
        )
    elif state.get("failed") or isinstance(model, ARS):
        cause = "an error cut a rollout or an update short" if state.get("failed") else "ARS's never is"
        warnings.warn(f"The resume is not bit-exact: {cause}.", stacklevel=3)
    if missing or state["cut_short"]:
        # ``learn`` then closes the cut episode and resets. The first seed would replay the run's first episodes.
        model._last_obs = None
        model.env.seed(None if model.seed is None else (model.seed + model.num_timesteps) % 2**32)
    model.set_logger(restore_logger(state["logger"], checkpoint.path.parents[1]))
    saver._adopt(model, state, checkpoint)
    return model
