"""What HMBSAC's explorer is paid, and when it acts."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from sb3_ext.offpolicy.compiler import Run
from sb3_ext.world.coverage import Coverage
from sb3_ext.world.dynamics import Predictor
from sb3_ext.world.imagine import Frame
from sb3_ext.world.model import Units

# Novelty levels off here, or the explorer would run to extremes, such as top speed, and miss what lies between known states.
MOST_NOVELTY = 0.7
# Its mean is taken to be at least this, so that the last novel states are not paid without bound.
LEAST_MEAN = 0.05
# What the mean imagined step earns by default, in deviations of the reward. It has to outweigh a cost of trying.
MEAN_PAY = 3.0
# The rewards have risen if their newest or their best tenth has by this many deviations. If the data grows by this factor
# without that, the explorer is called.
PROGRESS, PATIENCE = 0.1, 1.5
# A turn ends with its episode, or after this many steps.
LONGEST_TURN = 1000


def features(units: Units, states: Tensor) -> Tensor:
    """Where distances are measured. Extremes are drawn in, so that a gap among the common values counts beside them."""
    return (2 * units.scale_states(states) * units.causes[: states.shape[1]]).asinh()


def _bonus(novelty: "Novelty", frame: Frame, states: Tensor) -> Tensor:
    found = novelty.known.novelty(features(frame.units, states)).clamp(max=MOST_NOVELTY)
    return novelty.pay * (found / found.mean().clamp(min=LEAST_MEAN) if novelty.is_relative else found)


class Novelty(NamedTuple):
    """A term of the reward, for reaching states that lie far from the real ones.

    :param is_relative: Whether ``pay`` is the mean over a batch, however little is left to find, or for one unit of novelty.
    """

    known: Coverage
    pay: Tensor
    is_relative: bool

    def __call__(self, run: Run, frame: Frame, predictor: Predictor, steps: list[Tensor]) -> Tensor:
        return run(_bonus, self, frame, steps[2].detach())


class Turns:
    """While the rewards rise, the agent acts alone. Once they have stalled, it takes turns with the explorer."""

    def __init__(self) -> None:
        self.records, self.n_at_record = np.full(2, -np.inf), 0
        self.is_stalled = False
        # For each environment, whether the turn is the explorer's, and its steps so far.
        self.is_explorers, self.n_steps = np.zeros(0, bool), np.zeros(0, int)

    def review(self, levels: list[float], deviation: float, n_seen: int) -> bool:
        """Takes the means of the newest and of the best rewards. Returns whether the explorer has just been called."""
        if (has_risen := levels > self.records + PROGRESS * deviation).any():
            self.records, self.n_at_record = np.where(has_risen, levels, self.records), n_seen
        was_stalled, self.is_stalled = self.is_stalled, n_seen > PATIENCE * self.n_at_record
        return self.is_stalled and not was_stalled

    def count(self, dones: np.ndarray) -> None:
        if len(dones) != len(self.n_steps):
            self.is_explorers, self.n_steps = np.zeros(len(dones), bool), np.zeros(len(dones), int)
        is_over = dones | (self.n_steps + 1 >= LONGEST_TURN)
        self.is_explorers = np.where(is_over, ~self.is_explorers & self.is_stalled, self.is_explorers)
        self.n_steps = np.where(is_over, 0, self.n_steps + 1)
