"""One step of learning: train the model on a batch, imagine, and update an agent.

Its shapes never change. Nothing in it reads a value back, branches on data or picks a member in Python, so it compiles, and
is captured whole as a CUDA graph.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.offpolicy import losses, update
from sb3_ext.offpolicy.adam import AdamState, adam_step, gradients_of, limit_spikes
from sb3_ext.offpolicy.compiler import Run, eagerly
from sb3_ext.offpolicy.networks import MLPFunction
from sb3_ext.offpolicy.scaler import Standardization
from sb3_ext.offpolicy.update import Learner, Rollout, Setting, Structure
from sb3_ext.world import imagine
from sb3_ext.world.actions import Actions, within_reach
from sb3_ext.world.dynamics import Predictor
from sb3_ext.world.history import Window
from sb3_ext.world.imagine import Frame, Rules, Term
from sb3_ext.world.steps import Steps
from sb3_ext.world.training import Trainer, draw_batches, train_step


class Agent(NamedTuple):
    """The stochastic actor as pure functions of states in the environment's units.

    :param scales: They turn a state into the networks' features.
    """

    function: MLPFunction
    scales: list[Standardization]
    actions: Actions
    window: Window

    def features(self, state: Tensor) -> Tensor:
        for scale in self.scales:
            state = scale(state)
        return state

    def act(self, weights: list[Tensor], state: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.function(weights, self.features(self.actions.fed_back(state)))[0].chunk(2, dim=-1)
        action, log_prob = self.actions.sample(mean, log_std, noise)
        return within_reach(self.actions, self.window, action, state), log_prob

    def through(self, function: Callable[[Tensor, Tensor], Tensor], features: Tensor, action: Tensor) -> Tensor:
        return self.actions.through(function, features, action)


class Chains(NamedTuple):
    """Where the last updates' rollouts have ended, for the next ones to go on from.

    :param alive: The chance that each has not terminated.
    :param places: (n, 2) the real step that each has come to, by which its exogenous columns move, and how many follow that.
    """

    states: Tensor
    alive: Tensor
    places: Tensor

    @classmethod
    def empty(cls, n: int, size: int, device: th.device) -> "Chains":
        return Chains(
            th.zeros(n, size, device=device), th.zeros(n, device=device), th.zeros(n, 2, dtype=th.long, device=device)
        )


class State(NamedTuple):
    """What a step changes, and what shapes it.

    :param eta: The network of hallucinated control, if this agent has any.
    :param length: The imagined steps of a rollout. At 0 the agent learns from real steps alone.
    """

    structure: Structure
    learner: Learner
    average: list[Tensor]
    eta: AdamState | None
    chains: Chains
    trainer: Trainer
    length: int
    trains_model: bool
    with_actor: bool


class Inputs(NamedTuple):
    """What may have other values at each round of steps.

    :param deals: Which member takes each row, for each step.
    :param going_on: (batch,) the chance that each row goes on from an earlier rollout.
    :param starts: The user's start states, which ``start_share`` of the new rollouts take.
    :param paces: (2,) how far an update moves the average of the actor's weights, and the range of values.
    :param beta: How far η moves a step, in epistemic deviations.
    """

    frame: Frame
    agent: Agent
    setting: Setting
    rules: Rules
    terms: list[Term]
    deals: list[Any]
    is_exogenous: Tensor
    going_on: Tensor
    starts: Tensor
    start_share: Tensor
    has_noise: Tensor
    beta: Tensor
    paces: Tensor
    model_rates: Tensor


class Report(NamedTuple):
    """The losses of the critics, the actor, the entropy coefficient and the model; and the rollouts' last steps.

    :param is_late: Which of those are of rollouts that had gone on, and have not terminated.
    """

    losses: Tensor
    last_steps: list[Tensor]
    is_late: Tensor


def _begin(steps: Steps, chains: Chains, given: Inputs, length: int, uniform: Tensor) -> tuple[Any, ...]:
    """The rollouts' first states, whether they go on, their places, their exogenous columns, and a batch of real steps."""
    window, n, rows = given.frame.window, uniform.shape[1], steps.draw(uniform[0])
    is_given, goes_on = uniform[1] < given.start_share, uniform[2] < given.going_on * chains.alive[:n]
    fresh = th.where(is_given[:, None], given.starts[(uniform[0] * len(given.starts)).long()], steps.take(window, rows)[0].obs)
    places = th.where(goes_on[:, None], chains.places[:n], th.stack([rows, steps.ahead[rows] * ~is_given], dim=1))
    later = th.arange(length, device=rows.device)[:, None]
    following = steps.next_observations(window, th.minimum(places[:, 0] + later, steps.count - 1))
    outside = th.where((later < places[:, 1])[..., None] & given.is_exogenous, following, th.nan)
    real = Rollout.of(*steps.take(window, steps.draw(uniform[3]))[0])
    return th.where(goes_on[:, None], chains.states[:n], fresh), goes_on, places, outside, real


