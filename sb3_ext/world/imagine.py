"""One step inside the learned model, and what it pays. Training, forecasts, the shield and the views all go through these."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch as th
from torch import Tensor

from sb3_ext.offpolicy.compiler import Run
from sb3_ext.world.actions import Actions, straight_through
from sb3_ext.world.dynamics import Predictor
from sb3_ext.world.history import Window
from sb3_ext.world.model import Outcomes, Units
from sb3_ext.world.user_functions import UserFunction

# From the step's number and (batch, size) states to the (batch, dim(a)) vectors of the actions.
Plan = Callable[[int, Tensor], Tensor]


class Frame(NamedTuple):
    """What an imagined step needs besides the networks.

    :param low: The bounds of an observation, with ``high``.
    """

    window: Window
    actions: Actions
    units: Units
    low: Tensor
    high: Tensor


def step(
    frame: Frame,
    predictor: Predictor,
    deal: Any,
    state: Tensor,
    action: Tensor,
    noise: Tensor | None = None,
    outside: Tensor | None = None,
    push: Tensor | None = None,
) -> Tensor:
    """The (batch, size) next states. The last three arguments are (batch, observations).

    :param deal: From ``Dynamics.deal``. With None, the whole model takes the step.
    :param noise: In deviations of the predicted noise.
    :param outside: Next observations that are known, with NaN for the others.
    :param push: Moves the step by so many epistemic deviations.
    """
    units, n = frame.units, frame.window.obs_size

    def predict(rows: Tensor, actions: Tensor) -> Tensor:
        mean, noise_std = predictor.sample(units.scale(rows, actions) * units.causes, deal)
        return mean if noise is None else th.addcmul(mean, noise_std, noise.repeat(len(rows) // len(noise), 1))

    change = frame.actions.through(predict, state, action)
    if push is not None:
        change = change + push * predictor(units.scale(state, action).detach() * units.causes).epistemic_std.detach()
    next_obs = (state[:, :n] + th.addcmul(units.change_mean, units.change_std, change)).clamp(frame.low, frame.high)
    return frame.window.shift(state, action, next_obs if outside is None else th.where(outside != outside, next_obs, outside))


def unroll(
    frame: Frame,
    predictor: Predictor,
    deal: Any,
    state: Tensor,
    plan: Plan,
    n_steps: int,
    carry: float = 1.0,
    **courses: Tensor,
) -> tuple[Tensor, Tensor]:
    """(steps + 1, batch, size) states and (steps, batch, dim(a)) actions. Each row keeps its draw from the model.

    :param carry: The share of the gradient that passes back through each state.
    :param courses: ``noise``, ``outside`` or ``push`` for each step.
    """
    states, actions = [state], []
    for index in range(n_steps):
        state = states[-1] if carry == 1 else states[-1].detach().lerp(states[-1], carry)
        actions.append(plan(index, state.detach()))
        states.append(
            step(frame, predictor, deal, state, actions[-1], **{name: part[index] for name, part in courses.items()})
        )
    return th.stack(states), th.stack(actions)


def _learned_outcomes(frame: Frame, outcomes: Outcomes, state: Tensor, action: Tensor, next_state: Tensor) -> list[Tensor]:
    units, size = frame.units, state.shape[1]

    def reward(both: Tensor, actions: Tensor) -> Tensor:
        return outcomes.reward(units, both[:, :size], actions, both[:, size:])[:, None]

    scaled, (logit, pay) = (
        frame.actions.through(reward, th.cat([state, next_state], 1), action),
        outcomes.ending(units, next_state),
    )
    # Smaller chances would have gradients in denormal numbers, which CPUs handle very slowly.
    chance = (logit + units.endings[0]).clamp(-30, 30).sigmoid()
    return [
        units.reward_mean + units.reward_std * scaled[:, 0],
        chance,
        units.endings[1].lerp(units.endings[2], pay.detach().sigmoid()),
    ]


class Rules(NamedTuple):
    """What the user knows of the task, in place of what is learned."""

    reward_fn: UserFunction | None
    termination_fn: UserFunction | None


def judge(
    run: Run, frame: Frame, outcomes: Outcomes, rules: Rules, steps: list[Tensor], uniform: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The (batch,) rewards of (states, actions, next states), and their chances of terminating.

    :param uniform: Numbers in [0, 1) that turn each chance into 0 or 1.
    """
    reward, chance, pay = run(_learned_outcomes, frame, outcomes, *steps)
    if rules.termination_fn is not None:
        # With the classifier's gradient. An actor whose rollouts all end early would get no other.
        chance = straight_through(rules.termination_fn(frame.actions, *steps), chance)
    elif uniform is not None:
        chance = (uniform < chance).float()
    # Until an ending has been seen, one pays as any step does.
    reward = reward.lerp(pay, chance * frame.units.endings[0].isfinite())
    if rules.reward_fn is not None:
        # It need not be defined in the states beyond a termination.
        reward = rules.reward_fn.with_gradient(frame.actions, steps, reward).nan_to_num(0.0, 0.0, 0.0)
    return reward, chance


class Term(Protocol):
    """Something that is added to the reward of every step that an agent learns from, real or imagined."""

    def __call__(self, run: Run, frame: Frame, predictor: Predictor, steps: list[Tensor]) -> Tensor:
        """(batch,) for (states, actions, next states)."""
