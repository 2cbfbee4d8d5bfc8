"""Moves real steps between a replay buffer and a saved model, or into a buffer of another size."""

from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ext.common.replay import n_transitions
from sb3_ext.common.spaces import length, map_parts, parts

ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def export_steps(buffer: ReplayBuffer) -> dict[str, Any]:
    """The rows in use, the oldest first."""
    rows = (buffer.pos - buffer.size() + np.arange(buffer.size())) % buffer.buffer_size
    return {name: map_parts(lambda part: part[rows], getattr(buffer, name)) for name in ARRAYS}


def buffer_with(steps: dict[str, Any], like: ReplayBuffer, buffer_size: int) -> ReplayBuffer:
    """A new buffer for the same spaces, which holds these steps."""
    n_rows, n_envs = steps["rewards"].shape
    buffer = type(like)(buffer_size, like.observation_space, like.action_space, like.device, n_envs)
    if n_rows > buffer.buffer_size:
        raise ValueError(f"buffer_size={buffer_size} cannot hold the {n_rows * n_envs} saved steps. Give a larger one.")
    for name in ARRAYS:
        for key, part in parts(steps[name]).items():
            parts(getattr(buffer, name))[key][: length(part)] = part
    buffer.pos, buffer.full = n_rows % buffer.buffer_size, n_rows == buffer.buffer_size
    return buffer


def refuse_overwrite(files: set[Path], buffer: ReplayBuffer, n_seen: int) -> None:
    """:param files: Those that the model has neither read nor written.
    :param n_seen: The steps that it has learned from.
    """
    for file in files:
        if file.exists() and not buffer.full and n_transitions(buffer) < n_seen:
            raise FileExistsError(
                f"{file} may hold steps that this model's replay buffer lacks, since the model was loaded without them. "
                "Call load_replay_buffer after load, or save to another file."
            )


def files_of(path: Any) -> set[Path]:
    """The file that SB3 takes a buffer's path for, if it is a path."""
    if not isinstance(path, str | Path):
        return set()
    return {(Path(path) if Path(path).suffix else Path(path).with_suffix(".pkl")).resolve()}


def refuse_foreign(buffer: ReplayBuffer, own: ReplayBuffer) -> None:
    """A buffer holds actions scaled by their bounds, so those of other bounds would be misread."""
    if buffer.action_space != own.action_space:
        raise ValueError(f"These steps have the action space {buffer.action_space}, and the model has {own.action_space}.")
    theirs, ours = ({key: part.shape for key, part in parts(each.observation_space).items()} for each in (buffer, own))
    if theirs != ours:
        raise ValueError(f"These steps have observations from {buffer.observation_space}, not from {own.observation_space}.")
    if buffer.optimize_memory_usage:
        raise ValueError("These steps were stored with optimize_memory_usage, and so lack their next observations.")
