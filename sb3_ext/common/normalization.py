"""The observation statistics of a ``VecNormalize``, in a form that can be saved any number of times."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.common.spaces import Batch


class ObservationStatistics:
    """It follows the wrapper as that learns. A copy or a pickle of it is frozen. Without a wrapper, it changes nothing."""

    def __init__(self, wrapper: VecNormalize | None) -> None:
        self.source: Any = wrapper if wrapper is not None and wrapper.norm_obs else None

    def __getstate__(self) -> dict[str, Any]:
        names = ("obs_rms", "epsilon", "clip_obs")
        return {"source": self.source and SimpleNamespace(**{name: getattr(self.source, name) for name in names})}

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
