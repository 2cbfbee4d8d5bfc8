"""Helpers for SB3's replay buffers."""

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.common.spaces import map_parts, take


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


def read_transitions(
    buffer: ReplayBuffer, steps: np.ndarray, envs: np.ndarray, env: VecNormalize | None
) -> ReplayBufferSamples:
    """What ``sample`` gives, for chosen transitions. SB3 would draw the environments at random."""
    index = steps, envs
    obs, next_obs = (buffer._normalize_obs(take(seen, index), env) for seen in (buffer.observations, buffer.next_observations))
    terminations = buffer.dones[index] * (1 - buffer.timeouts[index])
    fields = (
        obs,
        buffer.actions[index],
        next_obs,
        terminations[:, None],
        buffer._normalize_reward(buffer.rewards[index][:, None], env),
    )
    return ReplayBufferSamples(*(map_parts(buffer.to_torch, field) for field in fields))
