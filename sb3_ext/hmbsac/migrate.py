"""Brings models, policies and checkpoints of formats 1 and 2 up to date, once, as they are loaded."""

from collections.abc import Mapping
from typing import Any

import torch as th
from torch import Tensor

from sb3_ext.common.spaces import FEATURE_LIMIT
from sb3_ext.hmbsac.growth import with_inputs
from sb3_ext.hmbsac.model.world_model import WorldModel
from sb3_ext.offpolicy.scaler import Scaler

# What the ensemble's arguments defaulted to in format 1. Format 2 saved them all, but for the last two.
FIRST_ENSEMBLE = {
    "n_members": 7,
    "n_elites": 5,
    "net_arch": [128, 128],
    "prior_scale": 0.1,
    "layer_norm": False,
    "robust": False,
    "linear_part": False,
    "norm_epsilon": 0.0,
}
GONE = (
    *("auto_scale", "model_patience", "_steps_since_scaling", "_steps_since_rollouts", "_steps_since_fit", "_n_current"),
    *("_drift_evidence", "_usual", "_disturbances", "_z_scores", "_trusted", "_familiar", "_usual_novelty", "_good_reward"),
    *("_auto_novelty_coef", "_reward_deviation", "_n_adoptions", "_record_reward", "_n_at_record", "_real_trials"),
    *("_controllers", "_acted_on", "_episode", "_since_update"),
)
# A code this many deviations wide is the reward itself, as those without one learned it. It spans this many on each side.
LINEAR_WIDTH, LINEAR_RANGE = 1e4, 20.0


class RealTrials:
    """Format 2 pickled its trials under this name."""

    record: float | None = None


def policy_kwargs(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in saved.items() if name not in ("auto_scale", "value_gradients")}


def settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """What to put over a model's saved attributes. It gets no history, since its user's programs pass no state."""
    if saved["_sb3_ext_format"] >= 3:
        return {}
    ensemble = {} if saved["model_type"] == "gp" else FIRST_ENSEMBLE
    return {
        "history": 0,
        "policy_kwargs": policy_kwargs(saved["policy_kwargs"]),
        "model_kwargs": ensemble | saved["model_kwargs"],
        "_train_freq_by_rule": saved.get("_train_freq_by_rule", False),
    }


def _renamed(weights: Mapping[str, Tensor], old: str, new: str) -> dict[str, Tensor]:
    return {new + name.removeprefix(old): value for name, value in weights.items() if name.startswith(f"{old}.")}


def policy_weights(saved: Mapping[str, Tensor], policy: Any) -> dict[str, Tensor]:
    """Weights with which ``policy`` acts as the saved one did."""
    if "chosen.mean" in saved:
        return dict(saved)
    blank, weights = policy.state_dict(), dict(saved)
    if "average_actor.weights.0" not in saved:
        weights |= _renamed(saved, "actor", "average_actor")
    for name in ("tried", "chosen"):
        weights |= _renamed(weights, "average_actor", f"{name}.network") | _renamed(saved, f"{name}_actor", f"{name}.network")
    if policy.n_modes == 2 and "log_optimistic_ent_coef" not in saved:
        # Its one mode becomes both.
        weights["log_optimistic_ent_coef"], n = saved["log_ent_coef"], policy.window.size
        for network in ("actor", "average_actor", "tried.network", "chosen.network"):
            weights |= with_inputs(weights, network, th.arange(n), n + 1)
        for network in ("critic", "critic_target"):
            columns = th.cat([th.arange(n), n + 1 + th.arange(policy.output_dim)])
            weights |= with_inputs(weights, network, columns, n + 1 + policy.output_dim)
    weights = {name: weights.get(name, value) for name, value in blank.items()}
    scalers = Scaler(policy.window.size), Scaler(1)
    for scaler, name in zip(scalers, ("obs_scaler", "reward_scaler"), strict=True):
        scaler.load_state_dict({key[1:]: value for key, value in _renamed(weights, name, "").items()})
    scale = scalers[0].frozen(FEATURE_LIMIT if "obs_scaler.mean" in saved else th.inf)
    weights |= {f"{actor}.{name}": value for actor in ("tried", "chosen") for name, value in scale._asdict().items()}
    return weights if "value_scale" in saved else weights | _rescaled_critics(weights, policy, float(scalers[1].std))


