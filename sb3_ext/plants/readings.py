"""Tells a sensor's fault from something brief that the plant really did."""

import torch as th
from torch import Tensor

from sb3_ext.common.outliers import usual_limits
from sb3_ext.offpolicy.transitions import Transitions

# A spike recurs if it has come with so many different values. A logger's code for "no data" has only one.
RECURRENCES = 3
# The actions explain some spikes if their mean rank at those lies so many standard errors from the middle.
EXPLAINED = 3.0


def is_explained(actions: Tensor, is_spike: Tensor) -> bool:
    """Whether some column of (n, size) actions is unusual on the steps that spiked, or beyond all its other values."""
    at, others = actions[is_spike], actions[~is_spike].T.sort().values.contiguous()
    below, up_to = (th.searchsorted(others, at.T.contiguous(), right=right) / others.shape[1] for right in (False, True))
    scores = ((below + up_to).mean(1) / 2 - 0.5).abs() * (12 * len(at)) ** 0.5
    return bool(((scores > EXPLAINED) | (below == 1).all(1) | (up_to == 0).all(1)).any())


def bad_readings(steps: Transitions, least: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
    """Masks of the spikes in the observations and in the next ones.

    Those within the space, whose bounds are ``least`` and ``most``, are real if they recur or if the actions explain them.
    """
    low, high = (th.as_tensor(limit).to(steps.obs) for limit in usual_limits(steps.next_obs.cpu().numpy()))
    is_possible = ((steps.next_obs < low) | (steps.next_obs > high)) & (steps.next_obs >= least) & (steps.next_obs <= most)
    for column in is_possible.any(0).nonzero().flatten().tolist():
        values = steps.next_obs[is_possible[:, column], column]
        if len(values.unique()) >= RECURRENCES or is_explained(steps.action, is_possible[:, column]):
            low[column], high[column] = low[column].minimum(values.min()), high[column].maximum(values.max())
    return (steps.obs < low) | (steps.obs > high), (steps.next_obs < low) | (steps.next_obs > high)
