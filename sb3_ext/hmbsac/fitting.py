"""Fits the world model to the real steps, and measures its errors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.hmbsac.identification import action_freedom
from sb3_ext.hmbsac.model import dynamics, losses
from sb3_ext.hmbsac.model.residuals import stretch_length
from sb3_ext.hmbsac.model.reward_code import fit_reward_code, trimmed
from sb3_ext.hmbsac.model.world_model import WorldModel
from sb3_ext.hmbsac.replay import Sequences
from sb3_ext.offpolicy.transitions import Transitions

MAX_HOLDOUT = 2048
# The newest steps' share of what a fit trains on.
RECENT_SHARE = 1 / 8
# The held-out stretches that are kept to calibrate forecasts, and their length.
N_STRETCHES, STRETCH = 48, 25


class FitSettings(NamedTuple):
    """:param run: Calls a function with its arguments, eagerly or compiled."""

    n_steps: int
    batch_size: int
    learning_rate: float
    holdout_ratio: float
    calibrate: bool
    run: Callable[..., Any]
    bfloat16: bool


def ordinary_rewards(steps: Transitions) -> Tensor:
    """What a termination pays says nothing of the other rewards' size."""
    return steps.reward if steps.terminated.all() else steps.reward[steps.terminated == 0]


def _spaced(n: int, most: int) -> Tensor:
    return th.linspace(0, n - 1, min(n, most)).round().long()


def fit_world(
    world: WorldModel,
    optimizers: tuple[th.optim.Optimizer, th.optim.Optimizer],
    data: Sequences,
    rehearsed: Transitions | None,
    n_new: int,
    settings: FitSettings,
) -> tuple[dict[str, float], Transitions]:
    """:param optimizers: Of the dynamics and of the endings.
    :param rehearsed: Steps that stand in for missing data. With them, what was measured on that data stays as it is.
    :param n_new: The steps since the last fit.
    :return: Figures to log, in scaled units, and the held-out steps.
    """
    is_held = data.is_held_out(settings.holdout_ratio)
    train, holdout = data.take(~is_held), data.steps.take(is_held)
    holdout = holdout.take(_spaced(len(holdout.obs), MAX_HOLDOUT))
    everything = data.steps if rehearsed is None else data.steps.join(rehearsed)
    _fit_units(world, everything, keeps_scales=rehearsed is not None)
    n_steps = settings.n_steps * (1 + world.hides_inputs())
    train = train if len(train.rows) > 0 else data
    lent = data.take(is_held & data.is_priced & _is_rare(data.steps.reward, train.steps.reward))
    dataset = _training_set(world, train, lent.steps, rehearsed, n_new)
    loss = dynamics.fit(
        world.dynamics, optimizers[0], dataset, n_steps, settings.batch_size, settings.learning_rate, *settings[-2:]
    )
    with th.no_grad():
        held = world.dataset(holdout)
        world.dynamics.after_fit(held._replace(inputs=held.inputs * world.units().causes))
    _fit_endings(world, optimizers[1], everything, rehearsed is not None, settings)
    world.n_fits += 1
    if rehearsed is None:
        _measure(world, data, is_held, holdout)
    return {"loss": float(loss), "gradient_steps": n_steps} | _judge(world, holdout, settings.calibrate), holdout


