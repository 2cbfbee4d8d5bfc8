"""Moves real steps between a replay buffer and a saved model, or into a buffer of another size."""

from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ext.common.replay import n_transitions
from sb3_ext.common.spaces import map_parts, parts
from sb3_ext.plants.replay import Ledger

ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def export_steps(buffer: ReplayBuffer) -> dict[str, Any]:
    """The rows in use, the oldest first."""
    rows = (buffer.pos - buffer.size() + np.arange(buffer.size())) % buffer.buffer_size
    return {name: map_parts(lambda part: part[rows], getattr(buffer, name)) for name in ARRAYS}


def buffer_with(steps: dict[str, Any], like: ReplayBuffer, buffer_size: int, ledger: Ledger, n_envs: int) -> ReplayBuffer:
    """A new buffer for the same spaces, which holds these steps. The ledger follows them.

    :param n_envs: If it is 1, the steps of several environments become those of one.
    """
    n_rows, n_before = steps["rewards"].shape
    if n_envs == 1 < n_before:
        ledger.renumber(n_rows, n_before)
        steps = _unfolded(steps, [first for first, _ in ledger.stretches])
        ledger.unfold(n_before)
        n_rows, n_before = n_rows * n_before, 1
    buffer = type(like)(buffer_size, like.observation_space, like.action_space, like.device, n_before)
    if n_rows > buffer.buffer_size:
        raise ValueError(f"buffer_size={buffer_size} cannot hold the {n_rows * n_before} saved steps. Give a larger one.")
    # In a full buffer the rows keep their numbers, by which some are held out.
    buffer.full = n_rows == buffer.buffer_size
    if not buffer.full or ledger.n_rows < n_rows:
        ledger.renumber(n_rows, n_before)
    buffer.pos = ledger.n_rows % buffer.buffer_size
    for name in ARRAYS:
        for key, part in parts(steps[name]).items():
            parts(getattr(buffer, name))[key][(buffer.pos - n_rows + np.arange(n_rows)) % buffer.buffer_size] = part
    return buffer


def _unfolded(steps: dict[str, Any], firsts: list[int]) -> dict[str, Any]:
    """Between each two of these rows, one environment's steps after another's. Each one's last is cut off from the next."""
    cuts, steps = [first for first in firsts if first > 0], dict(steps)
    is_cut = np.isin(np.arange(1, len(steps["dones"]) + 1), [*cuts, len(steps["dones"])])[:, None] & (steps["dones"] == 0)
    steps["dones"], steps["timeouts"] = (np.where(is_cut, 1, steps[name]) for name in ("dones", "timeouts"))

    def unfold(part: np.ndarray) -> np.ndarray:
        return np.concatenate([piece.swapaxes(0, 1).reshape(-1, 1, *part.shape[2:]) for piece in np.split(part, cuts)])

    return {name: map_parts(unfold, steps[name]) for name in ARRAYS}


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
