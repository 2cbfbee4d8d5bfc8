"""Starts from a plant's logs or from its controller, instead of from random actions."""

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from torch import Tensor

from sb3_ext.common.spaces import Batch, parts
from sb3_ext.hmbsac import defaults
from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.hmbsac.replay import ages_of
from sb3_ext.hmbsac.saved_steps import ARRAYS
from sb3_ext.hmbsac.user_functions import UserFunction
from sb3_ext.offpolicy.cloning import clone_actor
from sb3_ext.offpolicy.observations import Normalizer
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.robotics.preloading import RewardFunction

# Offline updates between rounds of rollouts, and between lines of the log.
ROUND, LOG_FREQ = 100, 500
# The most updates that the critics get before the cloned actor is first changed.
CRITICS_HEAD_START = 300
# So many steps in a row that the buffer holds already are the same steps, and no coincidence of coarse sensors.
REPEATED_RUN = 8


def clone(policy: MBSACPolicy, normalize: Normalizer, steps: Transitions) -> None:
    """Make the actor act as the data does."""
    features = policy.agent(normalize, len(steps.obs)).features(steps.obs)

    def sample(n: int) -> tuple[Tensor, Tensor]:
        rows = th.randint(len(features), (n,))
        return features[rows], steps.action[rows]

    clone_actor(
        policy.actor, policy.average_actor, sample, defaults.cloning_steps(len(features)), policy.actions.cloning_error
    )
    policy.choose_average()


def on_arrays(reward_fn: UserFunction | None, policy: MBSACPolicy) -> RewardFunction | None:
    if reward_fn is None:
        return None

    @th.no_grad()
    def rewards(obs: Batch, actions: np.ndarray, next_obs: Batch) -> np.ndarray:
        before, after = (policy.layout.flatten(seen, policy.device) for seen in (obs, next_obs))
        return reward_fn(before, policy.to_vectors(actions), after).cpu().numpy()

    return rewards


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
