"""Refuses settings that MetricRL cannot work with, by name."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ext.common.arguments import require_between, require_booleans, require_integers
from sb3_ext.common.schedules import make_schedule

# In the order of a ``Mixture``.
RATES = ("weight_learning_rate", "action_learning_rate", "std_learning_rate")


def check_settings(model: Any) -> None:
    space = model.observation_space
    if not isinstance(space, spaces.Box) or is_image_space(space):
        raise ValueError(f"MetricRL only supports Box observations that are not images, got {space}.")
    require_integers(model, 3, "n_experts")
    require_integers(model, 1, "n_proposals", "critic_epochs", "n_steps")
    require_booleans(model, "swap", "delete")
    if model.entropy_decay != "auto":
        require_between('entropy_decay, unless it is "auto",', model.entropy_decay, 0, math.inf)
    require_between("temperature", model.temperature, 1e-9, math.inf)
    require_between("max_kl", make_schedule(model.max_kl, "max_kl")(1), 1e-9, math.inf)
    for name in RATES:
        require_between(name, make_schedule(getattr(model, name), name)(1), 0, math.inf)
    if model.n_steps * model.n_envs < model.n_experts:
        raise ValueError(f"A rollout must hold a state for each of n_experts={model.n_experts}: raise n_steps.")

    if isinstance(model.distance_scale, np.ndarray):
        model.distance_scale = model.distance_scale.tolist()
    scale, size = np.ravel(model.distance_scale), spaces.flatdim(space)
    if model.distance_scale != "auto" and not (scale.dtype.kind in "iuf" and len(scale) in (1, size) and (scale > 0).all()):
        raise ValueError(f'distance_scale must be "auto", or 1 or {size} positive numbers, got {model.distance_scale!r}')


def check_normalization(model: Any) -> None:
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None and normalizer.norm_obs and normalizer.observation_space.shape != model.observation_space.shape:
        raise ValueError("MetricRL cannot undo VecNormalize beneath frame stacking. Stack first, or turn norm_obs off.")
