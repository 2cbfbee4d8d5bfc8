"""Rollouts inside the learned model that are stored for SAC to train on, as at ``gradient_horizon=0``."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch as th
from torch import Tensor

from sb3_ext.hmbsac.model.world_model import WorldModel
from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.hmbsac.user_functions import ask, require_finite
from sb3_ext.offpolicy.losses import n_step_returns
from sb3_ext.offpolicy.observations import Normalizer
from sb3_ext.offpolicy.transitions import Transitions

# Rows imagined at once: enough to fill the matrix products, few enough to stay in a CPU's cache.
CPU_CHUNK = 1024


@dataclass
class Imagination:
    """The policy, the model and the user's knowledge of the task, put together as a batched simulator.

    :param z_scores: Real errors for rollouts with gradients to draw their noise from. With None, it is Gaussian.
    """

    policy: MBSACPolicy
    world: WorldModel
    normalize: Normalizer
    reward_fn: Callable[..., Any] | None = None
    termination_fn: Callable[..., Any] | None = None
    beta: float = 0.0
    random_member: bool = False
    aleatoric_noise: bool = False
    z_scores: Tensor | None = None

    @cached_property
    def obs_bounds(self) -> tuple[Tensor, Tensor]:
        return self.policy.layout.bounds(self.policy.device)

    def step(self, obs: Tensor, action: Tensor) -> tuple[Transitions, Tensor]:
        """One imagined step under ``action``, which is (a, η), and the epistemic deviation of (s' - s, r)."""
        real_action, eta = action.split([self.policy.action_dim, self.policy.eta_dim], dim=1)
        prediction = self.world.predict(obs, real_action, self.random_member)
        outcome = prediction.mean
        if self.aleatoric_noise:
            outcome = outcome + prediction.aleatoric_std * th.randn_like(outcome)
        next_obs, reward = obs + outcome[:, :-1], outcome[:, -1]
        if self.policy.eta_dim > 0:
            reach = self.beta * prediction.epistemic_std
            # The best η for the reward is known: +1.
            next_obs, reward = next_obs + reach[:, :-1] * eta, reward + reach[:, -1]
        next_obs = next_obs.clamp(*self.obs_bounds)

        if self.termination_fn is not None:
            terminated = ask(self.termination_fn, "termination_fn", self.policy, obs, real_action, next_obs)
        else:
            terminated = self.world.terminates(real_action, next_obs).float()
        if self.reward_fn is not None:
            reward = ask(self.reward_fn, "reward_fn", self.policy, obs, real_action, next_obs)
        else:
            units = self.world.units()
            reward = units.reward(reward) + units.ending_reward(next_obs) * terminated
        return Transitions(obs, action, reward, next_obs, terminated), prediction.epistemic_std

    @th.no_grad()
    def rollouts(self, starts: Tensor, length: int, n_steps: int = 1, gamma: float = 1.0) -> tuple[Transitions, Tensor]:
        """Follow the policy from each start for ``length`` steps, or until it terminates.

        :param n_steps: Each transition spans up to this many steps, with its rewards discounted by ``gamma``.
        :return: The transitions, and their mean epistemic deviation in units of the targets' own deviation.
        """
        chunks = [self._follow(obs, length) for obs in starts.split(CPU_CHUNK if starts.is_cpu else len(starts))]
        *fields, deviation, alive = (th.cat(parts, dim=1) for parts in zip(*chunks, strict=True))
        steps = Transitions(*fields)
        returns, carry = n_step_returns(steps.reward, steps.terminated, gamma, n_steps)
        last = th.arange(n_steps - 1, length + n_steps - 1, device=starts.device).clamp(max=length - 1)
        imagined = Transitions(
            *(field[alive] for field in (steps.obs, steps.action, returns, steps.next_obs[last], 1 - carry))
        )
        require_finite(imagined)
        return imagined, (deviation[alive] / self.world.target_scaler.std)[:, :-1].mean()

    def _follow(self, obs: Tensor, length: int) -> list[Tensor]:
        """The fields of ``Transitions``, the epistemic deviation and whether the rollout is alive, each (steps, batch)."""
        # Ended rollouts are carried along and dropped at the end, so that no step waits for the host.
        alive, steps = th.ones(len(obs), dtype=th.bool, device=obs.device), []
        for _ in range(length):
            step, deviation = self.step(obs, self.policy.sample(self.normalize.obs(obs)))
            steps.append((*step, deviation, alive))
            alive = alive & (step.terminated == 0)
            obs = th.where(alive[:, None], step.next_obs, obs)
        return [th.stack(field) for field in zip(*steps, strict=True)]
