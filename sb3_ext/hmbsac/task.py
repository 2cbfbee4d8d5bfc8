"""What the parts share: the networks, and all that the user has said of the task, as they are at one moment."""

from typing import Any, NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.common.arguments import FunctionLike, resolve_function
from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.common.spaces import Batch
from sb3_ext.hmbsac.imagine import Simulator, make_plant
from sb3_ext.hmbsac.limits import LimitKeeper, Limits, Penalty, parse_bounds
from sb3_ext.hmbsac.model.world_model import WorldModel
from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.hmbsac.user_functions import UserFunction
from sb3_ext.offpolicy.observations import Normalizer


def user_function(source: FunctionLike | None, name: str, policy: MBSACPolicy, n_axes: int = 1) -> UserFunction | None:
    if source is None:
        return None
    shape = policy.action_space.shape or ()
    return UserFunction(resolve_function(source, name), name, policy.layout, policy.actions, shape, n_axes)


def make_limits(observation_limits: Any, constraint_fn: FunctionLike | None, policy: MBSACPolicy) -> Limits | None:
    if observation_limits is None and constraint_fn is None:
        return None
    return Limits(parse_bounds(observation_limits, policy.layout), user_function(constraint_fn, "constraint_fn", policy, 2))


class Task(NamedTuple):
    """
    :param exogenous: The columns that were declared so, in their order.
    :param pipeline: The wrappers of the environment, if there is one.
    """

    policy: MBSACPolicy
    world: WorldModel
    normalize: Normalizer
    reward_fn: UserFunction | None
    termination_fn: UserFunction | None
    limits: Limits | None
    keeper: LimitKeeper
    exogenous: list[int]
    pipeline: ObservationPipeline | None

    def is_declared(self) -> Tensor:
        """(size,) a mask of the exogenous columns."""
        return th.tensor([column in self.exogenous for column in range(self.policy.layout.size)], device=self.policy.device)

    def simulator(self) -> Simulator:
        plant = make_plant(self.world, self.policy.actions, self.policy.layout.bounds(self.policy.device))
        return Simulator(self.world, plant, self.reward_fn, self.termination_fn)

    def penalty(self) -> Penalty | None:
        """None until the model's errors at the limits are known."""
        return None if self.limits is None else self.keeper.penalty(self.limits, self.policy.reward_scaler.std[0])

    def raw(self, states: Tensor) -> Batch:
        """The observations that the user's controllers take."""
        obs = self.policy.to_observations(states)
        return obs if self.pipeline is None else self.pipeline.newest_frames(obs)
