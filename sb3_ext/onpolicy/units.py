"""Lets an on-policy network work in an environment's own units, such as kelvin.

Both parts change nothing where the units are already near 1, as in Gymnasium's own tasks, for which PPO's settings were found.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor
from torch import Tensor, nn

from sb3_ext.common.spaces import FEATURE_LIMIT, Batch, parts

# Beyond these, a column's mean, or its deviation, is taken to be in physical units.
USUAL_MEAN, USUAL_DEVIATIONS = 8.0, (1e-4, 12.0)
# Bounds of ±b are left as they are for b in this range, and so are those too wide to be meant.
USUAL_BOUNDS, HUGE = (0.3, 3.0), 1e9


def action_units(space: spaces.Space) -> tuple[Tensor, Tensor] | None:
    """The flat middles and half-widths by which a network's outputs become actions, or None if they need none."""
    if not isinstance(space, spaces.Box):
        return None
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    middle, half = low / 2 + high / 2, high / 2 - low / 2
    is_usual = ((middle == 0) & (half >= USUAL_BOUNDS[0]) & (half <= USUAL_BOUNDS[1])) | ~(half < HUGE)
    if is_usual.all():
        return None
    return th.tensor(np.where(is_usual, 0, middle)).float(), th.tensor(np.where(is_usual | (half == 0), 1, half)).float()


class ActionUnits(nn.Module):
    """They follow from the space, so they are not saved."""

    middle: Tensor
    half_width: Tensor

    def __init__(self, middle: Tensor, half_width: Tensor) -> None:
        super().__init__()
        self.register_buffer("middle", middle, persistent=False)
        self.register_buffer("half_width", half_width, persistent=False)

    def forward(self, outputs: Tensor) -> Tensor:
        return self.middle + self.half_width * outputs


class ScaledFlatten(BaseFeaturesExtractor):
    """Flattens a Box, and standardises it once ``adapt`` has found that it needs that."""

    shift: Tensor
    scale: Tensor
    limit: Tensor
    is_adapted: Tensor

    def __init__(self, observation_space: spaces.Box) -> None:
        size = spaces.flatdim(observation_space)
        super().__init__(observation_space, size)
        self.register_buffer("shift", th.zeros(size))
        self.register_buffer("scale", th.ones(size))
        self.register_buffer("limit", th.tensor(th.inf))
        self.register_buffer("is_adapted", th.tensor(False))

    def adapt(self, observations: Any, always: bool = False) -> None:
        """Only the first call counts, since the layers above depend on the result."""
        if self.is_adapted:
            return
        rows = th.as_tensor(observations).cpu().reshape(-1, len(self.shift)).double()
        std, mean = th.std_mean(rows, 0, correction=0)
        varies = std > 1e-6 * mean.abs()
        is_odd = (mean.abs() > USUAL_MEAN) | (std > USUAL_DEVIATIONS[1]) | (varies & (std < USUAL_DEVIATIONS[0]))
        if always or is_odd.any():
            self.shift.copy_(mean)
            # What has been constant may start to vary, as a setpoint does.
            self.scale.copy_(th.where(varies, std, th.where(mean != 0, mean.abs() / 4, 1)))
            self.limit.fill_(FEATURE_LIMIT)
        self.is_adapted.fill_(True)

    def forward(self, observations: Tensor) -> Tensor:
        return ((observations.reshape(-1, self.features_dim) - self.shift) / self.scale).clamp(-self.limit, self.limit)


def _is_measurement(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype.kind == "f" and not is_image_space(space)


def with_scaling(extractor: BaseFeaturesExtractor, space: spaces.Space) -> BaseFeaturesExtractor:
    """One of SB3's two plain extractors, with ``ScaledFlatten`` for the vectors. Any other is left as it is."""
    if type(extractor) is FlattenExtractor and _is_measurement(space):
        return ScaledFlatten(space)  # type: ignore[arg-type]
    if type(extractor) is CombinedExtractor:
        for key, part in parts(space).items():
            if isinstance(extractor.extractors[key], nn.Flatten) and _is_measurement(part):
                extractor.extractors[key] = ScaledFlatten(part)
    return extractor


def _scalers(policy: BasePolicy) -> Iterator[tuple[str, ScaledFlatten]]:
    is_dict = isinstance(policy.observation_space, spaces.Dict)
    for name, module in policy.named_modules():
        if isinstance(module, ScaledFlatten):
            yield name.rpartition(".")[2] if is_dict else "", module


def adapt_units(policy: BasePolicy, observations: Batch, always: bool = False) -> None:
    """Show a policy's scalers the observations that it gets."""
    for key, scaler in _scalers(policy):
        scaler.adapt(parts(observations)[key], always)
