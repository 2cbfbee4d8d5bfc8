"""Refuses settings of MBSAC and HMBSAC that have no meaning, before any training."""

import math
from typing import Any

from gymnasium import spaces

from sb3_ext.common.arguments import (
    refuse_unknown,
    require_between,
    require_booleans,
    require_count,
    require_integers,
    resolve_function,
)
from sb3_ext.common.schedules import ScheduleLike, make_schedule
from sb3_ext.hmbsac.limits import parse_bounds
from sb3_ext.offpolicy.observations import ObservationLayout

MAX_HISTORY = 256
FUNCTIONS = ("reward_fn", "termination_fn", "constraint_fn", "start_state_fn", "warmup_policy", "backup_policy")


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


def given_window(history: Any) -> tuple[int, int] | None:
    """The past observations and actions that ``history`` asks for, or None if it leaves them to the data."""
    if isinstance(history, str) and history == "auto":
        return None
    lags = history if isinstance(history, list | tuple) else (history, history)
    if len(lags) != 2 or isinstance(lags[0], str):
        raise ValueError(f'history must be "auto", a number of steps, or (observations, actions), got {history!r}')
    for lag in lags:
        require_count("history", lag, 0)
        require_between("history", lag, 0, MAX_HISTORY)
    return lags[0], lags[1]


def exogenous_columns(exogenous: Any, layout: ObservationLayout) -> list[int]:
    if exogenous is not None and not isinstance(exogenous, list | tuple):
        raise ValueError(f"exogenous must be a list of columns, such as [{exogenous!r}], got {exogenous!r}")
    columns = [column for key in exogenous or () for column in layout.columns(key, "exogenous")]
    if len(set(columns)) < len(columns):
        raise ValueError(f"exogenous={exogenous!r} names a column twice.")
    return columns


def check_settings(model: Any) -> None:
    """Raise a ``ValueError`` that names a setting of an MBSAC or HMBSAC without meaning."""
    require_integers(model, 1, "rollout_freq", "n_rollouts", "rollout_n_steps")
    require_integers(model, 1, "model_gradient_steps", "model_batch_size", *_given(model, "model_train_freq"))
    require_integers(model, 0, "learning_starts", *_given(model, "gradient_horizon"))
    require_integers(model, -1, *_given(model, "gradient_steps"))
    require_booleans(model, "calibrate", "real_trials", "cliff_weights", "shield", *_given(model, "aleatoric_noise"))
    require_between("start_state_ratio", model.start_state_ratio, 0, 1)
    require_between("start_focus", model.start_focus, 0, math.inf)
    require_between("caution", model.caution, 0, math.inf)
    require_between("holdout_ratio", model.holdout_ratio, 0.01, 0.5)
    check_schedule("real_ratio", model.real_ratio, 0, 1)
    check_schedule("rollout_length", model.rollout_length, 1)
    for name in _given(model, "learning_rate", "model_learning_rate"):
        check_schedule(name, getattr(model, name), 0)
    if model.sampling is not None:
        refuse_unknown([model.sampling], ("ds", "ts1"), "sampling")
    if model.pessimism != "auto":
        require_between("pessimism", model.pessimism, 0, math.inf)
    if model.aleatoric_noise and model.model_type == "deterministic":
        raise ValueError('aleatoric_noise=True needs a model that predicts noise, and model_type="deterministic" does not.')
    if model.sampling == "ts1" and model.model_type == "gp":
        raise ValueError('sampling="ts1" draws ensemble members, and model_type="gp" has none. Use sampling="ds".')
    if model.action_noise is not None and not isinstance(model.action_space, spaces.Box):
        raise ValueError(f"action_noise needs a Box of actions, got {model.action_space}.")

    layout = ObservationLayout(model.observation_space)
    given_window(model.history)
    outside = exogenous_columns(model.exogenous, layout)
    for bound in parse_bounds(model.observation_limits, layout):
        if bound.column in outside:
            raise ValueError(f"No action can keep the limit '{bound.name}', since that column is exogenous.")
    has_limits = model.observation_limits is not None or model.constraint_fn is not None
    if has_limits and model._now("real_ratio") == 1:
        raise ValueError("Limits are kept by the model, and real_ratio=1 fits none.")
    # A model loaded only to act doesn't need the modules that hold the user's functions.
    if model.env is not None:
        for name in _given(model, *FUNCTIONS):
            resolve_function(getattr(model, name), name)
