"""Turns the networks of formats 1 to 3 into today's."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch as th
from torch import Tensor
from torch.nn import functional as F

from sb3_ext.common.spaces import FEATURE_LIMIT
from sb3_ext.offpolicy.networks import MLPFunction
from sb3_ext.offpolicy.scaler import Standardization
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.world import losses, training
from sb3_ext.world.actions import Actions
from sb3_ext.world.model import N_VISITED, WorldModel, make_dynamics
from sb3_ext.world.steps import Steps

# Today's range of values spans so many deviations of an old critic's output, on each side.
VALUE_SPREADS = 5.0
# The reward and the endings are learned from the old model's answers to so many rounds of actions, in so many steps.
N_ROUNDS, N_STEPS, RATE = 4, 400, 1e-2


def policy_kwargs(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in saved.items() if name not in ("auto_scale", "value_gradients")}


def _part(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(f"{prefix}."): value for name, value in weights.items() if name.startswith(f"{prefix}.")}


def _cut(layers: list[Tensor], inputs: Tensor, outputs: Tensor) -> list[Tensor]:
    """A stacked network with only these inputs and outputs. Its last matrix is stored transposed."""
    kept = [*layers[:-2], layers[-2][:, outputs], layers[-1][..., outputs]]
    return [kept[0][:, inputs] if len(layers) > 2 else kept[0][..., inputs], *kept[1:]]


@th.no_grad()
def policy_weights(saved: Mapping[str, Tensor], like: Any) -> dict[str, Any]:
    """Weights with which a policy acts as the saved one did. Its optimistic mode, with its flag and η, is left out."""
    if "_extra_state" in saved:
        return dict(saved)
    policy, size, n = deepcopy(like), like.window.size, like.action_dim
    acting = next(name for name in ("chosen.network", "chosen_actor", "average_actor", "actor") if _part(saved, name))
    n_outputs, n_flags = list(_part(saved, "actor").values())[-1].shape[-1] // 2, "log_optimistic_ent_coef" in saved
    of_actor = th.arange(size), th.cat([th.arange(n), n_outputs + th.arange(n)])
    of_critic = th.cat([th.arange(size), size + n_flags + th.arange(n)]), th.arange(1)
    for name, old in {"actor": "actor", "average_actor": acting, "critic": "critic", "critic_target": "critic_target"}.items():
        layers = _cut(list(_part(saved, old).values()), *(of_critic if "critic" in name else of_actor))
        th._foreach_copy_(list(getattr(policy, name).parameters()), layers)
    policy.log_ent_coef.copy_(saved["log_ent_coef"])
    if "obs_scaler.mean" in saved:
        policy.obs_scaler.load_state_dict(_part(saved, "obs_scaler"))
        policy.feature_limit.copy_(saved["chosen.limit"][0] if "chosen.limit" in saved else FEATURE_LIMIT)
    if "chosen.mean" in saved:
        # The actor that was chosen had scales of its own.
        chosen = Standardization(*(saved[f"chosen.{name}"].to(policy.device) for name in Standardization._fields))
        for network in (policy.actor, policy.critic, policy.critic_target):
            network.absorb(*policy.scale().in_terms_of(chosen))
        th._foreach_copy_([policy.obs_scaler.mean, policy.obs_scaler.variance], [chosen.mean, chosen.std.square()])

    unit = float(saved.get("reward_scaler.variance", 1)) ** 0.5
    shift, scale = (float(saved[name][0]) for name in ("value_shift", "value_scale")) if "value_scale" in saved else (0, unit)
    probes = th.randn(256, size + n, generator=th.Generator().manual_seed(0)).to(policy.device)
    spread, typical = th.std_mean(policy.critic(probes))
    spread = VALUE_SPREADS * spread.clamp(min=1)
    policy.values[:2].copy_(th.stack([shift + scale * typical, scale * spread]))
    for network in (policy.critic, policy.critic_target):
        network.weights[-2].div_(spread)
        network.weights[-1].sub_(typical).div_(spread)
    return policy.state_dict()


def _old_outputs(
    saved: Mapping[str, Tensor], world: WorldModel, settings: tuple[str, dict], inputs: Tensor
) -> tuple[Tensor, Tensor]:
    """The old dynamics' means, whose last is the reward's, and the scaled deviation of their noise."""
    n, weights = world.window.obs_size, _part(saved, "dynamics")
    old = make_dynamics(settings[0], inputs.shape[1], n + 1, settings[1]).to(inputs.device)
    old.load_state_dict(weights, strict=False)
    predictor: Any = old.predictor().trusted()
    moments, log_variance = predictor(inputs), weights.get("log_variance")
    if settings[0] == "heteroscedastic":
        log_variance = predictor.function(predictor.weights[1:], inputs).chunk(2, dim=-1)[1]
    noise = moments.aleatoric_std * old.has_noise if log_variance is None else (log_variance.clamp(-12, 1) / 2).exp()
    return moments.mean, noise.flatten(0, -2).mean(0)[:n]


def _old_steps(
    saved: Mapping[str, Tensor], world: WorldModel, settings: tuple[str, dict], actions: Actions
) -> tuple[Transitions, Tensor]:
    """What the old model made of random actions in the visited states, and of the endings that it kept; and its noise."""
    window, units, n = world.window, world.units(), world.window.obs_size
    ended = saved.get("endings.states", saved.get("reward_code.endings", world.visited[:0]))
    pays = saved.get("endings.pays", saved.get("reward_code.ending_rewards", world.visited[:0, 0]))
    ended = ended[: len(ended) * bool(pays.any() or "endings.pays" in saved)]
    state = th.cat([world.visited.repeat(N_ROUNDS, 1), ended])
    action = actions.nearest(2 * th.rand(len(state), window.action_size).to(state) - 1)
    inputs, is_remembered = units.scale(state, action), th.arange(len(state), device=state.device) >= len(state) - len(ended)
    change, noise = _old_outputs(saved, world, settings, inputs * units.causes)
    reward = _old_outputs(saved, world, settings, inputs)[0][:, -1]
    reward = saved["target_scaler.mean"][-1] + saved["target_scaler.variance"][-1].sqrt() * reward
    code = list(saved.get("reward_code", ())) or [
        saved.get(f"reward_code.{name}") for name in ("high", "width", "low", "high")
    ]
    error = saved["errors"][th.randint(len(saved["errors"]), reward.shape), -1] if "errors" in saved else 0
    # Before format 3, an error was one of the reward's code.
    of_code, of_reward = (0, error) if "reward_code" in saved else (error, 0)
    reward = reward + of_code
    if code[0] is not None:
        reward = (code[0] + code[1] * reward.sinh()).clamp(code[2], code[3])
        reward = (reward + of_reward * th.hypot(code[1], reward - code[0])).clamp(code[2], code[3])
    next_obs = state[:, :n] + units.change_mean + units.change_std * change[:, :n]
    next_state = th.where(is_remembered[:, None], state, window.shift(state, action, next_obs))
    classifier = _part(saved, "endings") or _part(saved, "termination")
    logit = MLPFunction(F.silu)(list(_part(classifier, "network").values()), units.scale(next_state, action))[0, :, 0]
    terminated = (is_remembered | (th.rand_like(logit) < (logit + classifier["log_odds"]).sigmoid())).float()
    pay = (
        pays[th.cdist(units.scale_states(next_state), units.scale_states(ended)).argmin(1)]
        if len(ended) > 0
        else saved.get("terminal_bonus", 0)
    )
    return Transitions(state, action, reward + terminated * pay, next_state, terminated), noise


def world_weights(
    saved: Mapping[str, Tensor], like: WorldModel, settings: tuple[str, dict], actions: Actions
) -> dict[str, Any]:
    """The dynamics are kept as they are. The networks of the reward and the endings learn the old model's answers.

    :param settings: The type and the arguments of the dynamics.
    """
    world, n = deepcopy(like), like.window.obs_size
    saved = {name: value.to(world.visited.device) for name, value in saved.items()}
    for name, own in world.state_dict().items():
        if name in saved and own.ndim == saved[name].ndim and name != "visited":
            own.copy_(saved[name][tuple(map(slice, own.shape))])
    if saved["n_fits"] == 0:
        return like.state_dict()
    world.n_fits, world.n_fitted_on = int(saved["n_fits"]), int(saved["n_fitted_on"])
    world.visited.copy_(saved["visited"][th.arange(N_VISITED) % len(saved["visited"])])
    world.seen.copy_(th.stack(saved["visited"][:, :n].aminmax(dim=0)))
    world.action_fit[-1], world.action_spread[:] = (part[world.window.size :] for part in world.units().inputs[:2])
    with th.no_grad():
        steps, noise = _old_steps(saved, world, settings, actions)
        noise = saved["usual_noise"][:n] if "usual_noise" in saved else noise
        if settings[0] != "gp":
            world.dynamics.get_parameter("noise_level")[:] = noise.log().clamp(min=losses.LOG_STD_MIN) / losses.NOISE_SPEEDUP
            head, bias = list(world.dynamics.get_submodule("members").parameters())[-2:]
            head[:, n:] = bias[..., n:] = 0
        errors = (
            saved["errors"][:, :n]
            if "errors" in saved
            else th.randn_like(world.held_out_errors) * noise * world.units().change_std
        )
        world.held_out_errors.copy_((errors * ~world.is_exogenous)[th.arange(N_VISITED) % len(errors)])
        if "familiar" not in saved:
            deviations = world.predict(steps.obs, steps.action).epistemic_std
            th._foreach_copy_(
                [world.familiar, world.trusted], [losses.familiar_deviations(deviations, q) for q in (0.9, 0.99)]
            )
        world.rescale(steps, has_all_data=False)
    table, rows = (
        Steps.empty(world.window, len(steps.obs), steps.obs.device),
        th.arange(len(steps.obs), device=steps.obs.device),
    )
    table.fill(world.window, steps, th.ones(len(rows), 2).to(rows), 0 * rows, rows)
    trainer, units = training.make_trainer(world, training.make_optimizer(world), table, 256, False), world.units()
    for step in range(N_STEPS):
        training.step_outcomes(
            trainer, units, th.rand(256).to(steps.reward), steps.reward.new_tensor(RATE * (1 - step / N_STEPS))
        )
    return world.state_dict()