def _advance(
    frame: Frame,
    predictor: Predictor,
    agent: Agent,
    weights: list[Tensor],
    eta: tuple[list[Tensor], Tensor] | None,
    deal: Any,
    state: Tensor,
    *courses: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """:param courses: The noise of the actions, that of the step, and the exogenous columns after it."""
    action, log_prob = agent.act(weights, state, courses[0])
    # The best η lies at ±1. A sine gets there, and unlike a tanh it finds its way back.
    push = None if eta is None else eta[1] * agent.function(eta[0], agent.features(state.detach()))[0].sin()
    return imagine.step(frame, predictor, deal, state, action, courses[1], courses[2], push), action, log_prob


def _finish(state: State, given: Inputs, rollouts: list[Rollout], places: Tensor) -> None:
    """Move the average of the actor and the range of values, and queue the rollouts up to go on."""
    learner, setting, units, first = state.learner, given.setting, given.frame.units, rollouts[0]
    for average, weight in zip(state.average, learner.actor.weights, strict=False):
        average.lerp_(weight, given.paces[0])
    gains, has_endings = first.reward - update.ent_coef_of(learner, setting) * first.log_prob, units.endings[0].isfinite()
    pays = th.stack([th.where(has_endings, units.endings[1], th.inf), th.where(has_endings, units.endings[2], -th.inf)])
    assert learner.values is not None
    learner.values.lerp_(losses.value_range(gains, setting.gamma * first.survival, pays, units.reward_std), given.paces[1])
    moved = th.stack([places[:, 0] + state.length, places[:, 1] - state.length], dim=1)
    for queue, ends in zip(
        state.chains, (first.states[-1].nan_to_num(0.0, 0.0, 0.0), first.survival.prod(0), moved), strict=True
    ):
        queue.copy_(th.cat([queue[len(ends) :], ends]))


def _apply(state: State, given: Inputs, rollouts: list[Rollout], places: Tensor, noise: Tensor, for_actor: Any) -> Tensor:
    parts = state.structure, state.learner, given.setting, given.agent, rollouts, noise
    if state.structure.horizon > 0:
        found = update.apply_update(*parts, None if for_actor is None else lambda: for_actor)
    else:
        found = update.sac_update(*parts, state.with_actor)
    _finish(state, given, rollouts, places)
    return found


def _roll_out(run: Run, state: State, given: Inputs, predictor: Predictor, weights: list[Tensor], *courses: Tensor) -> Rollout:
    """:param weights: The actor's, and then η's.
    :param courses: The first states, and then those of ``_advance`` for each step.
    """
    n_weights, frame = len(state.learner.actor.weights), given.frame
    eta = None if state.eta is None else (weights[n_weights:], given.beta)
    states, actions, log_probs = [courses[0]], [], []
    for index, deal in enumerate(given.deals):
        now = states[-1] if 0 < index < state.structure.horizon else states[-1].detach()
        if not th.compiler.is_compiling():
            # Every state asks for a gradient, so that one compiled piece serves every step.
            now.requires_grad_(th.is_grad_enabled())
        parts = frame, predictor, given.agent, weights[:n_weights], eta, deal, now
        following, action, log_prob = run(_advance, *parts, *[course[index] for course in courses[1:]])
        states.append(following)
        actions.append(action)
        log_probs.append(log_prob)
    path, taken, log_prob = th.stack(states), th.stack(actions), th.stack(log_probs)
    flat = [part.flatten(0, 1) for part in (path[:-1], taken, path[1:])]
    reward, chance = imagine.judge(run, frame, state.trainer.outcomes, given.rules, flat)
    return Rollout(path, taken, log_prob, reward.view_as(log_prob), 1 - chance.view_as(log_prob))


def _with_terms(run: Run, given: Inputs, predictor: Predictor, rollouts: list[Rollout]) -> list[Rollout]:
    parts = [(each.states[:-1], each.action, each.states[1:]) for each in rollouts]
    steps = [th.cat([part[field] for part in parts]).flatten(0, 1) for field in range(3)]
    total = th.stack([term(run, given.frame, predictor, steps) for term in given.terms]).sum(0)
    added = total.view(-1, len(given.going_on)).split([len(each.reward) for each in rollouts])
    return [Rollout(*each[:3], each.reward + more, each.survival) for each, more in zip(rollouts, added, strict=True)]


def _learn(run: Run, state: State, given: Inputs, batches: Tensor, uniform: Tensor, normal: Tensor, shocks: Tensor) -> Report:
    trainer, weights, noise = state.trainer, state.learner.actor.weights, given.agent.actions.noise(normal)
    model_loss = (
        run(train_step, trainer, given.frame.units, given.model_rates, batches) if state.trains_model else 0 * given.beta
    )
    start, goes_on, places, outside, real = run(_begin, trainer.steps, state.chains, given, state.length, uniform)
    # An unknown part of the predicted noise is the model's error, and not the task's chance. Each row takes another share.
    shares = th.linspace(0, 1, len(start), device=start.device)[:, None]
    predictor, courses = trainer.predictor.trusted(), (start, noise[3:], given.has_noise * shares * shocks, outside)

    def imagined(leaves: list[Tensor]) -> list[Rollout]:
        rollouts = [_roll_out(run, state, given, predictor, leaves, *courses), real] if state.length > 0 else [real]
        return _with_terms(run, given, predictor, rollouts) if given.terms else rollouts

    def objective(leaves: list[Tensor]) -> tuple[Tensor, Any]:
        rollouts, parts = imagined(leaves), (state.structure, state.learner, given.setting, given.agent)
        loss, log_prob = run(update.actor_objective, *parts, leaves[: len(weights)], rollouts[0], noise[2])
        return loss, (log_prob, [list(each) for each in rollouts])

    leaves, for_actor = weights if state.eta is None else weights + state.eta.weights, None
    if state.structure.horizon > 0 and state.with_actor:
        gradients, loss, (log_prob, fields) = gradients_of(objective, leaves)
        rollouts, for_actor = [Rollout(*each) for each in fields], (gradients[: len(weights)], loss, log_prob)
        if state.eta is not None:
            adam_step(state.eta, limit_spikes(state.eta, gradients[len(weights) :]), given.setting.learning_rate)
    else:
        with th.no_grad():
            rollouts = imagined(leaves)
    found, first = run(_apply, state, given, rollouts, places, noise[:3], for_actor), rollouts[0]
    last_steps = [first.states[-2], first.action[-1], first.states[-1]]
    return Report(th.cat([found, model_loss[None]]), last_steps, goes_on & (first.survival.prod(0) > 0.5))


def learn_step(fixed: tuple[Run, bool, State], given: Inputs) -> Report:
    """:param fixed: What runs the step, whether in pieces (the user's functions run eagerly between), and the state."""
    (run, in_pieces, state), n, device = fixed, len(given.going_on), given.going_on.device
    shapes = (state.length + 3, n, given.frame.window.action_size), (state.length, n, given.frame.window.obs_size)
    draws = draw_batches(state.trainer), th.rand(4, n, device=device), *(th.randn(shape, device=device) for shape in shapes)
    return _learn(run, state, given, *draws) if in_pieces else run(_learn, eagerly, state, given, *draws)