def _rescaled_critics(weights: dict[str, Tensor], policy: Any, reward_unit: float) -> dict[str, Tensor]:
    """Critics that gave values themselves give them in units of their own spread, as today's do."""
    layers = list(_renamed(weights, "critic", "").values())
    inputs = th.randn(
        256, policy.window.size + policy.n_modes - 1 + policy.output_dim, generator=th.Generator().manual_seed(0)
    )
    spread, typical = th.std_mean(policy.critic.function(layers, inputs.to(layers[0].device)))
    spread = spread.clamp(min=1)
    changed = {
        "value_shift": (reward_unit * typical).repeat(policy.n_modes),
        "value_scale": (reward_unit * spread).repeat(policy.n_modes),
    }
    for network in ("critic", "critic_target"):
        head, bias = (f"{network}.weights.{len(layers) - back}" for back in (2, 1))
        changed |= {head: weights[head] / spread, bias: (weights[bias] - typical) / spread}
    return changed


def _linear_code(saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For a model that learned the reward itself, and left a constant column on a scale of 1."""
    changed = {}
    for name in ("input_scaler", "target_scaler"):
        mean, variance = saved[f"{name}.mean"], saved[f"{name}.variance"]
        changed[f"{name}.variance"] = th.where(variance.sqrt() > 1e-6 * mean.abs().clamp(min=1), variance, 1.0)
    mean, std = saved["target_scaler.mean"].clone(), changed["target_scaler.variance"][-1].sqrt()
    changed["reward_code"] = th.stack(
        [mean[-1], LINEAR_WIDTH * std, mean[-1] - LINEAR_RANGE * std, mean[-1] + LINEAR_RANGE * std]
    )
    mean[-1], changed["target_scaler.variance"][-1] = 0, LINEAR_WIDTH**-2
    return changed | {"target_scaler.mean": mean}


def _load_world(world: WorldModel, saved: Mapping[str, Tensor], gone: Mapping[str, Any]) -> None:
    blank, device = world.state_dict(), saved["visited"].device
    weights = {name: saved.get(name, value) for name, value in blank.items()}
    for name, value in _renamed(saved, "termination.network", "endings.network").items():
        weights[name] = value.repeat(2, 1, 1)
    weights["endings.log_odds"] = saved["termination.log_odds"]
    if has_code := "reward_code.high" in saved:
        weights["reward_code"] = th.stack([saved[f"reward_code.{name}"] for name in ("high", "width", "low", "high")])
    else:
        weights |= _linear_code(saved) | {"endings.pay_mean": saved["terminal_bonus"]}
    for old, new in (("_familiar", "familiar"), ("_trusted", "trusted"), ("_good_reward", "good_reward")):
        if old in gone:
            weights[new] = th.as_tensor(gone[old], dtype=th.float32, device=device).expand_as(blank[new])
    if gone.get("_usual") is not None:
        weights["usual_error"], weights["familiar"] = (th.as_tensor(part, device=device) for part in gone["_usual"])
    world.load_state_dict(weights)
    if world.n_fits == 0:
        return
    actions = th.zeros(len(world.visited), world.window.action_size, device=device)
    predicted = world.predict(world.visited, actions)
    world.usual_noise.copy_(predicted.aleatoric_std.mean(0))
    if gone.get("_disturbances") is not None:
        errors, held, jumps = (th.as_tensor(part, device=device) for part in gone["_disturbances"])
        world.is_exogenous, world.is_held, world.jumps = held, held.clone(), jumps.nan_to_num(th.inf)
        world.errors = errors * th.nn.functional.pad(~held, (0, 1), value=True)
        world.errors[:, -1] /= 1 if has_code else world.code.width
    else:
        world.errors = th.randn(predicted.mean.shape).to(device) * world.usual_noise * world.units().target_std
        world.jumps = th.full_like(world.errors[:, :-1], th.inf)
    if "_familiar" not in gone:
        world.familiar.copy_(2 * predicted.epistemic_std.mean(0).clamp(min=1e-6))
    if has_code and (saved["reward_code.ending_rewards"].any() or world.endings.has_seen_any()):
        _learn_pay(world, saved["reward_code.endings"], saved["reward_code.ending_rewards"])


def _learn_pay(world: WorldModel, states: Tensor, pays: Tensor) -> None:
    """Format 2 looked the pay up in a table. The classifier is trained on the table only if it had none of its own."""
    endings, units = world.endings, world.units()
    classifier, log_odds = [weight[0].clone() for weight in endings.network.parameters()], endings.log_odds.clone()
    endings.remember(states, pays)
    inputs = [
        units.scale(rows, 2 * th.rand(len(rows), world.window.action_size).to(rows) - 1)
        for rows in (states.repeat(8, 1), world.visited)
    ]
    if endings.pay_std > 0 or not endings.has_seen_any():
        with th.enable_grad():
            endings.fit(th.optim.Adam(endings.parameters(), 3e-3), inputs[0], pays.repeat(8), inputs[1], 300, 128)
    if log_odds > -th.inf:
        endings.log_odds.copy_(log_odds)
        for weight, old in zip(endings.network.parameters(), classifier, strict=True):
            weight[0] = old


def _fits(saved: Mapping[str, Any], optimizer: th.optim.Optimizer) -> bool:
    weights = optimizer.param_groups[0]["params"]
    shapes_match = all(state["exp_avg"].shape == weights[index].shape for index, state in saved["state"].items())
    return len(saved["param_groups"][0]["params"]) == len(weights) and shapes_match


@th.no_grad()
def parameters(model: Any, saved: Mapping[str, Any], gone: Mapping[str, Any]) -> dict[str, Any]:
    """What ``set_parameters`` takes today. An optimiser whose networks have changed shape starts afresh."""
    if "policy" not in saved or "chosen.mean" in saved["policy"]:
        return dict(saved)
    with th.random.fork_rng([]):
        th.manual_seed(0)
        _load_world(model.world_model, saved["world_model"], gone)
    updated = {"policy": policy_weights(saved["policy"], model.policy), "world_model": model.world_model.state_dict()}
    for name in saved.keys() - updated.keys():
        optimizer = getattr(model, name)
        is_outdated = name == "critic_optimizer" and "value_scale" not in saved["policy"]
        updated[name] = saved[name] if _fits(saved[name], optimizer) and not is_outdated else optimizer.state_dict()
    return updated


def parts(model: Any, saved: Mapping[str, Any], gone: Mapping[str, Any]) -> None:
    """Carry the counters of a model of format 1 or 2 over into its parts."""
    ledger, selector, loop = model._ledger, model._selector, model._loop
    ledger.n_new = gone.get("_steps_since_fit", 0)
    ledger.n_seen = int(saved["world_model"]["input_scaler.count"]) + ledger.n_new
    ledger.n_rows = ledger.n_seen // model.n_envs
    if gone.get("_n_current") is not None:
        ledger.plants.append(1)
        ledger.enter(1, max(ledger.n_rows - gone["_n_current"] // model.n_envs, 0))
    selector.n_steps = selector.judged_at = ledger.n_rows if model._n_updates > 0 else 0
    selector.record, selector.n_adoptions = getattr(gone.get("_real_trials"), "record", None), gone.get("_n_adoptions", 0)
    loop.acted_on, (loop.episode_return, loop.episode_length) = gone.get("_acted_on"), gone.get("_episode", (0.0, 0))
    model._acting.warmup = gone.get("_controllers")
