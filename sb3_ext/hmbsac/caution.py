"""A cost for what the members of the ensemble disagree on, as far as it matters to the return (after Sun et al. 2023).

An actor finds the places where its model errs in its favour. Unlike a dislike of risk, this cost vanishes once the
members agree, however noisy the plant is.
"""

from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.hmbsac.model.dynamics import Predictor
from sb3_ext.hmbsac.model.world_model import Units


class Doubt(NamedTuple):
    """Of one rollout. The first two are (steps, batch, dim(o)).

    :param noise: What was added to each next observation. The gradient toward it is that toward the observation.
    :param gaps: How far two members' next observations lie apart, times the cost's weight.
    :param budget: The most that all its steps together may cost.
    """

    noise: Tensor
    gaps: Tensor
    budget: Tensor


def gaps(one: Predictor, other: Predictor, units: Units, states: Tensor, actions: Tensor) -> Tensor:
    """One's next observations less the other's, for (steps, batch, ...) states and actions."""
    inputs = units.scale(states.flatten(0, 1), actions.flatten(0, 1)) * units.causes
    return ((one.mean(inputs) - other.mean(inputs)) * units.target_std)[:, :-1].unflatten(0, states.shape[:2])


def budget(rewards: Tensor, lowest: Tensor) -> Tensor:
    """Half of what some steps earn above the lowest reward. With more, doubts could make it best to earn nothing."""
    return (rewards - lowest).clamp(min=0).sum() / 2


def costs(slopes: Tensor, doubt: Doubt, most: Tensor) -> Tensor:
    """(steps, batch) differences that the gaps make to the return, given its slopes toward the next observations.

    :param most: A slope through unstable dynamics is now and then huge, so no step costs more than this.
    """
    full = th.minimum((slopes * doubt.gaps).sum(-1).abs().nan_to_num(0.0), most)
    return full * (doubt.budget / full.sum()).nan_to_num(0.0).clamp(max=1)
