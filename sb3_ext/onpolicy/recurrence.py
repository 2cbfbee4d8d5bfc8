"""Runs an LSTM over stretches of a rollout in one call, with episodes kept apart and with any dilation."""

import math

import torch as th
from torch import Tensor, nn


def with_start_flag(inputs: Tensor, ages: Tensor) -> Tensor:
    """(..., features + 1): the last is 1 on an episode's first step, and otherwise 0."""
    return th.cat([inputs, (ages == 0).to(inputs)[..., None]], -1)


def lasting_lstm(n_features: int, size: int, longest: float) -> nn.LSTM:
    """An LSTM for inputs ``with_start_flag``, whose cells start as moving averages (after Tallec and Ollivier 2018).

    Their spans are spread evenly, as logarithms, from 2 to ``longest`` updates. An average starts from its first value, so
    the flag opens the input gates.
    """
    lstm, bias = nn.LSTM(n_features + 1, size), th.linspace(0, math.log(max(longest - 1, 1)), size)
    # The gates' order is input, forget, cell, output.
    weights = lstm.state_dict()
    weights["bias_hh_l0"][: 2 * size] = 0
    weights["bias_ih_l0"][: 2 * size] = th.cat([-bias, bias])
    weights["weight_ih_l0"][:, -1] = 0
    weights["weight_ih_l0"][:size, -1] = 2 * bias
    return lstm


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
