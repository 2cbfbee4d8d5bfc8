"""How far a state lies from the real ones.

The ensemble's disagreement would not do for that. Its members fill a gap in the data alike, and so agree that a reward
which none has seen is not there.
"""

from typing import NamedTuple

import torch as th
from torch import Tensor

# The spacing is this quantile of the distances from so many of the states to their nearest neighbours.
QUANTILE, N_PROBES = 0.9, 128
# States that are closer than this count as one. Rounding would swamp a smaller distance.
LEAST_DISTANCE = 0.01


def _squared_distances(states: Tensor, others: Tensor) -> Tensor:
    """(n, m), from (n, size) and (m, size)."""
    return states.square().sum(1, keepdim=True) + others.square().sum(1) - 2 * states @ others.T


class Coverage(NamedTuple):
    """:param states: (n, size) a standardised sample of real ones, whose neighbours mostly lie within ``spacing``."""

    states: Tensor
    spacing: Tensor

    @classmethod
    def of(cls, states: Tensor) -> "Coverage":
        """From a sample in random order, which may hold a state many times."""
        squares = _squared_distances(states[:N_PROBES], states)
        nearest = squares.where(squares > LEAST_DISTANCE**2, th.inf).amin(1).nan_to_num(posinf=1.0)
        return cls(states, nearest.sqrt().quantile(QUANTILE))

    def novelty(self, states: Tensor) -> Tensor:
        """(batch,) 0 within the spacing of a real state, and the logarithm of the distance in spacings beyond it."""
        return (_squared_distances(states, self.states).amin(1) / self.spacing.square()).clamp(min=1).log() / 2
