"""The observations that an exported file takes, and what the policy is to see of them."""

import copy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize, VecTransposeImage
from torch import Tensor

from sb3_ext.common.normalization import ObservationStatistics
from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.common.spaces import map_parts, parts, stack

# float32 will do for a number whose rounding is less than this share of its spread.
ROUNDING = 1e-4
# Bounds that are further apart than this say nothing of where the observations lie.
WIDE = 1e5
# This share of the tried observations comes from the whole space, and the rest from where the policy's have lain.
FAR_SHARE = 0.25
_SCALE_NAMES = ("mean", "shift"), ("std", "scale")


def needs_float64(middle: np.ndarray, spread: np.ndarray) -> bool:
    return bool(np.any(np.abs(middle) * np.finfo(np.float32).eps > ROUNDING * spread))


def normalize(statistics: ObservationStatistics, obs: Any, inverse: bool = False) -> Any:
    """``ObservationStatistics.normalize``, or its inverse, on tensors."""
    seen = parts(obs)
    for key, (mean, deviation, limit) in statistics.scales().items():
        dtype = th.float64 if needs_float64(mean, deviation) else th.float32
        part, shift, scale = seen[key].to(dtype), th.tensor(mean, dtype=dtype), th.tensor(deviation, dtype=dtype)
        seen[key] = (part * scale + shift).float() if inverse else ((part - shift) / scale).float().clamp(-limit, limit)
    return seen if isinstance(obs, dict) else seen[""]


class Inputs:
    """All observations here are dicts of batches. One that is no Dict has the key ""."""

    def __init__(self, model: BaseAlgorithm, statistics: ObservationStatistics) -> None:
        self.statistics, self.spaces = statistics, parts(model.observation_space)
        self.usual = usual_observations(model)
        # Pictures go in as the environment gives them, if the model has one to ask.
        self.transposed: set[str] = set()
        for layer in [] if model.env is None else ObservationPipeline(model.env).layers[:1]:
            if isinstance(layer, VecTransposeImage) and not layer.skip:
                self.spaces = parts(layer.venv.observation_space)
                self.transposed = {key for key, space in self.spaces.items() if is_image_space(space)}
        # The frames that were stacked after they were normalised, and the axis of each normalised part that holds them.
        self.n_frames, self.axes = 1, {key: self._stacking_axis(key, mean) for key, (mean, *_) in statistics.scales().items()}
        for key, axis in self.axes.items():
            self.n_frames = self.spaces[key].shape[axis - 1] // statistics.scales()[key][0].shape[axis - 1]

    def _stacking_axis(self, key: str, mean: np.ndarray) -> int:
        shape = getattr(self.spaces.get(key), "shape", ())
        if len(shape) == mean.ndim:
            for axis in (mean.ndim - 1, 0):
                if shape[axis] % mean.shape[axis] == 0 and np.array_equal(np.delete(shape, axis), np.delete(mean.shape, axis)):
                    return axis + 1
        raise ValueError(f"The statistics have the shape {mean.shape}, which does not fit the policy's {self.spaces}.")

    def dtype(self, key: str) -> Any:
        space = self.spaces[key]
        if key in self.axes:
            return np.float64 if space.dtype.itemsize > 4 and needs_float64(*self.statistics.scales()[key][:2]) else np.float32
        return np.int64 if not isinstance(space, spaces.Box) else np.float32 if space.dtype.kind == "f" else space.dtype

    def seen(self, raw: dict[str, Tensor]) -> dict[str, Tensor]:
        """Before an episode's start, the policy sees zeros. So the oldest frames are not normalised while they are all 0."""
        pieces = {key: raw[key].chunk(self.n_frames, axis) for key, axis in self.axes.items()}
        frames, exists = [], th.tensor(False)
        for index in range(self.n_frames * bool(pieces)):
            frame = {key: part[index] for key, part in pieces.items()}
            frames.append(normalize(self.statistics, frame))
            if index < self.n_frames - 1:
                exists = exists | th.cat([(part != 0).flatten(1) for part in frame.values()], 1).any(1)
                frames[-1] = {key: part * exists.reshape(-1, *[1] * (part.ndim - 1)) for key, part in frames[-1].items()}
        seen = raw | {key: th.cat([frame[key] for frame in frames], axis) for key, axis in self.axes.items()}
        return {key: part.permute(0, 3, 1, 2) if key in self.transposed else part for key, part in seen.items()}

    def sample(self, n: int, rng: np.random.Generator) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Raw observations, some from the start of an episode, and what SB3's own wrappers would make of them."""
        raw = {key: random_observations(space, n, rng) for key, space in self.spaces.items() if key not in self.axes}
        is_near = rng.random(n) >= FAR_SHARE
        for key in (key for key in raw if key in self.usual):
            space = self.spaces[key]
            raw[key][is_near] = rng.normal(*self.usual[key], (is_near.sum(), *space.shape)).clip(space.low, space.high)
        seen, n_missing = dict(raw), rng.integers(self.n_frames, size=n)
        for key, (mean, deviation, _) in self.statistics.scales().items():
            frames = rng.normal(mean, deviation, (self.n_frames, n, *mean.shape))
            frames = frames.astype(np.float64 if self.spaces[key].dtype.itemsize > 4 else np.float32)
            source, exists = self.statistics.source, np.arange(self.n_frames)[:, None] >= n_missing
            normalized = VecNormalize._normalize_obs(source, frames, parts(source.obs_rms)[key]).astype(np.float32)
            raw[key], seen[key] = (np.concatenate((part.T * exists.T).T, self.axes[key]) for part in (frames, normalized))
        return {key: raw[key].astype(self.dtype(key)) for key in self.spaces}, seen


