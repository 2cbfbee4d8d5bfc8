"""Fits rules to a teacher's actions, by least squares. The centres stay on real states."""

from dataclasses import replace

import torch as th
from torch import Tensor

from sb3_ext.metricrl import losses
from sb3_ext.metricrl.losses import Mixture
from sb3_ext.metricrl.natural import Neighbourhood, Shape

N_STATES, N_STARTS, N_PASSES, N_EXCHANGES, N_STEPS = 2500, 2, 2, 200, 5
FRESH_WEIGHT = 10.0
# What a squared action costs. It is tiny, since only large actions that nearly cancel give a steep slope between near centres.
RIDGE = 1e-9


def misses(mean: Tensor, targets: Tensor) -> Tensor:
    """The bounds are ±1. To overshoot a target that lies on one is no miss, since actions are clipped."""
    return targets - th.where(targets.abs() >= 1, mean.clamp(-1, 1), mean)


def _solved(shape: Shape, phi: Tensor, targets: Tensor, missed: Tensor) -> tuple[Tensor, Shape, Tensor]:
    """The loss, the shape and its misses, with the best actions for the targets that were ``missed``."""
    shares = losses.shares(phi, shape.mixture.weights).double()
    counted = (missed != 0).T[:, None] * shares.T / len(phi)
    actions = th.linalg.solve(
        counted @ shares + RIDGE * th.eye(phi.shape[1], device=phi.device), counted @ targets.T[..., None].double()
    )[..., 0].T
    missed = misses((shares @ actions).float(), targets)
    loss = missed.square().sum(1).mean() + RIDGE * actions.square().sum()
    return loss, shape._replace(mixture=shape.mixture._replace(actions=actions.float())), missed


def _exchange(around: Neighbourhood, targets: Tensor) -> Shape:
    """Try each centre in turn on another state, every other time one that is missed by much, and keep what helps."""
    states, phi = around.states, around.closeness(around.shape)
    loss, shape, missed = _solved(around.shape, phi, targets, misses(around.mean(around.shape), targets))
    for attempt in range(N_EXCHANGES):
        turn, expert = divmod(attempt, phi.shape[1])
        centres, other_phi = shape.centres.clone(), phi.clone()
        centres[expert] = states[(turn % 2 * missed.square().sum(1) + 1e-12).multinomial(1)]
        other_phi[:, expert] = around.closeness(shape._replace(centres=centres[expert, None]))[:, 0]
        if (other := _solved(shape._replace(centres=centres), other_phi, targets, missed))[0] < loss:
            (loss, shape, missed), phi = other, other_phi
    return shape


def _descend(around: Neighbourhood, targets: Tensor, spread: Tensor | None) -> tuple[Tensor, Shape]:
    """Levenberg-Marquardt in the scales and the weights, with the actions solved anew at each point."""
    missed, caution = misses(around.mean(around.shape), targets), 0.1
    loss, _, missed = _solved(around.shape, around.closeness(around.shape), targets, missed)
    for _ in range(N_STEPS):
        rows = (around.jacobian() * (missed != 0)[..., None]).flatten(0, 1).double()
        curvature, slope = rows.T @ rows / len(targets), rows.T @ missed.flatten().double() / len(targets)
        to_rest, damping = around.springs(around.shape.scale if spread is None else spread)
        if spread is None:
            damping[: len(around.shape.scale)] = 1e30
        for _ in range(5):
            held = caution * damping
            held[-around.shape.mixture.actions.numel() :] = RIDGE
            covariance = (curvature + held.diag()).inverse()
            shape = around.moved(
                th.cat([covariance @ (slope + 0.05 * held * to_rest), targets.new_zeros(targets.shape[1])]), covariance
            )
            if (other := _solved(shape, around.closeness(shape), targets, missed))[0] < loss:
                (loss, shape, missed), caution = other, caution / 3
                around = replace(around, shape=shape)
                break
            caution *= 5
    return loss, around.shape


def fit(start: Shape, states: Tensor, actions: Tensor, bound: Tensor, spread: Tensor | None, temperature: float) -> Shape:
    """Rules that take about these (batch, d) ``actions``, which are offsets within ±``bound``, in the (batch, n) ``states``.

    :param spread: (n,): where the scales rest, or None to hold them.
    """
    rows, bound = th.randperm(len(states))[:N_STATES], bound.clamp(min=1e-12)
    states, targets, (weights, actions, log_std) = states[rows], actions[rows] / bound, start.mixture
    found = []
    # The search has many local optima, so the given rules compete with fresh ones.
    for attempt in range(N_STARTS):
        shape = start._replace(mixture=Mixture(weights, actions / bound, th.zeros_like(log_std)))
        if attempt > 0:
            fresh = Mixture(th.full_like(weights, FRESH_WEIGHT), th.zeros_like(actions), th.zeros_like(log_std))
            shape = Shape(states[th.randint(len(states), weights.shape)], start.scale if spread is None else spread, fresh)
        for _ in range(N_PASSES):
            shape = _exchange(Neighbourhood(shape, states, rows[:0], temperature), targets)
            loss, shape = _descend(Neighbourhood(shape, states, rows[:0], temperature), targets, spread)
        found.append((loss.item(), shape))
    centres, scale, (weights, actions, _) = min(found, key=lambda pair: pair[0])[1]
    return Shape(centres, scale, Mixture(weights, actions * bound, log_std))
