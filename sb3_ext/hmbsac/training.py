"""The half of MBSAC that trains the agent inside the world model."""

from functools import partial
from typing import Any, Literal

import numpy as np
import torch as th
from stable_baselines3.common.utils import FloatSchedule
from torch import Tensor

from sb3_ext.common.arguments import FunctionLike
from sb3_ext.common.schedules import make_schedule
from sb3_ext.hmbsac import rules
from sb3_ext.hmbsac.model.losses import trusted_deviations
from sb3_ext.hmbsac.modelling import Modelling
from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.hmbsac.simulator import Distrust, Optimism, Simulator
from sb3_ext.hmbsac.start_states import any_states, given_states, prized_states, untrapped_states, visited_states
from sb3_ext.hmbsac.updates import Agent
from sb3_ext.offpolicy.compiled_sac import CompiledSAC
from sb3_ext.offpolicy.compiler import eagerly
from sb3_ext.offpolicy.transitions import RealData, Transitions

# Steps between updates of the policy's scales.
SCALE_FREQ = 20
# The real transitions that set how far the model is trusted.
N_TRUSTED = 2048


class Training(Modelling, CompiledSAC):
    """The settings are described in ``MBSAC``."""

    policy: MBSACPolicy
    auto_scale: bool
    rollout_freq: int
    n_rollouts: int
    rollout_n_steps: int
    start_state_fn: FunctionLike | None
    start_state_ratio: float
    pessimism: float | Literal["auto"]
    _steps_since_scaling: int
    _steps_since_rollouts: int
    _imagined: Transitions | None

    # Whether the policy began from logs or from a controller, and so stays near its data.
    _starts_from_data = False
    # The members' disagreement up to which a step then costs nothing, for each output.
    _trusted: np.ndarray | float = 1.0

    def _setup_lr_schedule(self) -> None:
        rate = rules.learning_rate(self._task_size(), 0) if self.learning_rate is None else self.learning_rate
        self.lr_schedule = FloatSchedule(make_schedule(rate, "learning_rate"))
        # Users of SB3 may replace the schedule itself, and then the rule no longer holds.
        self._schedule_by_rule = self.lr_schedule if self.learning_rate is None else None

    def _store_transition(
        self, replay_buffer: Any, action: Any, new_obs: Any, reward: Any, dones: np.ndarray, infos: Any
    ) -> None:
        super()._store_transition(replay_buffer, action, new_obs, reward, dones, infos)
        self._count_new(self.n_envs)
        if self.auto_scale and self.num_timesteps >= self.learning_starts and self.policy.obs_scaler.count == 0:
            # The policy starts to act now, which may be some steps before its first update.
            self._update_scales(self._real_data())

    def _count_new(self, n: int) -> None:
        super()._count_new(n)
        self._steps_since_scaling += n
        self._steps_since_rollouts += n

    def _updates_due(self, n_steps: int) -> int:
        if self.gradient_steps is None:
            return n_steps * rules.updates_per_step(self._task_size(), self._n_known())
        return super()._updates_due(n_steps)

    def _data_needed(self) -> int:
        # A fitted model has remembered states to train on, and may have to follow a changed task soon.
        is_fitted = self._n_updates > 0 and self.world_model.n_fits > 0 and self._now("real_ratio") < 1
        return (
            min(super()._data_needed(), rules.steps_between_fits(self._task_size(), 0))
            if is_fitted
            else super()._data_needed()
        )

    def train(self, gradient_steps: int, batch_size: int) -> None:
        self._count_added()
        real = self._real_data()
        self._update_scales(real)
        n_real = self._n_real(batch_size)
        if real.buffer.size() < 2:
            # Too little to split into training and holdout data.
            n_real = batch_size
        if n_real < batch_size:
            if self._fit_is_due(real):
                self._watch_for_drift()
                self._fit_model(real := self._real_data())
            if self._steps_since_rollouts >= self.rollout_freq or self._imagined is None:
                self._imagine(real)
        self._update_agent(real, n_real, gradient_steps, batch_size)

    def _n_real(self, batch_size: int) -> int:
        return min(max(round(self._now("real_ratio") * batch_size), 0), batch_size)

    def _update_scales(self, real: RealData) -> None:
        if not self.auto_scale:
            return
        first = self.policy.obs_scaler.count == 0
        if first or self._steps_since_scaling >= SCALE_FREQ:
            new = real.latest(len(real) if first else self._steps_since_scaling)
            correct_all = rules.corrects_for_scales(self._falls_end_nothing(), self._n_known())
            self.policy.observe(new, self._normalizer(), correct_all)
            self._steps_since_scaling = 0

    def _fit_model(self, real: RealData, length: int = 1) -> dict[str, float]:
        """:param length: In ordinary fits."""
        with self._timed("model_fit"):
            run = self._update_runner() if self.gradient_horizon > 0 else eagerly
            figures = self._fit_world(real, length * self.model_gradient_steps, run)
        for name, value in figures.items():
            self.logger.record(f"model/{name}", value)
        self._imagined = None
        return figures

    def _pessimism(self) -> float:
        return rules.PESSIMISM * self._starts_from_data if self.pessimism == "auto" else float(self.pessimism)

    def _optimism(self, batch_size: int) -> Optimism | None:
        return None

    def _distrust(self) -> Distrust | None:
        if self._pessimism() == 0:
            return None
        world = self.world_model
        cost = self._pessimism() * self.policy.view(self._normalizer()).reward_std
        return Distrust(world.dynamics.predictors()[0], th.as_tensor(self._trusted, device=self.device), cost)

    def _simulator(self, batch_size: int) -> Simulator:
        parts = self._imagination(), self._structure(), batch_size
        return Simulator(*parts, self._optimism(batch_size), self._update_runner(), self._distrust())

    def _n_given_starts(self) -> int:
        return 0 if self.start_state_fn is None else round(self.start_state_ratio * self.n_rollouts)

    def _start_states(self, real: RealData) -> Tensor:
        n_given = self._n_given_starts()
        draw = prized_states if self.gradient_horizon > 0 else any_states
        if self._falls_end_nothing():
            draw = partial(untrapped_states, early_share=rules.early_share(self._n_known(), self._pessimism() > 0))
        starts = visited_states(real, self.world_model, self.n_rollouts - n_given, draw)
        if self.start_state_fn is None or n_given == 0:
            return starts
        return th.cat([starts, given_states(self.start_state_fn, n_given, self.policy.layout, self.device)])

    def _imagine(self, real: RealData) -> dict[str, float]:
        length = max(round(self._now("rollout_length")), 1)
        with self._timed("rollouts"):
            if self._pessimism() > 0 and self._imagined is None:
                deviations = self.world_model.epistemic_deviations(real.sample(N_TRUSTED))
                self._trusted = trusted_deviations(deviations).cpu().numpy()
            starts = self._start_states(real)
            if self.gradient_horizon > 0:
                n_visited = self.n_rollouts - self._n_given_starts()
                self._imagined, figures = self._simulator(self.batch_size).survey(starts, n_visited, length, self.gamma)
            else:
                self._imagined, deviation = self._imagination().rollouts(starts, length, self.rollout_n_steps, self.gamma)
                figures = {"epistemic_std": float(deviation), "mean_length": len(self._imagined.obs) / self.n_rollouts}
        self._steps_since_rollouts = 0
        for name, value in (figures | {"rollout_length": length}).items():
            self.logger.record(f"imagined/{name}", value)
        return figures

    def _updates_ahead(self) -> float:
        if self.gradient_steps is None:
            return rules.updates_ahead(self._task_size(), self._n_known(), self._total_timesteps - self.num_timesteps)
        return super()._updates_ahead()

    def _learning_rate(self) -> float:
        by_rule = self.lr_schedule is self._schedule_by_rule
        rate = (
            rules.learning_rate(self._task_size(), self._n_updates)
            if by_rule
            else self.lr_schedule(self._current_progress_remaining)
        )
        self._set_learning_rate(rate)
        return rate

    def _update_agent(
        self, real: RealData, n_real: int, gradient_steps: int, batch_size: int, with_actor: bool = True
    ) -> None:
        with self._timed("updates"):
            rate = th.tensor(self._learning_rate(), device=self.device)
            agent = Agent(
                self.policy, *self._learner(), self._update_runner(), self._normalizer(), self.gamma, rate, self._n_updates
            )
            flags = self._actor_turns(gradient_steps) if with_actor else [False] * gradient_steps
            if self.gradient_horizon > 0 and n_real < batch_size:
                assert self._imagined is not None
                lengths = self.gradient_horizon, max(self.gradient_horizon, self.rollout_n_steps)
                simulator = self._simulator(batch_size)
                is_guarded = rules.guards_against_falls(self._task_size(), self._n_known())
                expectile = rules.expectile(self._falls_end_nothing(), is_guarded)
                losses = agent.follow_gradients(simulator, real, n_real, self._imagined.obs, *lengths, expectile, flags)
            else:
                losses = agent.replay(real, n_real, self._imagined, batch_size, flags)
            self._n_updates += gradient_steps
            self._log_updates(th.stack(losses).sum(0).tolist(), gradient_steps, sum(flags), agent.structure.learn_ent_coef)