def usual_observations(model: BaseAlgorithm) -> dict[str, tuple[np.ndarray, Any]]:
    """The middle and the spread of each part that holds real numbers. Far from there, a policy tells nothing apart.

    They are the policy's own: the ``mean`` and ``std``, or ``shift`` and ``scale``, of the first module that has them for the
    columns of the observation. It is named after the key if it reads one part of a Dict. Else the last observation serves.
    """
    all_parts = parts(model.observation_space)
    boxes = {key: space for key, space in all_parts.items() if isinstance(space, spaces.Box) and space.dtype.kind == "f"}
    last = {} if model._last_obs is None else parts(model._last_obs)
    found = {key: (last[key][0], np.minimum(space.high / 2 - space.low / 2, 1)) for key, space in boxes.items() if last}
    for name, module in reversed(list(model.policy.named_modules())):
        middle, spread = (getattr(module, one, getattr(module, other, None)) for one, other in _SCALE_NAMES)
        keys = [key for key in all_parts if name.endswith(f".{key}")] or list(all_parts)
        sizes = [spaces.flatdim(all_parts[key]) for key in keys]
        if isinstance(middle, Tensor) and isinstance(spread, Tensor) and "reward" not in name and middle.numel() >= sum(sizes):
            pieces = np.split(th.stack([middle.flatten(), spread.flatten()]).numpy(force=True), np.cumsum(sizes), 1)
            found |= {
                key: tuple(own.reshape(2, *boxes[key].shape)) for key, own in zip(keys, pieces, strict=False) if key in boxes
            }
    return found


def random_observations(space: spaces.Space, n: int, rng: np.random.Generator) -> Any:
    if isinstance(space, spaces.Dict):
        return map_parts(lambda part: random_observations(part, n, rng), space)
    if isinstance(space, spaces.Box) and space.dtype.kind == "f":
        low, high = space.low.astype(float), space.high.astype(float)
        is_wide, size = high / 2 - low / 2 > WIDE / 2, (n, *space.shape)
        within = rng.uniform(np.where(is_wide, 0, low), np.where(is_wide, 0, high), size)
        return np.where(is_wide, rng.normal(size=size).clip(low, high), within).astype(space.dtype)
    space = copy.deepcopy(space)
    space.seed(int(rng.integers(2**31)))
    return stack([space.sample() for _ in range(n)])
