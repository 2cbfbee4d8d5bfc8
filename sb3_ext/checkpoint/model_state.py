"""The parts of a model that SB3's ``save`` leaves out, or that its ``load`` and ``learn`` reset."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.logger import HumanOutputFormat, Logger, TensorBoardOutputFormat, configure
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_ext.checkpoint.plain import capture_generators, has_protocol, is_plain, restore_generators
from sb3_ext.common.spaces import map_parts


def capture_buffer(buffer: ReplayBuffer) -> dict[str, Any]:
    """The buffer's attributes, with its arrays cut to the rows in use."""
    # One more than ``pos``: with optimize_memory_usage, that row holds the next observation.
    n_rows = buffer.buffer_size if buffer.full else buffer.pos + 1
    rows, others = {}, {}
    for name, value in vars(buffer).items():
        parts = value if isinstance(value, dict) else {None: value}
        if parts and all(
            isinstance(p, np.ndarray) and p.shape[:2] == (buffer.buffer_size, buffer.n_envs) for p in parts.values()
        ):
            rows[name] = {key: part[:n_rows] for key, part in parts.items()}
        elif name not in ("env", "device", "observation_space", "action_space"):
            others[name] = value
    return {"rows": rows, "others": others}


def take_out_arrays(state: dict[str, Any]) -> dict[str, np.ndarray]:
    """Remove the arrays of numbers from a captured buffer, so that they can be streamed instead of pickled."""
    rows = state["rows"]
    bulk = [(name, key) for name, parts in rows.items() for key, part in parts.items() if not part.dtype.hasobject]
    return {f"buffer/{name}/{key}": rows[name].pop(key) for name, key in bulk}


def restore_buffer(buffer: ReplayBuffer, state: dict[str, Any]) -> None:
    if (capacity := state["others"]["buffer_size"]) != buffer.buffer_size:
        # The run had loaded a buffer of another size than its own setting.
        for name in capture_buffer(buffer)["rows"]:
            resized = map_parts(lambda part: np.zeros((capacity, *part.shape[1:]), part.dtype), getattr(buffer, name))
            setattr(buffer, name, resized)
    vars(buffer).update(state["others"])
    for name, parts in state["rows"].items():
        for key, part in parts.items():
            array = getattr(buffer, name) if key is None else getattr(buffer, name)[key]
            array[: len(part)] = part


def loose_tensors(model: BaseAlgorithm) -> dict[str, list[th.Tensor]]:
    """Tensors kept outside the networks, such as LSTM states or ARS's weights. ``load`` resets them."""

    def leaves(value: Any) -> list[th.Tensor]:
        if isinstance(value, tuple):
            return [tensor for part in value for tensor in leaves(part)]
        return [value] if isinstance(value, th.Tensor) else []

    # What one of our off-policy agents leaves out of its file, it builds anew or hands over in ``get_checkpoint_state``.
    hands_over = isinstance(model, OffPolicyAlgorithm) and has_protocol(model)
    left_out = model._excluded_save_params() if hands_over else []
    return {name: tensors for name, value in vars(model).items() if name not in left_out and (tensors := leaves(value))}


def _noise_distributions(model: BaseAlgorithm) -> Iterator[StateDependentNoiseDistribution]:
    for module in model.policy.modules():
        if isinstance(distribution := getattr(module, "action_dist", None), StateDependentNoiseDistribution):
            yield distribution


def capture_randomness(model: BaseAlgorithm) -> dict[str, Any]:
    return {
        "generators": capture_generators(),
        "action_space": model.action_space.np_random.bit_generator.state,
        "action_noise": model.action_noise,
        "gsde": [
            (d.exploration_mat.detach().cpu(), d.exploration_matrices.detach().cpu()) for d in _noise_distributions(model)
        ],
    }


def restore_randomness(model: BaseAlgorithm, state: dict[str, Any]) -> None:
    restore_generators(state["generators"])
    model.action_space.np_random.bit_generator.state = state["action_space"]
    if model.action_noise is not None:
        # In place, because the rollout that is starting already holds the object.
        vars(model.action_noise).update(vars(state["action_noise"]))
    for distribution, matrices in zip(_noise_distributions(model), state["gsde"], strict=True):
        distribution.exploration_mat, distribution.exploration_matrices = (matrix.to(model.device) for matrix in matrices)


def capture_logger(logger: Logger, run_folder: Path) -> dict[str, Any]:
    folder = None
    if logger.dir is not None and any(isinstance(output, TensorBoardOutputFormat) for output in logger.output_formats):
        path = Path(logger.dir).absolute()
        folder = str(path.relative_to(run_folder) if path.is_relative_to(run_folder) else path)
    return {
        "tensorboard": folder,
        "stdout": any(isinstance(output, HumanOutputFormat) for output in logger.output_formats),
        "unwritten": [(k, v, logger.name_to_excluded[k]) for k, v in logger.name_to_value.items() if is_plain(v)],
    }


def restore_logger(state: dict[str, Any], run_folder: Path) -> Logger:
    logger = configure(format_strings=["stdout"] if state["stdout"] else [])
    if state["tensorboard"] is not None:
        logger.dir = str(run_folder / state["tensorboard"])
        # TensorBoard reads event files in the order of their names, which begin with the time in whole seconds.
        if any(Path(logger.dir).glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1)
        logger.output_formats.append(TensorBoardOutputFormat(logger.dir))
    for key, value, excluded in state["unwritten"]:
        logger.record(key, value, excluded)
    return logger


def drop_later_events(logger: Logger, num_timesteps: int) -> None:
    """Tell TensorBoard to forget what the killed process logged after the checkpoint."""
    for output in logger.output_formats:
        if isinstance(output, TensorBoardOutputFormat):
            events = th.utils.tensorboard.writer
            restart = events.Event(session_log=events.SessionLog(status=events.SessionLog.START))
            # It takes the first of these for the run's start.
            for _ in range(2):
                output.writer.file_writer.add_event(restart, num_timesteps + 1)  # type: ignore[attr-defined]
