"""What the parts share: the networks, and all that the user has said of the task."""

from typing import Any, NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.common.arguments import resolve_function
from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.common.spaces import Batch
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.plants.limits import Limits
from sb3_ext.world.imagine import Frame, Rules
from sb3_ext.world.model import WorldModel
from sb3_ext.world.policy import WindowPolicy
from sb3_ext.world.user_functions import UserFunction


def user_function(source: Any, name: str, policy: WindowPolicy, n_axes: int = 1) -> UserFunction | None:
    """The function that an argument stands for, once it has been tried."""
    if source is None:
        return None
    shape = policy.action_space.shape or ()
    return UserFunction(resolve_function(source, name), name, policy.layout, shape, n_axes).tried(policy.actions)


class Task(NamedTuple):
    """
    :param exogenous: The columns that were declared so, in their order.
    :param pipeline: The wrappers of the environment, if there is one.
    :param bounds: Of the observation space.
    """

    policy: WindowPolicy
    world: WorldModel
    rules: Rules
    limits: Limits | None
    exogenous: list[int]
    pipeline: ObservationPipeline | None
    bounds: tuple[Tensor, Tensor]

    def mask(self, columns: list[int]) -> Tensor:
        """(observations,) True in these."""
        return th.tensor([column in columns for column in range(self.policy.layout.size)], device=self.policy.device)

    def frame(self) -> Frame:
        return Frame(self.world.window, self.policy.actions, self.world.units(), *self.bounds)

    @th.no_grad()
    def ask(self, function: UserFunction, steps: Transitions) -> Tensor:
        return function(self.policy.actions, steps.obs, steps.action, steps.next_obs)

    def priced(self, steps: Transitions) -> Transitions:
        """With the rewards of the ``reward_fn``, if there is one."""
        if self.rules.reward_fn is None:
            return steps
        rewards = self.ask(self.rules.reward_fn, steps)
        if not rewards.isfinite().all():
            raise ValueError(f"{self.rules.reward_fn.name} gave NaN or infinity for a real step.")
        return steps._replace(reward=rewards)

    def raw(self, states: Tensor) -> Batch:
        """The observations that the user's controllers take."""
        obs = self.policy.to_observations(states)
        return obs if self.pipeline is None else self.pipeline.newest_frames(obs)
