"""Runs an LSTM over stretches of a rollout in one call, with episodes kept apart and with any dilation."""

import torch as th
from torch import Tensor, nn


def unroll(lstm: nn.LSTM, inputs: Tensor, ages: Tensor, hidden: Tensor, cell: Tensor) -> Tensor:
    """The (steps, envs, size) outputs, where step t continues from the state of step t − r of the same episode.

    Steps that continue one another form a chain, which is an ordinary sequence. All chains run side by side.

    :param inputs: (steps, envs, features)
    :param ages: (steps, envs): the steps since the episode began.
    :param hidden: (r, envs, size): the r states before the first step, oldest first. ``cell`` is alike.
    """
    dilation, (n_steps, n_envs) = len(hidden), ages.shape
    steps, envs = th.arange(n_steps, device=ages.device)[:, None], th.arange(n_envs, device=ages.device)
    position = th.minimum(steps, ages) // dilation
    is_first = position == 0
    chain = (is_first.flatten().cumsum(0) - 1).view_as(ages)[steps - position * dilation, envs]

    first_step, first_env = is_first.nonzero(as_tuple=True)
    continues = (ages[first_step, first_env] >= dilation)[:, None]
    initial = tuple((part[first_step % dilation, first_env] * continues)[None] for part in (hidden, cell))
    padded = inputs.new_zeros(-(-n_steps // dilation), len(first_step), inputs.shape[2])
    padded[position, chain] = inputs
    return lstm(padded, initial)[0][position, chain]


def advance(lstm: nn.LSTM, inputs: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """One step, on (envs, ...) tensors. It skips the set-up that ``lstm`` would do for a whole sequence."""
    return th.lstm_cell(inputs, (hidden, cell), *lstm.all_weights[0])
