"""Rollouts inside the learned model that carry gradients back to the actor."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_ext.hmbsac.imagination import Imagination
from sb3_ext.hmbsac.model import losses
from sb3_ext.hmbsac.model.dynamics import Predictor
from sb3_ext.hmbsac.model.termination_model import Classifier
from sb3_ext.hmbsac.model.world_model import Units
from sb3_ext.hmbsac.user_functions import ask, require_finite, reward_with_gradient
from sb3_ext.offpolicy.losses import reach_chances, value_range
from sb3_ext.offpolicy.observations import AgentView
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.offpolicy.update import Structure, act
from sb3_ext.offpolicy.value_gradients import Rollout


class Optimism(NamedTuple):
    """What the first ``n_rows`` rows of a batch get: η's reach, and a bonus for novelty.

    :param model: The whole model, whose disagreement is the uncertainty.
    :param familiar: The deviation of each output up to which a step is not novel.
    :param bonus: The reward for one unit of novelty.
    """

    n_rows: int
    model: Predictor
    beta: Tensor
    familiar: Tensor
    bonus: Tensor


class Distrust(NamedTuple):
    """A cost for leaving the data, as in MOPO (Yu et al. 2020). The fields are those of ``Optimism``."""

    model: Predictor
    familiar: Tensor
    cost: Tensor


class World(NamedTuple):
    """All that an imagined step depends on, but for the actor and the member of the ensemble.

    :param mask: (batch, dim(a) + dim(η)) ones, with zeros for η in the rows that are not optimistic.
    :param classifier: None if termination is not learned.
    """

    structure: Structure
    view: AgentView
    mask: Tensor
    units: Units
    low: Tensor
    high: Tensor
    aleatoric_noise: bool
    classifier: Classifier | None
    optimism: Optimism | None
    distrust: Distrust | None = None


def imagine_step(
    world: World,
    model: Predictor,
    weights: list[Tensor],
    obs: Tensor,
    features: Tensor,
    action_noise: Tensor,
    state_noise: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Act in ``obs``, which the actor sees as ``features``, and move on by ``model``.

    :return: The next state, its features, (a, η), and (7, batch) terms: the log-densities of a and of η, the reward, what a
        termination would add to it, the chance of that, the novelty and the mean epistemic deviation.
    """
    units, optimism, action_dim = world.units, world.optimism, world.structure.action_dim
    action, log_prob = act(world.structure, weights, features, action_noise, world.mask)
    inputs = units.scale(obs, action[:, :action_dim])
    prediction = model(inputs)
    outcome = prediction.mean
    if world.aleatoric_noise:
        # Noise on the reward would average out, and only blur the gradient.
        outcome = outcome + units.temperature * prediction.aleatoric_std * F.pad(state_noise, (0, 1))
    novelty = deviation = th.zeros_like(obs[:, 0])
    if optimism is not None:
        # Uncertainty needs every member for every row, so only the optimistic rows get it, and without its gradient.
        epistemic = optimism.model(inputs[: optimism.n_rows].detach()).epistemic_std.detach()
        epistemic = F.pad(epistemic, (0, 0, 0, len(obs) - optimism.n_rows))
        # The best η for the reward is known: +1.
        outcome = outcome + optimism.beta * units.temperature * epistemic * F.pad(action[:, action_dim:], (0, 1), value=1.0)
        novelty, deviation = losses.novelty(epistemic, optimism.familiar), units.temperature * epistemic[:, :-1].mean(1)
    elif world.distrust is not None:
        # With its gradient, which holds the actor near the actions in the data.
        epistemic = world.distrust.model(inputs).epistemic_std
        novelty = losses.novelty(epistemic, world.distrust.familiar)
    outcome = units.target_mean + units.target_std * outcome
    next_obs = (obs + outcome[:, :-1]).clamp(world.low, world.high)
    chance = th.zeros_like(novelty)
    if world.classifier is not None:
        # Given the next state, the action's effect on the classifier is mostly chance, which the actor would exploit.
        chance = world.classifier(units.scale(next_obs, action[:, :action_dim].detach())).sigmoid()
    log_probs = log_prob[:, :action_dim].sum(1), log_prob[:, action_dim:].sum(1)
    terms = *log_probs, units.reward(outcome[:, -1]), units.ending_reward(next_obs.detach()), chance, novelty, deviation
    return next_obs, world.view.obs(next_obs), action, th.stack(terms)


class Course(NamedTuple):
    """A rollout, its (steps + 1, batch, size) states in the environment's units, and (steps, batch) uncertainties."""

    rollout: Rollout
    obs: Tensor
    novelty: Tensor
    deviation: Tensor


