"""Steps of the natural gradient (Kakade 2001) in all that shapes the policy. The centres move from one real state to another.

There are n features, K experts, of which M may move, and d action dimensions. A step is one vector: the M · n moves in scales,
the n logarithms of the scales, the K of the weights, the K · d actions in deviations of the noise, and the d of the noise.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.metricrl import losses
from sb3_ext.metricrl.losses import Anchor, Mixture

# Added to the Fisher matrix. A parameter that changes the policy by less than this goes toward its rest, by PULL of the way.
DAMPING, SCALE_DAMPING, CENTRE_DAMPING, PULL = 1e-3, 3e-3, 1e-2, 0.3
# Weights rest between these two. The default expert's is 1, and one of 0 could never grow by a factor.
LIGHT, HEAVY, LEAST = 1.0, 30.0, 1e-6
ENOUGH_STATES = 2500
SHRINK, N_TRIES = 0.8, 30
# A step costs the square of its size, so with many features the centres take turns.
MAX_MOVING_NUMBERS = 400


class Shape(NamedTuple):
    """(K, n) ``centres`` and (n,) ``scale``, in the environment's units, and the experts."""

    centres: Tensor
    scale: Tensor
    mixture: Mixture


def draw_movers(centres: Tensor) -> Tensor:
    return th.randperm(len(centres), device=centres.device)[: max(1, MAX_MOVING_NUMBERS // centres.shape[1])]


@dataclass(frozen=True)
class Neighbourhood:
    """The policies around ``shape``, judged on (batch, n) ``states``, to which the (M,) experts in ``movers`` may move."""

    shape: Shape
    states: Tensor
    movers: Tensor
    temperature: float

    def closeness(self, shape: Shape) -> Tensor:
        return losses.closeness(self.states / shape.scale, shape.centres / shape.scale, self.temperature)

    def mean(self, shape: Shape) -> Tensor:
        return losses.mixture_mean(self.closeness(shape), *shape.mixture[:2])

    def jacobian(self) -> Tensor:
        """(batch, d, M · n + n + K + K · d): of the mean, in deviations of the noise."""
        centres, scale, (weights, actions, log_std) = self.shape
        shares, offsets = losses.shares(self.closeness(self.shape), weights), (self.states[:, None] - centres) / scale
        of_weights = shares[:, None] * (actions.T - (shares @ actions)[..., None]) / log_std.exp()[:, None]
        of_centres = of_weights[..., self.movers, None] * (2 * self.temperature * offsets[:, None, self.movers])
        of_scale = of_weights @ (2 * self.temperature * offsets.square())
        of_actions = shares[:, None, :, None] * th.eye(len(log_std), device=shares.device)[:, None]
        return th.cat([of_centres.flatten(2), of_scale, of_weights, of_actions.flatten(2)], 2)

    def springs(self, spread: Tensor) -> tuple[Tensor, Tensor]:
        """For all but the noise: the step to where each parameter rests, and how firmly it is held.

        :param spread: (n,): where the scales rest.
        """
        centres, scale, (weights, actions, _) = self.shape
        # A scale far below its rest leaves most states to the default expert, and few states say little of any scale.
        widening = (spread / scale).log()
        firmness = widening.clamp(min=1) ** 4 * max(1, ENOUGH_STATES / len(self.states))
        parts = (
            (th.zeros_like(centres[self.movers]), CENTRE_DAMPING),
            (widening, SCALE_DAMPING * firmness),
            ((weights.clamp(LIGHT, HEAVY) / weights.clamp(min=LEAST)).log(), DAMPING),
            (th.zeros_like(actions), DAMPING),
        )
        to_rest = th.cat([part.flatten() for part, _ in parts])
        return to_rest, th.cat([(damping * th.ones_like(part)).flatten() for part, damping in parts])

    def moved(self, step: Tensor, covariance: Tensor) -> Shape:
        """Take the step, but put each centre on the state that spoils it least, and let the rest make up for that.

        This is Babai's rounding (1986), to states in place of a lattice.

        :param covariance: The inverse of the damped Fisher matrix.
        """
        centres, scale, (weights, actions, log_std) = self.shape
        centres, (step, of_std) = centres.clone(), step.double().split([len(covariance), len(log_std)])
        for expert in self.movers:
            n, places = len(scale), th.cat([centres[expert, None], self.states])
            misses, precision = (places - centres[expert]) / scale - step[:n], covariance[:n, :n].inverse()
            best, gain = (misses @ precision * misses).sum(1).argmin(), covariance[n:, :n] @ precision
            centres[expert] = places[best]
            step, covariance = step[n:] + gain @ misses[best], covariance[n:, n:] - gain @ covariance[:n, n:]
        of_scale, of_weights, of_actions = step.float().split([len(scale), len(weights), actions.numel()])
        weights, actions = weights.clamp(min=LEAST) * of_weights.exp(), actions + of_actions.view_as(actions) * log_std.exp()
        return Shape(centres, scale * of_scale.exp(), Mixture(weights, actions, log_std + of_std.float()))


def direction(
    jacobian: Tensor, noise: Tensor, advantages: Tensor, to_rest: Tensor, damping: Tensor, room: float
) -> tuple[Tensor, Tensor]:
    """The step that gains most for a KL divergence of about ``room``, and the inverse of the damped Fisher matrix.

    :param noise: (batch, d): the actions less their mean, in deviations.
    :param to_rest: With ``damping``, what ``Neighbourhood.springs`` gives.
    """
    rows, size = jacobian.flatten(0, 1).double(), len(advantages)
    covariance = (rows.T @ rows / size + damping.diag()).inverse()
    of_mean = rows.T @ (noise * advantages[:, None]).flatten().double() / size
    of_std = (noise.square() - 1).T @ advantages / size
    ascent, pull = covariance @ of_mean, covariance @ (PULL * damping * to_rest).double()
    length = (2 * room / (ascent @ of_mean + of_std.square().sum() / 2).clamp(min=1e-12)).sqrt()
    return th.cat([length * ascent + pull, length * of_std / 2]), covariance


def within_bounds(
    around: Neighbourhood, step: Tensor, covariance: Tensor, anchor: Anchor, max_kl: float, floor: float
) -> Shape:
    """Shorten the step until the policy is within ``max_kl`` of the anchor, with an entropy of ``floor`` at least."""
    for attempt in range(N_TRIES):
        new = around.moved(SHRINK**attempt * step, covariance)
        new = new._replace(mixture=new.mixture._replace(log_std=losses.project_entropy(new.mixture.log_std, floor)))
        if losses.mean_kl(around.mean(new), anchor) + losses.spread_kl(new.mixture.log_std, anchor) <= max_kl:
            return new
    return around.shape
