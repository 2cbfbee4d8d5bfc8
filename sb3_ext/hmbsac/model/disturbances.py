"""What the model leaves unexplained on a stretch of real steps, to be replayed as the noise of a forecast.

A Gaussian would miss two things that plants have: sensor noise, which does not add up from step to step, and rare jumps.
"""

from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.hmbsac.model.world_model import WorldModel
from sb3_ext.offpolicy.transitions import Transitions

# A column that keeps its exact value on this share of the steps, such as a setpoint, is taken to be set from outside.
HELD_SHARE = 0.8


def stretch_length(obs_size: int) -> int:
    """The steps to keep. They are saved with the model, so a large task keeps fewer."""
    return min(max(60_000 // obs_size, 500), 10_000)


class Disturbances(NamedTuple):
    """All but ``held`` have a row for each of some consecutive steps.

    :param errors: (n, size + 1) real minus predicted (s' − s, r), in the units of ``WorldModel.predict``.
    :param held: (size,) the columns that are set from outside.
    :param jumps: (n, size) their new values where they changed, and NaN elsewhere.
    """

    errors: Tensor
    held: Tensor
    jumps: Tensor

    def apply(self, obs: Tensor, outcome: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The next states and the learned rewards, if these rows' disturbances strike the predicted (s' − s, r)."""
        outcome, jumps = outcome + self.errors[rows], self.jumps[rows]
        return th.where(self.held, th.where(jumps.isnan(), obs, jumps), obs + outcome[:, :-1]), outcome[:, -1]


@th.no_grad()
def measure(world: WorldModel, steps: Transitions) -> Disturbances:
    changed = steps.next_obs != steps.obs
    held = changed.float().mean(0) <= 1 - HELD_SHARE
    return Disturbances(world.errors(steps), held, th.where(changed & held, steps.next_obs, th.nan))
