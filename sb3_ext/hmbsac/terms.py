"""What changes an imagined step or its reward: optimism and pessimism. ``limits`` has the third term."""

from typing import NamedTuple

import torch as th
from torch import Tensor
from torch.nn import functional as F

from sb3_ext.hmbsac.model import losses
from sb3_ext.hmbsac.model.coverage import Coverage
from sb3_ext.hmbsac.model.dynamics import Predictor

MOST_NOVELTY = 0.7


class Optimism(NamedTuple):
    """In the first ``n_rows`` of a batch, η moves each step within the model's uncertainty, and novelty is paid for.

    :param model: The whole model, whose disagreement is the uncertainty.
    :param known: The states that are not novel. With None, none is.
    :param pay: The reward for one unit of novelty.
    :param reach: How far η moves a step, in epistemic deviations.
    :param reward_eta: The η for the reward, whose best value is known.
    """

    model: Predictor
    known: Coverage | None
    pay: Tensor
    n_rows: int
    reach: Tensor
    reward_eta: float = 1.0

    def apply(self, inputs: Tensor, outputs: Tensor, eta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The model's scaled outputs as this term leaves them, their epistemic deviations, and the (batch,) novelty."""
        # Uncertainty needs every member for every row, so only these rows get it, and without its gradient.
        rows, n_others = inputs[: self.n_rows].detach(), len(inputs) - self.n_rows
        deviations = F.pad(self.model.epistemic_std(rows).detach(), (0, 0, 0, n_others))
        novelty = (
            th.zeros_like(rows[:, 0]) if self.known is None else self.known.novelty(rows[:, : self.known.states.shape[1]])
        )
        moved = outputs + self.reach * deviations * F.pad(eta, (0, 1), value=self.reward_eta)
        return moved, deviations, F.pad(novelty, (0, n_others))

    def reward(self, novelty: Tensor) -> Tensor:
        """It levels off, or the actor would run to extremes, such as top speed, and pass by what lies between known states."""
        return self.pay * novelty.clamp(max=MOST_NOVELTY)


class Pessimism(NamedTuple):
    """A cost for leaving the data, as in MOPO (Yu et al. 2020). Here the members' disagreement is the novelty.

    :param familiar: The deviation of each output up to which a step is not novel.
    :param pay: As in ``Optimism``, but negative.
    """

    model: Predictor
    familiar: Tensor
    pay: Tensor

    def apply(self, inputs: Tensor, outputs: Tensor, eta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # With their gradient, which holds the actor near the actions in the data.
        deviations = self.model.epistemic_std(inputs)
        return outputs, deviations, losses.novelty(deviations, self.familiar)

    def reward(self, novelty: Tensor) -> Tensor:
        return self.pay * novelty


Term = Optimism | Pessimism
