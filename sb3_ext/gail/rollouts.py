"""Keeps what the discriminator needs of a rollout, and what SB3's rollout buffer does not store."""

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.common.spaces import Batch, concatenate


class RawRollout(BaseCallback):
    """Raw observations, the actions as executed, and how each episode ended. Arrays are (n_steps, n_envs)."""

    def _on_rollout_start(self) -> None:
        self._pipeline = ObservationPipeline(self.training_env)
        self._observations = [self._pipeline.to_raw(self.model._last_obs)]
        self._actions: list[np.ndarray] = []
        shape = (self.model.n_steps, self.model.n_envs)  # type: ignore[attr-defined]
        self.dones, self.terminations = np.zeros(shape, bool), np.zeros(shape, bool)
        # The value of the final observation where an episode timed out, and 0 elsewhere.
        self.time_out_values = np.zeros(shape, np.float32)

    def _on_step(self) -> bool:
        step, policy = len(self._actions), self.model.policy
        self._actions.append(self.locals["clipped_actions"])
        self._observations.append(self._pipeline.to_raw(self.locals["new_obs"]))
        self.dones[step] = self.locals["dones"]
        for index in np.flatnonzero(self.dones[step]):
            info = self.locals["infos"][index]
            if info.get("TimeLimit.truncated"):
                with th.no_grad():
                    value = policy.predict_values(policy.obs_to_tensor(info["terminal_observation"])[0])  # type: ignore[operator]
                self.time_out_values[step, index] = value.item()
            else:
                self.terminations[step, index] = True
        return True

    def _on_rollout_end(self) -> None:
        self.last_values: th.Tensor = self.locals["values"]
        self.observations: Batch = concatenate(self._observations[:-1])
        self.actions = np.concatenate(self._actions)
        self._observations = []
