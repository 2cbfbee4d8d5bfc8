"""Adds a plant's logs to the replay buffer."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ext.common.spaces import Batch, parts
from sb3_ext.demonstrations.loading import DemonstrationsLike
from sb3_ext.plants.replay import ages_of
from sb3_ext.plants.saved_steps import ARRAYS
from sb3_ext.plants.task import Task
from sb3_ext.robotics.preloading import preload_demonstrations

# So many steps in a row that the buffer holds already are the same steps, and no coincidence of coarse sensors.
REPEATED_RUN = 8


def add_logs(model: Any, task: Task, data: DemonstrationsLike) -> None:
    policy, reward_fn, n_before = task.policy, task.rules.reward_fn, model.replay_buffer.pos

    @th.no_grad()
    def rewards(obs: Batch, actions: np.ndarray, next_obs: Batch) -> np.ndarray:
        assert reward_fn is not None
        before, after = (policy.layout.flatten(seen, policy.device) for seen in (obs, next_obs))
        return reward_fn(policy.actions, before, policy.to_vectors(actions), after).cpu().numpy()

    preload_demonstrations(
        model, data, reward_fn=rewards if reward_fn else None, exact_actions=True, min_steps=2 * model.n_envs
    )
    drop_repeats(model.replay_buffer, n_before)


def drop_repeats(buffer: ReplayBuffer, n_before: int) -> None:
    """Take out those of the rows from ``n_before`` on that the buffer held already. Their rewards replace the old ones."""
    if buffer.full or n_before == 0:
        return
    arrays = [part[: buffer.pos] for name in ARRAYS[:3] for part in parts(getattr(buffer, name)).values()]
    keys = [row.tobytes() for row in np.concatenate([part.reshape(buffer.pos, -1).astype(np.float64) for part in arrays], 1)]
    places = dict(zip(keys[:n_before], range(n_before), strict=True))
    matches = np.array([places.get(key, -1) for key in keys[n_before:]])
    is_known = matches >= 0
    run = ages_of(is_known & np.roll(is_known, 1) & (np.arange(len(matches)) > 0))
    rest = ages_of(is_known[::-1] & np.roll(is_known[::-1], 1) & (np.arange(len(matches)) > 0))[::-1]
    is_repeat = is_known & (run + rest + 1 >= min(REPEATED_RUN, len(matches)))
    buffer.rewards[matches[is_repeat]] = buffer.rewards[n_before + np.flatnonzero(is_repeat)]
    # A step whose successor goes ends its sequence.
    cut = n_before + np.flatnonzero(~is_repeat[:-1] & is_repeat[1:])
    buffer.timeouts[cut] = np.where(buffer.dones[cut] > 0, buffer.timeouts[cut], 1)
    buffer.dones[cut] = 1
    kept = n_before + np.flatnonzero(~is_repeat)
    for name in ARRAYS:
        for part in parts(getattr(buffer, name)).values():
            part[n_before : n_before + len(kept)] = part[kept]
    buffer.pos = n_before + len(kept)
