"""SAC's update along a differentiable rollout (Amos et al. 2021), as functions of tensors alone.

The rollout's rows may belong to several modes, each with its own rewards, entropy coefficient and scale of values. They
share the networks, which tell the modes apart by their features.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.offpolicy import losses
from sb3_ext.offpolicy.adam import adam_step, limit_spikes
from sb3_ext.offpolicy.update import Batch, Learner, Structure, act, q_values

# The entropy coefficient may have to cross orders of magnitude within a short run.
ENT_COEF_SPEEDUP = 6.0


class Rollout(NamedTuple):
    """``features`` is (steps + 1, batch, size), ``action`` (steps, batch, size), and the rest (steps, batch).

    ``log_prob`` is that of the real action, and ``eta_log_prob`` that of η. ``survival`` is the chance that a step does not
    terminate.
    """

    features: Tensor
    action: Tensor
    log_prob: Tensor
    eta_log_prob: Tensor
    reward: Tensor
    survival: Tensor


class Setting(NamedTuple):
    """What an update needs besides the weights and the rollout. Rewards and values are in the environment's units.

    :param modes: (batch, modes), with a 1 in each row's mode. Mode 0 is that of real transitions.
    :param mask: (batch, dim(a) + dim(η)) ones, with zeros for η in the rows that do not use it.
    :param value_shift: (modes,) the value that a critic's output of 0 stands for.
    :param value_scale: (modes,) the value of one unit of its output.
    :param ent_unit: The reward that an entropy coefficient of 1 stands for.
    :param real_ratio: The weight of the real transitions in the critics' loss.
    :param has_cliff: Whether a termination costs so much that the few rows near one would drown all others. Outlying returns
        and errors then get less weight.
    :param expectile: What the critics learn of the imagined returns. 0.5 is their mean, and below it setbacks count more.
    """

    horizon: int
    modes: Tensor
    mask: Tensor
    value_shift: Tensor
    value_scale: Tensor
    ent_unit: Tensor
    gamma: Tensor
    real_ratio: Tensor
    learning_rate: Tensor
    has_cliff: bool = False
    expectile: float = 0.5


def _per_row(setting: Setting, per_mode: Tensor) -> Tensor:
    return (setting.modes * per_mode).sum(-1)


def _ent_coefs(learner: Learner, setting: Setting) -> Tensor:
    return th.stack(learner.log_ent_coef.weights).exp() * setting.ent_unit


def actor_objective(
    structure: Structure, learner: Learner, setting: Setting, rollout: Rollout, weights: list[Tensor], noise: Tensor
) -> Tensor:
    """Minus the soft return of the first ``horizon`` steps, with the critics' mean for all that follows them."""
    horizon, features = setting.horizon, rollout.features[setting.horizon]
    ent_coef, scale = _per_row(setting, _ent_coefs(learner, setting)), _per_row(setting, setting.value_scale)
    action, log_prob = act(structure, weights, features, noise, setting.mask)
    shift = _per_row(setting, setting.value_shift)
    q = shift + scale * q_values(structure, learner.critic.weights, features, action).mean(0)
    last_value = q - ent_coef * log_prob[:, : structure.action_dim].sum(-1)
    discounts = setting.gamma * rollout.survival[:horizon]
    rewards = (rollout.reward - ent_coef * rollout.log_prob)[:horizon]
    soft_return = losses.returns_to_go(rewards, discounts, last_value)[0]
    # η's entropy keeps η from saturating, but is no reason to stay alive.
    eta_cost = ent_coef * (losses.reach_chances(discounts.detach()) * rollout.eta_log_prob[:horizon]).sum(0)
    costs = (eta_cost - soft_return) / scale
    if setting.has_cliff:
        relative = (soft_return.detach() - shift) / scale
        costs = costs * losses.outlier_weights(relative - relative.median())
    return costs.mean()


