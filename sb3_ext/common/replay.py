"""Helpers for SB3's replay buffers."""

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.common.spaces import map_parts, parts, take


def n_transitions(buffer: ReplayBuffer) -> int:
    return buffer.size() * buffer.n_envs


def close_episodes(buffer: ReplayBuffer) -> None:
    """Mark unfinished episodes as timed out, so that n-step and HER sampling don't read on into the next one."""
    if isinstance(buffer, HerReplayBuffer):
        if (buffer._current_ep_start != buffer.pos).any():
            buffer.truncate_last_trajectory()
    elif buffer.size() > 0:
        last = buffer.pos - 1
        unfinished = buffer.dones[last] == 0
        buffer.dones[last, unfinished] = buffer.timeouts[last, unfinished] = 1


def forget_outcomes(buffer: ReplayBuffer, envs: list[int]) -> None:
    """The newest steps of these environments ended their episodes, nobody knows where. They are stored as standing still."""
    if not buffer.optimize_memory_usage:
        for key, part in parts(buffer.next_observations).items():
            part[buffer.pos - 1, envs] = parts(buffer.observations)[key][buffer.pos - 1, envs]


def has_outcome(buffer: ReplayBuffer, steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
    """Flags for these transitions: False after ``forget_outcomes``. A model of the dynamics must not learn from those."""
    known = buffer.dones[steps, envs] == 0
    for key, part in parts(buffer.next_observations).items():
        has_moved = part[steps, envs] != parts(buffer.observations)[key][steps, envs]
        known |= has_moved.any(tuple(range(known.ndim, has_moved.ndim)))
    return known


def read_transitions(
    buffer: ReplayBuffer, steps: np.ndarray, envs: np.ndarray, env: VecNormalize | None, n_steps: int = 1, gamma: float = 1.0
) -> ReplayBufferSamples:
    """What ``sample`` gives, for chosen transitions. SB3 would draw the environments at random.

    :param n_steps: The rewards summed into each, short of its episode's end and of the newest transition.
    """
    rows, columns = (steps[:, None] + np.arange(n_steps)) % buffer.buffer_size, envs[:, None]
    is_last = (buffer.dones[rows, columns] > 0) | (rows == (buffer.pos - 1) % buffer.buffer_size)
    is_last[:, -1] = True
    counts = is_last.argmax(1)[:, None] + 1
    weights = gamma ** np.arange(n_steps) * (np.arange(n_steps) < counts)
    first, last = (steps, envs), ((steps + counts[:, 0] - 1) % buffer.buffer_size, envs)
    fields = (
        buffer._normalize_obs(take(buffer.observations, first), env),
        buffer.actions[first],
        buffer._normalize_obs(take(buffer.next_observations, last), env),
        (buffer.dones[last] * (1 - buffer.timeouts[last]))[:, None],
        (buffer._normalize_reward(buffer.rewards[rows, columns], env) * weights).sum(1, np.float32, keepdims=True),
        (gamma**counts).astype(np.float32),
    )
    return ReplayBufferSamples(*(map_parts(buffer.to_torch, field) for field in fields))
