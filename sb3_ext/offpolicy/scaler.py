"""Standardisation of observations, rewards and a model's targets."""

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
    """Standardises by the statistics of the rows that it was last fitted on. They are saved with the model.

    :param setting: True to do so, False to leave rows as they are, or a fixed scale for each column.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, size: int, setting: bool | Sequence[float] = True) -> None:
        super().__init__()
        self.follows_data = setting is True
        scales = [1.0] * size if isinstance(setting, bool) else setting
        self.register_buffer("count", th.zeros((), dtype=th.int64))
        self.register_buffer("mean", th.zeros(size))
        self.register_buffer("variance", th.tensor(scales, dtype=th.float32).square())

    def fit(self, rows: Tensor) -> None:
        self.count.fill_(len(rows))
        if self.follows_data and len(rows) > 0:
            variance, mean = th.var_mean(rows.double(), 0, correction=0)
            self.mean.copy_(mean)
            self.variance.copy_(variance)

    @property
    def varies(self) -> Tensor:
        return self.variance.sqrt() > MIN_STD * self.mean.abs()

    @property
    def std(self) -> Tensor:
        # A feature that has been constant is left on its own scale: it may start to vary.
        return th.where(self.varies, self.variance.sqrt(), th.where(self.mean != 0, self.mean.abs(), 1.0))

    def frozen(self, limit: float) -> Standardization:
        """What it does now, with the result clipped to ``limit``."""
        return Standardization(self.mean, self.std, th.full_like(self.mean, limit))

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) / self.std
