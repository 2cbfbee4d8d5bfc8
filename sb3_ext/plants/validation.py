"""Refuses settings of a model-based algorithm that have no meaning, before any training."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext.common.arguments import (
    refuse_unknown,
    require_between,
    require_booleans,
    require_count,
    require_integers,
)
from sb3_ext.common.schedules import ScheduleLike, make_schedule
from sb3_ext.offpolicy.observations import ObservationLayout
from sb3_ext.plants.limits import parse_bounds

MAX_HISTORY = 256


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


def check_sampling(sampling: str | None, aleatoric_noise: bool | None, model_type: str) -> None:
    """Raise unless this kind of model can take its imagined steps in that way."""
    refuse_unknown([sampling or "ds"], ("ds", "ts1"), "sampling")
    if aleatoric_noise and model_type == "deterministic":
        raise ValueError('aleatoric_noise=True needs a model that predicts noise, not model_type="deterministic".')
    if sampling == "ts1" and model_type == "gp":
        raise ValueError('sampling="ts1" draws ensemble members, and model_type="gp" has none. Use sampling="ds".')


def given(model: Any, *names: str) -> list[str]:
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


def move_costs(move_cost: Any, space: spaces.Space) -> list[float]:
    """One for each number of an action."""
    try:
        costs = np.broadcast_to(np.asarray(move_cost, float), space.shape or ()).ravel()
    except (TypeError, ValueError):
        costs = np.array([np.nan])
    if not (np.isfinite(costs) & (costs >= 0)).all():
        raise ValueError(f"move_cost must be a number of at least 0, or one for each action, got {move_cost!r}")
    return costs.tolist()


def check_settings(model: Any) -> None:
    """Raise a ``ValueError`` that names a setting without meaning."""
    require_integers(model, 1, "buffer_size", "model_batch_size", *given(model, "model_train_freq", "model_gradient_steps"))
    require_integers(model, 0, "learning_starts", "max_outage")
    require_between("max_outage", model.max_outage, 0, MAX_HISTORY)
    require_booleans(model, "calibrate", "shield")
    require_between("holdout_ratio", model.holdout_ratio, 0.01, 0.5)
    for name in given(model, "model_learning_rate"):
        check_schedule(name, getattr(model, name), 0)
    if model.move_cost is not None:
        move_costs(model.move_cost, model.action_space)
    if model.action_noise is not None and not isinstance(model.action_space, spaces.Box):
        raise ValueError(f"action_noise needs a Box of actions, got {model.action_space}.")

    layout = ObservationLayout(model.observation_space)
    given_window(model.history)
    outside = exogenous_columns(model.exogenous, layout)
    for bound in parse_bounds(model.observation_limits, layout):
        if bound.column in outside:
            raise ValueError(f"No action can keep the limit '{bound.name}', since that column is exogenous.")
