"""The network that tells the expert's steps from the agent's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import (
    get_flattened_obs_dim,
    is_image_space,
    is_image_space_channels_first,
    preprocess_obs,
)
from stable_baselines3.common.torch_layers import NatureCNN, create_mlp
from stable_baselines3.common.vec_env import VecTransposeImage
from torch import Tensor, nn

from sb3_ext.common.outliers import without_spikes
from sb3_ext.common.spaces import Batch, length, parts, take

# The smallest picture that NatureCNN's filters fit. Smaller ones are flattened.
MIN_IMAGE_SIDE = 36
IMAGE_FEATURES = 128
MAX_SCALED = 10.0
# Far from every real state, or the gradient penalty would tie the absorbing state's score to the average state's.
ABSORBING_FLAG = 10.0


@dataclass(frozen=True)
class Steps:
    """One side's raw steps. Each of its ``n_absorbing`` terminations counts as one more, in the absorbing state."""

    observations: Batch
    actions: np.ndarray | None
    n_absorbing: int

    def sample(self, size: int) -> tuple[Batch, np.ndarray | None, np.ndarray]:
        """Observations, actions and which of them stand for the absorbing state."""
        n_steps = length(self.observations)
        rows = np.random.randint(n_steps + self.n_absorbing, size=size)
        absorbing, rows = rows >= n_steps, rows % n_steps
        return take(self.observations, rows), None if self.actions is None else self.actions[rows], absorbing


class Discriminator(nn.Module):
    """Takes raw observations and actions, and scales them by itself, so that it needs no wrapper to be of use.

    Its inputs are a list: one vector of all that is not a picture and the absorbing flag, and then each picture.

    :param action_space: None to look at states alone.
    """

    mean: Tensor
    std: Tensor
    is_scaled: Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space | None,
        net_arch: Sequence[int] = (64, 64),
        activation_fn: type[nn.Module] = nn.Tanh,
    ) -> None:
        super().__init__()
        self.action_space = action_space
        self.pictures = {key: space for key, space in parts(observation_space).items() if _is_picture(space)}
        self.vectors = {key: space for key, space in parts(observation_space).items() if key not in self.pictures}
        self.encoders = nn.ModuleList(NatureCNN(_channels_first(space), IMAGE_FEATURES) for space in self.pictures.values())
        flat_spaces = [*self.vectors.values(), *([] if action_space is None else [action_space])]
        width = sum(map(get_flattened_obs_dim, flat_spaces))
        self.head = nn.Sequential(
            *create_mlp(width + 1 + IMAGE_FEATURES * len(self.pictures), 1, list(net_arch), activation_fn)
        )
        self.register_buffer("mean", th.zeros(width))
        self.register_buffer("std", th.ones(width))
        self.register_buffer("is_scaled", th.tensor(False))

    def _preprocessed(self, array: np.ndarray, space: spaces.Space) -> Tensor:
        return preprocess_obs(th.as_tensor(array, device=self.mean.device), space)  # type: ignore[return-value]

    def vector(self, observations: Batch, actions: np.ndarray | None) -> Tensor:
        pieces = [self._preprocessed(parts(observations)[key], space) for key, space in self.vectors.items()]
        if self.action_space is not None:
            assert actions is not None
            if isinstance(self.action_space, spaces.Box):
                actions = np.clip(actions, self.action_space.low, self.action_space.high)
            pieces.append(self._preprocessed(actions, self.action_space))
        size = length(observations)
        return th.cat([self.mean.new_zeros(size, 0), *(piece.reshape(size, -1) for piece in pieces)], 1)

    def fit_scale(self, *sides: Steps, size: int = 1000) -> None:
        """Standardise by both sides: what the expert holds still would otherwise blow up the agent's inputs."""
        self.scale_by(th.cat([self.vector(*side.sample(size)[:2]) for side in sides]) if len(self.mean) else self.mean)

    def scale_by(self, vectors: Tensor) -> None:
        if len(self.mean):
            std, mean = th.std_mean(th.as_tensor(without_spikes("the discriminator's inputs", vectors.cpu().numpy())), 0)
            self.mean.copy_(mean)
            self.std.copy_(th.where(std > 1e-6, std, 1))
        self.is_scaled.fill_(True)

    def share_off_scale(self, observations: Batch, actions: np.ndarray | None) -> Tensor:
        """For each column of the vector, the share of these steps on which it is clipped."""
        return ((self.vector(observations, actions) - self.mean).abs() > MAX_SCALED * self.std).float().mean(0)

    def scaled(self, vector: Tensor, absorbing: Tensor) -> Tensor:
        """The first of the inputs. The absorbing state is all zeros, but for its (batch, 1) flag."""
        vector = ((vector - self.mean) / self.std).clamp(-MAX_SCALED, MAX_SCALED)
        return th.cat([vector * (1 - absorbing), ABSORBING_FLAG * absorbing], 1)

    def inputs(self, observations: Batch, actions: np.ndarray | None, absorbing: np.ndarray) -> list[Tensor]:
        flag = th.as_tensor(absorbing, device=self.mean.device).float()[:, None]
        inputs = [self.scaled(self.vector(observations, actions), flag)]
        for key, space in self.pictures.items():
            picture = self._preprocessed(parts(observations)[key], space) * (1 - flag[..., None, None])
            inputs.append(picture if is_image_space_channels_first(space) else picture.movedim(-1, 1))
        return inputs

    def forward(self, inputs: list[Tensor]) -> Tensor:
        """(batch,) logits."""
        vector, *pictures = inputs
        features = [encoder(picture) for encoder, picture in zip(self.encoders, pictures, strict=True)]
        return self.head(th.cat([vector, *features], 1)).squeeze(1)

    @th.no_grad()
    def score(self, observations: Batch, actions: np.ndarray | None, absorbing: bool = False, chunk: int = 1024) -> Tensor:
        """The logits of any number of raw steps."""
        logits = []
        for start in range(0, length(observations), chunk):
            rows = slice(start, start + chunk)
            some = take(observations, rows)
            logits.append(
                self(self.inputs(some, None if actions is None else actions[rows], np.full(length(some), absorbing)))
            )
        return th.cat(logits)


def _is_picture(space: spaces.Space) -> bool:
    return is_image_space(space) and min(_channels_first(space).shape[1:]) >= MIN_IMAGE_SIDE  # type: ignore[arg-type]


def _channels_first(space: spaces.Box) -> spaces.Box:
    return space if is_image_space_channels_first(space) else VecTransposeImage.transpose_space(space)
