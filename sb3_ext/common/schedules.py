"""Schedules: picklable functions of SB3's ``progress_remaining``, and the strings that name them in YAML."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import ConstantSchedule, LinearSchedule

__all__ = ["ConstantSchedule", "CosineSchedule", "ExponentialSchedule", "LinearSchedule", "PiecewiseSchedule", "make_schedule"]

ScheduleLike = float | str | Schedule

_FORMS = (
    "a number, const_VALUE, lin_START[_END[_FRACTION]], cos_START[_END[_FRACTION]], exp_START_END[_FRACTION] "
    "or piecewise_AT:VALUE_AT:VALUE..."
)


@dataclass(frozen=True)
class _Transition:
    """A change from one value to another.

    :param start: The value at the start of the run.
    :param end: The final value.
    :param end_fraction: The share of the run after which it is reached.
    """

    start: float
    end: float = 0.0
    end_fraction: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.end_fraction <= 1:
            raise ValueError(f"end_fraction must be in (0, 1], got {self.end_fraction}")

    def _elapsed(self, progress_remaining: float) -> float:
        return min((1 - progress_remaining) / self.end_fraction, 1.0)


class CosineSchedule(_Transition):
    """Half a cosine wave from ``start`` to ``end``, which is reached at ``end_fraction`` of the run."""

    def __call__(self, progress_remaining: float) -> float:
        return self.end + (self.start - self.end) * (1 + math.cos(math.pi * self._elapsed(progress_remaining))) / 2


class ExponentialSchedule(_Transition):
    """A geometric change from ``start`` to ``end``, which is reached at ``end_fraction`` of the run."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start <= 0 or self.end <= 0:
            raise ValueError(f"an exponential schedule needs a positive start and end, got {self.start} and {self.end}")

    def __call__(self, progress_remaining: float) -> float:
        return self.start * (self.end / self.start) ** self._elapsed(progress_remaining)


@dataclass(frozen=True)
class PiecewiseSchedule:
    """Straight lines between ``(fraction of the run, value)`` points; flat before the first and after the last.

    :param points: The pairs, with fractions that rise within [0, 1].
    """

    points: Sequence[tuple[float, float]]

    def __post_init__(self) -> None:
        fractions = [fraction for fraction, _ in self.points]
        if not fractions or fractions[0] < 0 or fractions[-1] > 1 or any(a >= b for a, b in pairwise(fractions)):
            raise ValueError(f"the points' fractions of the run must rise within [0, 1], got {fractions}")

    def __call__(self, progress_remaining: float) -> float:
        fractions, values = zip(*self.points, strict=True)
        return float(np.interp(1 - progress_remaining, fractions, values))


def make_schedule(value: ScheduleLike, name: str = "schedule") -> Schedule:
    """Turn a number, a string such as ``"cos_1e-3"`` or a callable into a schedule.

    :param name: The setting to blame in an error.
    :param value: What is to become a schedule.
    """
    if callable(value):
        return value
    try:
        if isinstance(value, str) and "_" in value:
            return _parse(*value.strip().split("_"))
        return ConstantSchedule(_number(value))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}={value!r} is not a schedule: {error}. Use {_FORMS}") from None


def _parse(kind: str, *fields: str) -> Schedule:
    if kind == "piecewise":
        return PiecewiseSchedule([(_number(at), _number(value)) for at, _, value in (f.partition(":") for f in fields)])
    if kind not in ("const", "lin", "cos", "exp"):
        raise ValueError(f"unknown kind {kind!r}")
    numbers = [_number(field) for field in fields]
    if len(numbers) > (1 if kind == "const" else 3):
        raise ValueError("too many numbers")
    if kind == "const":
        return ConstantSchedule(*numbers)
    if kind == "lin":
        return LinearSchedule(**vars(_Transition(*numbers)))
    return CosineSchedule(*numbers) if kind == "cos" else ExponentialSchedule(*numbers)


def _number(value: float | str) -> float:
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{value} is not finite")
    return number
