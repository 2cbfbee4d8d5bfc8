"""The one rollout inside the learned model. Training, forecasts, the shield and the views all go through it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.hmbsac.actions import Actions
from sb3_ext.hmbsac.history import Window
from sb3_ext.hmbsac.limits import Penalty
from sb3_ext.hmbsac.model.dynamics import Predictor
from sb3_ext.hmbsac.model.residuals import LARGEST_ERROR, Residuals
from sb3_ext.hmbsac.model.world_model import Units, WorldModel
from sb3_ext.hmbsac.policies import Agent, Decision
from sb3_ext.hmbsac.terms import Term
from sb3_ext.hmbsac.user_functions import UserFunction
from sb3_ext.offpolicy.compiler import eagerly
from sb3_ext.offpolicy.transitions import Transitions

# From (batch, size) states and their noise. It is called once for each step, in order.
Actor = Agent | Callable[[Tensor, Tensor], Decision]


class Plant(NamedTuple):
    """What an imagined step needs besides the networks.

    :param low: The bounds of an observation, with ``high``.
    :param usual_noise: If the predicted noise varies with the state, the size of it that residuals are scaled to.
    """

    window: Window
    actions: Actions
    units: Units
    low: Tensor
    high: Tensor
    usual_noise: Tensor | None


class Noise(NamedTuple):
    """All that is random in a rollout, as (steps, batch, ...) tensors. The last two are for forecasts alone.

    :param models: The member of the ensemble that takes each step.
    :param obs: Added to each next observation.
    :param jumps: Replace the next observations, where they are finite.
    :param reward: A ``code_error`` for each reward.
    :param ending: Uniform numbers that turn the chance of terminating into 0 or 1.
    """

    models: Sequence[Predictor]
    action: Tensor
    obs: Tensor
    jumps: Tensor | None = None
    reward: Tensor | None = None
    ending: Tensor | None = None


class Trajectory(NamedTuple):
    """``states`` is (steps + 1, batch, size), ``action`` (steps, batch, dim(a) + dim(η)), and the rest (steps, batch).

    :param log_prob: Of the real action, and ``eta_log_prob`` of η.
    :param survival: The chance that a step does not terminate. Rows go on after they do, so that shapes stay fixed.
    :param deviation: The mean epistemic deviation, where a term has measured it.
    """

    states: Tensor
    action: Tensor
    log_prob: Tensor
    eta_log_prob: Tensor
    reward: Tensor
    survival: Tensor
    novelty: Tensor
    deviation: Tensor

    @classmethod
    def of(cls, real: Transitions, n_outputs: int) -> "Trajectory":
        """Real steps, as a rollout of one. What really happened is what η = 0 predicts."""
        action = th.nn.functional.pad(real.action, (0, n_outputs - real.action.shape[1]))[None]
        states, reward, zeros = th.stack([real.obs, real.next_obs]), real.reward[None], th.zeros_like
        return cls(
            states, action, zeros(reward), zeros(reward), reward, 1 - real.terminated[None], zeros(reward), zeros(reward)
        )

    def steps(self, action_size: int) -> list[Tensor]:
        """The states, the real actions and the next states, each with all steps in one batch."""
        return [part.flatten(0, 1) for part in (self.states[:-1], self.action[..., :action_size], self.states[1:])]

    def detach(self) -> "Trajectory":
        return Trajectory(*(field.detach() for field in self))


def advance(
    plant: Plant,
    model: Predictor,
    term: Term | None,
    actor: Actor,
    state: Tensor,
    action_noise: Tensor,
    obs_noise: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """One step, as a pure function.

    :return: The next state, (a, η), and (5, batch) the two log-densities, the reward, the novelty and the deviation.
    """
    window, units = plant.window, plant.units
    action, log_prob, eta_log_prob = actor(state, action_noise)
    real_action = action[:, : window.action_size]

    def inputs(rows: Tensor, actions: Tensor) -> Tensor:
        return units.scale(rows, actions) * units.causes

    outputs = plant.actions.through(lambda *step: model.mean(inputs(*step)), state, real_action)
    if plant.usual_noise is not None:
        noise_std = model(inputs(state, real_action)).aleatoric_std
        factor = th.where(units.target_std > 0, noise_std / plant.usual_noise, 1.0)[:, :-1]
        # The gradient toward the noise stays that toward the next observation.
        obs_noise = obs_noise + (factor - 1) * obs_noise.detach()
    novelty = deviation = th.zeros_like(log_prob)
    if term is not None:
        outputs, deviations, novelty = term.apply(inputs(state, real_action), outputs, action[:, window.action_size :])
        deviation = deviations[:, :-1].mean(1)
    change = th.addcmul(units.target_mean, units.target_std, outputs)[:, :-1]
    next_obs = (state[:, : window.obs_size] + change + obs_noise).clamp(plant.low, plant.high)
    figures = th.stack([log_prob, eta_log_prob, units.reward(outputs), novelty, deviation])
    return window.shift(state, real_action, next_obs), action, figures


class Simulator(NamedTuple):
    """The learned model with the user's knowledge of the task.

    :param run: Calls a function with its arguments, eagerly or compiled.
    """

    world: WorldModel
    plant: Plant
    reward_fn: UserFunction | None
    termination_fn: UserFunction | None
    run: Callable[..., Any] = eagerly


def make_plant(world: WorldModel, actions: Actions, bounds: tuple[Tensor, Tensor]) -> Plant:
    return Plant(world.window, actions, world.units(), *bounds, world.usual_noise if world.noise_varies else None)


def training_residuals(world: WorldModel) -> Residuals:
    limit = LARGEST_ERROR * world.usual_noise * world.units().target_std
    limit = th.where(limit > 0, limit, th.inf)
    return Residuals(world.errors.clamp(-limit, limit), world.jumps)


def draw_noise(agent: Agent, models: list[Predictor], residuals: Residuals | None, length: int, with_jumps: bool) -> Noise:
    """For a batch of training rollouts. Each step moves all rows by one of ``models``, drawn at random.

    :param with_jumps: Whether setpoints move as the real ones did, or stay as they are.
    """
    (batch_size, n_flags), n, device = agent.flags.shape, agent.window.obs_size, agent.flags.device
    action = agent.noise(th.randn(length, batch_size, agent.actions.size + n_flags * n, device=device))
    members = [models[index] for index in th.randint(len(models), (length,)).tolist()]
    if residuals is None:
        return Noise(members, action, th.zeros(length, batch_size, n, device=device))
    errors, jumps = residuals.stretches(th.randint(len(residuals.errors), (batch_size,), device=device), length)
    return Noise(members, action, errors[..., :n].contiguous(), jumps if with_jumps else None)


def unroll(
    simulator: Simulator, actor: Actor, starts: Tensor, noise: Noise, term: Term | None = None, carry: Sequence[float] = ()
) -> Trajectory:
    """The steps alone: with the learned reward, and as if nothing terminated.

    :param carry: The share of the gradient that passes back into each step's state, from the second on. 0 where it ends.
    """
    states = [starts]
    actions: list[Tensor] = []
    figures: list[Tensor] = []
    for step, (model, *step_noise) in enumerate(zip(noise.models, noise.action, noise.obs, strict=True)):
        share, state = carry[step - 1] if 0 < step <= len(carry) else 0, states[-1]
        if share == 0:
            # It asks for a gradient all the same, so that one compiled function serves every step.
            state = state.detach().requires_grad_(th.is_grad_enabled())
        elif share < 1:
            state = state.detach().lerp(state, share)
        state, *others = simulator.run(advance, simulator.plant, model, term, actor, state, *step_noise)
        if noise.jumps is not None:
            state = simulator.plant.window.correct(state, noise.jumps[step])
        for record, result in zip((states, actions, figures), (state, *others), strict=True):
            record.append(result if step <= len(carry) else result.detach())
    log_prob, eta_log_prob, reward, novelty, deviation = th.stack(figures, dim=1)
    # Through the reward, so that it has a gradient before the first termination as after it, and nothing compiles anew.
    survival = 1 + (reward - reward.detach()) * 0
    return Trajectory(th.stack(states), th.stack(actions), log_prob, eta_log_prob, reward, survival, novelty, deviation)


def imagine(
    simulator: Simulator,
    actor: Actor,
    starts: Tensor,
    noise: Noise,
    term: Term | None = None,
    penalty: Penalty | None = None,
    carry: Sequence[float] = (),
) -> Trajectory:
    """``unroll``, and then all steps at once get their endings and their whole rewards."""
    trajectory = unroll(simulator, actor, starts, noise, term, carry)
    world, units, shape = simulator.world, simulator.plant.units, trajectory.reward.shape
    state, action, next_state = steps = trajectory.steps(world.window.action_size)
    reward, chance, pay = trajectory.reward.flatten(), 1 - trajectory.survival.flatten(), None
    if world.hides_inputs():
        reward = units.reward(
            simulator.plant.actions.through(lambda *step: noise.models[0].mean(units.scale(*step)), state, action)
        )
    if noise.reward is not None:
        reward = units.code.disturb(reward, noise.reward.flatten())
    if world.endings.has_seen_any():
        # Given the next state, the action's effect on the classifier is mostly chance, which the actor would exploit.
        chance, pay = world.endings(units.scale(next_state, action.detach()))
    if simulator.termination_fn is not None:
        # The user's answer, with the classifier's gradient. An actor whose rollouts all end early would get no other.
        chance = simulator.termination_fn(*(part.detach() for part in steps)) + (chance - chance.detach())
    elif noise.ending is not None:
        chance = (noise.ending.flatten() < chance).float()
    if pay is not None:
        reward = reward.addcmul(chance, pay)
    if simulator.reward_fn is not None:
        # It need not be defined in the states beyond a termination.
        reward = simulator.reward_fn.with_gradient(steps, reward).nan_to_num(0.0, 0.0, 0.0)
    if penalty is not None:
        reward = reward - penalty(*steps)
    reward = reward.view(shape) if term is None else reward.view(shape) + term.reward(trajectory.novelty)
    return trajectory._replace(reward=reward, survival=1 - chance.view(shape))