class Luck(NamedTuple):
    """All that is random in a rollout: (steps, batch, size) noise, and the model that takes each step."""

    action_noise: Tensor
    state_noise: Tensor
    members: list[int]


def _trainable(actor: nn.Module) -> list[Tensor]:
    """Its weights, in the form that the compiled step was built for."""
    return [weight.detach().requires_grad_() for weight in actor.parameters()]


class Simulator:
    """Chains imagined steps for batches of one size, and applies the user's knowledge of the task to them.

    :param run: Calls a function with its arguments, eagerly or compiled.
    """

    def __init__(
        self,
        parts: Imagination,
        structure: Structure,
        batch_size: int,
        optimism: Optimism | None,
        run: Callable[..., Any],
        distrust: Distrust | None = None,
    ) -> None:
        self.policy, self.reward_fn, self.termination_fn, self.run = parts.policy, parts.reward_fn, parts.termination_fn, run
        policy, model, device = parts.policy, parts.world, parts.policy.device
        self.z_scores = parts.z_scores
        whole, members = model.dynamics.predictors()
        # Each step moves all rows by one of these, drawn at random.
        self.models = members if parts.random_member else [whole]
        optimistic = (th.arange(batch_size, device=device) < (0 if optimism is None else optimism.n_rows)).float()[:, None]
        flags = optimistic[:, : policy.n_modes - 1]
        self.modes = th.cat([1 - optimistic, flags], dim=1)
        mask = F.pad(optimistic.expand(-1, policy.eta_dim), (policy.action_dim, 0), value=1.0)
        view = policy.view(parts.normalize)._replace(flags=flags)
        is_learned = parts.termination_fn is None or model.termination.has_seen_any()
        classifier = model.termination.frozen() if is_learned else None
        self.world = World(
            structure,
            view,
            mask,
            model.units(),
            *policy.layout.bounds(device),
            parts.aleatoric_noise,
            classifier,
            optimism,
            distrust,
        )

    def _draw_luck(self, starts: Tensor, length: int) -> Luck:
        device = starts.device
        action_noise, state_noise = (th.randn(length, *like.shape, device=device) for like in (self.world.mask, starts))
        if self.z_scores is not None:
            rows = th.randint(len(self.z_scores), (length, len(starts)), device=device)
            state_noise = losses.resample_errors(self.z_scores, rows, state_noise[..., 0])
        return Luck(action_noise, state_noise, th.randint(len(self.models), (length,)).tolist())

    def roll_out(
        self, weights: list[Tensor], starts: Tensor, length: int, n_differentiable: int, luck: Luck | None = None
    ) -> Course:
        """Follow the actor with these weights. Rows go on after they terminate, so that every step has the same shape."""
        world, (action_noise, state_noise, members) = self.world, luck or self._draw_luck(starts, length)
        obs, features = [starts], [world.view.obs(starts)]
        actions: list[Tensor] = []
        terms: list[Tensor] = []
        for step, member in enumerate(members):
            state = obs[-1], features[-1]
            if step == 0 or step >= n_differentiable:
                # They ask for a gradient all the same, so that one compiled function serves every step.
                state = state[0].detach().requires_grad_(), state[1].detach().requires_grad_()
            results = self.run(
                imagine_step, world, self.models[member], weights, *state, action_noise[step], state_noise[step]
            )
            for history, result in zip((obs, features, actions, terms), results, strict=True):
                history.append(result if step < n_differentiable else result.detach())

        states, action = th.stack(obs), th.stack(actions)
        log_prob, eta_log_prob, reward, ending_reward, chance, novelty, deviation = th.stack(terms, dim=1)
        steps = [part.flatten(0, 1) for part in (states[:-1], action[..., : self.policy.action_dim], states[1:])]
        if self.termination_fn is not None:
            given = ask(self.termination_fn, "termination_fn", self.policy, *(part.detach() for part in steps)).view_as(chance)
            # The user's answer, with the classifier's gradient if there is one.
            chance = given if world.classifier is None else given + (chance - chance.detach())
        reward = reward.addcmul(chance, ending_reward.detach())
        if self.reward_fn is not None:
            reward = reward_with_gradient(self.reward_fn, self.policy, steps, reward.flatten()).view_as(reward)
        if world.optimism is not None:
            reward = reward.addcmul(world.optimism.bonus, novelty.detach())
        elif world.distrust is not None:
            reward = reward - world.distrust.cost * novelty
        return Course(
            Rollout(th.stack(features), action, log_prob, eta_log_prob, reward, 1 - chance), states, novelty, deviation
        )

    def for_update(
        self, weights: list[Tensor], starts: Tensor, length: int, n_differentiable: int, luck: Luck | None = None
    ) -> Rollout:
        rollout = self.roll_out(weights, starts, length, n_differentiable, luck).rollout
        # A reward_fn need not be defined in the states beyond a termination.
        return rollout if self.reward_fn is None else rollout._replace(reward=rollout.reward.nan_to_num(0.0, 0.0, 0.0))

    def _plain_returns(self, actor: nn.Module, flags: Tensor, starts: Tensor, luck: Luck, gamma: float) -> Tensor:
        """Discounted returns with no help from η and no bonus. ``flags`` selects each row's mode."""
        plain, optimism = copy.copy(self), self.world.optimism
        if optimism is not None:
            optimism = optimism._replace(beta=th.zeros_like(optimism.beta), bonus=th.zeros_like(optimism.bonus))
        plain.world = self.world._replace(view=self.world.view._replace(flags=flags), optimism=optimism)
        rollout = plain.for_update(_trainable(actor), starts, len(luck.members), 0, luck)
        return (reach_chances(gamma * rollout.survival) * rollout.reward).sum(0).detach()

    def compare_actors(self, starts: Tensor, length: int, gamma: float) -> Tensor:
        """How much more the average actor earns than the chosen one from each start, with no action noise and equal luck."""
        luck, neutral = self._draw_luck(starts, length), th.zeros_like(self.world.view.flags)
        luck.action_noise.zero_()
        actors = self.policy.average_actor, self.policy.chosen_actor
        new, old = (self._plain_returns(actor, neutral, starts, luck, gamma) for actor in actors)
        return new - old

    def compare_modes(self, starts: Tensor, length: int, gamma: float) -> Tensor:
        """How much more the optimistic mode's actions earn than the neutral one's, with no help from η and no bonus.

        :param starts: A batch of states, of which the first half is used.
        :return: One difference of discounted returns for each state of that half.
        """
        rows, half = th.arange(len(starts), device=starts.device), len(starts) // 2
        flags, luck = (rows >= half).float()[:, None], self._draw_luck(starts, length)
        returns = self._plain_returns(self.policy.actor, flags, starts[rows % half], luck, gamma)
        return returns[half : 2 * half] - returns[:half]

    def survey(self, starts: Tensor, n_visited: int, length: int, gamma: float) -> tuple[Transitions, dict[str, float]]:
        """Long rollouts without gradients. The critics' scale is moved toward the rewards that they meet.

        :param n_visited: How many of ``starts``, from the first on, are real states.
        :return: Their steps up to each termination, with those that pay a rare large reward repeated, and figures to log.
        """
        policy, batch_size = self.policy, len(self.modes)
        weights = _trainable(policy.actor)
        # Shuffled, so that each mode gets every kind of start, and repeated to fill the last batch.
        order = th.randperm(math.ceil(len(starts) / batch_size) * batch_size, device=starts.device) % len(starts)
        late = (2 * th.arange(1, length + 1, device=starts.device) > length)[:, None].expand(-1, batch_size)
        parts = []
        for rows in order.split(batch_size):
            rollout, obs, novelty, deviation = self.roll_out(weights, starts[rows], length, 0)
            terminated = (rollout.survival < 0.5).float()
            alive, modes = reach_chances(1 - terminated) > 0, self.modes.argmax(1).expand(length, -1)
            fields = (
                obs[:-1],
                rollout.action,
                rollout.reward,
                obs[1:],
                terminated,
                modes,
                novelty,
                deviation,
                rows.expand(length, -1),
                late,
            )
            parts.append([field.detach()[alive] for field in fields])
        *steps, modes, novelty, deviation, origins, late = (th.cat(part) for part in zip(*parts, strict=True))
        imagined = Transitions(*steps)
        require_finite(imagined)
        own_reward = imagined.reward if self.world.optimism is None else imagined.reward - self.world.optimism.bonus * novelty
        kept = th.cat([th.arange(len(modes), device=modes.device), losses.prize_rows(own_reward)])
        for mode in range(policy.n_modes):
            # A batch of one row has no optimistic one.
            rows = modes == min(mode, int(modes.max()))
            policy.track_values(
                mode,
                *value_range(imagined.reward[rows], imagined.terminated[rows], late[rows], gamma, self.world.view.reward_std),
            )
        figures = {"mean_length": len(modes) / len(order)}
        if self.world.optimism is not None:
            eta = imagined.action[:, policy.action_dim :].abs()
            uncertain = {"novelty": novelty, "epistemic_std": deviation, "abs_eta": eta}
            # Given start states may be far from the data, through no merit of the actor.
            rows = (modes == 1) & (origins < n_visited)
            rows = rows if rows.any() else modes == 1
            figures |= {name: float(values[rows].mean()) for name, values in uncertain.items()}
        elif self.world.distrust is not None:
            figures["novelty"] = float(novelty.mean())
        return imagined.take(kept), figures
