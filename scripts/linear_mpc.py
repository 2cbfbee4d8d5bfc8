"""What a control engineer would write in place of a learned model: MPC on a least-squares ARX fit of the same logs."""

from typing import Any

import numpy as np
from scipy.optimize import linprog, lsq_linear

from sb3_ext.envs import building


class Arx:
    """The next outputs, as a linear function of the last ``order`` outputs and inputs, within each of any ``episodes``."""

    def __init__(self, outputs: np.ndarray, inputs: np.ndarray, order: int, episodes: Any = None) -> None:
        record = np.hstack([outputs, inputs]).astype(float)
        self.order, self.n_outputs, self.centre = order, outputs.shape[1], record.mean(0)
        pasts = np.lib.stride_tricks.sliding_window_view(record[:-1], order, 0).swapaxes(1, 2)
        episodes = np.zeros(len(record)) if episodes is None else np.asarray(episodes)
        is_whole = episodes[order:] == episodes[:-order]
        self.weights = np.linalg.lstsq(self._rows(pasts)[is_whole], outputs[order:][is_whole])[0]

    def _rows(self, pasts: np.ndarray) -> np.ndarray:
        return np.column_stack([(pasts - self.centre).reshape(len(pasts), -1), np.ones(len(pasts))])

    def forecast(self, pasts: np.ndarray, inputs: np.ndarray, load: np.ndarray | float = 0.0) -> np.ndarray:
        """(n, steps, outputs) from (n, order, outputs + inputs), whose last inputs are ignored, and (n, steps, inputs)."""
        pasts, outputs = pasts.astype(float), []
        for applied in inputs.swapaxes(0, 1):
            pasts[:, -1, self.n_outputs :] = applied
            outputs.append(self._rows(pasts) @ self.weights + load)
            pasts = np.concatenate([pasts[:, 1:], np.hstack([outputs[-1], applied])[:, None]], 1)
        return np.stack(outputs, 1)

    def responses(self, changes: np.ndarray) -> np.ndarray:
        """(steps · outputs, n) the effect of each of these (n, steps, inputs) changes."""
        pasts = np.tile(self.centre, (len(changes), self.order, 1))
        return (self.forecast(pasts, changes) - self.forecast(pasts, 0 * changes)).reshape(len(changes), -1).T


class TrackingMPC:
    """Offset-free MPC within the actions' bounds, for an observation that holds the outputs and then their setpoints.

    The filtered error of one step is held as a constant load. It starts as if the plant had been at rest under ``rest``.
    """

    def __init__(
        self,
        model: Arx,
        bounds: tuple[np.ndarray, np.ndarray],
        rest: np.ndarray,
        move_cost: float,
        load_filter: float = 0.1,
        horizon: int = 40,
        n_moves: int = 10,
    ) -> None:
        self.model, self.rest, self.load_filter, self.horizon = model, rest, load_filter, horizon
        self.bounds = tuple(np.tile(bound.astype(float), n_moves) for bound in bounds)
        size = n_moves * len(rest)
        held = np.eye(size).reshape(size, n_moves, -1)[:, np.minimum(np.arange(horizon), n_moves - 1)]
        self.matrix = np.vstack([model.responses(held), move_cost**0.5 * (np.eye(size) - np.eye(size, k=-len(rest)))])
        self.reset()

    def reset(self) -> None:
        self.past, self.load = np.empty(0), np.zeros(self.model.n_outputs)

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        outputs, setpoints = np.split(obs, 2)
        n = len(outputs)
        if len(self.past) == 0:
            self.past = np.tile(np.r_[outputs, self.rest], (self.model.order, 1))
        last = self.past[-1, n:].copy()
        self.load += self.load_filter * (outputs - self.model.forecast(self.past[None], last[None, None], self.load)[0, 0])
        self.past = np.vstack([self.past[1:], np.r_[outputs, last]])
        free = self.model.forecast(self.past[None], np.tile(last, (1, self.horizon, 1)), self.load)[0]
        held = np.resize(last, self.matrix.shape[1])
        target = np.r_[(setpoints - free).ravel(), 0 * held] + self.matrix @ held
        self.past[-1, n:] = lsq_linear(self.matrix, target, self.bounds, method="bvls").x[: len(last)]
        return self.past[-1, n:].astype(np.float32)


class BuildingMPC:
    """A linear programme on a model of the room from the outdoor temperature and the heat. It has ``known_future`` too."""

    def __init__(self, model: Arx, margin: float = 0.25, horizon: int = 24) -> None:
        self.model, self.margin, self.horizon = model, margin, horizon
        effects, slacks = model.responses(np.eye(horizon)[..., None] * [0, 1]), -np.eye(horizon)
        self.sides = np.block([[-effects, slacks], [effects, slacks]])
        self.reset()

    def reset(self) -> None:
        self.past = np.tile([21.0, 3.0, 2.0], (self.model.order, 1))

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        n, (coldest, hottest) = self.horizon, building.COMFORT
        self.past = np.vstack([self.past[1:], [*obs[:2], 0]])
        outside = np.vstack([obs[1:], building.known_future(obs, n - 1)])
        free = self.model.forecast(self.past[None], outside[None, :, :1] * [1, 0])[0, :, 0]
        prices, room = np.r_[outside[:, 2], np.full(n, 20)], np.r_[free - coldest, hottest - free] - self.margin
        self.past[-1, 2] = linprog(prices, self.sides, room, bounds=[(0, building.POWER)] * n + [(0, None)] * n).x[0]
        return self.past[-1, 2:].astype(np.float32)
