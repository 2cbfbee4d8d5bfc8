"""Refuses settings of MBSAC and HMBSAC that have no meaning, before any training."""

import math
from typing import Any

from sb3_ext.common.arguments import (
    initial_ent_coef,
    refuse_unknown,
    require_between,
    require_booleans,
    require_integers,
    resolve_function,
)
from sb3_ext.common.schedules import ScheduleLike, make_schedule

__all__ = ["check_model", "check_schedule", "check_settings", "initial_ent_coef"]


def check_schedule(name: str, value: ScheduleLike, low: float, high: float = math.inf) -> None:
    """Raise unless a schedule lies within bounds at the start, the middle and the end of a run.

    :param name: The setting to blame.
    :param value: A number or a schedule.
    :param low: The least value allowed.
    :param high: The largest.
    """
    schedule = make_schedule(value, name)
    for progress_remaining in (1.0, 0.5, 0.0):
        require_between(name, float(schedule(progress_remaining)), low, high)


def _given(model: Any, *names: str) -> list[str]:
    """Those of the settings that are not left to a rule."""
    return [name for name in names if getattr(model, name) is not None]


def check_settings(model: Any) -> None:
    """Raise a ``ValueError`` that names a setting without meaning.

    :param model: An MBSAC or HMBSAC.
    """
    require_integers(model, 1, "rollout_freq", "n_rollouts", "rollout_n_steps")
    require_integers(
        model, 1, "model_gradient_steps", "model_batch_size", *_given(model, "model_train_freq", "model_patience")
    )
    require_integers(model, 0, "learning_starts", "gradient_horizon")
    require_integers(model, -1, *_given(model, "gradient_steps"))
    require_booleans(model, "calibrate", "auto_scale", *_given(model, "aleatoric_noise"))
    require_between("start_state_ratio", model.start_state_ratio, 0, 1)
    require_between("holdout_ratio", model.holdout_ratio, 0.01, 0.5)
    check_schedule("real_ratio", model.real_ratio, 0, 1)
    check_schedule("rollout_length", model.rollout_length, 1)
    for name in _given(model, "learning_rate", "model_learning_rate"):
        check_schedule(name, getattr(model, name), 0)
    if model.sampling is not None:
        refuse_unknown([model.sampling], ("ds", "ts1"), "sampling")
    if "auto_scale" in model.model_kwargs:
        raise ValueError(f"Give auto_scale to {type(model).__name__} itself, not in model_kwargs.")
    if model.pessimism != "auto":
        require_between("pessimism", model.pessimism, 0, math.inf)
        if model.pessimism > 0 and model.gradient_horizon == 0:
            raise ValueError(f"pessimism={model.pessimism} needs a gradient_horizon above 0.")
    # A model loaded only to act doesn't need the modules that hold the user's functions.
    if model.env is not None:
        for name in ("reward_fn", "termination_fn", "start_state_fn", "warmup_policy"):
            if getattr(model, name) is not None:
                resolve_function(getattr(model, name), name)


def check_model(model: Any) -> None:
    """Raise a ``ValueError`` if a setting does not fit the networks that ``model`` has.

    :param model: An MBSAC or HMBSAC.
    """
    if model.policy.value_gradients != (model.gradient_horizon > 0):
        raise ValueError(
            f"gradient_horizon cannot become {model.gradient_horizon}: networks trained with value gradients and without "
            "them are of different kinds. Leave it out, or train a new model."
        )
    dynamics = model.world_model.dynamics
    if model.aleatoric_noise and not dynamics.has_noise:
        raise ValueError('aleatoric_noise=True needs a model that predicts noise, and model_type="deterministic" does not.')
    if model.sampling == "ts1" and dynamics.n_elites is None:
        raise ValueError('sampling="ts1" draws ensemble members, and model_type="gp" has none. Use sampling="ds".')
