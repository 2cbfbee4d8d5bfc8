"""Follows the plant in the model while a reading has frozen or has jumped, so that the shield is not misled by it."""

import warnings
from typing import NamedTuple

import torch as th
from torch import Tensor
from torch.nn import functional as F

from sb3_ext.plants.task import Task
from sb3_ext.world.imagine import step
from sb3_ext.world.model import WorldModel

# A reading has jumped if it lies so many of the model's errors from its prediction, and a usual change at the least.
JUMP = 10.0


class Whereabouts(NamedTuple):
    """
    :param states: (n, size) those that the plant may be in, the likeliest last.
    :param n_blind: The steps for which a frozen reading has been followed in the model.
    """

    states: Tensor
    n_blind: int


def _errors(world: WorldModel) -> Tensor:
    return world.held_out_errors.square().mean(0).sqrt()


def least_jump(world: WorldModel) -> Tensor:
    """(observations,) in their own units."""
    return th.maximum(JUMP * _errors(world), world.units().change_std)


def is_doubtful(obs: Tensor, read: Tensor, believed: Tensor, is_far: Tensor) -> Tensor:
    """Whether readings have not moved at all, or have jumped. One that moves on after a jump is believed.

    :param read: The readings of the step before, and ``believed`` what was made of them.
    :param is_far: Whether each lies far from its prediction.
    """
    return (obs == read) | (is_far & (believed == read))


@th.no_grad()
def reckon(task: Task, past: Tensor | None, states: Tensor) -> Tensor:
    """A row for each plant: its readings, its state with predictions for those in doubt, and for how many steps any froze.

    Columns that are exogenous or that seldom change are never in doubt.

    :param past: The rows of the step before, each with its action at the end. That is NaN where an episode has ended.
    """
    world, window, n = task.world, task.world.window, task.world.window.obs_size
    sizes, obs = [n, window.size, 1, window.action_size], states[:, :n]
    as_read = F.pad(th.cat([obs, states], dim=1), (0, 1))
    if world.n_fits == 0 or past is None or past.shape != (len(states), sum(sizes)):
        return as_read
    read, before, n_blind, action = past.to(states).split(sizes, dim=1)
    frame, goes_on = task.frame(), action[:, :1].isfinite()
    expected = step(frame, world.predictor(), None, before, action.nan_to_num(0.0))[:, :n]
    is_watched, is_far = goes_on & (frame.units.change_std > 0) & ~world.is_held, (obs - expected).abs() > least_jump(world)
    in_doubt, is_frozen = is_watched & is_doubtful(obs, read, before[:, :n], is_far), is_watched & (obs == read)
    for column in (is_frozen & is_far).nonzero()[:, 1].tolist():
        warnings.warn(
            f"The reading of {task.policy.layout.name(column)} seems to have frozen. The shield follows it in the model, "
            "which grows less accurate the longer that lasts.",
            stacklevel=2,
        )
    reckoned = window.shift(before, action, expected.where(in_doubt, obs))
    return th.cat([obs, reckoned, (n_blind + 1) * is_frozen.any(1, keepdim=True)], dim=1).where(goes_on, as_read)


def whereabouts(world: WorldModel, state: Tensor, reckoning: Tensor) -> Whereabouts:
    """From one plant's state as it was read, and its row of ``reckon``."""
    n, errors = world.window.obs_size, _errors(world)
    reckoned, n_blind = reckoning[n:-1], int(reckoning[-1])
    # The shield's back-off allows for so small a difference.
    if ((state - reckoned).abs() <= world.window.spread(errors, errors, th.inf, th.inf)).all():
        return Whereabouts(state[None], 0)
    # A jump to where the plant has been before may well be real, as after an outage.
    jumped, is_known = state[:n] != reckoned[:n], (world.seen[0] <= state[:n]) & (state[:n] <= world.seen[1])
    is_real = n_blind == 0 and jumped.any() and is_known[jumped].all()
    return Whereabouts(th.stack([reckoned, state] if is_real else [state, reckoned]), n_blind)
