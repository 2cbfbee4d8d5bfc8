"""Judges a model by its errors many steps ahead, which decide the network's share, and reads off its step responses."""

from collections.abc import Callable

import torch as th
from torch import Tensor

from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.plants.replay import Sequences
from sb3_ext.plants.task import Task
from sb3_ext.world import losses
from sb3_ext.world.actions import Levels
from sb3_ext.world.history import Window

# From (batch, size) states and actions to the next observations.
Predict = Callable[[Tensor, Tensor], Tensor]

MAX_STARTS = 256
# A network earns half a share if that leaves less than the first of these of the squared errors, and a whole one if that
# leaves less than the second of the rest. An ordinary fit asks no further if it leaves less than that of a single step's.
EARNED, PLAINLY_EARNED = 0.95, 0.8
SHARES = {0.0: 1.0, 0.5: EARNED, 1.0: EARNED * PLAINLY_EARNED}
# A step response follows a move of this share of an action's range, for this many steps, from this many real states.
STEP_SIZE, RESPONSE_LENGTH, N_STARTS = 0.1, 100, 64
# It has begun once it has made this share of its largest change, and settled once no more than the second is left.
BEGUN, SETTLED = 0.03, 0.1


def mean_step(task: Task) -> Predict:
    """By the whole model, without noise."""
    units, mean, n = task.world.units(), task.world.dynamics.mean_function(), task.world.window.obs_size
    return lambda state, action: (state[:, :n] + units.change_mean).addcmul(
        units.change_std, mean(units.scale(state, action) * units.causes)
    )


def errors_ahead(predict: Predict, window: Window, steps: Transitions, rows: Tensor, is_known: Tensor) -> Tensor:
    """(steps, n, observations) squared errors under the real actions, along (steps, n) rows that follow each other.

    :param is_known: A mask of the observations that are not forecast.
    """
    state, errors, real = steps.obs[rows[0]], [], steps.next_obs[:, : window.obs_size]
    low, high = real.aminmax(dim=0)
    for action, next_obs in zip(steps.action[rows], real[rows], strict=True):
        # One forecast that runs away must not outweigh all the others.
        guess = th.where(is_known, next_obs, predict(state, action).clamp(2 * low - high, 2 * high - low))
        errors.append((guess - next_obs).square())
        state = window.shift(state, action, guess)
    return th.stack(errors)


@th.no_grad()
def weigh_network(task: Task, data: Sequences, is_held: Tensor, is_thorough: bool) -> dict[str, float]:
    """Give the network the share with which the held-out stretches are forecast best, and keep the errors with and without it.

    One step's errors count as much as all the later ones, since they owe far less to luck.
    """
    world, is_judged = task.world, task.world.units().change_std > 0
    held = data.take(is_held & data.has_outcome if (is_held & data.has_outcome).any() else is_held).renumbered()
    first = world.window.is_filled(held.steps.obs).nonzero().flatten()
    first = first[losses.spaced(len(first), MAX_STARTS)]
    later = th.arange(world.errors_ahead.shape[1], device=first.device)[:, None]
    rows, goes_on = (first + later).clamp(max=len(held.ages) - 1), (later < held.ahead()[first])[..., None]

    def errors(share: float, n_steps: int = len(rows)) -> Tensor:
        world.dynamics.share.fill_(share)
        squares = errors_ahead(mean_step(task), world.window, held.steps, rows[:n_steps], world.is_exogenous)
        return (squares.where(goes_on[:n_steps], 0.0).sum(1) / goes_on[:n_steps].sum(1)).nan_to_num(0.0)

    def left(own: Tensor, linear: Tensor) -> float:
        return float((own.sum(0) / linear.sum(0))[is_judged].nanmean().nan_to_num(1.0))

    unexplained = left(errors(1.0, 1), errors(0.0, 1)) if world.dynamics.linear_part else 0.0
    world.dynamics.due_lean.fill_(min(unexplained / PLAINLY_EARNED, 1))
    if not is_thorough and unexplained < PLAINLY_EARNED:
        return {"network_share": float(world.dynamics.share.fill_(1.0))}
    tried = {share: errors(share) for share in (SHARES if world.dynamics.linear_part else [1.0])}
    linear = tried[min(tried)]
    at_once = {share: left(own[:1], linear[:1]) for share, own in tried.items()}
    scores = {share: (left(own, linear) * at_once[share]) ** 0.5 for share, own in tried.items()}
    # A few lucky or unlucky stretches cannot undo a loss on single steps, nor a plain gain.
    eligible = [share for share in tried if at_once[share] <= 1 and (share > 0 or unexplained >= PLAINLY_EARNED)]
    share = min(eligible, key=lambda share: scores[share] / SHARES[share])
    world.dynamics.share.fill_(share)
    world.errors_ahead.copy_(th.stack([tried[share], linear]).sqrt().cummax(1).values)
    if share == 0:
        # A regression is too simple to need data of its own to be judged on.
        steps = data.steps.take(data.has_outcome & world.window.is_filled(data.steps.obs))
        world.dynamics.before_fit(*world.units().scale_steps(steps))
    return {"network_share": share} | ({"error_vs_linear": left(tried[share], linear) ** 0.5} if is_thorough else {})


def report(task: Task) -> str:
    """For the user."""
    world, name = task.world, task.policy.layout.name
    own, linear = world.errors_ahead[:, -1].tolist()
    shown = [f"{name(i)} {own[i]:.3g} ({linear[i]:.3g})" for i in (~world.is_exogenous).nonzero().flatten().tolist()]
    return (
        f"Held-out errors up to {world.errors_ahead.shape[1]} steps ahead (and a linear fit's): {', '.join(shown)}. "
        f"The network's share is {float(world.dynamics.share):g}."
    )


@th.no_grad()
def step_responses(task: Task, steps: Transitions) -> Tensor:
    """(dim(a), steps, observations) what a lasting move of each action changes, on average over real states.

    It is for one unit of a Box's action. For a choice, it is for holding that alternative instead of the one that was taken.
    """
    actions, window, predict = task.policy.actions, task.world.window, mean_step(task)
    steps = steps.take(losses.spaced(len(steps.obs), N_STARTS))

    def course(action: Tensor) -> Tensor:
        states = [steps.obs]
        for _ in range(RESPONSE_LENGTH):
            states.append(window.shift(states[-1], action, predict(states[-1], action).clamp(*task.bounds)))
        return th.stack(states)[..., : window.obs_size].mean(1)

    responses = []
    for column, axis in enumerate(th.eye(actions.size, device=steps.obs.device)):
        if isinstance(actions, Levels):
            half = STEP_SIZE if actions.counts is None else max(STEP_SIZE, 1 / float(actions.counts[column]))
            above, below = (actions.nearest((steps.action + sign * half * axis).clamp(-1, 1)) for sign in (1, -1))
            moved = (actions.to_env(above) - actions.to_env(below))[:, column].mean()
            responses.append((course(above) - course(below)) / moved)
        else:
            responses.append(course(actions.nearest(steps.action + 2 * axis)) - course(steps.action))
    return th.stack(responses)


def timing(responses: Tensor) -> tuple[Tensor, Tensor]:
    """(dim(a), observations) the dead times of step responses, and the steps that they take to settle."""
    largest = responses.abs().amax(1, keepdim=True)
    is_settled = ~((responses - responses[:, -1:]).abs() > SETTLED * largest)
    has_begun = responses.abs() > BEGUN * largest
    return (has_begun.int().argmax(1) - 1).clamp(min=0), responses.shape[1] - is_settled.flip(1).cumprod(1).sum(1)
