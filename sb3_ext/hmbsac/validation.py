"""Refuses settings of MBSAC and HMBSAC that have no meaning, before any training."""

import math
import sys
from typing import TYPE_CHECKING

from sb3_ext.common.arguments import refuse_unknown, require_between, require_booleans, require_integers, resolve_function
from sb3_ext.common.schedules import ScheduleLike, make_schedule

if TYPE_CHECKING:
    from sb3_ext.hmbsac.mbsac import MBSAC


def check_schedule(name: str, value: ScheduleLike, low: float, high: float = math.inf) -> None:
    schedule = make_schedule(value, name)
    for progress_remaining in (1.0, 0.5, 0.0):
        require_between(name, float(schedule(progress_remaining)), low, high)


def initial_ent_coef(ent_coef: str | float) -> float:
    """The first value of a number, "auto" or "auto_NUMBER". It is stored as a logarithm, so 0 becomes the least float."""
    try:
        value = 1.0 if ent_coef == "auto" else float(str(ent_coef).removeprefix("auto_"))
    except ValueError:
        raise ValueError(f'ent_coef must be a number, "auto" or "auto_0.1", got {ent_coef!r}') from None
    require_between("ent_coef", value, sys.float_info.min if str(ent_coef).startswith("auto") else 0, math.inf)
    return max(value, sys.float_info.min)


def check_settings(model: "MBSAC") -> None:
    require_integers(model, 1, "buffer_size", "batch_size", "policy_delay", "rollout_freq", "n_rollouts", "rollout_n_steps")
    require_integers(model, 1, "model_train_freq", "model_gradient_steps", "model_batch_size", "model_patience")
    require_integers(model, 0, "learning_starts")
    require_integers(model, -1, "gradient_steps")
    require_booleans(model, "calibrate", "aleatoric_noise")
    for name in ("tau", "gamma", "start_state_ratio"):
        require_between(name, getattr(model, name), 0, 1)
    require_between("holdout_ratio", model.holdout_ratio, 0.01, 0.5)
    if model.target_entropy != "auto":
        require_between("target_entropy", model.target_entropy, -math.inf, math.inf)
    check_schedule("learning_rate", model.learning_rate, 0)
    check_schedule("real_ratio", model.real_ratio, 0, 1)
    check_schedule("rollout_length", model.rollout_length, 1)
    if model.model_learning_rate is not None:
        check_schedule("model_learning_rate", model.model_learning_rate, 0)
    refuse_unknown([model.sampling], ("ds", "ts1"), "sampling")
    if model.torch_compile not in (True, False, "auto"):
        raise ValueError(f'torch_compile must be True, False or "auto", got {model.torch_compile!r}')
    # A model loaded only to act doesn't need the modules that hold the user's functions.
    if model.env is not None:
        for name in ("reward_fn", "termination_fn", "start_state_fn"):
            if getattr(model, name) is not None:
                resolve_function(getattr(model, name), name)


def check_model(model: "MBSAC") -> None:
    dynamics = model.world_model.dynamics
    if model.aleatoric_noise and not dynamics.has_noise:
        raise ValueError('aleatoric_noise=True needs a model that predicts noise, and model_type="deterministic" does not.')
    if model.sampling == "ts1" and dynamics.n_elites is None:
        raise ValueError('sampling="ts1" draws ensemble members, and model_type="gp" has none. Use sampling="ds".')
