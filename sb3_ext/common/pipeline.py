"""Translates between an environment's own observations and what a policy sees through the vectorised wrappers."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_ext.common.outliers import without_spikes
from sb3_ext.common.spaces import Batch, map_parts, parts, take

_KNOWN = (VecNormalize, VecFrameStack, VecTransposeImage)


def env_layers(outermost: Any) -> Iterator[Any]:
    """The wrappers from the outside in, and then what they wrap."""
    yield outermost
    if isinstance(outermost, gym.Wrapper | VecEnvWrapper):
        yield from env_layers(outermost.env if isinstance(outermost, gym.Wrapper) else outermost.venv)


class ObservationPipeline:
    """The normalisation, frame stacking and channel order of a ``VecEnv``, in whatever order they were applied.

    ``source`` is the environment beneath them. Its observations are the raw ones.
    """

    def __init__(self, env: VecEnv) -> None:
        self.layers: list[VecEnvWrapper] = []  # The outermost comes first.
        self.source = env
        while isinstance(env, VecEnvWrapper):
            if isinstance(env, _KNOWN):
                self.layers.append(env)
                self.source = env.venv
            elif env.observation_space != env.venv.observation_space:
                break
            env = env.venv

    def to_raw(self, latest: Batch) -> Batch:
        """The raw form of the observation that the environment has just returned."""
        for layer in self.layers:
            latest = layer.get_original_obs() if isinstance(layer, VecNormalize) else _peeled(layer, latest)
        return latest

    def newest_frames(self, stacked: Batch) -> Batch:
        """The same for any observations, but that it leaves their normalisation. Those in a replay buffer have none."""
        for layer in self.layers:
            stacked = stacked if isinstance(layer, VecNormalize) else _peeled(layer, stacked)
        return stacked

    def to_policy(self, raw: Batch, ages: np.ndarray, rows: np.ndarray, depth: int = 0) -> Batch:
        """What the policy would have seen at some ``rows`` of consecutive raw observations.

        :param ages: For each raw observation, the number of steps since its episode began.
        :param depth: How many of the outer layers to leave out.
        """
        if depth == len(self.layers):
            return take(raw, rows)
        layer = self.layers[depth]
        if not isinstance(layer, VecFrameStack):
            inner = self.to_policy(raw, ages, rows, depth + 1)
            return layer.normalize_obs(inner) if isinstance(layer, VecNormalize) else layer.transpose_observations(inner)
        lags = np.arange(layer.stacked_obs.n_stack)[::-1]
        frames = [self.to_policy(raw, ages, np.maximum(rows - lag, 0), depth + 1) for lag in lags]

        def joined(axis: int, *pieces: np.ndarray) -> np.ndarray:
            # Frames from before the episode's start are zeros, as in VecFrameStack.
            return np.concatenate([(piece.T * (ages[rows] >= lag)).T for piece, lag in zip(pieces, lags, strict=True)], axis)

        return map_parts(joined, _stacking_axes(layer), *frames)

    def fit_normalizers(self, raw: Batch, ages: np.ndarray, rows: np.ndarray, weight: int) -> None:
        """Count these observations, as ``weight`` steps, into the statistics of any ``VecNormalize`` that still learns."""
        for depth, layer in reversed(list(enumerate(self.layers))):
            if isinstance(layer, VecNormalize) and layer.norm_obs and layer.training:
                seen = parts(self.to_policy(raw, ages, rows, depth + 1))
                for key, statistics in parts(layer.obs_rms).items():
                    part = seen[key]
                    if part.dtype.kind == "f":
                        part = without_spikes("the observations", part.reshape(len(part), -1)).reshape(part.shape)
                    statistics.update_from_moments(part.mean(0), part.var(0), weight)


def _peeled(layer: VecEnvWrapper, batch: Batch) -> Batch:
    if isinstance(layer, VecFrameStack):
        return map_parts(_newest_frame, batch, layer.venv.observation_space, _stacking_axes(layer))
    return map_parts(_channels_last, batch, layer.venv.observation_space)


def _stacking_axes(layer: VecFrameStack) -> Batch:
    stacker = layer.stacked_obs
    return map_parts(lambda part: part.stack_dimension, getattr(stacker, "sub_stacked_observations", stacker))


def _newest_frame(stacked: np.ndarray, space: Batch, axis: int) -> np.ndarray:
    width = space.shape[0 if axis == 1 else -1]
    return stacked[:, -width:] if axis == 1 else stacked[..., -width:]


def _channels_last(batch: np.ndarray, space: Batch) -> np.ndarray:
    return batch if batch.shape[1:] == space.shape else np.moveaxis(batch, 1, -1)
