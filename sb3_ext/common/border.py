"""Where arrays cross between an environment and a loop of ours."""

import copy
import functools
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from sb3_ext.common.patching import shadowed
from sb3_ext.common.pipeline import ObservationPipeline, env_layers
from sb3_ext.common.spaces import Batch, map_parts, parts, stack, take

# In an info: the final observation is not known, and the one before the step stands in for it.
STANDS_IN = "final_observation_stands_in"
# Some simulators give these as None on steps where they do not apply.
_MAY_BE_BLANK = ("episode", "is_success", "terminal_observation", "TimeLimit.truncated")


def _own(batch: Batch) -> Batch:
    return map_parts(np.array, batch)


def _shaped(obs: Any, space: spaces.Space) -> Batch:
    """A new array of the space's shape, or a dict with its keys alone. None if a wrapper has left it in another space."""
    if obs is None or isinstance(obs, dict) != isinstance(space, spaces.Dict):
        return None
    if isinstance(space, spaces.Dict):
        found = {key: _shaped(obs.get(key), part) for key, part in space.items()}
        return None if any(part is None for part in found.values()) else found
    return np.array(obs).reshape(space.shape or ()) if np.size(obs) == np.prod(space.shape or ()) else None


class _CopiesFinal:
    def __init__(self, env: gym.Env) -> None:
        self.env, self.reset = env, env.reset

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return copy.deepcopy(obs) if terminated or truncated else obs, reward, terminated, truncated, info


def _step_wait(base: DummyVecEnv) -> Any:
    """``DummyVecEnv`` resets within its step, where no wrapper reaches, and a reset may write into the final observation."""
    with shadowed(base, envs=[_CopiesFinal(env) for env in base.envs]):
        return DummyVecEnv.step_wait(base)


class Border(VecEnvWrapper):
    """Neither side keeps an array that the other writes into, and no episode ends on the next one's first observation.

    Simulators that reset themselves report that one as the final observation, or report none. The observation before the
    step then stands in for it.

    :param latest: The observation that the environment returned last, if it is not going to be reset.
    """

    def __init__(self, venv: VecEnv, latest: Batch = None) -> None:
        # SB3's constructor would ask every subprocess for its attributes, at each rollout.
        self.venv, self._latest = venv, latest

    def __getattr__(self, name: str) -> Any:
        return getattr(self.venv, name)

    def reset(self) -> Batch:
        self._latest = _own(self.venv.reset())
        return self._latest

    def step_wait(self) -> Any:
        return self.venv.step_wait()

    def step(self, actions: np.ndarray) -> Any:
        base = self.unwrapped
        is_plain = type(base) is DummyVecEnv and "step_wait" not in vars(base)
        with shadowed(base, **{"step_wait": functools.partial(_step_wait, base)} if is_plain else {}):  # type: ignore[arg-type]
            obs, rewards, dones, infos = self.venv.step(np.array(actions))
        obs, rewards, dones = _own(obs), np.array(rewards), np.array(dones, bool)
        infos = [{key: v for key, v in info.items() if v is not None or key not in _MAY_BE_BLANK} for info in infos]
        for index, info in enumerate(infos):
            if "episode" in info:
                info["episode"] = copy.deepcopy(info["episode"])
            if dones[index]:
                info["terminal_observation"] = final = _shaped(info.get("terminal_observation"), self.observation_space)
                if final is None or self._is_reset(final, take(obs, index)):
                    info |= {"terminal_observation": _own(take(self._latest, index)), STANDS_IN: True}
        self._latest = obs
        return obs, rewards, dones, infos

    def _is_reset(self, final: Batch, first: Batch) -> bool:
        """Only where all is SB3's own, and in this process, can an episode be trusted to have ended where the next begins."""
        *wrappers, base = env_layers(self.venv)
        if type(base) is DummyVecEnv and all(type(each).__module__.startswith("stable_baselines3.") for each in wrappers):
            return False
        both = ObservationPipeline(self.venv).newest_frames(stack([final, first]))
        return all(np.array_equal(*part) for part in parts(both).values())
