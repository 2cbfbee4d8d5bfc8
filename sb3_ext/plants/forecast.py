"""Asks the learned model what would happen: under given actions, or under any policy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from torch import Tensor

from sb3_ext.offpolicy.compiler import eagerly
from sb3_ext.offpolicy.losses import reach_chances
from sb3_ext.plants.drift import ENOUGH_DATA
from sb3_ext.plants.part import Part
from sb3_ext.plants.task import Task
from sb3_ext.world import losses
from sb3_ext.world.imagine import Plan, judge, unroll
from sb3_ext.world.model import WorldModel
from sb3_ext.world.steps import Steps

# How often η is improved for each bound, and the share of the gradient that passes each step back. The actions are held
# fixed for that gradient, so it has to fade as a controller's corrections would make an error fade.
N_ETA_ROUNDS, GRADIENT_CARRY = 2, 0.8
# The parts that the record of real errors is cut into at the least, to judge how much an estimate owes to its luck.
LEAST_GROUPS = 5
# The particles that are run at once. The held-out stretches that calibrate them, their length, and the particles of each.
CHUNK, N_STRETCHES, STRETCH, CALIBRATION_PARTICLES = 256, 48, 25, 40
# The noise is widened until this band holds as much of the held-out data, by this factor at most.
BAND, MAX_WIDENING = 0.95, 20.0
# An answer is in doubt with fewer steps than this for each input of the model (a linear one needs a fifth), with less of an
# action's variance that is its own, or with more of the imagined steps outside the data. Either of the first two widens it by
# this factor at the least.
STEPS_PER_INPUT, LEAST_FREEDOM, MOST_NOVEL, DOUBT_WIDENING = 50, 0.01, 0.1, 2.0


@dataclass
class Simulation:
    """Possible futures, as (particles, steps, ...) arrays in the environment's units. It unpacks into the first three.

    :param observations: What is seen after each action. After a termination, it stays as it was.
    :param rewards: 0 after a termination.
    :param alive: False from the step that terminates the episode on.
    :param doubts: Why the data may not support this answer.
    :param violation_chances: For each limit, the share of the particles that break it.
    """

    observations: Any
    rewards: np.ndarray
    alive: np.ndarray
    doubts: tuple[str, ...]
    violation_chances: dict[str, float]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.observations, self.rewards, self.alive))


@dataclass
class ReturnEstimate:
    """A policy's mean return in the model, and with its uncertainty set against it and for it. It unpacks into those."""

    low: float
    mean: float
    high: float
    doubts: tuple[str, ...]
    violation_chances: dict[str, float]

    def __iter__(self) -> Iterator[float]:
        return iter((self.low, self.mean, self.high))


def band_widening(particles: Tensor, actual: Tensor) -> Tensor:
    """(size,) factors by which the ``BAND`` of (..., particles, size) would hold that share of the known (..., size)."""
    levels = particles.new_tensor([(1 - BAND) / 2, 0.5, (1 + BAND) / 2])
    low, middle, high = particles.quantile(levels, dim=-2)
    needed = (actual - middle) / th.where(actual > middle, high - middle, low - middle)
    needed = th.where(actual == middle, 0.0, needed.abs().clamp(max=MAX_WIDENING))
    return needed.flatten(0, -2).nanquantile(BAND, dim=0).nan_to_num(1.0)


def standard_error(values: Tensor, groups: Tensor) -> float:
    """Of the mean of (n,) values, where those with the same number in ``groups`` may owe much to the same luck."""
    deviations = values - values.mean()
    sums = deviations.new_zeros(int(groups.max()) + 1).index_add(0, groups, deviations)
    return float(th.maximum(sums.norm(), deviations.norm())) / len(values)


def _flat(states: Tensor, actions: Tensor) -> list[Tensor]:
    """The states, the actions and the next states, each with all steps in one batch."""
    return [part.flatten(0, 1) for part in (states[:-1], actions, states[1:])]


