"""Makes each episode's final observation as sound as the others, which a ``VecEnv`` copies and shapes."""

import copy
import functools
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ext.common.stopping import at_end_of_learning, is_learning


class _CopiesFinal:
    def __init__(self, env: gym.Env) -> None:
        self.env, self.reset = env, env.reset

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return copy.deepcopy(obs) if terminated or truncated else obs, reward, terminated, truncated, info


def _step_wait(base: DummyVecEnv) -> Any:
    envs, base.envs = base.envs, [_CopiesFinal(env) for env in base.envs]  # type: ignore[misc]
    try:
        return DummyVecEnv.step_wait(base)
    finally:
        base.envs = envs


def copy_final_observations(env: VecEnv, model: object) -> None:
    """An environment may write every observation into one array. Its reset would then overwrite the final one.

    ``DummyVecEnv`` resets within its step, where no ``VecEnvWrapper`` reaches, and a lasting wrapper inside it would hide the
    environment from ``set_attr``. So its step is overridden, until ``model`` ends its ``learn``.
    """
    base = env.unwrapped
    if type(base) is DummyVecEnv and is_learning(model) and "step_wait" not in vars(base):
        vars(base)["step_wait"] = functools.partial(_step_wait, base)
        at_end_of_learning(model, lambda: vars(base).pop("step_wait"))


def shaped(obs: Any, space: spaces.Space) -> Any:
    """An array of the space's shape, or a dict with its keys alone, from whatever the environment returned.

    One that does not fit stays as it is: a wrapper that changes the space may have left it alone, and PPO may never read it.
    """
    if isinstance(space, spaces.Dict):
        fits = isinstance(obs, dict) and obs.keys() >= space.keys()
        return {key: shaped(obs[key], part) for key, part in space.items()} if fits else obs
    shape = space.shape or ()
    return np.reshape(obs, shape) if not isinstance(obs, dict) and np.size(obs) == np.prod(shape) else obs
