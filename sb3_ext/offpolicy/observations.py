"""Observations as the flat vectors that the agent and its model work on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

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

    def bounds(self, device: th.device) -> tuple[Tensor, Tensor]:
        low = self.vector({key: part.low for key, part in self.parts.items()}, 0, device)
        return low, self.vector({key: part.high for key, part in self.parts.items()}, 0, device)


class Normalizer:
    """What a ``VecNormalize`` does at this moment, on flat tensors. Without one, it changes nothing."""

    def __init__(self, env: VecNormalize | None, layout: ObservationLayout, device: th.device) -> None:
        self.obs_steps: list[Standardization] = []
        self.reward_std, self.reward_limit = 1.0, np.inf
        if scales := ObservationStatistics(env).scales():
            columns = ({key: scale[index] for key, scale in scales.items()} for index in range(3))
            vectors = (layout.vector(column, neutral, device) for column, neutral in zip(columns, (0, 1, np.inf), strict=True))
            self.obs_steps.append(Standardization(*vectors))
        if env is not None and env.norm_reward:
            self.reward_std, self.reward_limit = float(np.sqrt(env.ret_rms.var + env.epsilon)), env.clip_reward

    def obs(self, obs: Tensor) -> Tensor:
        for step in self.obs_steps:
            obs = step(obs)
        return obs

    def reward(self, reward: Tensor) -> Tensor:
        return (reward / self.reward_std).clamp_(-self.reward_limit, self.reward_limit)


class AgentView(NamedTuple):
    """Turns observations and rewards in the environment's units into what an agent's networks see.

    :param flags: Columns to add to the observations: (batch, flags) or (1, flags).
    """

    obs_steps: list[Standardization]
    flags: Tensor
    reward_std: Tensor
    reward_limit: float

    def obs(self, obs: Tensor) -> Tensor:
        for step in self.obs_steps:
            obs = step(obs)
        return th.cat([obs, self.flags.expand(*obs.shape[:-1], -1)], dim=-1)

    def reward(self, reward: Tensor) -> Tensor:
        return (reward / self.reward_std).clamp_(-self.reward_limit, self.reward_limit)
