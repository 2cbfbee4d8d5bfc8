"""Brings models and checkpoints of formats 1 to 3 up to date, once, as they are loaded."""

from collections.abc import Mapping
from typing import Any

import torch as th
from torch import Tensor

from sb3_ext.hmbsac.old_weights import policy_kwargs, policy_weights, world_weights
from sb3_ext.plants.drift import arrays_of
from sb3_ext.plants.saved_functions import Missing
from sb3_ext.plants.task import Task
from sb3_ext.world.imagine import Rules

# What the ensemble's arguments defaulted to in format 1. Format 2 saved them all, but for the last two.
FIRST_ENSEMBLE = {
    "n_members": 7,
    "n_elites": 5,
    "net_arch": [128, 128],
    "prior_scale": 0.1,
    "layer_norm": False,
    "linear_part": False,
    "norm_epsilon": 0.0,
}
GONE = (
    *("auto_scale", "model_patience", "_steps_since_scaling", "_steps_since_rollouts", "_steps_since_fit", "_n_current"),
    *("_drift_evidence", "_usual", "_disturbances", "_z_scores", "_trusted", "_familiar", "_usual_novelty", "_good_reward"),
    *("_auto_novelty_coef", "_reward_deviation", "_n_adoptions", "_record_reward", "_n_at_record", "_real_trials"),
    *("_controllers", "_acted_on", "_episode", "_since_update", "_novelty_gain", "_lacks_backup", "_n_at_survey"),
    *("_phase_seconds", "real_trials", "start_focus", "caution", "cliff_weights"),
)
RENAMED_PARTS = {"_model_trainer": "_reviewer", "_acting": "_gate"}


class RealTrials:
    """Format 2 pickled its trials under this name."""


def settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """What to put over a model's saved attributes. Before format 3 it had no history, and its programs pass no state."""
    if saved["_sb3_ext_format"] >= 4:
        return {}
    model_kwargs = {name: value for name, value in saved["model_kwargs"].items() if name != "robust"}
    if saved["_sb3_ext_format"] == 3:
        lost = {"backup_policy": Missing("backup_policy", "it could not be pickled")} if saved["_lacks_backup"] else {}
        return {"model_kwargs": model_kwargs} | lost
    return {
        "history": 0,
        "policy_kwargs": policy_kwargs(saved["policy_kwargs"]),
        "model_kwargs": ({} if saved["model_type"] == "gp" else FIRST_ENSEMBLE) | model_kwargs,
        "_train_freq_by_rule": saved.get("_train_freq_by_rule", False),
    }


def set_aside(model: Any) -> None:
    """Before the model is built: take off what it no longer has, for ``parameters`` to use."""
    attributes = vars(model)
    model._before_migration = {name: attributes.pop(name) for name in GONE if name in attributes}
    parts = attributes.get("_saved_parts", [{}])[0]
    model._saved_parts = [{RENAMED_PARTS.get(name, name): part for name, part in parts.items() if name != "_selector"}]


def _networks(model: Any, policy: Mapping[str, Tensor], world: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, Any]]:
    dynamics = {name: value for name, value in model.model_kwargs.items() if not name.startswith("normalize_")}
    with th.random.fork_rng([]):
        th.default_generator.manual_seed(0)
        converted = world_weights(world, model.world_model, (model.model_type, dynamics), model.policy.actions)
        return policy_weights(policy, model.policy), converted


def _as_format_3(world: dict[str, Tensor], gone: Mapping[str, Any]) -> dict[str, Tensor]:
    """Formats 1 and 2 kept some of it as attributes, and without a reward code left a constant column on a scale of 1."""
    for name in ("input_scaler", "target_scaler") if not any(name.startswith("reward_code") for name in world) else ():
        mean, variance = world[f"{name}.mean"], world[f"{name}.variance"]
        world[f"{name}.variance"] = th.where(variance.sqrt() > 1e-6 * mean.abs().clamp(min=1), variance, 1.0)
    if gone.get("_usual") is not None:
        world["usual_error"] = th.as_tensor(gone["_usual"][0])
    if gone.get("_disturbances") is not None:
        errors, held, jumps = map(th.as_tensor, gone["_disturbances"])
        world |= {"errors": errors, "is_exogenous": held, "is_held": held, "jumps": jumps}
    return world


def parameters(model: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """What ``set_parameters`` takes today. The optimisers start afresh."""
    gone = vars(model).pop("_before_migration", None)
    if "policy" not in saved or "_extra_state" in saved["policy"]:
        return saved
    old = _as_format_3(dict(saved["world_model"]), gone or {})
    policy, world = _networks(model, saved["policy"], old)
    if gone is not None:
        model.world_model.load_state_dict(world)
        _parts(model, old, gone)
    return dict(model.get_parameters()) | {"policy": policy, "world_model": world}


def _parts(model: Any, old: Mapping[str, Tensor], gone: Mapping[str, Any]) -> None:
    """Carry the books over: the record of errors, the regimes that were left, and the counters of formats 1 and 2."""
    world, ledger, loop, n = model.world_model, model._ledger, model._loop, model.policy.layout.size
    if "errors" in old and world.n_fits > 0:
        errors, jumps = old["errors"][:, :n].to(model.device), old["jumps"].to(model.device).nan_to_num(th.nan, th.nan)
        model._record.keep(world, errors / (world.units().change_std * world.usual_noise()), jumps, errors)
    if len(old.get("held_out_starts", ())) > 0:
        task = Task(model.policy, world, Rules(None, None), None, [], None, model.policy.layout.bounds(model.device))
        stretches = (
            old[f"held_out_{name}"].to(model.device).nan_to_num(posinf=th.nan) for name in ("starts", "actions", "obs")
        )
        model._record.calibrate(task, *stretches)
    for kept in filter(None, [model._regimes.before, *model._regimes.kept]):
        tensors = ({name: th.as_tensor(array) for name, array in kept[part].items()} for part in ("policy", "world"))
        kept["policy"], kept["world"] = map(arrays_of, _networks(model, *tensors))
    if model._sb3_ext_format == 3:
        return
    ledger.n_new = gone.get("_steps_since_fit", 0)
    ledger.n_seen = int(old["input_scaler.count"]) + ledger.n_new
    ledger.n_rows = ledger.n_seen // model.n_envs
    if gone.get("_n_current") is not None:
        ledger.plants.append(1)
        ledger.enter(1, max(ledger.n_rows - gone["_n_current"] // model.n_envs, 0))
    loop.acted_on, (loop.episode_return, loop.episode_length) = gone.get("_acted_on"), gone.get("_episode", (0.0, 0))
    model._gate.warmup = gone.get("_controllers")