def _fit_units(world: WorldModel, steps: Transitions, keeps_scales: bool) -> None:
    rewards = ordinary_rewards(steps)
    code = fit_reward_code(rewards)
    if keeps_scales:
        code = code._replace(low=th.minimum(code.low, world.code.low), high=th.maximum(code.high, world.code.high))
    world.reward_code.copy_(th.stack(code))
    world.good_reward.copy_(trimmed(rewards).topk(len(rewards) // 10 + 1).values.mean())
    targets, scaler = world.targets(steps), world.target_scaler
    if not keeps_scales:
        world.input_scaler.fit(th.cat([steps.obs, steps.action], dim=1))
        world.window.leave_unscaled(world.input_scaler)
        scaler.fit(targets)
    elif scaler.follows_data:
        scaler.variance[-1], scaler.mean[-1] = th.var_mean(targets[:, -1], correction=0)


def _is_rare(rewards: Tensor, others: Tensor) -> Tensor:
    """Which of (n,) rewards lie above or below all but a hundredth of the (m,) others."""
    ranked, n_rare = others.sort().values, len(others) // 100
    return (rewards < ranked[n_rare]) | (rewards > ranked[-1 - n_rare])


def _training_set(
    world: WorldModel, train: Sequences, lent: Transitions, rehearsed: Transitions | None, n_new: int
) -> dynamics.Dataset:
    """:param lent: Held-out steps whose rewards alone are learned. A rare success would otherwise stay unknown for good."""
    recent = train.newest(max(2 * n_new, 1))
    repeats = th.arange(round(RECENT_SHARE * len(train.rows)) * (n_new > 0), device=train.rows.device) % len(recent.rows)
    dataset = world.dataset(lent.join(train.steps, recent.steps.take(repeats), *([] if rehearsed is None else [rehearsed])))
    is_priced = th.cat([train.is_priced, recent.is_priced[repeats]])
    dataset.targets[: len(lent.obs), :-1] = th.nan
    dataset.targets[len(lent.obs) :, -1][: len(is_priced)].masked_fill_(~is_priced, th.nan)
    if not world.hides_inputs():
        return dataset
    of_state, of_reward = dataset.targets.clone(), dataset.targets.clone()
    of_state[:, -1] = of_reward[:, :-1] = th.nan
    inputs = th.cat([dataset.inputs * world.units().causes, dataset.inputs])
    return dataset._replace(inputs=inputs, targets=th.cat([of_state, of_reward]))


def _fit_endings(
    world: WorldModel, optimizer: th.optim.Optimizer, steps: Transitions, recalls: bool, settings: FitSettings
) -> None:
    endings, code, units = world.endings, world.code, world.units()
    final, others = steps.take(steps.terminated > 0), steps.take(steps.terminated == 0)
    states, actions, pays = final.next_obs, final.action, final.reward - final.reward.clamp(code.low, code.high)
    if recalls:
        # With ordinary actions, or the classifier would tell these endings by theirs.
        actions = th.cat([actions, steps.action[th.randint(len(steps.action), (len(endings.pays),))]])
        states, pays = th.cat([states, endings.states]), th.cat([pays, endings.pays])
    if len(pays) > 0:
        endings.remember(states, pays)
        inputs = units.scale(states, actions), pays, units.scale(others.next_obs, others.action)
        endings.fit(optimizer, *inputs, settings.n_steps, settings.batch_size)


def _measure(world: WorldModel, data: Sequences, is_held: Tensor, holdout: Transitions) -> None:
    """Keep what later rollouts, forecasts and the watch for drift need to know of the data."""
    n, units = world.window.obs_size, world.units()
    world.usual_error.copy_(world.assess(holdout)[1].abs().quantile(0.9, dim=0))
    deviations = world.assess(data.steps.take(_spaced(len(data.rows), MAX_HOLDOUT)))[0].epistemic_std
    world.familiar.copy_(losses.familiar_deviations(deviations, 0.9))
    world.trusted.copy_(losses.familiar_deviations(deviations, 0.99))
    world.action_freedom.copy_(action_freedom(data.steps))

    steps = data.newest(stretch_length(n)).steps
    predicted, errors = world.assess(steps)
    world.usual_noise.copy_(predicted.aleatoric_std.mean(0) if world.dynamics.has_noise else errors.square().mean(0).sqrt())
    if world.noise_varies:
        errors[:, :-1] *= (world.usual_noise / predicted.aleatoric_std)[:, :-1]
    changes, is_setpoint = (steps.next_obs - steps.obs)[:, :n], world.is_exogenous & world.is_held
    world.errors = errors * units.target_std
    world.errors[:, :n] += changes * (world.is_exogenous & ~is_setpoint)
    world.jumps = th.where(is_setpoint & (changes != 0), steps.next_obs[:, :n], th.inf)

    ahead = th.arange(STRETCH, device=is_held.device)[:, None]
    rows = (is_held.nonzero().flatten() + ahead).clamp(max=len(is_held) - 1)
    goes_on = (data.ages[rows] == data.ages[rows[0]] + ahead).cummin(0).values
    n_unseen = (goes_on & is_held[rows]).sum(0)
    best = (n_unseen >= 0.6 * n_unseen.max()).nonzero().flatten()
    rows, goes_on = (part[:, best[_spaced(len(best), N_STRETCHES)]] for part in (rows, goes_on))
    world.held_out_starts, world.held_out_actions = data.steps.obs[rows[0]], data.steps.action[rows]
    world.held_out_obs = th.where(goes_on[..., None], data.steps.next_obs[rows][..., :n], th.inf)


def _judge(world: WorldModel, holdout: Transitions, calibrate: bool) -> dict[str, float]:
    predicted, errors = world.assess(holdout)
    z_scores = (errors / predicted.total_std.clamp(min=1e-12)).flatten()
    world.temperature.fill_(losses.fit_temperature(z_scores) if calibrate else 1.0)
    units, moved = world.units(), ~world.is_exogenous
    changes = (predicted.mean * units.target_std + units.target_mean)[:, :-1], world.targets(holdout)[:, :-1]
    return {
        "holdout_error": float(errors.square().mean()),
        "error_vs_no_change": float(losses.error_against_no_change(*(change[:, moved] for change in changes))),
        "disagreement": float(losses.disagreement(predicted.epistemic_std).mean()),
        "calibration": float(losses.calibration_score(z_scores / world.temperature)),
        "temperature": float(world.temperature),
    }
