"""The mixture of experts, and the projections that keep it near the old policy (Akrour, Tateo and Peters 2021).

There are K experts and d action dimensions. Actions are offsets from the default expert's, so that its own is 0.
"""

import math
from typing import NamedTuple

import torch as th
from torch import Tensor

# A bound counts as broken beyond this.
SLACK = 1e-6


class Mixture(NamedTuple):
    """What gradients change: (K,) ``weights``, (K, d) ``actions`` and (d,) ``log_std``."""

    weights: Tensor
    actions: Tensor
    log_std: Tensor


class Anchor(NamedTuple):
    """The policy that collected the data: its (batch, d) ``mean`` and (d,) ``log_std``."""

    mean: Tensor
    log_std: Tensor


def closeness(states: Tensor, centres: Tensor, temperature: float) -> Tensor:
    """(batch, K): exp(−τ‖s − centre‖²), of (batch, n) states and (K, n) centres."""
    return (-temperature * (states[:, None] - centres).square().sum(-1)).exp()


def magnitude(weights: Tensor) -> Tensor:
    """|c|, but with a slope of 1 at 0, or an expert of weight 0 could never gain any."""
    return th.where(weights >= 0, weights, -weights)


def normalizer(phi: Tensor, weights: Tensor) -> Tensor:
    """Z, in which the 1 is the default expert's."""
    return 1 + phi @ weights


def shares(phi: Tensor, weights: Tensor) -> Tensor:
    return phi * weights / normalizer(phi, weights)[..., None]


def mixture_mean(phi: Tensor, weights: Tensor, actions: Tensor) -> Tensor:
    return shares(phi, weights) @ actions


def log_density(actions: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    return -(0.5 * ((actions - mean) / log_std.exp()).square() + log_std + 0.5 * math.log(2 * math.pi)).sum(-1)


def entropy(log_std: Tensor) -> Tensor:
    return (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()


def mean_kl(mean: Tensor, anchor: Anchor, state_weights: Tensor | None = None) -> Tensor:
    """m: the part of the KL divergence that is due to a (..., batch, d) mean."""
    squares = ((mean - anchor.mean) / anchor.log_std.exp()).square().sum(-1)
    return 0.5 * (squares if state_weights is None else squares * state_weights).mean(-1)


def spread_kl(log_std: Tensor, anchor: Anchor) -> Tensor:
    """ρ: the part that is due to the covariance."""
    change = log_std - anchor.log_std
    return (0.5 * (2 * change).expm1() - change).sum()


def project_weights(phi: Tensor, weights: Tensor, old: Mixture, anchor: Anchor, max_kl: float) -> Tensor:
    """Move the weights back towards the old ones until, with the old actions, m is within the bound."""
    mean = mixture_mean(phi, weights, old.actions)
    if mean_kl(mean, anchor) <= max_kl + SLACK:
        return weights
    # Each of two upper bounds on m gives a step that is safe, and the longer one is taken.
    ratio = normalizer(phi, weights) / normalizer(phi, old.weights)
    step = (max_kl / mean_kl(mean, anchor, ratio.square().clamp(min=1))).sqrt()
    if (ratio > 0.5).all():
        step = th.maximum(step, max_kl / mean_kl(mean, anchor, ratio.square() / (2 * ratio - 1)))
    return th.lerp(old.weights, weights, step)


def project_entropy(log_std: Tensor, min_entropy: float | None) -> Tensor:
    return log_std if min_entropy is None else log_std + (min_entropy - entropy(log_std)).relu() / len(log_std)


def mean_step(mean: Tensor, safe_mean: Tensor, anchor: Anchor, room: Tensor) -> Tensor:
    """ν: how far from ``safe_mean`` towards ``mean`` one can go before m has grown by ``room``."""
    way, offset = (mean - safe_mean) / anchor.log_std.exp(), (safe_mean - anchor.mean) / anchor.log_std.exp()
    a, b = (0.5 * way.square().sum(1).mean()).clamp(min=1e-6), 0.5 * (way * offset).sum(1).mean()
    return (((b.square() + a * room).clamp(min=1e-16).sqrt() - b) / a).clamp(0, 1)


def project(phi: Tensor, new: Mixture, old: Mixture, anchor: Anchor, max_kl: float, min_entropy: float | None) -> Mixture:
    """A mixture between ``old`` and ``new`` that keeps both bounds. Gradients flow through it.

    :param old: One that keeps them already: the anchor's own or, with its weights held fixed, one whose centres moved.
    """
    weights = old.weights if new.weights is old.weights else project_weights(phi, magnitude(new.weights), old, anchor, max_kl)
    log_std, mixing = project_entropy(new.log_std, min_entropy), shares(phi, weights)
    mean = mixing @ new.actions
    of_mean = mean_kl(mean, anchor)
    kl = of_mean + spread_kl(log_std, anchor)
    if kl <= max_kl + SLACK:
        return Mixture(weights, new.actions, log_std)

    safe_mean = mixing @ old.actions
    of_safe_mean = mean_kl(safe_mean, anchor)
    least = th.minimum(of_mean, of_safe_mean)
    step = ((max_kl - least) / (kl - least).clamp(min=1e-12)).clamp(0, 1)
    log_std = 0.5 * th.lerp((2 * anchor.log_std).exp(), (2 * log_std).exp(), step).log()
    room = max_kl - spread_kl(log_std, anchor)
    if of_mean <= room + SLACK:
        return Mixture(weights, new.actions, log_std)
    return Mixture(
        weights, th.lerp(old.actions, new.actions, mean_step(mean, safe_mean, anchor, room - of_safe_mean)), log_std
    )


def distinctness(phi: Tensor) -> Tensor:
    """How clearly one expert is the closest, over (..., batch, K): the largest φ less the mean of the three largest."""
    first = second = third = th.zeros_like(phi[..., 0])
    # Many times quicker than topk, which sorts each short row on its own.
    for column in phi.unbind(-1):
        third = th.maximum(third, th.minimum(second, column))
        second = th.maximum(second, th.minimum(first, column))
        first = th.maximum(first, column)
    return (first - (first + second + third) / 3).mean(-1)


def entropy_floor(initial: float, n_active: int, decay: float, current: float) -> float | None:
    """β, in the ``n_active``-th iteration since the entropy first fell to half of ``initial``.

    It never asks for more than there is, since raising the entropy could need more than the KL bound allows.
    """
    return None if n_active == 0 else min(initial / 2 - decay * n_active, current)
