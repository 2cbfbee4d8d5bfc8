"""The observation statistics of a ``VecNormalize``, its arithmetic, and the signs that a model lacks its own."""

import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.common.spaces import Batch, parts


def normalizes_observations(wrapper: VecNormalize | None) -> bool:
    return wrapper is not None and bool(wrapper.norm_obs)


class ObservationStatistics:
    """It follows the wrapper as that learns. A copy or a pickle of it is frozen. Without a wrapper, it changes nothing."""

    def __init__(self, wrapper: VecNormalize | None) -> None:
        self.source: Any = wrapper if normalizes_observations(wrapper) else None

    def __getstate__(self) -> dict[str, Any]:
        names = ("obs_rms", "epsilon", "clip_obs")
        return {"source": self.source and SimpleNamespace(**{name: getattr(self.source, name) for name in names})}

    def scales(self) -> dict[str, tuple[np.ndarray, np.ndarray, float]]:
        """For each part of an observation that is normalised: what is subtracted, what divides it, and the limit."""
        statistics = {} if self.source is None else parts(self.source.obs_rms)
        return {
            key: (rms.mean, np.sqrt(rms.var + self.source.epsilon), self.source.clip_obs) for key, rms in statistics.items()
        }

    def _apply(self, method: Any, obs: Batch) -> Batch:
        if self.source is None:
            return obs
        if not isinstance(obs, dict):
            return method(self.source, obs, self.source.obs_rms).astype(np.float32)
        return obs | {key: method(self.source, obs[key], rms).astype(np.float32) for key, rms in self.source.obs_rms.items()}

    def normalize(self, obs: Batch) -> Batch:
        return self._apply(VecNormalize._normalize_obs, obs)

    def unnormalize(self, obs: Batch) -> Batch:
        return self._apply(VecNormalize._unnormalize_obs, obs)


def was_normalized(saved: Mapping[str, Any]) -> bool | None:
    """Whether the model with these attributes was trained behind a ``VecNormalize``. None if they do not tell.

    Ours say so. On policy, SB3 keeps ``_last_original_obs`` only if it was. Off policy, that is otherwise the observation
    before ``_last_obs``, so only a ``_last_obs`` that the environment cannot have given tells.
    """
    raw, seen = saved.get("_last_original_obs"), saved.get("_last_obs")
    if "_expects_normalized_obs" in saved or raw is None or "learning_starts" not in saved:
        return saved.get("_expects_normalized_obs", raw is not None)
    boxes = {key: space for key, space in parts(saved["observation_space"]).items() if isinstance(space, spaces.Box)}
    for key, space in boxes.items():
        if seen is not None and (pair := (parts(seen)[key], parts(raw)[key]))[0].shape[1:] == pair[1].shape[1:] == space.shape:
            is_seen_inside, is_raw_inside = (np.all((space.low <= obs) & (obs <= space.high)) for obs in pair)
            if pair[0].dtype != pair[1].dtype or (is_raw_inside and not is_seen_inside):
                return True
    return None if boxes else False


def require_statistics(saved: Mapping[str, Any], normalizer: VecNormalize | Literal[False] | None, advice: str) -> None:
    """Refuse to run the model with these attributes on other observations than it was trained on.

    :param normalizer: The one at hand, or False where a stock model is known to have seen raw observations.
    """
    if normalizer and normalizer.norm_obs:
        is_new = all((rms.var == 1).all() and not rms.mean.any() for rms in parts(normalizer.obs_rms).values())
        if is_new and saved.get("num_timesteps"):
            raise ValueError(f"This policy's VecNormalize is a new one, which has seen no observations. {advice}")
    elif saved.get("_expects_normalized_obs") or (normalizer is None and was_normalized(saved)):
        raise ValueError(f"This policy was trained behind a VecNormalize, whose statistics are missing. {advice}")
    elif normalizer is None and was_normalized(saved) is None:
        warnings.warn(f"This model's file does not say if its observations were normalised. {advice}", stacklevel=4)
