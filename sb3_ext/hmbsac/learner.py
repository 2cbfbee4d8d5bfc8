"""SAC's update along a differentiable rollout (Amos et al. 2021), as functions of tensors alone.

A rollout's rows may belong to two modes, each with its own rewards, entropy coefficient and scale of values. They share the
networks, which tell the modes apart by a flag.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.hmbsac import caution, losses
from sb3_ext.hmbsac.imagine import Trajectory
from sb3_ext.hmbsac.policies import Agent
from sb3_ext.offpolicy.adam import adam_step, limit_spikes
from sb3_ext.offpolicy.losses import critic_loss
from sb3_ext.offpolicy.update import Learner, Structure, q_values

# The entropy coefficient may have to cross orders of magnitude within a short run.
ENT_COEF_SPEEDUP = 6.0


class Setting(NamedTuple):
    """What an update needs besides the weights and the rollout. Rewards and values are in the environment's units.

    :param horizon: The steps that the actor's gradient runs through. At 0 it comes from the critics alone, as in SAC.
    :param value_shift: (modes,) the value that a critic's output of 0 stands for.
    :param value_scale: (modes,) the value of one unit of its output.
    :param ent_unit: The reward that an entropy coefficient of 1 stands for.
    :param real_ratio: The weight of the real transitions in the critics' loss.
    :param weighs_cliffs: Whether rows get ``cliff_weights``.
    """

    horizon: int
    value_shift: Tensor
    value_scale: Tensor
    ent_unit: Tensor
    gamma: Tensor
    real_ratio: Tensor
    learning_rate: Tensor
    weighs_cliffs: bool


def _modes(agent: Agent) -> Tensor:
    """(batch, modes), with a 1 in each row's mode."""
    return th.cat([1 - agent.flags.sum(1, keepdim=True), agent.flags], dim=1)


def _per_row(agent: Agent, setting: Setting, log_ent_coefs: list[Tensor]) -> list[Tensor]:
    """Each row's entropy coefficient, and the shift and the scale of its values."""
    per_mode = th.stack(log_ent_coefs).exp() * setting.ent_unit, setting.value_shift, setting.value_scale
    return [(_modes(agent) * values).sum(1) for values in per_mode]


def actor_objective(
    structure: Structure,
    critic: list[Tensor],
    log_ent_coefs: list[Tensor],
    setting: Setting,
    agent: Agent,
    trajectory: Trajectory,
    noise: Tensor,
) -> tuple[Tensor, Tensor]:
    """Minus the soft return of the first ``horizon`` steps, with the critics' mean for all that follows them.

    :return: That, and each row's mean log-density.
    """
    horizon, (ent_coef, shift, scale) = setting.horizon, _per_row(agent, setting, log_ent_coefs)
    last = agent(trajectory.states[horizon], noise)
    features = agent.features(trajectory.states[horizon])
    n_features = features.shape[1]
    real_action, eta = last.action[:, : agent.actions.size], last.action[:, agent.actions.size :]

    def value(rows: Tensor, action: Tensor) -> Tensor:
        """η goes with the features, since it is no choice."""
        return q_values(structure, critic, rows[:, :n_features], th.cat([action, rows[:, n_features:]], dim=1)).mean(0)[
            :, None
        ]

    q = agent.actions.through(value, th.cat([features, eta], dim=1), real_action)[:, 0]
    log_prob = th.cat([trajectory.log_prob[:horizon], last.log_prob[None]])
    discounts = setting.gamma * trajectory.survival[:horizon]
    rewards = trajectory.reward[:horizon] - ent_coef * log_prob[:horizon]
    soft_return = losses.returns_to_go(rewards, discounts, shift + scale * q - ent_coef * last.log_prob)[0]
    # η's entropy keeps η from saturating, but is no reason to stay alive.
    reach = losses.reach_chances(discounts.detach())
    eta_cost = ent_coef * (reach * th.cat([trajectory.eta_log_prob[:horizon], last.eta_log_prob[None]])).sum(0)
    # The more widely a mode's values spread beyond the neutral one's, the more its gradients would shake the shared weights.
    costs = (eta_cost - soft_return) / scale * (setting.value_scale[0] / scale).clamp(max=1)
    if setting.weighs_cliffs:
        costs = costs * losses.cliff_weights((shift - soft_return.detach()) / scale, shift, scale)
    return costs.mean(), ((reach * log_prob).sum(0) / reach.sum(0)).detach()


def critic_targets(
    structure: Structure, learner: Learner, setting: Setting, agent: Agent, trajectory: Trajectory, noise: Tensor
) -> Tensor:
    """(steps, batch) soft returns from each step's action to the rollout's end, in the units of a critic's output."""
    ent_coef, shift, scale = _per_row(agent, setting, learner.log_ent_coef.weights)
    last = agent.using(learner.actor.weights)(trajectory.states[-1], noise)
    last_q = q_values(structure, learner.critic_target, agent.features(trajectory.states[-1]), last.action).amin(0)
    discounts, next_log_prob = setting.gamma * trajectory.survival, th.cat([trajectory.log_prob[1:], last.log_prob[None]])
    returns = losses.returns_to_go(trajectory.reward - discounts * ent_coef * next_log_prob, discounts, shift + scale * last_q)
    return (returns[:-1] - shift) / scale


