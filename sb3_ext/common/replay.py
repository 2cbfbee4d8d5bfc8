"""Helpers for SB3's replay buffers."""

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer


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
