"""Finds the ``VecNormalize`` that a policy was trained behind, or the signs that it is missing."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_ext.common.normalization import ObservationStatistics, normalizes_observations
from sb3_ext.common.spaces import parts

ADVICE = "Pass their statistics as vec_normalize (--vec-normalize FILE)"
OTHERWISE = "If it saw raw observations, pass vec_normalize=False (--raw-observations)."


def _attached(model: BaseAlgorithm) -> VecNormalize | None:
    found: list[VecNormalize] = []
    env, is_changed_above = model.env, False
    while isinstance(env, VecEnvWrapper):
        if isinstance(env, VecNormalize) and env.norm_obs:
            if found or is_changed_above:
                raise ValueError("This policy cannot be exported: a wrapper changes its observations after VecNormalize.")
            if model.num_timesteps > 0 and all(
                (rms.var == 1).all() and not rms.mean.any() for rms in parts(env.obs_rms).values()
            ):
                raise ValueError(f"This policy's VecNormalize is a new one, which has seen no observations. {ADVICE}.")
            found.append(env)
        elif not isinstance(env, VecFrameStack | VecTransposeImage):
            is_changed_above |= env.observation_space != env.venv.observation_space
        env = env.venv
    return found[0] if found else model.get_vec_normalize_env()


def _cannot_be_raw(seen: Any, raw: Any, space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Box) or seen.shape[1:] != space.shape:
        return False
    is_seen_inside, is_raw_inside = (np.all((space.low <= obs) & (obs <= space.high)) for obs in (seen, raw))
    return seen.dtype != raw.dtype or bool(is_raw_inside and not is_seen_inside)


def _require_raw(model: BaseAlgorithm) -> None:
    """For a model that has no ``VecNormalize`` at hand, and that does not say whether it had one.

    On policy, SB3 keeps ``_last_original_obs`` only if it had. Off policy, that is otherwise the observation before
    ``_last_obs``, so only a ``_last_obs`` that the environment cannot have given tells.
    """
    raw, seen = model._last_original_obs, model._last_obs
    if raw is None:
        return
    if isinstance(model, OffPolicyAlgorithm):
        if model.replay_buffer is not None and hasattr(model, "_logger") and model.replay_buffer.size() > 0:
            # It has been trained here, on the environment that it has.
            return
        pieces = () if seen is None else parts(model.observation_space).items()
        if not any(_cannot_be_raw(parts(seen)[key], parts(raw)[key], space) for key, space in pieces):
            if any(isinstance(space, spaces.Box) for space in parts(model.observation_space).values()):
                warnings.warn(
                    f"This model's file does not say if its observations were normalised. {ADVICE} if they were. {OTHERWISE}",
                    stacklevel=4,
                )
            return
    raise ValueError(
        f"This policy was trained behind a VecNormalize, which may have changed its observations. {ADVICE}. {OTHERWISE}"
    )


def find_statistics(model: BaseAlgorithm, given: VecNormalize | str | Path | bool | None) -> ObservationStatistics:
    """:param given: As ``export_onnx``'s ``vec_normalize``."""
    normalizer: Any = load_from_pkl(given) if isinstance(given, str | Path) else given
    if normalizer is None:
        normalizer = _attached(model)
    if not (normalizer is None or normalizer is False or isinstance(normalizer, VecNormalize)):
        raise ValueError(f"vec_normalize must be a VecNormalize, its file or False, but holds a {type(normalizer).__name__}.")
    # Our models, and stock ones that were trained under our safeguards, say it themselves.
    is_expected = vars(model).get("_expects_normalized_obs")
    if is_expected and not normalizes_observations(normalizer or None):
        raise ValueError(f"This policy was trained on normalised observations. {ADVICE}.")
    if is_expected is None and normalizer is None:
        _require_raw(model)
    return ObservationStatistics(normalizer or None)
