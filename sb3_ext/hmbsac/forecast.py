"""Asks the learned model what would happen: under given actions, or under any policy."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import Tensor
from torch.nn import functional as F

from sb3_ext.hmbsac.imagine import Noise, Simulator, Trajectory, imagine, unroll
from sb3_ext.hmbsac.limits import Limits
from sb3_ext.hmbsac.losses import reach_chances
from sb3_ext.hmbsac.model import losses
from sb3_ext.hmbsac.policies import Decision
from sb3_ext.hmbsac.terms import Optimism

# How often η is improved for each bound, and the share of the gradient that passes each step back. The actions are held
# fixed for that gradient, so it has to fade as a controller's corrections would make an error fade.
N_ETA_ROUNDS, GRADIENT_CARRY = 2, 0.8
# The parts that the record of real errors is cut into at the least, to judge how much an estimate owes to its luck.
LEAST_GROUPS = 5
# The particles that are run at once, and those for each held-out stretch.
CHUNK, CALIBRATION_PARTICLES = 256, 40
# The noise is widened until this band holds as much of the held-out data, by this factor at most.
BAND, MAX_WIDENING = 0.95, 20.0
# An answer is in doubt with fewer steps than this for each input of the model, with less of an action's variance that is its
# own, or with more of the imagined steps outside the data. Each of the first two widens it by this factor.
STEPS_PER_INPUT, LEAST_FREEDOM, MOST_NOVEL, DOUBT_WIDENING = 50, 0.01, 0.1, 2.0

# From the step's number and (particles, size) states to the (particles, dim(a)) vectors of the actions.
Plan = Callable[[int, Tensor], Tensor]


class _Futures(NamedTuple):
    observations: Any
    rewards: np.ndarray
    alive: np.ndarray


class Simulation(_Futures):
    """Possible futures, as (particles, steps, ...) arrays in the environment's units.

    :param observations: What is seen after each action. After a termination, it stays as it was.
    :param rewards: 0 after a termination.
    :param alive: False from the step that terminates the episode on.
    """

    # Why the data may not support this answer, and for each limit the share of the particles that break it.
    doubts: tuple[str, ...] = ()
    violation_chances: dict[str, float]


class _Bounds(NamedTuple):
    low: float
    mean: float
    high: float


class ReturnEstimate(_Bounds):
    """A policy's mean return in the model, and with the model's uncertainty set against it and for it."""

    # As in a ``Simulation``.
    doubts: tuple[str, ...] = ()
    violation_chances: dict[str, float]

    def __repr__(self) -> str:
        extras = "".join(f", {name}={value!r}" for name, value in vars(self).items() if value)
        return f"ReturnEstimate(low={self.low:.6g}, mean={self.mean:.6g}, high={self.high:.6g}{extras})"


def follow(plan: Plan, etas: Tensor | None = None) -> Callable[[Tensor, Tensor], Decision]:
    """A plan as an actor for one rollout, with (steps, particles, dim(η)) values of η if there are any."""
    steps = itertools.count()

    def actor(state: Tensor, noise: Tensor) -> Decision:
        step, zeros = next(steps), state.new_zeros(len(state))
        action = plan(step, state.detach())
        return Decision(action if etas is None else th.cat([action, etas[step]], dim=1), zeros, zeros)

    return actor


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


class Forecaster:
    """Each particle keeps one member of the ensemble, and meets the errors of one stretch of real steps.

    :param seed: It has a generator of its own, so that a question does not change how training goes on.
    """

    def __init__(self, simulator: Simulator, limits: Limits | None, seed: int) -> None:
        if simulator.world.n_fits == 0:
            raise ValueError("The world model has never been fitted. Call learn or learn_offline first.")
        self.simulator, self.world, self.limits = simulator, simulator.world, limits
        self.generator, self.widening = th.Generator().manual_seed(0), th.ones_like(self.world.errors[0, :-1])
        self._calibrate()
        self.doubts = self._doubts()
        self.widening *= th.where(self.world.is_exogenous, 1.0, DOUBT_WIDENING ** len(self.doubts))
        self.generator.manual_seed(seed)

    @th.no_grad()
    def _calibrate(self) -> None:
        world, n = self.world, CALIBRATION_PARTICLES
        if len(world.held_out_starts) == 0:
            return
        actions, actual = world.held_out_actions.repeat_interleave(n, 1), world.held_out_obs.nan_to_num(posinf=th.nan)
        known = th.where(world.is_exogenous, actual, th.nan).repeat_interleave(n, 1)
        # The members' spread is not widened, so one round falls short.
        for _ in range(2):
            noise, starts = self.noise(len(actions), actions.shape[1], known), world.held_out_starts.repeat_interleave(n, 0)
            states = unroll(self.simulator, follow(lambda step, state: actions[step]), starts, noise).states
            factors = band_widening(states[1:, :, : actual.shape[-1]].unflatten(1, (-1, n)), actual)
            self.widening = th.where(world.is_exogenous, 1.0, self.widening * factors).clamp(1, MAX_WIDENING)

    def _doubts(self) -> list[str]:
        world, doubts = self.world, []
        n_needed = STEPS_PER_INPUT * (world.window.size + world.window.action_size)
        if world.n_fitted_on < n_needed:
            doubts.append(f"The model has learned from {int(world.n_fitted_on)} steps, and one of its size needs {n_needed}.")
        if world.action_freedom < LEAST_FREEDOM:
            doubts.append("An action hardly varies for reasons of its own in the data, so its effect cannot be told apart.")
        return doubts

    def _first_rows(self, n: int) -> Tensor:
        """Where the particles' stretches begin: evenly spread, so that they see each real disturbance about equally often."""
        first = ((th.arange(n) + th.rand((), generator=self.generator)) * len(self.world.errors) / n).long()
        return first[th.randperm(n, generator=self.generator)].to(self.widening.device)

    def noise(self, n_steps: int, n: int, known: Tensor | None = None, first: Tensor | None = None) -> Noise:
        """:param known: Next observations that are known, with NaN for the others."""
        world, generator, device = self.world, self.generator, self.widening.device
        errors, jumps = world.residuals.stretches(self._first_rows(n) if first is None else first, n_steps)
        return Noise(
            [world.dynamics.particles(n, generator)] * n_steps,
            errors[..., :0],
            world.errors[:, :-1].mean(0).lerp(errors[..., :-1], self.widening),
            jumps if known is None else th.where(known.isnan(), jumps, known),
            errors[..., -1],
            th.rand(n_steps, n, generator=generator).to(device),
        )

    @th.no_grad()
    def _tally(self, trajectory: Trajectory) -> tuple[Tensor, Tensor]:
        """(steps, particles) the novelty of the steps that were taken, and (particles, limits) which limits were broken."""
        state, action, next_state = trajectory.steps(self.world.window.action_size)
        taken = reach_chances(trajectory.survival)[:-1]
        deviations = th.cat(
            [self.world.predict(*rows).epistemic_std for rows in zip(state.split(4096), action.split(4096), strict=True)]
        )
        novelty = losses.novelty(deviations, self.world.trusted).view_as(taken) * taken
        if self.limits is None:
            return novelty, taken.new_zeros(taken.shape[1], 0)
        margins = self.limits.margins(state, action, next_state).unflatten(0, taken.shape)
        return novelty, ((margins > 0) * taken[..., None]).amax(0)

    def _annotate(self, result: Simulation | ReturnEstimate, novel_share: float, broken: Tensor) -> None:
        far = [f"{novel_share:.0%} of the imagined steps are unlike those in the data."] if novel_share > MOST_NOVEL else []
        names = [] if self.limits is None else self.limits.names(broken.shape[1])
        result.doubts, result.violation_chances = (*self.doubts, *far), dict(zip(names, broken.mean(0).tolist(), strict=True))

    @th.no_grad()
    def simulate(self, starts: Tensor, actions: Tensor, known: Tensor | None, shape: Callable[[Tensor], Any]) -> Simulation:
        """:param shape: Turns (particles, steps, size) flat observations into what the user gets."""
        actor = follow(lambda step, state: actions[step].expand(len(state), -1))
        trajectory = imagine(self.simulator, actor, starts, self.noise(len(actions), len(starts), known))
        reach = reach_chances(trajectory.survival)
        last = reach[:-1].cumsum(0).long()[..., None].expand(-1, -1, self.world.window.obs_size)
        rewards, alive = (part.T.cpu().numpy() for part in (trajectory.reward * reach[:-1], reach[1:] > 0))
        result = Simulation(shape(trajectory.states.gather(0, last).transpose(0, 1)), rewards, alive)
        novelty, broken = self._tally(trajectory)
        self._annotate(result, float((novelty > 0).sum() / reach[:-1].sum()), broken)
        return result

    def _returns(self, starts: Tensor, make_plan: Callable[[int], Plan], discounts: Tensor, beta: float) -> tuple[Tensor, ...]:
        """Each particle's low, plain and high return, its share of novel steps, its broken limits and its first row."""
        world, n_steps, first = self.world, len(discounts), self._first_rows(len(starts))
        noise = self.noise(n_steps, len(starts), first=first)
        reach = beta * world.temperature * F.pad(self.widening, (0, 1), value=1.0)

        def run(etas: Tensor, direction: float) -> tuple[Trajectory, Tensor, Tensor]:
            term = Optimism(world.dynamics.whole(), None, reach.new_zeros(()), len(starts), reach, direction)
            actor, carry = follow(make_plan(len(starts)), etas.requires_grad_()), [GRADIENT_CARRY] * (n_steps - 1)
            trajectory = imagine(self.simulator, actor, starts, noise, term, carry=carry)
            returns = discounts @ (trajectory.reward * reach_chances(trajectory.survival.detach())[:-1])
            slopes = th.autograd.grad(returns.sum(), etas, materialize_grads=True)[0]
            return trajectory.detach(), returns.detach(), slopes.nan_to_num(0.0)

        trajectory, plain, first_slopes = run(th.zeros_like(noise.obs), 0.0)
        novelty, broken = self._tally(trajectory)
        # Outside the data, a step may earn anything that the data showed, and less the further out it is.
        code, excess = world.code, (2 * novelty).expm1()
        unknown = {
            -1: discounts @ excess * (code.high - code.low),
            1: discounts @ (excess.clamp(max=1) * (code.high - trajectory.reward).clamp(min=0)),
        }
        bounds = []
        for direction in (-1, 1):
            best, slopes = direction * plain, first_slopes
            for _ in range(N_ETA_ROUNDS):
                _, returns, slopes = run(direction * slopes.sign(), direction)
                best = th.maximum(best, direction * returns)
            bounds.append(direction * (best + unknown[direction]))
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
        groups = first // max(min(2 * n_steps, len(self.world.errors) // LEAST_GROUPS), 1)
        errors = [2 * standard_error(bound, groups) for bound in (low, high)]
        result = ReturnEstimate(float(low.mean()) - errors[0], float(plain.mean()), float(high.mean()) + errors[1])
        self._annotate(result, float(novel.mean()), broken)
        return result
