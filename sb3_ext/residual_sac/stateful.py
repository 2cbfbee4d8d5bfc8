"""What it takes for the base controller to have a state, as a PI controller has.

Its action then depends on the whole episode so far, so it is asked once for each step, and its answer goes into the buffer.
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from sb3_ext.common.controller_copies import copy_controller
from sb3_ext.common.feedback import ControllerBank
from sb3_ext.common.spaces import Batch, take


class _OneAtATime:
    """Calls a controller that takes batches with one observation."""

    def __init__(self, controller: Any) -> None:
        self.controller = controller

    def reset(self) -> None:
        self.controller.reset()

    def __call__(self, obs: Batch) -> Any:
        return self.controller(take(obs, None))


class StatefulController:
    """A controller with a ``reset``, of which each environment gets a copy.

    :param obs: One observation, on which a copy is tried, to see whether it takes one or a batch.
    """

    def __init__(self, controller: Any, shape: tuple[int, ...], obs: Batch) -> None:
        self.controller, self.shape = copy_controller(controller, "base_policy"), shape
        try:
            self.bank(1).ask(0, obs)
        except (ValueError, IndexError, TypeError) as error:
            self.controller = _OneAtATime(self.controller)
            try:
                self.bank(1).ask(0, obs)
            except (ValueError, IndexError, TypeError):
                raise ValueError(f"base_policy failed on one observation: {error!r}") from error

    def bank(self, n_envs: int) -> ControllerBank:
        return ControllerBank(copy_controller(self.controller, "base_policy"), n_envs, self.shape, "base_policy")


class BaseActionBuffer(ReplayBuffer):
    """Each stored action is followed by the base's action in that state and in the next, all flat and in [-1, 1].

    A sample has the action alone. ``base_actions`` then pairs its two batches of observations with the base's actions.
    """

    def __init__(self, size: int, observation_space: spaces.Space, action_space: spaces.Box, **kwargs: Any) -> None:
        super().__init__(size, observation_space, spaces.Box(-1, 1, (3 * spaces.flatdim(action_space),)), **kwargs)
        self.base_actions: list[tuple[Any, Tensor]] = []

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        batch = super()._get_samples(batch_inds, env)
        actions, base, next_base = batch.actions.chunk(3, 1)
        self.base_actions[:] = (batch.observations, base), (batch.next_observations, next_base)
        return batch._replace(actions=actions)


class DictBaseActionBuffer(BaseActionBuffer, DictReplayBuffer):
    pass
