"""What changes an imagined step or its reward: optimism and pessimism. ``limits`` has the third term."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from sb3_ext.hmbsac.model import losses
from sb3_ext.hmbsac.model.dynamics import Predictor

MOST_NOVELTY = 0.7


class Optimism(NamedTuple):
    """In the first ``n_rows`` of a batch, η moves each step within the model's uncertainty, and novelty is paid for.

    :param model: The whole model, whose disagreement is the uncertainty.
    :param familiar: The deviation of each output up to which a step is not novel.
    :param pay: The reward for one unit of novelty.
    :param reach: How far η moves a step, in epistemic deviations.
    :param reward_eta: The η for the reward, whose best value is known.
    """

    model: Predictor
    familiar: Tensor
    pay: Tensor
    n_rows: int
    reach: Tensor
    reward_eta: float = 1.0

    def apply(self, inputs: Tensor, outputs: Tensor, eta: Tensor) -> tuple[Tensor, Tensor]:
        """The model's scaled outputs as this term leaves them, and their epistemic deviations."""
        # Uncertainty needs every member for every row, so only these rows get it, and without its gradient.
        deviations = self.model.epistemic_std(inputs[: self.n_rows].detach()).detach()
        deviations = F.pad(deviations, (0, 0, 0, len(inputs) - self.n_rows))
        return outputs + self.reach * deviations * F.pad(eta, (0, 1), value=self.reward_eta), deviations

    def reward(self, novelty: Tensor) -> Tensor:
        """It levels off, or the actor would run to extremes, such as top speed, and pass by what lies between known states."""
        return self.pay * novelty.clamp(max=MOST_NOVELTY)


class Pessimism(NamedTuple):
    """A cost for leaving the data, as in MOPO (Yu et al. 2020). The fields are as in ``Optimism``, but ``pay`` is negative."""

    model: Predictor
    familiar: Tensor
    pay: Tensor

    def apply(self, inputs: Tensor, outputs: Tensor, eta: Tensor) -> tuple[Tensor, Tensor]:
        # With their gradient, which holds the actor near the actions in the data.
        return outputs, self.model.epistemic_std(inputs)

    def reward(self, novelty: Tensor) -> Tensor:
        return self.pay * novelty


Term = Optimism | Pessimism


def uncertainty(term: Term, deviations: Tensor) -> tuple[Tensor, Tensor]:
    """The (batch,) novelty of steps with these deviations, and the mean of those for the state."""
    return losses.novelty(deviations, term.familiar), deviations[:, :-1].mean(1)
