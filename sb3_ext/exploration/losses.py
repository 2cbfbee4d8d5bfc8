"""The maths of adaptive parameter noise (Plappert et al. 2018, arXiv 1706.01905)."""

from torch import Tensor

ADAPTATION = 1.01


def action_distance(actions: Tensor, perturbed: Tensor) -> float:
    """The root mean square difference of two (batch, dim) arrays. Gaussian action noise of deviation σ gives σ."""
    return (actions - perturbed).square().mean().sqrt().item()


def adapted_deviation(deviation: float, distance: float, target: float) -> float:
    return deviation / ADAPTATION if distance > target else deviation * ADAPTATION