class Record(Part):
    """What the model leaves unexplained on a stretch of real steps. It is the noise of every forecast.

    A Gaussian would miss what real errors have: heavy tails, columns that err together, and sensor noise, which does not add
    up from step to step.
    """

    def __init__(self) -> None:
        # (steps, observations) errors in deviations of the predicted noise. For an exogenous column, its change or, if it is
        # held, its new value where it jumped and NaN elsewhere.
        self.errors = np.zeros((0, 0), np.float32)
        # The factors on the noise with which the bands hold, and the fit at which they were found.
        self.widening, self.n_fits = np.zeros(0, np.float32), 0

    def keep(self, world: WorldModel, errors: Tensor, jumps: Tensor, changes: Tensor) -> None:
        outside = th.where(world.is_held, jumps, changes)
        self.errors = th.where(world.is_exogenous, outside, errors.nan_to_num(0.0, 0.0, 0.0)).cpu().numpy()
        self.widening, self.n_fits = np.ones(errors.shape[1], np.float32), world.n_fits

    @th.no_grad()
    def renew(self, task: Task, steps: Steps | None) -> None:
        """From the steps of the last fit, unless much of its data was missing."""
        world, n = task.world, task.world.window.obs_size
        n_real = 0 if steps is None or self.n_fits == world.n_fits else int((steps.ahead[: int(steps.count)] > 0).sum())
        if steps is None or n_real < min(world.n_fitted_on, ENOUGH_DATA) / 2:
            if len(self.errors) == 0:
                # Weights that came without a record. Exogenous columns then stay as they are.
                errors = world.held_out_errors / (world.units().change_std * world.usual_noise())
                self.keep(world, errors, th.full_like(errors, th.nan), th.zeros_like(errors))
            return
        # They are saved with the model, so a large task keeps fewer.
        newest = steps.take(world.window, slice(max(n_real - min(max(60_000 // n, 500), 3000), 0), n_real))[0]
        newest = newest.take(world.window.is_filled(newest.obs))
        (predicted, errors), changes = world.assess(newest), (newest.next_obs - newest.obs)[:, :n]
        self.keep(world, errors[:, :n] / predicted.aleatoric_std, newest.next_obs[:, :n].where(changes != 0, th.nan), changes)
        is_held_out = steps.table[:n_real, -2] == 0
        firsts = is_held_out.nonzero().flatten()
        firsts = firsts[world.window.is_filled(steps.take(world.window, firsts)[0].obs)]
        later = th.arange(STRETCH, device=is_held_out.device)[:, None]
        rows = firsts + later
        rows, goes_on = rows.clamp(max=n_real - 1), later < steps.ahead[firsts]
        n_unseen = (goes_on & is_held_out[rows]).sum(0)
        best = (n_unseen >= 0.6 * n_unseen.max()).nonzero().flatten()
        rows, goes_on = (part[:, best[losses.spaced(len(best), N_STRETCHES)]] for part in (rows, goes_on))
        actual = steps.next_observations(world.window, rows).where(goes_on[..., None], th.nan)
        real = steps.take(world.window, rows.flatten())[0]
        self.calibrate(task, real.obs[: rows.shape[1]], real.action.unflatten(0, rows.shape), actual)

    def calibrate(self, task: Task, starts: Tensor, actions: Tensor, actual: Tensor) -> None:
        """On held-out stretches: (n, size) first states, and (steps, n, ...) actions and observations, NaN past a break."""
        many = starts.repeat_interleave(CALIBRATION_PARTICLES, 0), actions.repeat_interleave(CALIBRATION_PARTICLES, 1)
        known = actual.where(task.world.is_exogenous, th.nan).repeat_interleave(CALIBRATION_PARTICLES, 1)
        # The members' spread is not widened, so one round falls short.
        for _ in range(2):
            particles = Forecaster(task, self, 0, doubts=False).particles(*many, known)[1:, :, : actual.shape[-1]]
            factors = band_widening(particles.unflatten(1, (-1, CALIBRATION_PARTICLES)), actual)
            self.widening = (self.widening * factors.cpu().numpy()).clip(1, MAX_WIDENING)


class Forecaster:
    """Each particle keeps one member of the ensemble, and meets the errors of one stretch of real steps.

    :param seed: It has a generator of its own, so that a question does not change how training goes on.
    :param doubts: Whether thin data widens the noise.
    """

    def __init__(self, task: Task, record: Record, seed: int, doubts: bool = True) -> None:
        self.task, self.world, self.frame, self.generator = task, task.world, task.frame(), th.Generator().manual_seed(seed)
        self.doubts = self._doubts() if doubts else []
        self.errors, widening = (th.as_tensor(part, device=task.policy.device) for part in (record.errors, record.widening))
        self.widening = widening.clamp(min=DOUBT_WIDENING if self.doubts else 1.0)

    def _doubts(self) -> list[str]:
        world, doubts = self.world, []
        n_needed = STEPS_PER_INPUT * max(int(world.units().causes.sum()) // (1 if world.dynamics.share > 0 else 5), 2)
        if world.n_fitted_on < n_needed:
            doubts.append(f"The model has learned from {world.n_fitted_on} steps, and one of its size needs {n_needed}.")
        if (world.action_spread.square() <= LEAST_FREEDOM * world.input_scaler.variance[world.window.size :] + 1e-10).any():
            doubts.append("An action hardly varies for reasons of its own in the data, so its effect cannot be told apart.")
        return doubts

    def _first_rows(self, n: int) -> Tensor:
        """Where the particles' stretches begin: evenly spread, so that they see each real disturbance about equally often."""
        first = ((th.arange(n) + th.rand((), generator=self.generator)) * len(self.errors) / n).long()
        return first[th.randperm(n, generator=self.generator)].to(self.errors.device)

    def _luck(
        self, starts: Tensor, n_steps: int, first: Tensor, widening: Tensor, known: Tensor | None = None
    ) -> dict[str, Any]:
        """All that is random in ``unroll``.

        :param known: Next observations that are known, with NaN for the others.
        """
        world, seen = self.world, starts[:, : self.errors.shape[1]]
        errors = self.errors[(first + th.arange(n_steps, device=first.device)[:, None]) % len(self.errors)]
        outside = th.where(world.is_held, errors, seen + errors.cumsum(0)).where(world.is_exogenous, th.nan)
        return {
            "deal": world.dynamics.deal(len(starts), 0, self.generator),
            "noise": self.errors.mean(0).lerp(errors, widening).where(~world.is_exogenous, 0.0).nan_to_num(0.0),
            "outside": outside if known is None else th.where(known.isnan(), outside, known),
        }

    @th.no_grad()
    def particles(self, starts: Tensor, actions: Tensor, known: Tensor | None) -> Tensor:
        """(steps + 1, particles, size) states under (steps, particles, dim(a)) actions."""
        luck = self._luck(starts, len(actions), self._first_rows(len(starts)), self.widening, known)
        return unroll(
            self.frame, self.world.predictor(), state=starts, plan=lambda i, _: actions[i], n_steps=len(actions), **luck
        )[0]

    def outcomes(self, states: Tensor, actions: Tensor, uniform: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """(steps, particles) rewards, and (steps + 1, particles) whether each state comes before a termination."""
        uniform = th.rand(actions.shape[:2], generator=self.generator) if uniform is None else uniform
        world, rules, steps = self.world, self.task.rules, _flat(states, actions)
        reward, ended = judge(eagerly, self.frame, world.outcomes(), rules, steps, uniform.flatten().to(states))
        if rules.reward_fn is None:
            reward = th.where(ended > 0, reward, reward.clamp(*world.reward_range))
        return reward.view_as(uniform), reach_chances(1 - ended.detach().view_as(uniform))

    @th.no_grad()
    def _tally(self, states: Tensor, actions: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
        """(steps, particles) the novelty of the steps that were taken, and (particles, limits) which limits were broken."""
        steps, taken, limits = _flat(states, actions), reach[:-1], self.task.limits
        chunks = zip(steps[0].split(4096), steps[1].split(4096), strict=True)
        novelty = losses.novelty(th.cat([self.world.predict(*rows).epistemic_std for rows in chunks]), self.world.trusted)
        margins = steps[0][:, :0] if limits is None else limits.margins(*steps)
        return novelty.view_as(taken) * taken, ((margins.unflatten(0, taken.shape) > 0) * taken[..., None]).amax(0)

    def _notes(self, novel_share: float, broken: Tensor) -> tuple[tuple[str, ...], dict[str, float]]:
        far = [f"{novel_share:.0%} of the imagined steps are unlike those in the data."] if novel_share > MOST_NOVEL else []
        names = [] if self.task.limits is None else self.task.limits.names(broken.shape[1])
        return (*self.doubts, *far), dict(zip(names, broken.mean(0).tolist(), strict=True))

    @th.no_grad()
    def simulate(self, starts: Tensor, actions: Tensor, known: Tensor | None) -> Simulation:
        actions = actions[:, None].expand(-1, len(starts), -1)
        states = self.particles(starts, actions, known)
        rewards, reach = self.outcomes(states, actions)
        last = reach[:-1].cumsum(0).long()[..., None].expand(-1, -1, self.world.window.obs_size)
        novelty, broken = self._tally(states, actions, reach)
        return Simulation(
            self.task.policy.to_observations(states.gather(0, last).transpose(0, 1)),
            (rewards * reach[:-1]).T.cpu().numpy(),
            (reach[1:] > 0).T.cpu().numpy(),
            *self._notes(float((novelty > 0).sum() / reach[:-1].sum()), broken),
        )

    def _returns(self, starts: Tensor, make_plan: Callable[[int], Plan], discounts: Tensor, beta: float) -> tuple[Tensor, ...]:
        """Each particle's low, plain and high return, its share of novel steps, its broken limits and its first row."""
        world, n_steps, first = self.world, len(discounts), self._first_rows(len(starts))
        # The noise is the real one: a wider one would add to a mean cost. Only the bounds are widened.
        luck = self._luck(starts, n_steps, first, th.ones_like(self.widening))
        uniform = th.rand(n_steps, len(starts), generator=self.generator)

        def run(etas: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
            push, plan = etas.requires_grad_() * (beta * world.temperature * self.widening), make_plan(len(starts))
            path = unroll(
                self.frame,
                world.predictor(),
                state=starts,
                plan=plan,
                n_steps=n_steps,
                carry=GRADIENT_CARRY,
                push=push,
                **luck,
            )
            rewards, reach = self.outcomes(*path, uniform)
            returns = discounts @ (rewards * reach[:-1])
            slopes = th.autograd.grad(returns.sum(), etas, materialize_grads=True)[0]
            return [part.detach() for part in (*path, reach, rewards)], returns.detach(), slopes.nan_to_num(0.0)

        (*path, rewards), plain, first_slopes = run(th.zeros_like(luck["noise"]))
        novelty, broken = self._tally(*path)
        # Outside the data, a step may earn anything that the data showed, and less the further out it is.
        (low, high), excess = world.reward_range, (2 * novelty).expm1()
        unknown = {-1: discounts @ excess * (high - low), 1: discounts @ (excess.clamp(max=1) * (high - rewards).clamp(min=0))}
        # A learned reward may be off by its usual error on every step.
        error = world.usual_error[-1].nan_to_num(posinf=0.0) * self.frame.units.reward_std
        slack, bounds = discounts.sum() * error * (self.task.rules.reward_fn is None), []
        for direction in (-1, 1):
            best, slopes = direction * plain, first_slopes
            for _ in range(N_ETA_ROUNDS):
                _, returns, slopes = run(direction * slopes.sign())
                best = th.maximum(best, direction * returns)
            bounds.append(direction * (best + unknown[direction] + slack))
        return bounds[0], plain, bounds[1], (novelty > 0).float().mean(0), broken, first

    def estimate_return(
        self, starts: Tensor, make_plan: Callable[[int], Plan], n_steps: int, beta: float, gamma: float
    ) -> ReturnEstimate:
        """HAMBO (Rothfuss et al. 2023): η moves each step within β epistemic deviations, to lower the return and to raise it.

        The policy may have no gradient, so η is found for each particle and step, from the model's gradient alone. Each
        bound also allows for two standard errors of the particles' mean. Those that replay the same real steps share their
        luck, so more particles cannot make up for a short record.

        :param make_plan: Gives the policy for so many particles, as at the start of an episode.
        """
        discounts = gamma ** th.arange(n_steps, device=starts.device, dtype=th.float32)
        with th.enable_grad():
            chunks = [self._returns(chunk, make_plan, discounts, beta) for chunk in starts.split(CHUNK)]
        low, plain, high, novel, broken, first = (th.cat(parts) for parts in zip(*chunks, strict=True))
        groups = first // max(min(2 * n_steps, len(self.errors) // LEAST_GROUPS), 1)
        errors = [2 * standard_error(bound, groups) for bound in (low, high)]
        notes = self._notes(float(novel.mean()), broken)
        return ReturnEstimate(float(low.mean()) - errors[0], float(plain.mean()), float(high.mean()) + errors[1], *notes)
