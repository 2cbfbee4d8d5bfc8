"""Many steps of training the world model in a row."""

import math
from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.offpolicy.compiler import UpdateRunner, eagerly
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.world.model import WorldModel
from sb3_ext.world.training import Trainer, draw_batches, train_step

# The share of its learning rate at which a fit ends.
FINAL_RATE = 0.05
# A round has been worth its time if it leaves less than this of the held-out squared errors.
IMPROVED = 0.95


def long_rounds(n_steps: int, learns_outcomes: bool) -> list[int]:
    """The rounds of a fit on so many steps of logs, each as long as this many ordinary fits.

    The holdout does not judge the reward and the endings, so they get their full time in the first round.
    """
    whole = min(max(round(n_steps / 200), 1), 50)
    usual = min(whole, 5)
    first = whole if learns_outcomes else usual
    return [first] + [usual] * ((max(whole, 4 * usual) - first) // usual)


def _step(state: tuple, inputs: tuple) -> Tensor:
    run, trainer = state
    return (run if trainer.is_traceable else eagerly)(train_step, trainer, *inputs, draw_batches(trainer))


class Fit(NamedTuple):
    """:param rates: Those of ``learning_rates``."""

    world: WorldModel
    runner: UpdateRunner
    trainer: Trainer
    rates: list[float]

    def run(self, n_steps: int) -> None:
        """At a falling rate. Early stopping would judge by a holdout that hardly knows the newest states."""
        first = self.world.visited.new_tensor(self.rates)
        step = self.runner.graphs.bind("fit", _step, (self.runner, self.trainer), (self.world.units(), first))
        for index in range(n_steps):
            th.mul(first, FINAL_RATE + (1 - FINAL_RATE) * (1 + math.cos(math.pi * index / n_steps)) / 2, out=step.inputs[-1])
            step()

    def _errors(self, holdout: Transitions, share: float) -> Tensor:
        self.world.dynamics.share.fill_(share)
        return self.world.assess(holdout)[1][:, :-1].square().mean(0)

    def run_rounds(self, lengths: list[int], holdout: Transitions) -> None:
        """Until two in a row have improved neither on the others nor on the linear part. The network's share stays.

        A network may take a whole round to find what the linear part has left.
        """
        share, n_idle = float(self.world.dynamics.share), 0
        least = self._errors(holdout, 0.0).minimum(self._errors(holdout, 1.0))
        for n_steps in lengths:
            self.run(n_steps)
            errors = self._errors(holdout, 1.0)
            least, n_idle = (errors, 0) if (errors / least).nanmean() < IMPROVED else (least, n_idle + 1)
            if n_idle == 2:
                break
        self.world.dynamics.share.fill_(share)
