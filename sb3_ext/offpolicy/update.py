"""SAC's update along a differentiable rollout (Amos et al. 2021). With no imagined step, it is plain SAC's.

These are functions of tensors alone, so the same code runs eagerly, compiled and as a CUDA graph. Nothing here reads a value
back to the host or draws a random number.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch as th
from torch import Tensor

from sb3_ext.offpolicy import losses
from sb3_ext.offpolicy.adam import AdamState, adam_step, gradients_of, limit_spikes
from sb3_ext.offpolicy.networks import MLPFunction


class Rollout(NamedTuple):
    """``states`` is (steps + 1, batch, size), ``action`` (steps, batch, dim(a)), and the rest (steps, batch).

    :param survival: The chance that a step does not terminate. Rows go on after they do, so that shapes stay fixed.
    """

    states: Tensor
    action: Tensor
    log_prob: Tensor
    reward: Tensor
    survival: Tensor

    @classmethod
    def of(cls, obs: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor, terminated: Tensor) -> "Rollout":
        """Real steps, as a rollout of one."""
        return Rollout(
            th.stack([obs, next_obs]), action[None], th.zeros_like(reward)[None], reward[None], 1 - terminated[None]
        )

    def detach(self) -> "Rollout":
        return Rollout(*(field.detach() for field in self))


class Agent(Protocol):
    """A stochastic actor as pure functions."""

    def features(self, state: Tensor) -> Tensor:
        """What the networks see of (..., size) states."""

    def act(self, weights: list[Tensor], state: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, dim(a)) actions, and their (batch,) log-densities."""

    def through(self, function: Callable[[Tensor, Tensor], Tensor], features: Tensor, action: Tensor) -> Tensor:
        """A learned function of features and actions, with a gradient toward both."""


