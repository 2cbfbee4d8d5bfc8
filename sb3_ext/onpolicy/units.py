"""Lets an on-policy network work in an environment's own units, such as kelvin.

Both parts change nothing where the units are already near 1, as in Gymnasium's own tasks, for which PPO's settings were found.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor
from torch import Tensor, nn

from sb3_ext.common.arguments import constructor_parameters
from sb3_ext.common.outliers import LASTING, find_spikes, report_spikes, without_spikes
from sb3_ext.common.spaces import FEATURE_LIMIT, Batch, parts

# Beyond these, a column's mean, or its deviation, is taken to be in physical units.
USUAL_MEAN, USUAL_DEVIATIONS = 8.0, (1e-4, 12.0)
# Bounds of ±b are left as they are for b in this range, and so are those too wide to be meant.
USUAL_BOUNDS, HUGE = (0.3, 3.0), 1e9
# Observations that are neither scaled nor clipped count as off their scale beyond this.
UNSCALED_LIMIT = 100.0
# The share of a set of demonstrations, and of a rollout, that must be off a column's scale for it to follow them.
MOVED_DATA, MOVED_ROLLOUT = 0.1, 0.5


def report_move(columns: Tensor) -> None:
    """:param columns: Flags."""
    moved = columns.nonzero().flatten().tolist()
    warnings.warn(f"The inputs have moved to a new range in columns {moved}, and the scales follow them.", stacklevel=3)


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

    def _rows(self, observations: Any) -> np.ndarray:
        """(steps, environments, features)."""
        rows = th.as_tensor(observations).cpu().numpy()
        return rows.reshape(len(rows), -1, self.features_dim)

    def _is_off_scale(self, rows: np.ndarray) -> np.ndarray:
        return np.abs(rows - self.shift.cpu().numpy()) > (self.scale * self.limit.clamp(max=UNSCALED_LIMIT)).cpu().numpy()

    def adapt(self, observations: Any, always: bool = False) -> None:
        """To a whole set of data. The layers above depend on the result, so a later call changes only what no longer fits."""
        rows = self._rows(observations)
        columns = th.as_tensor(self._is_off_scale(rows).mean((0, 1)) > MOVED_DATA) | ~self.is_adapted.cpu()
        if not columns.any():
            return
        if self.is_adapted:
            report_move(columns)
        std, mean = th.std_mean(th.as_tensor(without_spikes("the observations", rows)).double(), (0, 1), correction=0)
        varies = std > 1e-6 * mean.abs()
        is_odd = (mean.abs() > USUAL_MEAN) | (std > USUAL_DEVIATIONS[1]) | (varies & (std < USUAL_DEVIATIONS[0]))
        if always or is_odd.any() or self.is_adapted:
            # What has been constant may start to vary, as a setpoint does.
            scale = th.where(varies, std, th.where(mean != 0, mean.abs() / 4, 1))
            self.shift.copy_(th.where(columns, mean, self.shift.cpu()))
            self.scale.copy_(th.where(columns, scale, self.scale.cpu()))
            if columns.all():
                self.limit.fill_(FEATURE_LIMIT)
        self.is_adapted.fill_(True)

    def follow(self, observations: Any) -> None:
        """After each rollout. A column that was off its scale for most of it, unseen by the policy, is centred anew."""
        if not self.is_adapted:
            return self.adapt(observations)
        if not (is_off := self._is_off_scale(rows := self._rows(observations))).any():
            return
        spikes = find_spikes(rows) & is_off
        report_spikes("the observations", rows, spikes)
        is_off &= ~spikes
        has_moved = (is_off.mean((0, 1)) > MOVED_ROLLOUT) & (is_off.sum((0, 1)) >= LASTING)
        if has_moved.any():
            report_move(th.as_tensor(has_moved))
        for column in np.flatnonzero(has_moved):
            # The scale does not grow with the distance moved, so that a move back shows as well.
            moved = rows[..., column][is_off[..., column]].astype(float)
            self.shift[column], self.scale[column] = moved.mean(), max(moved.std(), self.scale[column].item())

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


def turn_on_scaling(model: Any) -> None:
    """For a new model, before its policy is built. A loaded one keeps the networks that it was saved with."""
    if not hasattr(model, "_sb3_ext_format") and "auto_scale" in constructor_parameters(model.policy_class):
        model.policy_kwargs = {"auto_scale": True} | model.policy_kwargs


def _scalers(policy: BasePolicy) -> Iterator[tuple[str, ScaledFlatten]]:
    is_dict = isinstance(policy.observation_space, spaces.Dict)
    for name, module in policy.named_modules():
        if isinstance(module, ScaledFlatten):
            yield name.rpartition(".")[2] if is_dict else "", module


def adapt_units(policy: BasePolicy, observations: Batch, always: bool = False) -> None:
    """Show a policy's scalers a set of demonstrations' observations, as it gets them."""
    for key, scaler in _scalers(policy):
        scaler.adapt(parts(observations)[key], always)


def follow_units(policy: BasePolicy, observations: Batch) -> None:
    """The same for a rollout's (steps, environments, ...) observations."""
    for key, scaler in _scalers(policy):
        scaler.follow(parts(observations)[key])
