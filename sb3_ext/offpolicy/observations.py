"""Observations as the flat vectors that the agent and its model work on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor


class ObservationLayout:
    """Converts batches of observations to and from (batch, size) float tensors."""

    def __init__(self, space: spaces.Space) -> None:
        self.is_dict = isinstance(space, spaces.Dict)
        self.parts: dict[str, Any] = dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}
        if not all(isinstance(part, spaces.Box) and not is_image_space(part) for part in self.parts.values()):
            raise ValueError(f"Supported observation spaces are Box and Dict of Box, without images. Got {space}.")
        self.sizes = [part.low.size for part in self.parts.values()]
        self.size = sum(self.sizes)

    def flatten(self, obs: Any, device: th.device | None = None) -> Tensor:
        parts = [obs[key] for key in self.parts] if self.is_dict else [obs]
        tensors = [th.as_tensor(part, dtype=th.float32, device=device) for part in parts]
        return th.cat([tensor.unsqueeze(-1).flatten(1) for tensor in tensors], dim=1)

    def unflatten(self, flat: Tensor) -> PyTorchObs:
        pieces = zip(self.parts.items(), flat.split(self.sizes, dim=1), strict=True)
        obs = {key: piece.reshape(len(flat), *space.shape) for (key, space), piece in pieces}
        return obs if self.is_dict else obs[""]

    def vector(self, values: Mapping[str, Any], default: float, device: th.device) -> Tensor:
        """A (size,) tensor from a value per part, with ``default`` for the parts left out."""
        pieces = [np.broadcast_to(values.get(key, default), part.shape).ravel() for key, part in self.parts.items()]
        return th.as_tensor(np.concatenate(pieces), dtype=th.float32, device=device)

    def bounds(self, device: th.device) -> tuple[Tensor, Tensor]:
        low = self.vector({key: part.low for key, part in self.parts.items()}, 0, device)
        return low, self.vector({key: part.high for key, part in self.parts.items()}, 0, device)


class Normalizer:
    """What a ``VecNormalize`` does at this moment, on flat tensors. Without one, it changes nothing."""

    def __init__(self, env: VecNormalize | None, layout: ObservationLayout, device: th.device) -> None:
        self._obs: tuple[Tensor, Tensor, Tensor] | None = None
        self._reward: tuple[float, float] | None = None
        if env is not None and env.norm_obs:
            stats = env.obs_rms if isinstance(env.obs_rms, dict) else {"": env.obs_rms}
            self._obs = (
                layout.vector({key: rms.mean for key, rms in stats.items()}, 0, device),
                layout.vector({key: np.sqrt(rms.var + env.epsilon) for key, rms in stats.items()}, 1, device),
                layout.vector(dict.fromkeys(stats, env.clip_obs), np.inf, device),
            )
        if env is not None and env.norm_reward:
            self._reward = float(np.sqrt(env.ret_rms.var + env.epsilon)), env.clip_reward

    def obs(self, obs: Tensor) -> Tensor:
        if self._obs is None:
            return obs
        mean, std, limit = self._obs
        return ((obs - mean) / std).clamp_(-limit, limit)

    def reward(self, reward: Tensor) -> Tensor:
        if self._reward is None:
            return reward
        std, limit = self._reward
        return (reward / std).clamp_(-limit, limit)