def _critic_loss(
    structure: Structure, learner: Learner, setting: Setting, agent: Agent, trajectory: Trajectory, noise: Tensor
) -> Callable[[list[Tensor]], Tensor]:
    """As a function of the critics' weights."""
    n_steps = min(max(setting.horizon, 1), len(trajectory.reward))
    targets = critic_targets(structure, learner, setting, agent, trajectory, noise)[:n_steps].flatten()
    features, actions = agent.features(trajectory.states[:n_steps]).flatten(0, 1), trajectory.action[:n_steps].flatten(0, 1)
    reach = losses.reach_chances(trajectory.survival[: n_steps - 1]).flatten()
    _, shift, scale = (values.repeat(n_steps) for values in _per_row(agent, setting, learner.log_ent_coef.weights))

    def loss(weights: list[Tensor]) -> Tensor:
        q = q_values(structure, weights, features, actions)
        weight = losses.cliff_weights((q.detach() - targets).mean(0), shift, scale) if setting.weighs_cliffs else 1.0
        return critic_loss(q, targets, reach * weight)

    return loss


def apply_update(
    structure: Structure,
    learner: Learner,
    setting: Setting,
    agent: Agent,
    trajectory: Trajectory,
    real: Trajectory | None,
    noise: Tensor,
    for_actor: tuple[list[Tensor], Tensor] | None,
) -> Tensor:
    """Step the critics and their targets, and perhaps the actor and the entropy coefficients.

    :param agent: Without weights: they are the learner's.
    :param for_actor: The actor's gradients and each row's log-density.
    :return: The losses of the critics and of the entropy coefficients.
    """
    imagined_loss = real_loss = _critic_loss(structure, learner, setting, agent, trajectory, noise)
    if real is not None:
        neutral = Agent(agent.function, [], agent.scales, th.zeros_like(agent.flags), agent.actions, agent.window)
        real_loss = _critic_loss(structure, learner, setting, neutral, real, noise)

    def loss(weights: list[Tensor]) -> Tensor:
        return imagined_loss(weights) if real is None else imagined_loss(weights).lerp(real_loss(weights), setting.real_ratio)

    gradients, value = th.func.grad_and_value(loss)(learner.critic.weights)
    adam_step(learner.critic, gradients, setting.learning_rate)
    th._foreach_lerp_(learner.critic_target, learner.critic.weights, structure.tau)

    ent_coef_loss = th.zeros_like(value)
    if for_actor is not None:
        adam_step(learner.actor, limit_spikes(learner.actor, for_actor[0]), setting.learning_rate)
        if structure.learn_ent_coef:
            modes = _modes(agent)
            shortfall = (modes * (for_actor[1][:, None] + structure.target_entropy)).sum(0) / modes.sum(0).clamp(min=1)
            ent_coef_loss = -(th.stack(learner.log_ent_coef.weights) * shortfall).mean()
            adam_step(learner.log_ent_coef, list((-shortfall).unbind()), ENT_COEF_SPEEDUP * setting.learning_rate)
    return th.stack([value, ent_coef_loss])


def whole_update(
    structure: Structure,
    learner: Learner,
    setting: Setting,
    agent: Agent,
    trajectory: Trajectory,
    real: Trajectory | None,
    noise: Tensor,
) -> Tensor:
    """``update`` with the actor at a horizon of 0. No gradient runs through the rollout, so it compiles as one function."""

    def objective(weights: list[Tensor]) -> tuple[Tensor, Tensor]:
        parts = learner.critic.weights, learner.log_ent_coef.weights, setting, agent.using(weights), trajectory, noise
        return actor_objective(structure, *parts)

    gradients, (actor_loss, log_prob) = th.func.grad_and_value(objective, has_aux=True)(learner.actor.weights)
    losses = apply_update(structure, learner, setting, agent, trajectory, real, noise, (gradients, log_prob))
    return th.stack([losses[0], actor_loss, losses[1]])


def update(
    run: Callable[..., Any],
    structure: Structure,
    learner: Learner,
    setting: Setting,
    agent: Agent,
    trajectory: Trajectory,
    real: Trajectory | None,
    with_actor: bool,
    doubt: caution.Doubt | None = None,
) -> Tensor:
    """One update from one trajectory, which has gradients toward the agent's weights.

    :param run: Calls a function with its arguments, eagerly or compiled.
    :param real: Real transitions for the critics, if they get any besides.
    :param doubt: Its cost is taken off the rewards that the critics learn from.
    :return: The critic, actor and entropy coefficient losses; 0 for one that was not stepped.
    """
    noise = agent.noise(th.randn_like(trajectory.action[0]))
    if with_actor and setting.horizon == 0:
        return run(whole_update, structure, learner, setting, agent.using([]), trajectory.detach(), real, noise)
    actor_loss, for_actor = noise.new_zeros(()), None
    if with_actor or doubt is not None:
        parts = learner.critic.weights, learner.log_ent_coef.weights, setting, agent, trajectory, noise
        loss, log_prob = run(actor_objective, structure, *parts)
        gradients = list(th.autograd.grad(loss, agent.weights if doubt is None else [*agent.weights, doubt.noise]))
        if doubt is not None:
            # The loss is a mean over the batch, in units of the values' spread.
            spread = setting.value_scale[0]
            costs = caution.costs(gradients.pop() * (len(noise) * spread), doubt, spread)
            trajectory = trajectory._replace(reward=trajectory.reward.detach() - costs)
        if with_actor:
            actor_loss, for_actor = loss, (gradients, log_prob)
    losses = run(apply_update, structure, learner, setting, agent.using([]), trajectory.detach(), real, noise, for_actor)
    return th.stack([losses[0], actor_loss.detach(), losses[1]])
