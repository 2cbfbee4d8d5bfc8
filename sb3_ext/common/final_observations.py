"""Makes each episode's final observation as sound as the others, which a ``VecEnv`` copies and shapes."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv


class _CopiesFinal:
    def __init__(self, env: gym.Env) -> None:
        self.env, self.reset = env, env.reset

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return copy.deepcopy(obs) if terminated or truncated else obs, reward, terminated, truncated, info


class CopyingVecEnv(DummyVecEnv):
    """An environment may write every observation into one array. Its reset would then overwrite the final one."""

    def step_wait(self) -> Any:
        envs, self.envs = self.envs, [_CopiesFinal(env) for env in self.envs]  # type: ignore[misc]
        try:
            return super().step_wait()
        finally:
            self.envs = envs


def copy_final_observations(env: VecEnv) -> None:
    if type(env.unwrapped) is DummyVecEnv:
        env.unwrapped.__class__ = CopyingVecEnv


def shaped(obs: Any, space: spaces.Space) -> Any:
    """An array of the space's shape, or a dict with its keys alone, from whatever the environment returned.

    One that does not fit stays as it is: a wrapper that changes the space may have left it alone, and PPO may never read it.
    """
    if isinstance(space, spaces.Dict):
        fits = isinstance(obs, dict) and obs.keys() >= space.keys()
        return {key: shaped(obs[key], part) for key, part in space.items()} if fits else obs
    shape = space.shape or ()
    return np.reshape(obs, shape) if not isinstance(obs, dict) and np.size(obs) == np.prod(shape) else obs
