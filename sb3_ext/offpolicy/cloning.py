"""Starts a squashed Gaussian actor at the behaviour in some data."""

from collections.abc import Callable

import torch as th
from torch import Tensor
from torch.nn import functional as F

from sb3_ext.offpolicy.networks import StackedMLP

LEARNING_RATE, BATCH_SIZE = 3e-3, 256
# The noise that the actor starts with, as a logarithm: about 4% of the range of an action.
LOG_STD = -2.5


def squashed_error(mean: Tensor, actions: Tensor) -> Tensor:
    return F.mse_loss(mean.tanh(), actions)


def clone_actor(
    actor: StackedMLP,
    average: StackedMLP,
    sample: Callable[[int], tuple[Tensor, Tensor]],
    n_steps: int,
    error: Callable[[Tensor, Tensor], Tensor] = squashed_error,
) -> None:
    """
    :param sample: Gives so many of the actor's inputs, and the actions for them in [-1, 1].
    :param error: The loss for the actor's means and those actions.
    """
    optimizer = th.optim.Adam(actor.parameters(), LEARNING_RATE, fused=True)
    schedule = th.optim.lr_scheduler.CosineAnnealingLR(optimizer, n_steps)
    for _ in range(n_steps):
        features, actions = sample(BATCH_SIZE)
        mean, log_std = actor(features)[0].chunk(2, dim=-1)
        loss = error(mean[:, : actions.shape[1]], actions) + 0.01 * (log_std - LOG_STD).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    optimizer.zero_grad()
    average.load_state_dict(actor.state_dict())
