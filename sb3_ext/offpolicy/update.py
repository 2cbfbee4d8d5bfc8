"""One SAC update as a function of tensors alone, so that the same code runs eagerly and compiled.

Nothing here reads a value back to the host or draws a random number. ``sac_update`` writes into its ``Learner``.
"""

from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.offpolicy import losses
from sb3_ext.offpolicy.adam import AdamState, adam_step
from sb3_ext.offpolicy.networks import MLPFunction


class Batch(NamedTuple):
    """Transitions with flat observations. ``action`` is in [-1, 1]; ``discount`` is 0 at a termination."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    discount: Tensor


class Learner(NamedTuple):
    """Everything that an update changes."""

    actor: AdamState
    critic: AdamState
    log_ent_coef: AdamState
    critic_target: list[Tensor]


class Structure(NamedTuple):
    """What stays fixed for a run, and is therefore baked into the compiled code."""

    actor: MLPFunction
    critic: MLPFunction
    tau: float
    target_entropy: float
    learn_ent_coef: bool


class Cloning(NamedTuple):
    """The first ``n_rows`` of a batch are an expert's, and the actor pays ``weight`` for its squared error on them."""

    n_rows: int
    weight: Tensor


def act(structure: Structure, weights: list[Tensor], obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Sample actions and their (batch,) log-densities."""
    mean, log_std = structure.actor(weights, obs)[0].chunk(2, dim=-1)
    action, log_prob = losses.squashed_gaussian(mean, log_std, noise)
    return action, log_prob.sum(-1)


def q_values(structure: Structure, weights: list[Tensor], obs: Tensor, action: Tensor) -> Tensor:
    """(critics, batch)"""
    return structure.critic(weights, th.cat([obs, action], dim=-1)).squeeze(-1)


def critic_gradients(
    structure: Structure, learner: Learner, batch: Batch, noise: Tensor, ent_coef: Tensor
) -> tuple[list[Tensor], Tensor]:
    """The critics' gradients and loss."""
    next_action, next_log_prob = act(structure, learner.actor.weights, batch.next_obs, noise)
    next_q = q_values(structure, learner.critic_target, batch.next_obs, next_action)
    target = losses.soft_target(batch.reward, batch.discount, next_q, next_log_prob, ent_coef)

    def loss(weights: list[Tensor]) -> Tensor:
        return losses.critic_loss(q_values(structure, weights, batch.obs, batch.action), target)

    return th.func.grad_and_value(loss)(learner.critic.weights)


def actor_gradients(
    structure: Structure,
    learner: Learner,
    obs: Tensor,
    noise: Tensor,
    ent_coef: Tensor,
    cloned: tuple[Tensor, Tensor] | None = None,
) -> tuple[list[Tensor], tuple[Tensor, Tensor]]:
    """The actor's gradients, its loss and the (batch,) log-densities of its actions.

    :param cloned: An expert's actions for the first rows, and the weight of the squared error on them.
    """

    def loss(weights: list[Tensor]) -> tuple[Tensor, Tensor]:
        action, log_prob = act(structure, weights, obs, noise)
        q = q_values(structure, learner.critic.weights, obs, action)
        total = losses.actor_loss(q, log_prob, ent_coef)
        if cloned is not None:
            total = total + cloned[1] * (action[: len(cloned[0])] - cloned[0]).square().mean()
        return total, log_prob

    return th.func.grad_and_value(loss, has_aux=True)(learner.actor.weights)


def sac_update(
    structure: Structure,
    learner: Learner,
    batch: Batch,
    noise: Tensor,
    learning_rate: Tensor,
    with_actor: bool,
    cloning: Cloning | None = None,
) -> Tensor:
    """Step the critics and their targets and, if ``with_actor``, the actor and the entropy coefficient.

    :param noise: Standard normal, (1 + with_actor, batch, dim(a)): for the next action, then for the actor's.
    :return: The critic, actor and entropy coefficient losses; 0 for one that was not stepped.
    """
    log_ent_coef = learner.log_ent_coef.weights[0]
    ent_coef = log_ent_coef.exp()
    gradients, critic_loss = critic_gradients(structure, learner, batch, noise[0], ent_coef)
    adam_step(learner.critic, gradients, learning_rate)
    th._foreach_lerp_(learner.critic_target, learner.critic.weights, structure.tau)

    actor_loss = ent_coef_loss = th.zeros_like(critic_loss)
    if with_actor:
        cloned = None if cloning is None else (batch.action[: cloning.n_rows], cloning.weight)
        gradients, (actor_loss, log_prob) = actor_gradients(structure, learner, batch.obs, noise[1], ent_coef, cloned)
        adam_step(learner.actor, gradients, learning_rate)
        if structure.learn_ent_coef:
            gradient, ent_coef_loss = th.func.grad_and_value(losses.ent_coef_loss)(
                log_ent_coef, log_prob, structure.target_entropy
            )
            adam_step(learner.log_ent_coef, [gradient], learning_rate)
    return th.stack([critic_loss, actor_loss, ent_coef_loss])
