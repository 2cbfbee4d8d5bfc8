"""One step of training the world model, as a function of tensors alone."""

from typing import NamedTuple

import torch as th
from torch import Tensor
from torch.nn import functional as F

from sb3_ext.offpolicy.adam import AdamState, adam_state, adam_step, gradients_of
from sb3_ext.world.dynamics import Predictor
from sb3_ext.world.ensemble import Ensemble
from sb3_ext.world.history import Window
from sb3_ext.world.losses import nearness
from sb3_ext.world.model import ENDING_PERIOD, INPUT_LIMIT, Outcomes, Units, WorldModel
from sb3_ext.world.steps import Steps

# One row in so many of each batch is among the newest steps, which show where the agent is now.
RECENT_PERIOD = 8


class Trainer(NamedTuple):
    """All that lasts from one step to the next.

    :param leaves: What the gradient of the dynamics' loss is taken toward.
    :param shape: The members, and the rows of each one's batch.
    """

    window: Window
    steps: Steps
    predictor: Predictor
    outcomes: Outcomes
    of_dynamics: AdamState
    of_outcomes: AdamState
    leaves: list[Tensor]
    shape: tuple[int, int]
    is_traceable: bool


def make_optimizer(world: WorldModel) -> th.optim.Optimizer:
    """With one group for the dynamics, and one for the reward and the endings."""
    outcomes = [*world.reward_network.parameters(), *world.ending_network.parameters()]
    return th.optim.Adam([{"params": world.dynamics.trainable()}, {"params": outcomes}])


def make_trainer(world: WorldModel, optimizer: th.optim.Optimizer, steps: Steps, batch_size: int, bfloat16: bool) -> Trainer:
    dynamics, outcomes = world.dynamics, world.outcomes(bfloat16)
    predictor, (of_dynamics, of_outcomes) = dynamics.predictor(bfloat16), (adam_state(optimizer, group) for group in (0, 1))
    # The compiler must see that what Adam writes is what the rollouts then read, so they share the very same views.
    of_dynamics = of_dynamics._replace(weights=getattr(predictor, "weights", of_dynamics.weights))
    of_outcomes = of_outcomes._replace(weights=outcomes.of_reward + outcomes.of_endings)
    leaves: list[Tensor] = of_dynamics.weights if dynamics.is_traceable else list(dynamics.trainable())
    shape = dynamics.n_members, batch_size
    return Trainer(world.window, steps, predictor, outcomes, of_dynamics, of_outcomes, leaves, shape, dynamics.is_traceable)


def learning_rates(world: WorldModel, given: float | None) -> list[float]:
    """Of the dynamics and of the outcomes. Those are networks, whatever the dynamics are."""
    rate = world.dynamics.default_learning_rate if given is None else given
    return [rate, rate * Ensemble.default_learning_rate / world.dynamics.default_learning_rate]


def _step_dynamics(trainer: Trainer, units: Units, rows: Tensor, rate: Tensor) -> Tensor:
    batch, teaches = trainer.steps.take(trainer.window, rows.flatten())
    inputs, targets = units.scale_steps(batch)
    parts = [part.unflatten(0, trainer.shape) for part in (inputs, targets, teaches[:, :1] * (units.change_std > 0))]

    def loss(weights: list[Tensor]) -> tuple[Tensor, Tensor]:
        return trainer.predictor.loss(weights, parts[0], parts[1], parts[2], trainer.steps.count), rate

    gradients, value, _ = gradients_of(loss, trainer.leaves)
    adam_step(trainer.of_dynamics, gradients, rate)
    return value


def _share_of(uniform: Tensor, period: int, which: int) -> Tensor:
    """One of ``period`` equal shares of these numbers. It goes by their last digits, which hardly decide what they draw."""
    return (uniform * 2**20).long() % period == which


def _draw(steps: Steps, uniform: Tensor) -> Tensor:
    return th.where(_share_of(uniform, RECENT_PERIOD, 1), steps.draw(uniform, steps.recent), steps.draw(uniform))


def step_outcomes(trainer: Trainer, units: Units, uniform: Tensor, rate: Tensor) -> None:
    """Of the networks of the reward and the endings alone, on a batch that (batch,) numbers in [0, 1) draw."""
    steps, is_ending = trainer.steps, _share_of(uniform, ENDING_PERIOD, 0) & units.endings[0].isfinite()
    batch, teaches = steps.take(trainer.window, th.where(is_ending, steps.draw(uniform, steps.endings), _draw(steps, uniform)))
    reward = ((batch.reward - units.reward_mean) / units.reward_std).clamp(-INPUT_LIMIT, INPUT_LIMIT)
    share = ((batch.reward - units.endings[1]) / (units.endings[2] - units.endings[1])).nan_to_num(0.5).clamp(0, 1)

    def loss(weights: list[Tensor]) -> tuple[Tensor, Tensor]:
        n = len(trainer.outcomes.of_reward)
        outcomes = Outcomes(trainer.outcomes.function, weights[:n], weights[n:])
        guess = outcomes.reward(units, batch.obs, batch.action, batch.next_obs)
        (logit, pay), goes_on = outcomes.ending(units, batch.next_obs), batch.terminated == 0
        of_reward = nearness(guess.detach(), goes_on) * (reward - guess).square()
        of_pay = th.where(goes_on, of_reward, F.softplus(pay) - share * pay)
        return (teaches[:, 1] * of_pay + F.softplus(logit) - batch.terminated * logit).mean(), rate

    adam_step(trainer.of_outcomes, gradients_of(loss, trainer.of_outcomes.weights)[0], rate)


def train_step(trainer: Trainer, units: Units, rates: Tensor, uniform: Tensor) -> Tensor:
    """One step of Adam for every network, at (2,) ``learning_rates``, on the batches that ``draw_batches`` has drawn.

    It returns the loss of the dynamics.
    """
    step_outcomes(trainer, units, uniform[-1], rates[1])
    return _step_dynamics(trainer, units, _draw(trainer.steps, uniform[:-1]), rates[0])


def draw_batches(trainer: Trainer) -> Tensor:
    return th.rand(trainer.shape[0] + 1, trainer.shape[1], device=trainer.steps.count.device)
