"""Relative inverse depth, the form in which monocular networks such as MiDaS give their answer."""

from torch import Tensor

# Nearer things count as this far, which keeps the inverse finite.
NEAREST = 1e-3


def inverse_depth(distances: Tensor) -> Tensor:
    return 1 / distances.clamp(min=NEAREST)


def relative(inverse: Tensor) -> Tensor:
    """(..., rows, columns) scaled to [0, 1] in each frame, so that no scale or offset matters. A flat frame gives zeros."""
    low, high = inverse.amin((-2, -1), keepdim=True), inverse.amax((-2, -1), keepdim=True)
    return (inverse - low) / (high - low).clamp(min=1e-12)


def depth_error(predicted: Tensor, target: Tensor) -> Tensor:
    """The mean absolute difference of two batches of inverse depths, once each frame is ``relative``."""
    return (relative(predicted) - relative(target)).abs().mean()
