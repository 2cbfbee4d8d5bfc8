"""Draws from a large table of changing weights."""

import numpy as np

# Wide nodes make the tree shallow: NumPy pays by the level, and hardly by the width.
WIDTH = 32


class SumTree:
    """Non-negative weights, at first 0. Setting or finding one takes O(log size)."""

    def __init__(self, size: int) -> None:
        # From the leaves up. Each level has a row for each node of the next.
        self.levels: list[np.ndarray] = []
        while not self.levels or size > 1:
            size = -(-size // WIDTH)
            self.levels.append(np.zeros((size, WIDTH)))

    @property
    def total(self) -> float:
        return float(self.levels[-1].sum())

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self.levels[0].ravel()[indices]

    def __setitem__(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        # Sums are taken afresh, so that rounding errors never build up.
        for level in self.levels:
            level.ravel()[indices] = weights
            indices = indices // WIDTH
            weights = level[indices].sum(1)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The entries at these fractions, in [0, 1], of the running total. One of weight 0 is never found."""
        nodes, rows, remaining = np.zeros(len(fractions), int), np.arange(len(fractions)), fractions * self.total
        for level in reversed(self.levels):
            weights = level[nodes]
            totals = weights.cumsum(1)
            remaining = remaining.clip(0, np.nextafter(totals[:, -1], 0))
            child = (totals > remaining[:, None]).argmax(1)
            remaining -= totals[rows, child] - weights[rows, child]
            nodes = nodes * WIDTH + child
        return nodes
