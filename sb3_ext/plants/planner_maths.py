"""The algebra of a plan: its knots, its quadratic programme and the cost of its moves."""

import bisect
import functools
from collections.abc import Callable

import numpy as np
import torch as th
from scipy.linalg import solve_triangular
from scipy.optimize import nnls
from torch import Tensor

# The most points at which a plan is free, and the most directions in which a step's reward may bend.
N_KNOTS, MAX_DIRECTIONS = 24, 16
# The step of a second difference, in an action's range of [-1, 1]. It is wide, so that a kink counts as a bend.
STRIDE = 0.1


@functools.lru_cache(16)
def knots(horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """The steps at which a plan is free, which grow sparser with the distance, and the (horizon, knots) lines between them."""
    n = min(horizon, N_KNOTS)
    steps = (np.arange(n) + (horizon - n) * np.linspace(0, 1, n) ** 3).round().astype(int)
    return steps, np.stack([np.interp(np.arange(horizon), steps, unit) for unit in np.eye(n)], 1)


def solve_qp(hessian: np.ndarray, gradient: np.ndarray, sides: np.ndarray, room: np.ndarray, give: np.ndarray) -> np.ndarray:
    """The x that minimises ½ x'Hx + g'x + ½ Σ max(sides · x − room, 0)² / give. A side whose ``give`` is 0 is firm.

    Its dual is a non-negative least-squares problem (Lawson and Hanson 1974, chapter 23), which SciPy solves in a bounded
    number of steps. Any failure is a ``LinAlgError``.
    """
    root = np.linalg.cholesky(hessian)
    pull, sides = (solve_triangular(root, part, lower=True, check_finite=False) for part in (gradient, sides.T))
    size = 1 + np.linalg.norm(pull)
    system = np.vstack([sides, np.diag(give**0.5)[give > 0], (-pull @ sides - room) / size])
    try:
        weights = nnls(system, np.arange(len(system)) == len(system) - 1)[0]
        return -solve_triangular(root, pull + size * sides @ weights / (1 - system[-1] @ weights), lower=True, trans="T")
    except (RuntimeError, ValueError) as error:
        raise np.linalg.LinAlgError(str(error)) from error


def curvature(cost: Callable[..., Tensor], path: list[Tensor], slopes: list[Tensor], n_observed: int) -> np.ndarray:
    """The (n, n) convex part of the Hessian of a path's summed cost, if the path answers linearly to n variables.

    Each step's cost is only asked about the few directions in which those move it, and needs no gradient.

    :param cost: From flat batches of steps to their (steps, -1) costs.
    :param path: (steps, ...) states, actions and next states, and ``slopes`` their (n, steps, ...) answers.
    """
    seen = th.cat([slopes[0][..., :n_observed], slopes[1], slopes[2][..., :n_observed]], 2).transpose(0, 1)
    axes = th.linalg.svd(seen[..., seen.any(1).any(0)], full_matrices=False).U[..., :MAX_DIRECTIONS]
    (n_steps, _, rank), units = axes.shape, th.eye(axes.shape[2], device=axes.device)
    i, j = th.triu_indices(rank, rank)
    offsets = STRIDE / 2 * th.cat([units[i] + units[j], -units[i] - units[j], 0 * units[:1]])
    points = [part[:, None] + offsets @ (axes.mT @ slope.transpose(0, 1)) for part, slope in zip(path, slopes, strict=True)]
    costs = cost(*(part.flatten(0, 1) for part in points)).cpu().double()
    bends = costs.new_zeros(n_steps, rank, rank)
    bends[:, i, j] = bends[:, j, i] = (costs[:, : len(i)] + costs[:, len(i) : -1] - 2 * costs[:, -1:]) / STRIDE**2
    own = bends.diagonal(dim1=1, dim2=2)
    values, vectors = th.linalg.eigh(2 * bends - (own[:, None] + own[..., None]) / 2)
    roots = (axes.cpu().double() @ vectors * values.clamp(min=0).sqrt()[:, None]).transpose(0, 1).flatten(1)
    return (roots @ roots.T).numpy()


def quiet_weight(hessian: np.ndarray, of_moves: np.ndarray, pushes: np.ndarray, most: np.ndarray) -> float:
    """The least weight on the Hessian ``of_moves`` at which noise moves no first action by more than ``most``.

    :param hessian: Scaled to about 1.
    :param pushes: (n, sources) what one deviation of each source of noise adds to the gradient.
    """
    weights = np.logspace(-4, 2, 33)

    def is_quiet(weight: float) -> bool:
        return (np.linalg.norm(np.linalg.solve(hessian + weight * of_moves, pushes)[: len(most)], axis=1) <= most).all()

    return weights[bisect.bisect_left(weights[:-1], True, key=is_quiet)]
