"""Plays a policy in one environment."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.common.border import Border
from sb3_ext.common.spaces import Batch, stack

# From a batch of one observation, and whether it starts an episode, to a batch of one action.
Actor = Callable[[Batch, np.ndarray], np.ndarray]


class PlayedStep(NamedTuple):
    """All but ``done`` are batches of one. Where an episode ends, ``next_obs`` is its final observation."""

    obs: Batch
    action: np.ndarray
    reward: np.ndarray
    next_obs: Batch
    done: bool


def acting(policy: PolicyPredictor, deterministic: bool = True) -> Actor:
    """``policy.predict``, with its state carried from call to call."""
    state: Any = None

    def act(obs: Batch, episode_start: np.ndarray) -> np.ndarray:
        nonlocal state
        action, state = policy.predict(obs, state, episode_start, deterministic)
        return action

    return act


def play(env: VecEnv, act: Actor, n_episodes: int = 1, max_steps: float = np.inf) -> Iterator[PlayedStep]:
    """Reset the environment, and step it until that many episodes have ended or that many steps were taken."""
    env = Border(env)
    obs, dones, n_steps = env.reset(), np.ones(1, bool), 0
    while n_episodes > 0 and n_steps < max_steps:
        action = act(obs, dones)
        following, reward, dones, [info] = env.step(action)
        done = bool(dones[0])
        yield PlayedStep(obs, action, reward, stack([info["terminal_observation"]]) if done else following, done)
        obs, n_episodes, n_steps = following, n_episodes - done, n_steps + 1
