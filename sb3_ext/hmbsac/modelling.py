"""The half of MBSAC that keeps the world model true to the data, and answers questions with it."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ext.common.arguments import FunctionLike, require_between, require_count, resolve_function
from sb3_ext.common.replay import n_transitions
from sb3_ext.common.saved_models import ModelPath
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.common.spaces import Batch
from sb3_ext.common.threads import training_threads
from sb3_ext.hmbsac import drift, forecasts, questions, rules
from sb3_ext.hmbsac.complaints import drift_complaint, model_complaint, reward_complaint, termination_complaint
from sb3_ext.hmbsac.imagination import Imagination
from sb3_ext.hmbsac.model import disturbances
from sb3_ext.hmbsac.model.world_model import MAX_HOLDOUT, WorldModel
from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.hmbsac.start_states import missing_data
from sb3_ext.offpolicy.base import ExtOffPolicy
from sb3_ext.offpolicy.observations import Normalizer
from sb3_ext.offpolicy.transitions import RealData, Transitions

# A fit draws from at most this many real transitions, so that its cost stops growing with the buffer.
MAX_FIT_DATA = 100_000


def _as_arrays(tensors: tuple[th.Tensor, ...]) -> list[np.ndarray]:
    """Attributes are pickled, and a tensor would take its device along."""
    return [tensor.cpu().numpy() for tensor in tensors]


class Modelling(ExtOffPolicy):
    """The settings are described in ``MBSAC``."""

    policy: MBSACPolicy
    world_model: WorldModel
    model_optimizer: th.optim.Optimizer
    termination_optimizer: th.optim.Optimizer
    model_learning_rate: ScheduleLike | None
    model_train_freq: int | None
    model_gradient_steps: int
    model_batch_size: int
    model_patience: int | None
    holdout_ratio: float
    calibrate: bool
    gradient_horizon: int
    sampling: str | None
    aleatoric_noise: bool | None
    reward_fn: FunctionLike | None
    termination_fn: FunctionLike | None
    _complained_of: set[str]
    _phase_seconds: dict[str, float]

    _steps_since_fit = 0
    # The transitions in the buffer that have been counted, and those since the task last changed, if it has.
    _n_buffered = 0
    _n_current: int | None = None
    # Whether the model was loaded or learned from logs. Only then does a change of the task outdate the data before it.
    _is_continued = False
    # What speaks for a change of the task so far.
    _drift_evidence = 0.0
    # From the last fit, as arrays: a ``drift.Usual`` and ``Disturbances``.
    _usual: list[np.ndarray] | None = None
    _disturbances: list[np.ndarray] | None = None
    # Its errors on the latest steps, if imagined noise is drawn from them.
    _z_scores: np.ndarray | None = None

    def _task_size(self) -> int:
        return spaces.flatdim(self.observation_space) + spaces.flatdim(self.action_space)

    def _falls_end_nothing(self) -> bool:
        """Whether this is a larger task on which no episode had terminated by the last fit, which then kept its errors."""
        return self._z_scores is not None

    def _real_data(self) -> RealData:
        assert self.replay_buffer is not None
        return RealData(self.replay_buffer, self.policy.layout, self.device, self._n_current)

    def _n_known(self) -> int:
        """The real transitions that the agent has learned from, whether or not the buffer still holds them."""
        return max(int(self.world_model.input_scaler.count) + self._steps_since_fit, len(self._real_data()))

    def _normalizer(self) -> Normalizer:
        return Normalizer(self._vec_normalize_env, self.policy.layout, self.device)

    def _function(self, name: str) -> Callable[..., Any] | None:
        return None if getattr(self, name) is None else resolve_function(getattr(self, name), name)

    def _tensors(self, arrays: list[np.ndarray]) -> list[th.Tensor]:
        return [th.as_tensor(array, device=self.device) for array in arrays]

    def _count_new(self, n: int) -> None:
        """Take note of ``n`` transitions that have just entered the buffer."""
        assert self.replay_buffer is not None
        self._n_buffered = min(self._n_buffered + n, n_transitions(self.replay_buffer))
        self._steps_since_fit += n
        if self._n_current is not None:
            self._n_current += n

    def _count_added(self) -> None:
        """The same for any that were put there from outside."""
        assert self.replay_buffer is not None
        self._count_new(max(n_transitions(self.replay_buffer) - self._n_buffered, 0))

    def load_replay_buffer(self, path: ModelPath, truncate_last_traj: bool = True) -> None:
        super().load_replay_buffer(path, truncate_last_traj)
        assert self.replay_buffer is not None
        # It is taken to be the data that the model was fitted on.
        self._n_buffered = n_transitions(self.replay_buffer)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._phase_seconds[phase] += time.perf_counter() - start
        self.logger.record(f"time/{phase}", self._phase_seconds[phase])

    def _complain(self, subject: str, complaint: str | None) -> None:
        if complaint is not None and subject not in self._complained_of:
            self._complained_of.add(subject)
            warnings.warn(complaint, stacklevel=2)

    def _fit_is_due(self, real: RealData) -> bool:
        interval = self.model_train_freq or rules.steps_between_fits(self._task_size(), len(real))
        return int(self.world_model.n_fits) == 0 or min(self._steps_since_fit, len(real)) >= min(interval, real.capacity)

    @th.no_grad()
    def _watch_for_drift(self) -> None:
        """Judge the steps since the last fit, which the model has never seen."""
        world = self.world_model
        new = self._real_data().latest(min(self._steps_since_fit, MAX_HOLDOUT))
        if world.n_fits == 0 or len(new.obs) == 0:
            return
        learned = slice(None if self._learns_reward() else -1)
        errors = (world.errors(new) / world.target_scaler.std)[:, learned]
        self.logger.record("model/new_data_error", float(errors.square().mean()))
        if self._usual is None or (not self._is_continued and self._n_known() < drift.MIN_STEPS_FROM_SCRATCH):
            return
        usual = drift.Usual(*(part[learned] for part in self._tensors(self._usual)))
        surprise = drift.surprise(errors, world.epistemic_deviations(new)[:, learned], usual)
        self._drift_evidence = drift.next_evidence(self._drift_evidence, float(surprise.max()), len(errors))
        if self._drift_evidence > rules.evidence_for_drift(self._task_size()):
            index = int(surprise.argmax())
            subject = "the reward" if index == self.policy.layout.size else f"observation {index}"
            warnings.warn(drift_complaint(subject, len(errors), self._is_continued), stacklevel=2)
            # Until the model has been fitted on enough of the new task, the same change would be reported again.
            self._usual, self._drift_evidence = None, 0.0
            if self._is_continued:
                self._n_current = max(self._steps_since_fit // self.n_envs, 2) * self.n_envs

    def _learns_reward(self) -> bool:
        # A reward_fn that has no gradient borrows that of the learned reward.
        return self.reward_fn is None or self.gradient_horizon > 0

    def _fit_world(self, real: RealData, n_steps: int, run: Callable[..., Any]) -> dict[str, float]:
        world, missing = self.world_model, missing_data(real, self.world_model)
        rate = world.dynamics.default_learning_rate * (2 if self.model_patience is None else 1)
        self.model_optimizer.param_groups[0]["lr"] = (
            rate if self.model_learning_rate is None else self._now("model_learning_rate")
        )
        train, holdout = real.split(self.holdout_ratio, MAX_FIT_DATA)
        seen = everything = train.join(holdout)
        if missing > 0:
            changed = None if self._n_current is None else seen
            rehearsed = drift.rehearsal(world, self.policy, self._normalizer(), rules.n_rehearsed(missing), changed)
            train, everything = train.join(rehearsed), seen.join(rehearsed, drift.remembered_extremes(world, seen))
        n_new = self._steps_since_fit if world.n_fits > 0 else len(real)
        world.fit_terminal_bonus(everything)
        world.observe(real.latest(n_new))
        figures = world.fit(
            self.model_optimizer,
            train,
            holdout,
            max_steps=n_steps,
            batch_size=self.model_batch_size,
            patience=self.model_patience,
            learn_reward=self._learns_reward(),
            calibrate=self.calibrate,
            recent=real.latest(2 * n_new, self.holdout_ratio),
            run=run,
            remember=missing == 0,
        )
        if self.termination_fn is None or (
            self.gradient_horizon > 0 and rules.borrows_termination_gradient(self._task_size())
        ):
            world.fit_termination(self.termination_optimizer, everything, n_steps, self.model_batch_size)
        if missing == 0 and len(seen.obs) >= drift.MIN_OLD_STEPS:
            self._usual = _as_arrays(drift.usual_performance(world, Transitions(*(part[:MAX_HOLDOUT] for part in holdout))))
        if missing == 0 and self._learns_reward():
            stretch = real.consecutive(disturbances.stretch_length(self.policy.layout.size))
            self._disturbances = _as_arrays(disturbances.measure(world, stretch))
        if missing == 0 and self.gradient_horizon > 0:
            n_errors = rules.n_resampled_errors(self._task_size(), bool(seen.terminated.any()))
            self._z_scores = world.z_scores(real.latest(n_errors)).cpu().numpy() if n_errors else None
        self._complain("model", model_complaint(figures["error_vs_no_change"], len(holdout.obs)))
        for name, complaint in (("reward_fn", reward_complaint), ("termination_fn", termination_complaint)):
            if (function := self._function(name)) is not None:
                self._complain(name, complaint(function, self.policy, seen))
        self._steps_since_fit = 0
        return figures

    def _imagination(self) -> Imagination:
        dynamics = self.world_model.dynamics
        return Imagination(
            self.policy,
            self.world_model,
            self._normalizer(),
            reward_fn=self._function("reward_fn"),
            termination_fn=self._function("termination_fn"),
            random_member=dynamics.n_elites is not None if self.sampling is None else self.sampling == "ts1",
            aleatoric_noise=dynamics.has_noise if self.aleatoric_noise is None else self.aleatoric_noise,
            z_scores=None if self._z_scores is None else th.as_tensor(self._z_scores, device=self.device),
        )

    def _particles(self, starts: th.Tensor, n_steps: int, seed: int) -> forecasts.Particles:
        if self.world_model.n_fits == 0:
            raise ValueError("The world model has never been fitted. Call learn or learn_offline first.")
        noise = None if self._disturbances is None else disturbances.Disturbances(*self._tensors(self._disturbances))
        # A generator of its own, so that a question does not change how training goes on.
        return forecasts.Particles(self._imagination(), noise, starts, n_steps, th.Generator().manual_seed(seed))

    def simulate(self, obs: Batch, actions: np.ndarray, n_particles: int = 200, seed: int = 0) -> forecasts.Simulation:
        """What may follow from one raw observation under a sequence of actions. Quantiles over the particles give bands.

        :param actions: (steps, ...), in the environment's units.
        :param seed: It alone decides the particles, so two sequences of actions meet the same disturbances.
        """
        require_count("n_particles", n_particles)
        starts = questions.start_states(self.policy, obs, "obs", n_particles, many=False)
        plan, n_steps = questions.fixed_plan(self.policy, actions)
        with th.no_grad(), training_threads(self.policy):
            return questions.as_simulation(self.policy, *self._particles(starts, n_steps, seed).run(plan))

    def estimate_return(
        self,
        policy: Any,
        start_observations: Batch,
        n_steps: int,
        n_particles: int = 100,
        beta: float = 2.0,
        gamma: float = 1.0,
        seed: int = 0,
    ) -> forecasts.ReturnEstimate:
        """A low, a mean and a high value for a policy's mean return. They know of no danger that the data never showed.

        :param policy: A controller ``f(obs) -> action`` for one environment, which may have a state and a ``reset``, or
            anything with SB3's ``predict``, which is asked for deterministic actions.
        :param start_observations: One raw observation, or a batch of them.
        :param beta: How many epistemic deviations the model may be wrong by, on every step.
        :param gamma: The return is not discounted unless this is below 1.
        """
        require_count("n_particles", n_particles)
        require_count("n_steps", n_steps)
        require_between("beta", beta, 0, np.inf)
        require_between("gamma", gamma, 0, 1)
        starts = questions.start_states(self.policy, start_observations, "start_observations", n_particles, many=True)
        particles, plans = self._particles(starts, n_steps, seed), questions.policy_plans(self.policy, policy, len(starts))
        with training_threads(self.policy):
            return forecasts.bound_return(particles, plans, beta, gamma)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_complained_of", "_n_buffered", "_is_continued"]
