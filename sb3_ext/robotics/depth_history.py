"""A features extractor for a history of depth images and of vector sensors (arXiv 2212.04373)."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_ext.common.arguments import refuse_unknown
from sb3_ext.common.spaces import parts

EMBEDDING_DIMS = {"goal": 96, "sonar": 32, "action": 64}
OTHER_EMBEDDING_DIM = 32
# The smallest side that the Nature DQN's kernels fit.
LARGE_IMAGE = 36


class DepthHistoryExtractor(BaseFeaturesExtractor):
    """Three convolutions read the images, a layer embeds each other entry of the Dict, and a last layer joins them.

    :param image_key: The entry that holds the (history, rows, columns) images.
    :param image_dim: The features that the images become.
    :param embedding_dims: The same for other entries, by key: 96 for goal, 64 for action, and otherwise 32.
    :param filters: Of the three convolutions.
    """

    def __init__(
        self,
        observation_space: spaces.Dict,
        features_dim: int = 512,
        image_key: str = "depth",
        filters: tuple[int, int, int] = (32, 64, 64),
        image_dim: int = 512,
        embedding_dims: dict[str, int] | None = None,
    ) -> None:
        super().__init__(observation_space, features_dim)
        entries = parts(observation_space)
        refuse_unknown([image_key, *(embedding_dims or {})], entries, "The observation")
        shape, layers = entries[image_key].shape, nn.Sequential()
        if len(shape) != 3:
            raise ValueError(f"{image_key!r} must have the shape (history, rows, columns), got {shape}.")
        kernels = [(8, 4, 0), (4, 2, 0), (3, 1, 0)] if min(shape[1:]) >= LARGE_IMAGE else [(3, 2, 1)] * 3
        for n_inputs, n_outputs, kernel in zip((shape[0], *filters[:-1]), filters, kernels, strict=True):
            layers.extend([nn.Conv2d(n_inputs, n_outputs, *kernel), nn.ReLU()])
        layers.extend([nn.Flatten(), nn.Linear(layers(th.zeros(1, *shape)).numel(), image_dim)])
        widths = {
            key: (EMBEDDING_DIMS | (embedding_dims or {})).get(key, OTHER_EMBEDDING_DIM) for key in entries if key != image_key
        }
        others = {
            key: nn.Sequential(nn.Flatten(), nn.Linear(spaces.flatdim(entries[key]), width)) for key, width in widths.items()
        }
        self.branches = nn.ModuleDict({image_key: layers} | others)
        self.join = nn.Sequential(nn.ReLU(), nn.Linear(image_dim + sum(widths.values()), features_dim), nn.ReLU())

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        return self.join(th.cat([branch(observations[key]) for key, branch in self.branches.items()], 1))


class DepthHistoryPolicy(MultiInputActorCriticPolicy):
    """PPO's policy with that extractor, under a name that a Zoo entry can give as its ``policy``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("features_extractor_class", DepthHistoryExtractor)
        super().__init__(*args, **kwargs)
