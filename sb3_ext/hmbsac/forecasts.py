"""Asks the learned model what would happen: under given actions, or under any policy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import Tensor

from sb3_ext.hmbsac.imagination import Imagination
from sb3_ext.hmbsac.model.disturbances import Disturbances
from sb3_ext.hmbsac.user_functions import ask, reward_with_gradient

# How often η is improved for each bound, and the share of the gradient that passes each step back. The actions are held
# fixed for that gradient, so it has to fade as a controller's corrections would make an error fade.
N_ETA_ROUNDS, GRADIENT_CARRY = 2, 0.8

# From the step's number and (particles, size) states to (particles, dim(a)) actions in [-1, 1].
Plan = Callable[[int, Tensor], Tensor]


class Simulation(NamedTuple):
    """Possible futures, as (particles, steps, ...) arrays in the environment's units.

    :param observations: What is seen after each action. After a termination, it stays as it was.
    :param rewards: 0 after a termination.
    :param alive: False from the step that terminates the episode on.
    """

    observations: Any
    rewards: np.ndarray
    alive: np.ndarray


class ReturnEstimate(NamedTuple):
    """A policy's mean return in the model, and with the model's doubts set against it and for it."""

    low: float
    mean: float
    high: float


@dataclass
class Particles:
    """Futures that each keep one member of the ensemble and one stretch of real noise, however often they are run."""

    parts: Imagination
    disturbances: Disturbances | None
    starts: Tensor
    n_steps: int
    generator: th.Generator

    def __post_init__(self) -> None:
        n, size = self.starts.shape
        self.whole, self.members = self.parts.world.dynamics.predictors()
        self.member = (th.randperm(n, generator=self.generator) % len(self.members)).to(self.starts.device)
        # Without members, as in a GP, each particle keeps one draw from the model's uncertainty instead.
        self.offset = self._normal(n, size + 1) * (len(self.members) == 1)
        if self.disturbances is None:
            self.noise = self._normal(self.n_steps, n, size + 1)
        else:
            # Evenly spread, so that together they see each real disturbance about equally often.
            n_rows = len(self.disturbances.errors)
            first = ((th.arange(n) + th.rand((), generator=self.generator)) * n_rows / n).long()
            self.rows = ((first[th.randperm(n, generator=self.generator)] + th.arange(self.n_steps)[:, None]) % n_rows).to(
                self.starts.device
            )

    def _normal(self, *shape: int) -> Tensor:
        return th.randn(shape, generator=self.generator).to(self.starts.device)

    def _step(self, step: int, obs: Tensor, action: Tensor, push: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The next states, the rewards and the terminations. ``push`` moves (s', r) by so many epistemic deviations."""
        parts, units = self.parts, self.parts.world.units()
        inputs = units.scale(obs, action)
        with th.no_grad():
            spread = self.whole(inputs)
        own = th.stack([member(inputs).mean for member in self.members])[self.member, th.arange(len(obs), device=obs.device)]
        scaled = own + units.temperature * spread.epistemic_std * (self.offset if push is None else self.offset + push)
        if self.disturbances is None:
            outcome = units.target_mean + units.target_std * (
                scaled + units.temperature * spread.aleatoric_std * self.noise[step]
            )
            next_obs, learned = obs + outcome[:, :-1], outcome[:, -1]
        else:
            next_obs, learned = self.disturbances.apply(obs, units.target_mean + units.target_std * scaled, self.rows[step])
        next_obs = next_obs.clamp(*parts.obs_bounds)
        if parts.termination_fn is None:
            terminated = parts.world.terminates(action, next_obs.detach()).float()
        else:
            terminated = ask(parts.termination_fn, "termination_fn", parts.policy, obs.detach(), action, next_obs.detach())
        reward = units.reward(learned) + terminated * units.ending_reward(next_obs.detach())
        if parts.reward_fn is not None and th.is_grad_enabled():
            reward = reward_with_gradient(parts.reward_fn, parts.policy, [obs, action, next_obs], reward)
        elif parts.reward_fn is not None:
            reward = ask(parts.reward_fn, "reward_fn", parts.policy, obs, action, next_obs)
        return next_obs, reward, terminated > 0

    def run(self, plan: Plan, pushes: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The (particles, steps, ...) fields of a ``Simulation``, as flat tensors."""
        obs, alive, steps = self.starts, th.ones_like(self.starts[:, 0], dtype=th.bool), []
        for step in range(self.n_steps):
            push = None if pushes is None else pushes[step]
            next_obs, reward, terminated = self._step(step, obs, plan(step, obs.detach()), push)
            next_obs, reward = th.where(alive[:, None], next_obs, obs), th.where(alive, reward, 0)
            alive = alive & ~terminated
            steps.append((next_obs.detach(), reward, alive))
            obs = next_obs.detach().lerp(next_obs, GRADIENT_CARRY)
        observations, rewards, alives = (th.stack(field, dim=1) for field in zip(*steps, strict=True))
        return observations, rewards, alives


def bound_return(particles: Particles, make_plan: Callable[[], Plan], beta: float, gamma: float) -> ReturnEstimate:
    """HAMBO (Rothfuss et al. 2023): η moves each step within β epistemic deviations, to lower the return and to raise it.

    The policy may have no gradient, so η is found for each particle and step, from the model's gradient alone. Each bound
    also allows for two standard errors of the particles' mean.

    :param make_plan: Gives the policy as at the start of an episode.
    """
    starts = particles.starts
    discounts = gamma ** th.arange(particles.n_steps, device=starts.device)

    def returns_and_slopes(pushes: Tensor) -> tuple[Tensor, Tensor]:
        pushes = pushes.requires_grad_()
        returns = (particles.run(make_plan(), pushes)[1] * discounts).sum(1)
        return returns.detach(), th.autograd.grad(returns.sum(), pushes)[0].nan_to_num(0.0)

    with th.enable_grad():
        plain, first_slopes = returns_and_slopes(starts.new_zeros(particles.n_steps, len(starts), starts.shape[1] + 1))
        bounds = []
        for direction in (-1, 1):
            best, slopes = direction * plain, first_slopes
            for _ in range(N_ETA_ROUNDS):
                returns, slopes = returns_and_slopes(direction * beta * slopes.sign())
                best = th.maximum(best, direction * returns)
            bounds.append(direction * float(best.mean() + 2 * best.std(correction=0) / math.sqrt(len(best))))
    return ReturnEstimate(bounds[0], float(plain.mean()), bounds[1])
