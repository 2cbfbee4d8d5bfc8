"""Limits on the plant: how they are stated, and what they cost in imagination."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import Tensor
from torch.nn import functional as F

from sb3_ext.offpolicy.compiler import Run
from sb3_ext.offpolicy.observations import ObservationLayout
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.plants.part import Part
from sb3_ext.world.actions import Actions
from sb3_ext.world.dynamics import Predictor
from sb3_ext.world.imagine import Frame
from sb3_ext.world.model import WorldModel
from sb3_ext.world.user_functions import UserFunction

# The cost sets in this many deviations of the model's error inside a limit. Its weight seeks to let this share of the
# imagined steps come nearer than that, and stays within these bounds, in deviations of the reward.
BACK_OFF, NEAR_SHARE, MIN_WEIGHT, MAX_WEIGHT = 3.0, 0.01, 0.1, 30.0
# The least deviation of a margin's error, as a share of the margin's own.
LEAST_ERROR = 0.01
# The most by which the logarithm of a weight rises in an update.
WEIGHT_RATE = 0.002


class Bound(NamedTuple):
    """The margin sign · (next_obs[column] − value)."""

    name: str
    column: int
    sign: float
    value: float


def parse_bounds(observation_limits: Any, layout: ObservationLayout) -> list[Bound]:
    if observation_limits is None:
        return []
    if not isinstance(observation_limits, Mapping) or not observation_limits:
        raise ValueError(f"observation_limits must be None or {{column: (low, high)}}, got {observation_limits!r}")
    bounds = []
    for key, sides in observation_limits.items():
        is_pair = isinstance(sides, list | tuple | np.ndarray) and len(sides) == 2
        if not is_pair or not all(side is None or isinstance(side, numbers.Real) for side in sides):
            raise ValueError(f"observation_limits[{key!r}] must be (low, high), each a number or None, got {sides!r}")
        low, high = (
            default if side is None else float(side) for side, default in zip(sides, (-math.inf, math.inf), strict=True)
        )
        if not low < high or (low, high) == (-math.inf, math.inf):
            problem = "limits nothing" if low < high else "is empty: low must lie below high"
            raise ValueError(f"observation_limits[{key!r}]={tuple(sides)} {problem}.")
        for column in layout.columns(key, "observation_limits"):
            for sign, value, relation in ((-1.0, low, ">="), (1.0, high, "<=")):
                if math.isfinite(value):
                    bounds.append(Bound(f"{layout.name(column)} {relation} {value:g}", column, sign, value))
    return bounds


class Limits(NamedTuple):
    """Margins that must stay at or below 0."""

    bounds: list[Bound]
    constraint_fn: UserFunction | None
    actions: Actions

    def margins(self, state: Tensor, action: Tensor, next_state: Tensor) -> Tensor:
        """(batch, limits), with a gradient."""
        columns = [bound.sign * (next_state[:, bound.column, None] - bound.value) for bound in self.bounds]
        if self.constraint_fn is not None:
            # What it cannot judge is not known to be safe.
            columns.append(
                self.constraint_fn.with_gradient(self.actions, [state, action, next_state]).nan_to_num(1e6, 1e6, -1e6)
            )
        return th.cat(columns, dim=1)

    @th.no_grad()
    def of(self, steps: Transitions) -> Tensor:
        return self.margins(steps.obs, steps.action, steps.next_obs)

    def names(self, n: int) -> list[str]:
        """For so many margins."""
        return [bound.name for bound in self.bounds] + [f"constraint {index}" for index in range(n - len(self.bounds))]


def hinge(z: Tensor) -> Tensor:
    """About 0 well below z = 0, and then rising: at first as z does, and later as its logarithm."""
    return (F.softplus(2 * z) / 2).asinh()


class Penalty(NamedTuple):
    """:param deviation: (limits,) the model's error in each margin, and ``cost`` its weight in the reward's units."""

    limits: Limits
    deviation: Tensor
    cost: Tensor

    def __call__(self, run: Run, frame: Frame, predictor: Predictor, steps: list[Tensor]) -> Tensor:
        return -hinge(self.limits.margins(*steps) / self.deviation + BACK_OFF) @ self.cost


def pile_up(n_steps: int) -> float:
    """The factor by which the model's errors grow in so many steps in which no action can answer them."""
    return math.sqrt(max(n_steps / 2, 1))


@th.no_grad()
def margin_errors(limits: Limits, world: WorldModel, steps: Transitions) -> Tensor:
    """(limits,) what the model's held-out errors do to the margins of these steps, over the dead time."""
    margins = limits.of(steps)
    error = (
        limits.of(
            steps._replace(
                next_obs=steps.next_obs + F.pad(world.held_out_errors, (0, steps.obs.shape[1] - world.window.obs_size))
            )
        )
        - margins
    )
    least = LEAST_ERROR * th.where(margins.std(0) > 0, margins.std(0), margins.abs().mean(0) + 1e-6)
    return th.maximum(error.square().mean(0).sqrt(), least) * pile_up(world.window.n_actions)


class LimitKeeper(Part):
    """The model's error in each margin, each limit's weight, and the record of the real steps."""

    def __init__(self) -> None:
        self.deviations: list[float] = []
        self.weights: list[float] = []
        # The updates that the policy had had when it got its present limits.
        self.n_updates_before = 0
        self.n_violations = 0
        self.worst_margin = -math.inf

    def penalty(self, limits: Limits, world: WorldModel) -> Penalty:
        """For a model that has been fitted. It needs no steps, so new limits count at once."""
        if not self.deviations:
            self.deviations = margin_errors(
                limits, world, world.usual_steps(limits.actions, th.Generator().manual_seed(0))
            ).tolist()
            self.weights = self.weights or [1.0] * len(self.deviations)
        deviations, weights = world.visited.new_tensor([self.deviations, self.weights])
        return Penalty(limits, deviations, world.target_scaler.std[-1] * weights)

    def adapt(self, margins: Tensor, n_updates: int) -> None:
        """Move each weight, from the (n, limits) margins of steps that the policy had time to keep."""
        shares = (margins / margins.new_tensor(self.deviations) > -BACK_OFF).float().mean(0)
        factors = (min(n_updates, 100) * WEIGHT_RATE * (shares / NEAR_SHARE - 1).clamp(-0.5, 1)).exp()
        self.weights = (margins.new_tensor(self.weights) * factors).clamp(MIN_WEIGHT, MAX_WEIGHT).tolist()

    def count(self, margins: Tensor) -> None:
        """Take note of real steps."""
        self.n_violations += int((margins > 0).any(1).sum())
        self.worst_margin = max(self.worst_margin, float(margins.max()))
