"""What leaving the data and moving the actuators cost. ``limits`` has the third term of the reward."""

from typing import NamedTuple

from torch import Tensor

from sb3_ext.offpolicy.compiler import Run
from sb3_ext.world import losses
from sb3_ext.world.dynamics import Predictor
from sb3_ext.world.imagine import Frame

# A disagreement below this many deviations of a step's change does no harm, however well the members agree on the data.
HARMLESS = 0.01


def _novelty(frame: Frame, predictor: Predictor, trusted: Tensor, state: Tensor, action: Tensor) -> Tensor:
    deviations = predictor(frame.units.scale(state, action) * frame.units.causes).epistemic_std
    return losses.novelty(deviations, trusted.clamp(min=HARMLESS))


class Pessimism(NamedTuple):
    """A cost where the members disagree more than on the data, as in MOPO (Yu et al. 2020).

    :param trusted: The deviation of each output up to which a step costs nothing.
    :param cost: What it costs that they disagree e times as much.
    """

    trusted: Tensor
    cost: Tensor

    def __call__(self, run: Run, frame: Frame, predictor: Predictor, steps: list[Tensor]) -> Tensor:
        return -self.cost * run(_novelty, frame, predictor, self.trusted, *steps[:2])


class MoveCost(NamedTuple):
    """:param costs: What a squared move of each action costs, in the environment's units."""

    costs: Tensor

    def __call__(self, run: Run, frame: Frame, predictor: Predictor, steps: list[Tensor]) -> Tensor:
        previous, has_previous = frame.window.last_action(steps[0])
        return -((frame.actions.to_env(steps[1]) - frame.actions.to_env(previous)).square() * has_previous) @ self.costs
