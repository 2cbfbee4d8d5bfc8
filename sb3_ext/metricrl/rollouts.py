"""Follows a rollout in the environment's own units."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from torch import Tensor

from sb3_ext.common.normalization import ObservationStatistics


class Samples(NamedTuple):
    """A rollout's raw states, its actions as offsets from the default expert's, and their standardised advantages."""

    states: Tensor
    actions: Tensor
    advantages: Tensor


class Guided(VecEnvWrapper):
    """Lets ``guide`` replace the actions on their way to the environments."""

    def __init__(self, venv: VecEnv, guide: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(venv)
        self.guide = guide

    def reset(self) -> Any:
        return self.venv.reset()

    def step(self, actions: np.ndarray) -> Any:
        return self.venv.step(self.guide(actions))

    def step_wait(self) -> Any:
        return self.venv.step_wait()


class RawStates(BaseCallback):
    """Keeps the states and rewards as they were before ``VecNormalize``, and the policy in step with its statistics."""

    def _on_rollout_start(self) -> None:
        self.states: list[np.ndarray] = []
        self.rewards: list[np.ndarray] = []
        # As the agent gets them.
        self.paid: list[np.ndarray] = []
        self.dones: list[np.ndarray] = []
        # The teacher's actions, for as long as it is asked.
        self.advice: list[np.ndarray] = []
        self._observe(self.model._last_obs)  # type: ignore[arg-type]

    def _observe(self, obs: np.ndarray) -> None:
        normalizer = self.model.get_vec_normalize_env()
        for mean, deviation, clip in ObservationStatistics(normalizer).scales().values():
            obs = normalizer.get_original_obs()  # type: ignore[assignment, union-attr]
            self.model.policy.set_normalization(mean, deviation)  # type: ignore[operator]
            self.model._observation_clip = clip  # type: ignore[attr-defined]
        self.states.append(obs.reshape(len(obs), -1))

    def _on_step(self) -> bool:
        normalizer = self.model.get_vec_normalize_env()
        self.rewards.append(self.locals["rewards"].copy() if normalizer is None else normalizer.get_original_reward())
        self.paid.append(self.locals["rewards"].copy())
        self.dones.append(self.locals["dones"])
        self._observe(self.locals["new_obs"])
        return True
