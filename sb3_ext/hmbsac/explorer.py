"""What HMBSAC's explorer is paid, and when it acts."""

from typing import NamedTuple

import numpy as np
import torch as th
from torch import Tensor

from sb3_ext.offpolicy.compiler import Run
from sb3_ext.world.coverage import Coverage
from sb3_ext.world.dynamics import Predictor
from sb3_ext.world.imagine import Frame

# Novelty levels off here, or the explorer would run to extremes, such as top speed, and miss what lies between known states.
MOST_NOVELTY = 0.7
# Its mean is taken to be at least this, so that the last novel states are not paid without bound.
LEAST_MEAN = 0.05
# The best rewards have risen if they have by this many deviations. If the data grows by this factor without that, the explorer
# is called.
PROGRESS, PATIENCE = 0.1, 1.3
# A turn ends with its episode, or after this many steps.
LONGEST_TURN = 1000


def _bonus(novelty: "Novelty", frame: Frame, states: Tensor) -> Tensor:
    found = novelty.known.novelty(frame.units.scale_states(states) * frame.units.causes[: states.shape[1]]).clamp(
        max=MOST_NOVELTY
    )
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
    """While the best rewards rise, the agent acts alone. Once they have stalled, it takes turns with the explorer."""

    def __init__(self) -> None:
        self.record, self.n_at_record = -th.inf, 0
        self.is_stalled = False
        # For each environment, whether the turn is the explorer's, and its steps so far.
        self.is_explorers, self.n_steps = np.zeros(0, bool), np.zeros(0, int)

    def review(self, good_reward: float, deviation: float, n_seen: int) -> bool:
        """Returns whether the explorer has just been called."""
        if good_reward > self.record + PROGRESS * deviation:
            self.record, self.n_at_record = good_reward, n_seen
        was_stalled, self.is_stalled = self.is_stalled, n_seen > PATIENCE * self.n_at_record
        return self.is_stalled and not was_stalled

    def count(self, dones: np.ndarray) -> None:
        if len(dones) != len(self.n_steps):
            self.is_explorers, self.n_steps = np.zeros(len(dones), bool), np.zeros(len(dones), int)
        is_over = dones | (self.n_steps + 1 >= LONGEST_TURN)
        self.is_explorers = np.where(is_over, ~self.is_explorers & self.is_stalled, self.is_explorers)
        self.n_steps = np.where(is_over, 0, self.n_steps + 1)
