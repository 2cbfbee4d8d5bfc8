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

from sb3_ext.common.normalization import ObservationStatistics
from sb3_ext.offpolicy.scaler import Standardization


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

    def columns(self, key: Any, name: str) -> list[int]:
        """Those of the flat vector that an index or a Dict's key stands for. JSON and YAML may give an index as text."""
        if self.is_dict and isinstance(key, str) and key in self.parts:
            place = list(self.parts).index(key)
            return list(range(sum(self.sizes[:place]), sum(self.sizes[: place + 1])))
        if not isinstance(key, bool) and str(key).removeprefix("-").isdecimal() and -self.size <= int(key) < self.size:
            return [int(key) % self.size]
        keys = f", or one of the keys {', '.join(self.parts)}" if self.is_dict else ""
        raise ValueError(f"{name} names the column {key!r}, which does not exist. Give an index below {self.size}{keys}.")

    def name(self, column: int) -> str:
        if not self.is_dict:
            return f"observation {column}"
        place = int(np.searchsorted(np.cumsum(self.sizes), column, side="right"))
        return list(self.parts)[place] + (f"[{column - sum(self.sizes[:place])}]" if self.sizes[place] > 1 else "")

    def bounds(self, device: th.device) -> tuple[Tensor, Tensor]:
        low = self.vector({key: part.low for key, part in self.parts.items()}, 0, device)
        return low, self.vector({key: part.high for key, part in self.parts.items()}, 0, device)


class Normalizer:
    """What a ``VecNormalize`` does at this moment, on flat tensors. Without one, it changes nothing."""

    def __init__(self, env: VecNormalize | None, layout: ObservationLayout, device: th.device) -> None:
        self.obs_steps: list[Standardization] = []
        self.reward_std = 1.0
        if scales := ObservationStatistics(env).scales():
            columns = ({key: scale[index] for key, scale in scales.items()} for index in range(3))
            vectors = (layout.vector(column, neutral, device) for column, neutral in zip(columns, (0, 1, np.inf), strict=True))
            self.obs_steps.append(Standardization(*vectors))
        if env is not None and env.norm_reward:
            self.reward_std = float(np.sqrt(env.ret_rms.var + env.epsilon))

    def obs(self, obs: Tensor) -> Tensor:
        for step in self.obs_steps:
            obs = step(obs)
        return obs
