"""Hindsight replay with a fourth way to choose goals, and a network for goal tasks that are seen through a camera."""

from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.her.goal_selection_strategy import KEY_TO_GOAL_STRATEGY, GoalSelectionStrategy
from torch import Tensor, nn

from sb3_ext.common.arguments import refuse_unknown
from sb3_ext.common.spaces import parts


class HerReplayBuffer(sb3.HerReplayBuffer):
    """SB3's buffer, whose ``goal_selection_strategy`` may also be "random": any goal achieved in a finished episode.

    :param goal_selection_strategy: "future", "final", "episode" or "random".
    """

    def __init__(self, *args: Any, goal_selection_strategy: GoalSelectionStrategy | str = "future", **kwargs: Any) -> None:
        if isinstance(goal_selection_strategy, str):
            goal_selection_strategy = goal_selection_strategy.lower()
            refuse_unknown([goal_selection_strategy], {*KEY_TO_GOAL_STRATEGY, "random"}, "goal_selection_strategy")
        self.random_goals = goal_selection_strategy == "random"
        super().__init__(*args, goal_selection_strategy="episode" if self.random_goals else goal_selection_strategy, **kwargs)  # type: ignore[misc]

    def _sample_goals(self, batch_indices: np.ndarray, env_indices: np.ndarray) -> np.ndarray:
        if not self.random_goals:
            return super()._sample_goals(batch_indices, env_indices)
        rows = np.random.choice(np.flatnonzero(self.ep_length), len(batch_indices))
        return self.next_observations["achieved_goal"][np.unravel_index(rows, self.ep_length.shape)]


def keypoints(maps: Tensor) -> Tensor:
    """(batch, 2 × channels): where each of (batch, channels, rows, columns) maps peaks, in [-1, 1] (Levine et al. 2016)."""
    weights = maps.flatten(2).softmax(2).view_as(maps)
    rows, columns = (th.linspace(-1, 1, size, device=maps.device) for size in maps.shape[2:])
    return th.cat([weights.sum(3) @ rows, weights.sum(2) @ columns], 1)


class PixelGoalExtractor(BaseFeaturesExtractor):
    """Two convolutions and a spatial softmax read each image of a Dict. The other entries pass as they are.

    ``achieved_goal`` is left out. It is there for HER to relabel with, and a deployed policy would not have it.

    :param n_filters: Of each convolution. An image becomes twice as many numbers.
    :param stride: Of the first convolution.
    """

    def __init__(self, observation_space: spaces.Dict, n_filters: int = 8, stride: int = 4) -> None:
        entries = {key: space for key, space in parts(observation_space).items() if key != "achieved_goal"}
        images = {key: space for key, space in entries.items() if is_image_space(space)}
        if not images:
            raise ValueError(f"PixelGoalExtractor needs a Dict with an image of type uint8, got {observation_space}.")
        sizes = [2 * n_filters if key in images else spaces.flatdim(space) for key, space in entries.items()]
        super().__init__(observation_space, sum(sizes))
        self.keys, self.convolutions = list(entries), nn.ModuleDict()
        for key, space in images.items():
            first = nn.Conv2d(space.shape[0], n_filters, 2 * stride, stride, stride // 2)
            self.convolutions[key] = nn.Sequential(first, nn.ReLU(), nn.Conv2d(n_filters, n_filters, 1))

    def _read(self, key: str, image: Tensor) -> Tensor:
        # Standardised, so that a small object stands out from the first update on.
        deviation, mean = th.std_mean(image, (2, 3), keepdim=True)
        return keypoints(self.convolutions[key]((image - mean) / (deviation + 0.01)))

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        features = [
            self._read(key, observations[key]) if key in self.convolutions else observations[key].flatten(1)
            for key in self.keys
        ]
        return th.cat(features, 1)
