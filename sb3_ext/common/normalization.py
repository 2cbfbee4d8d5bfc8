"""The observation statistics of a ``VecNormalize``, and its arithmetic."""

from types import SimpleNamespace
from typing import Any

import numpy as np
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