def _soft_value(
    structure: Structure, learner: Learner, features: Tensor, noise: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """The lowest output of the target critics for a sampled action, and the log-density of its real part."""
    action, log_prob = act(structure, learner.actor.weights, features, noise, mask)
    return q_values(structure, learner.critic_target, features, action).amin(0), log_prob[:, : structure.action_dim].sum(-1)


def critic_targets(structure: Structure, learner: Learner, setting: Setting, rollout: Rollout, noise: Tensor) -> Tensor:
    """(steps, batch) soft returns from each step's action to the rollout's end, in the units of a critic's output."""
    ent_coef = _per_row(setting, _ent_coefs(learner, setting))
    shift, scale = _per_row(setting, setting.value_shift), _per_row(setting, setting.value_scale)
    last_q, last_log_prob = _soft_value(structure, learner, rollout.features[-1], noise, setting.mask)
    discounts = setting.gamma * rollout.survival
    next_log_prob = th.cat([rollout.log_prob[1:], last_log_prob[None]])
    returns = losses.returns_to_go(rollout.reward - discounts * ent_coef * next_log_prob, discounts, shift + scale * last_q)
    return (returns - shift) / scale


def _real_targets(structure: Structure, learner: Learner, setting: Setting, real: Batch, noise: Tensor) -> Tensor:
    shift, scale = setting.value_shift[0], setting.value_scale[0]
    next_q, log_prob = _soft_value(structure, learner, real.next_obs, noise, setting.mask[-1])
    target = losses.soft_target(
        real.reward, real.discount, shift + scale * next_q[None], log_prob, _ent_coefs(learner, setting)[0]
    )
    return (target - shift) / scale


def apply_update(
    structure: Structure,
    learner: Learner,
    setting: Setting,
    rollout: Rollout,
    real: Batch | None,
    noise: Tensor,
    actor_gradients: list[Tensor] | None,
) -> Tensor:
    """Step the critics and their targets and, given its gradients, the actor and the entropy coefficients.

    :return: The losses of the critics and of the entropy coefficients.
    """
    horizon = setting.horizon
    targets = critic_targets(structure, learner, setting, rollout, noise)[:horizon].flatten()
    alive = losses.reach_chances(rollout.survival[:horizon])
    real_targets = None if real is None else _real_targets(structure, learner, setting, real, noise)

    def loss(weights: list[Tensor]) -> Tensor:
        q = q_values(structure, weights, rollout.features[:horizon].flatten(0, 1), rollout.action[:horizon].flatten(0, 1))
        weight = alive.flatten()
        if setting.has_cliff:
            weight = weight * losses.outlier_weights((q.detach() - targets).abs().mean(0))
        if setting.expectile != 0.5:
            weight = weight * losses.expectile_weights(targets - q.detach(), setting.expectile)
        imagined = losses.critic_loss(q, targets, weight)
        if real is None or real_targets is None:
            return imagined
        return imagined.lerp(
            losses.critic_loss(q_values(structure, weights, real.obs, real.action), real_targets), setting.real_ratio
        )

    gradients, critic_loss = th.func.grad_and_value(loss)(learner.critic.weights)
    adam_step(learner.critic, gradients, setting.learning_rate)
    th._foreach_lerp_(learner.critic_target, learner.critic.weights, structure.tau)

    ent_coef_loss = th.zeros_like(critic_loss)
    if actor_gradients is not None:
        adam_step(learner.actor, limit_spikes(learner.actor, actor_gradients), setting.learning_rate)
        if structure.learn_ent_coef:
            row_log_prob = (alive * rollout.log_prob[:horizon]).sum(0) / alive.sum(0)
            shortfall = (setting.modes * row_log_prob[:, None]).sum(0) / setting.modes.sum(0).clamp(
                min=1
            ) + structure.target_entropy
            ent_coef_loss = -(th.stack(learner.log_ent_coef.weights) * shortfall).mean()
            adam_step(learner.log_ent_coef, list((-shortfall).unbind()), ENT_COEF_SPEEDUP * setting.learning_rate)
    return th.stack([critic_loss, ent_coef_loss])


def value_gradient_update(
    run: Callable[..., Any],
    structure: Structure,
    learner: Learner,
    setting: Setting,
    imagine: Callable[[list[Tensor]], Rollout],
    real: Batch | None,
    with_actor: bool,
) -> Tensor:
    """One update. The rollout is not compiled whole: that would take minutes, and it may call the user's own functions.

    :param run: Calls a function with its arguments, eagerly or compiled.
    :param imagine: Rolls out the actor that has the given weights, differentiably.
    :param real: Real transitions for the critics, if they get any.
    :return: The critic, actor and entropy coefficient losses; 0 for one that was not stepped.
    """
    weights = [weight.detach().requires_grad_() for weight in learner.actor.weights]
    rollout, noise = imagine(weights), th.randn_like(setting.mask)
    actor_loss, gradients = noise.new_zeros(()), None
    if with_actor:
        actor_loss = run(actor_objective, structure, learner, setting, rollout, weights, noise)
        gradients = list(th.autograd.grad(actor_loss, weights))
    seen = Rollout(*(field.detach() for field in rollout))
    critic_loss, ent_coef_loss = run(apply_update, structure, learner, setting, seen, real, noise, gradients)
    return th.stack([critic_loss, actor_loss.detach(), ent_coef_loss])
