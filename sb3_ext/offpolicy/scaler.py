"""Running standardisation of observations, rewards and a model's targets."""

from collections.abc import Sequence
from typing import NamedTuple

import torch as th
from torch import Tensor, nn

MIN_STD = 1e-6


class Standardization(NamedTuple):
    """A shift, a scale and a limit for each column."""

    mean: Tensor
    std: Tensor
    limit: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        return ((rows - self.mean) / self.std).clamp(-self.limit, self.limit)

    def in_terms_of(self, other: "Standardization") -> tuple[Tensor, Tensor]:
        """The factor and the offset that turn the other's results into this one's, where neither clips."""
        return other.std / self.std, (other.mean - self.mean) / self.std


class Scaler(nn.Module):
    """Standardises by the statistics of every row that it was ever shown.

    They are saved with the model, so a few new rows after a load barely move what the networks were fitted on.

    :param setting: True to do so, False to leave rows as they are, or a fixed scale for each column.
    :param name: The setting to blame in an error.
    :param unit_free: Judge whether a column varies by its own size alone. Otherwise a deviation under 1e-6 is none.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(
        self, size: int, setting: bool | Sequence[float] = True, name: str = "setting", unit_free: bool = False
    ) -> None:
        super().__init__()
        self.unit_free = unit_free
        self.running = setting is True
        scales = [1.0] * size if isinstance(setting, bool) else setting
        if not isinstance(scales, list | tuple) or len(scales) != size or min(scales) <= 0:
            raise ValueError(f"{name} must be True, False or a list of {size} positive scales, got {setting!r}")
        self.register_buffer("count", th.zeros((), dtype=th.int64))
        self.register_buffer("mean", th.zeros(size))
        self.register_buffer("variance", th.tensor(scales, dtype=th.float32).square())

    def update(self, rows: Tensor) -> None:
        self.count += len(rows)
        if self.running and len(rows) > 0:
            # Divided by a tensor, the first share may fall just short of 1, and a constant column would then seem to vary.
            share, shift = len(rows) / int(self.count), rows.mean(0) - self.mean
            self.variance.lerp_(rows.var(0, correction=0), share).add_(share * (1 - share) * shift.square())
            self.mean.add_(share * shift)

    @property
    def varies(self) -> Tensor:
        return self.variance.sqrt() > MIN_STD * self.mean.abs().clamp(min=0 if self.unit_free else 1)

    @property
    def std(self) -> Tensor:
        # A feature that has been constant is left on its own scale: it may start to vary.
        constant = th.where(self.mean != 0, self.mean.abs(), 1.0) if self.unit_free else 1.0
        return th.where(self.varies, self.variance.sqrt(), constant)

    def frozen(self, limit: float) -> Standardization:
        """What it does now, with the result clipped to ``limit``."""
        return Standardization(self.mean, self.std, th.full_like(self.mean, limit))

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) / self.std