class GaussianAgent(NamedTuple):
    """The actor of plain SAC, whose states are features already."""

    function: MLPFunction

    def features(self, state: Tensor) -> Tensor:
        return state

    def act(self, weights: list[Tensor], state: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.function(weights, state)[0].chunk(2, dim=-1)
        action, log_prob = losses.squashed_gaussian(mean, log_std, noise)
        return action, log_prob.sum(-1)

    def through(self, function: Callable[[Tensor, Tensor], Tensor], features: Tensor, action: Tensor) -> Tensor:
        return function(features, action)


class Learner(NamedTuple):
    """Everything that an update changes.

    :param values: The scale of ``losses.to_value``, within which targets end. With None, a critic gives the value itself.
    """

    actor: AdamState
    critic: AdamState
    log_ent_coef: AdamState
    critic_target: list[Tensor]
    values: Tensor | None = None


class Structure(NamedTuple):
    """What stays fixed for a run, and is therefore baked into the compiled code.

    :param horizon: The imagined steps that the actor's gradient runs through. At 0 it comes from the critics alone.
    """

    critic: MLPFunction
    tau: float
    target_entropy: float
    learn_ent_coef: bool
    horizon: int = 0


class Setting(NamedTuple):
    """The numbers that may change from one update to the next.

    :param ent_unit: The reward that an entropy coefficient of 1 stands for.
    :param real_ratio: The share of the real steps in the critics' loss, if there are imagined ones too.
    """

    learning_rate: Tensor
    ent_coef_rate: Tensor
    gamma: Tensor
    ent_unit: Tensor
    real_ratio: Tensor


class Cloning(NamedTuple):
    """The first ``n_rows`` of a batch are an expert's, and the actor pays ``weight`` for its squared error on them."""

    n_rows: int
    weight: Tensor


def q_values(structure: Structure, weights: list[Tensor], features: Tensor, action: Tensor) -> Tensor:
    """(critics, batch)"""
    return structure.critic(weights, th.cat([features, action], dim=-1)).squeeze(-1)


def ent_coef_of(learner: Learner, setting: Setting) -> Tensor:
    return learner.log_ent_coef.weights[0].exp() * setting.ent_unit


def actor_objective(
    structure: Structure,
    learner: Learner,
    setting: Setting,
    agent: Agent,
    weights: list[Tensor],
    rollout: Rollout,
    noise: Tensor,
    cloning: Cloning | None = None,
) -> tuple[Tensor, Tensor]:
    """Minus the soft return of the first ``horizon`` steps and the critics' value after them, and the mean log-density."""
    horizon, ent_coef = structure.horizon, ent_coef_of(learner, setting)
    action, log_prob = agent.act(weights, rollout.states[horizon], noise)

    def value(features: Tensor, vector: Tensor) -> Tensor:
        q = q_values(structure, learner.critic.weights, features, vector)[..., None]
        return q.mean(0) if horizon > 0 else q.amin(0)

    q = agent.through(value, agent.features(rollout.states[horizon]), action)[:, 0]
    q = q if learner.values is None else losses.to_value(q, learner.values)
    rewards = rollout.reward[:horizon] - ent_coef * rollout.log_prob[:horizon]
    returns = losses.returns_to_go(rewards, setting.gamma * rollout.survival[:horizon], q - ent_coef * log_prob)
    loss = -returns[0].mean() / setting.ent_unit
    if cloning is not None:
        loss = loss + cloning.weight * (action - rollout.action[0])[: cloning.n_rows].square().mean()
    return loss, (rollout.log_prob[0] if horizon > 0 else log_prob).detach().mean()


def critic_rows(
    structure: Structure, learner: Learner, setting: Setting, agent: Agent, rollouts: list[Rollout], noise: Tensor
) -> list[Tensor]:
    """The features, actions, targets and weights that the critics learn from. A target is the soft return to a rollout's end.

    :param rollouts: Imagined ones, real ones, or both in that order.
    """
    ent_coef, values, ends = ent_coef_of(learner, setting), learner.values, th.cat([each.states[-1] for each in rollouts])
    last_action, last_log_prob = agent.act(learner.actor.weights, ends, noise[: len(rollouts)].flatten(0, 1))
    last_q = q_values(structure, learner.critic_target, agent.features(ends), last_action).amin(0)
    last_q = last_q if values is None else losses.to_value(last_q.clamp(-1, 1), values)
    shares = [1 - setting.real_ratio, setting.real_ratio] if len(rollouts) == 2 else [th.ones_like(setting.real_ratio)]
    tails, rows = (last_q - ent_coef * last_log_prob).chunk(len(rollouts)), []
    for rollout, tail, share in zip(rollouts, tails, shares, strict=True):
        n, bonus = min(max(structure.horizon, 1), len(rollout.reward)), ent_coef * rollout.log_prob
        targets = losses.returns_to_go(rollout.reward - bonus, setting.gamma * rollout.survival, tail)[:n] + bonus[:n]
        weights = losses.reach_chances(rollout.survival[: n - 1]) * (share / targets.numel())
        rows.append([part.flatten(0, 1) for part in (rollout.states[:n], rollout.action[:n], targets, weights)])
    states, actions, targets, weights = [th.cat([row[field] for row in rows]) for field in range(4)]
    return [agent.features(states), actions, targets if values is None else losses.from_value(targets, values), weights]


def apply_update(
    structure: Structure,
    learner: Learner,
    setting: Setting,
    agent: Agent,
    rollouts: list[Rollout],
    noise: Tensor,
    for_actor: Callable[[], tuple[list[Tensor], Tensor, Tensor]] | None,
) -> Tensor:
    """Step the critics and their targets, and perhaps the actor and the entropy coefficient.

    :param noise: (n, batch, dim(a)) for the actions after each of the rollouts.
    :param for_actor: Gives the gradients of ``actor_objective``, and its results. It is called after the critics' step.
    :return: The critic, actor and entropy coefficient losses; 0 for one that was not stepped.
    """
    features, actions, targets, row_weights = critic_rows(structure, learner, setting, agent, rollouts, noise)

    def loss(weights: list[Tensor]) -> tuple[Tensor, Tensor]:
        q = q_values(structure, weights, features, actions)
        return losses.critic_loss(q, targets, row_weights), q

    gradients, critic_loss, _ = gradients_of(loss, learner.critic.weights)
    adam_step(learner.critic, gradients, setting.learning_rate)
    th._foreach_lerp_(learner.critic_target, learner.critic.weights, structure.tau)

    actor_loss = ent_coef_loss = th.zeros_like(critic_loss)
    if for_actor is not None:
        gradients, actor_loss, log_prob = for_actor()
        gradients = limit_spikes(learner.actor, gradients) if structure.horizon > 0 else gradients
        adam_step(learner.actor, gradients, setting.learning_rate)
        if structure.learn_ent_coef:
            surplus = -log_prob - structure.target_entropy
            ent_coef_loss = learner.log_ent_coef.weights[0] * surplus
            adam_step(learner.log_ent_coef, [surplus], setting.ent_coef_rate)
    return th.stack([critic_loss, actor_loss, ent_coef_loss])


def sac_update(
    structure: Structure,
    learner: Learner,
    setting: Setting,
    agent: Agent,
    rollouts: list[Rollout],
    noise: Tensor,
    with_actor: bool,
    cloning: Cloning | None = None,
) -> Tensor:
    """A whole update at a horizon of 0. No gradient runs through the rollouts, so it compiles as one function.

    :param noise: (n, batch, dim(a)): one for each rollout, and the last for the actor's loss.
    """

    def objective(weights: list[Tensor]) -> tuple[Tensor, Tensor]:
        return actor_objective(structure, learner, setting, agent, weights, rollouts[0], noise[-1], cloning)

    for_actor = (lambda: gradients_of(objective, learner.actor.weights)) if with_actor else None
    return apply_update(structure, learner, setting, agent, rollouts, noise, for_actor)
