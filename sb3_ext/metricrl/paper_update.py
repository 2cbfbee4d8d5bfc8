"""The paper's way of changing the experts, which holds the scales fixed. ``centres`` has its search for prototypes."""

from collections.abc import Iterable

import torch as th
from torch import Tensor

from sb3_ext.metricrl import losses
from sb3_ext.metricrl.losses import Anchor, Mixture
from sb3_ext.metricrl.policies import MetricPolicy
from sb3_ext.metricrl.rollouts import Samples


def centre_on_best(policy: MetricPolicy, experts: Tensor, samples: Samples) -> None:
    """These experts take the states and the actions with the highest advantages."""
    rows = samples.advantages.argsort(descending=True, stable=True)[: len(experts)]
    policy.centres[experts], policy.actions[experts] = samples.states[rows], samples.actions[rows]


def ascend(
    policy: MetricPolicy,
    samples: Samples,
    anchor: Anchor,
    batches: Iterable[Tensor],
    max_kl: float,
    min_entropy: float | None,
    hold_weights: bool,
) -> None:
    """Ascend the surrogate through the projections, on batches of rows, and then project once on all the data."""
    phi, old = policy.closeness(samples.states), Mixture(*(parameter.detach().clone() for parameter in policy.mixture))
    new = policy.mixture._replace(weights=old.weights) if hold_weights else policy.mixture
    old_log_prob, start = losses.log_density(samples.actions, *anchor), losses.mixture_mean(phi, old.weights, old.actions)
    for rows in batches:
        some_phi, some_anchor = phi[rows], anchor._replace(mean=anchor.mean[rows])
        if hold_weights and losses.mean_kl(start[rows], some_anchor) >= max_kl:
            # On these states, moving the centres has used up the bound.
            continue
        weights, actions, log_std = losses.project(some_phi, new, old, some_anchor, max_kl, min_entropy)
        log_prob = losses.log_density(samples.actions[rows], losses.mixture_mean(some_phi, weights, actions), log_std)
        policy.expert_optimizer.zero_grad()
        (-((log_prob - old_log_prob[rows]).exp() * samples.advantages[rows]).mean()).backward()
        policy.expert_optimizer.step()
    with th.no_grad():
        for parameter, value in zip(policy.mixture, losses.project(phi, new, old, anchor, max_kl, min_entropy), strict=True):
            parameter.copy_(value)
