"""What the model leaves unexplained on a stretch of real steps. It is the noise of every imagined step.

A Gaussian would miss what real errors have: heavy tails, columns that err together, and sensor noise, which does not add
up from step to step.
"""

from typing import NamedTuple

import torch as th
from torch import Tensor

# In training, an error counts as this many deviations of the predicted noise at most.
LARGEST_ERROR = 10.0


def stretch_length(obs_size: int) -> int:
    """The steps to keep. They are saved with the model, so a large task keeps fewer."""
    return min(max(60_000 // obs_size, 500), 3000)


class Residuals(NamedTuple):
    """One row for each of some consecutive steps.

    :param errors: (n, size + 1) real minus predicted next observations, in their own units, and then the reward's
        ``code_error``. Where the predicted noise varies, they are scaled to its usual size.
    :param jumps: (n, size) the new values of the setpoints where they changed, and infinity elsewhere.
    """

    errors: Tensor
    jumps: Tensor

    def stretches(self, first: Tensor, length: int) -> "Residuals":
        """(length, batch, ...) rows that follow each other from the (batch,) first ones."""
        rows = (first + th.arange(length, device=first.device)[:, None]) % len(self.errors)
        return Residuals(self.errors[rows], self.jumps[rows])
