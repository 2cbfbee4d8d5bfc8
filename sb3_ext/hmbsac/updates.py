"""Feeds the two kinds of update: SAC's on stored transitions, and value gradients along fresh rollouts."""

import functools
from dataclasses import dataclass

import torch as th
from torch import Tensor

from sb3_ext.hmbsac import rules
from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.hmbsac.simulator import Simulator
from sb3_ext.offpolicy.compiler import UpdateRunner
from sb3_ext.offpolicy.observations import Normalizer
from sb3_ext.offpolicy.transitions import RealData, Transitions, agent_batches, mixed_batches
from sb3_ext.offpolicy.update import Learner, Structure
from sb3_ext.offpolicy.value_gradients import Setting, value_gradient_update

# Batches sampled at once. It bounds memory when ``gradient_steps`` is large.
BATCHES_AT_ONCE = 32


@dataclass
class Agent:
    """A policy and what it takes to update it. Both methods make one update for each flag in ``with_actor``.

    :param n_updates: The updates that it has had so far.
    """

    policy: MBSACPolicy
    structure: Structure
    learner: Learner
    runner: UpdateRunner
    normalize: Normalizer
    gamma: float
    learning_rate: Tensor
    n_updates: int

    def __post_init__(self) -> None:
        self._view = self.policy.view(self.normalize)
        # A learned entropy coefficient has no unit. A fixed one is in that of the reward, as in SAC.
        fixed_unit = self._view.reward_std.new_tensor(self.normalize.reward_std)
        self._ent_unit = self._view.reward_std if self.structure.learn_ent_coef else fixed_unit

    def replay(
        self, real: RealData, n_real: int, imagined: Transitions | None, batch_size: int, with_actor: list[bool]
    ) -> list[Tensor]:
        """SAC's update, on batches of ``n_real`` real transitions and imagined ones."""
        size, device = self.policy.output_dim, real.device
        # Real data cannot teach what η does, so without imagined data it is held at 0.
        mask = (th.arange(size, device=device) < (size if n_real < batch_size else self.structure.action_dim)).float()
        ent_unit, losses = self._ent_unit / self._view.reward_std, []
        for first in range(0, len(with_actor), BATCHES_AT_ONCE):
            flags = with_actor[first : first + BATCHES_AT_ONCE]
            data = mixed_batches(real, imagined, n_real, (len(flags), batch_size), size)
            noises = th.randn(len(flags) + sum(flags), batch_size, size, device=device).split([1 + flag for flag in flags])
            for batch, noise, flag in zip(agent_batches(data, self._view, self.gamma), noises, flags, strict=True):
                losses += self.runner.run(
                    [(self.structure, self.learner, batch, noise, mask, self.learning_rate, flag, ent_unit)]
                )
                self._count_update()
        return losses

    def follow_gradients(
        self,
        simulator: Simulator,
        real: RealData,
        n_real: int,
        states: Tensor,
        horizon: int,
        length: int,
        expectile: float,
        with_actor: list[bool],
    ) -> list[Tensor]:
        """Value gradients over the first ``horizon`` of ``length`` steps from ``states``. The critics also get real data."""
        policy, mask = self.policy, simulator.world.mask
        gamma, real_ratio = mask.new_tensor(self.gamma), mask.new_tensor(n_real / len(mask))
        scales = policy.value_shift, policy.value_scale, self._ent_unit
        weighting = simulator.world.units.has_cliff(), expectile
        setting = Setting(horizon, simulator.modes, mask, *scales, gamma, real_ratio, self.learning_rate, *weighting)
        unscaled_rewards = self._view._replace(reward_std=mask.new_ones(()), reward_limit=th.inf)
        losses, batch = [], None
        for flag in with_actor:
            if n_real > 0:
                # Always a whole batch, weighted by its share, so that a schedule for that share compiles nothing anew.
                data = mixed_batches(real, None, len(mask), (1, len(mask)), policy.output_dim)
                [batch] = agent_batches(data, unscaled_rewards, self.gamma)
            starts = states[th.randint(len(states), (len(mask),), device=states.device)]
            imagine = functools.partial(simulator.for_update, starts=starts, length=length, n_differentiable=horizon)
            losses.append(value_gradient_update(self.runner, self.structure, self.learner, setting, imagine, batch, flag))
            self._count_update()
        return losses

    def _count_update(self) -> None:
        if self.policy.value_gradients:
            average: list[Tensor] = list(self.policy.average_actor.weights.parameters())
            th._foreach_lerp_(average, self.learner.actor.weights, rules.averaging_rate(self.n_updates))
        self.n_updates += 1
