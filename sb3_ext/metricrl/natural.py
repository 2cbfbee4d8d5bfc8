"""A step of the natural gradient (Kakade 2001) in all that shapes the policy but its centres. It moves the scales too.

There are n features, K experts and d action dimensions. A step is one vector: the n logarithms of the scales, the K of the
weights, the K · d actions in deviations of the noise, and the d logarithms of those deviations.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.metricrl import losses
from sb3_ext.metricrl.losses import Anchor, Mixture

# Added to the Fisher matrix. A parameter that changes the policy by less than this goes toward its rest, by PULL of the way.
# The scales are held firmly: left to the gradient, they shrink until each state has one expert, and no centre can move.
DAMPING, SCALE_DAMPING, PULL = 1e-3, 0.1, 0.3
# A heavier weight adds little against the default expert's 1, and would leave new experts no say.
HEAVY = 30.0
SHRINK, N_TRIES = 0.8, 30


class Shape(NamedTuple):
    """(n,) ``scale``, and the experts."""

    scale: Tensor
    mixture: Mixture

    def springs(self, spread: Tensor) -> tuple[Tensor, Tensor]:
        """For the scales, the weights and the actions: the step to where they rest, and how firmly they are held.

        :param spread: (n,): where the scales rest.
        """
        weights, actions, _ = self.mixture
        to_rest = th.cat(
            [(spread / self.scale).log(), -(weights / HEAVY).clamp(min=1).log(), th.zeros_like(actions).flatten()]
        )
        damping = th.full_like(to_rest, DAMPING)
        damping[: len(spread)] = SCALE_DAMPING
        return to_rest, damping

    def moved(self, step: Tensor) -> "Shape":
        weights, actions, log_std = self.mixture
        of_scale, of_weights, of_actions, of_std = step.split([len(self.scale), len(weights), actions.numel(), len(log_std)])
        mixture = Mixture(weights * of_weights.exp(), actions + of_actions.view_as(actions) * log_std.exp(), log_std + of_std)
        return Shape(self.scale * of_scale.exp(), mixture)


@dataclass(frozen=True)
class Placement:
    """A rollout's (batch, n) states and the (K, n) centres, in the environment's units."""

    states: Tensor
    centres: Tensor
    temperature: float

    def shares(self, shape: Shape) -> Tensor:
        phi = losses.closeness(self.states / shape.scale, self.centres / shape.scale, self.temperature)
        return losses.shares(phi, shape.mixture.weights)

    def mean(self, shape: Shape) -> Tensor:
        return self.shares(shape) @ shape.mixture.actions

    def jacobian(self, shape: Shape) -> Tensor:
        """(batch, d, n + K + K · d): of the mean, in deviations of the noise."""
        shares, (_, actions, log_std) = self.shares(shape), shape.mixture
        of_weights = shares[:, None] * (actions.T - (shares @ actions)[..., None]) / log_std.exp()[:, None]
        of_scale = of_weights @ (2 * self.temperature * ((self.states[:, None] - self.centres) / shape.scale).square())
        of_actions = shares[:, None, :, None] * th.eye(len(log_std), device=shares.device)[:, None]
        return th.cat([of_scale, of_weights, of_actions.flatten(2)], 2)


def direction(jacobian: Tensor, noise: Tensor, advantages: Tensor, to_rest: Tensor, damping: Tensor, room: float) -> Tensor:
    """The step that gains most for a KL divergence of about ``room``.

    :param noise: (batch, d): the actions less their mean, in deviations.
    :param to_rest: With ``damping``, what ``Shape.springs`` gives.
    """
    rows, size = jacobian.flatten(0, 1).double(), len(advantages)
    fisher = rows.T @ rows / size + damping.diag()
    of_mean = rows.T @ (noise * advantages[:, None]).flatten().double() / size
    of_std = (noise.square() - 1).T @ advantages / size
    ascent, pull = th.linalg.solve(fisher, th.stack([of_mean, PULL * damping * to_rest], 1)).float().T
    gain = ascent @ of_mean.float() + of_std.square().sum() / 2
    length = (2 * room / gain.clamp(min=1e-12)).sqrt()
    return th.cat([length * ascent + pull, length * of_std / 2])


def within_bounds(placement: Placement, shape: Shape, step: Tensor, anchor: Anchor, max_kl: float, floor: float) -> Shape:
    """Shorten the step until the policy is within ``max_kl`` of the anchor, with an entropy of ``floor`` at least."""
    for attempt in range(N_TRIES):
        scale, mixture = shape.moved(SHRINK**attempt * step)
        new = Shape(scale, mixture._replace(log_std=losses.project_entropy(mixture.log_std, floor)))
        if losses.mean_kl(placement.mean(new), anchor) + losses.spread_kl(new.mixture.log_std, anchor) <= max_kl:
            return new
    return shape
