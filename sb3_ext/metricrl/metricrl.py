"""MetricRL (Akrour, Tateo and Peters 2021)."""

import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_ext.common.arguments import steps_per_env
from sb3_ext.common.border import Border
from sb3_ext.common.files import atomic_write
from sb3_ext.common.losses import standardized
from sb3_ext.common.outliers import without_spikes
from sb3_ext.common.reward_unit import RewardTotals, totals_of_old_model
from sb3_ext.common.saved_models import ModelPath
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.common.stopping import at_end_of_learning
from sb3_ext.metricrl import fitting, losses, natural, paper_update, rules
from sb3_ext.metricrl.centres import CentreSearch
from sb3_ext.metricrl.losses import Anchor
from sb3_ext.metricrl.policies import MetricPolicy
from sb3_ext.metricrl.rollouts import Guided, RawStates, Samples
from sb3_ext.metricrl.teaching import BestRules, Course, Teacher, verdict
from sb3_ext.metricrl.validation import RATES, check_normalization, check_settings
from sb3_ext.onpolicy.base import ExtOnPolicy
from sb3_ext.onpolicy.episode_returns import EpisodeReturns
from sb3_ext.onpolicy.units import follow_units, turn_on_scaling

# What the entropy may fall by in an iteration: the paper's, and the most in a short run; and over a whole run.
SLOWEST_DECAY, FASTEST_DECAY, TOTAL_DECAY = 0.0075, 0.05, 2.2
# Imitation ends after this many trials without a gain, or this share of the run. Its noise is a share of the first.
PATIENCE, IMITATION_SHARE, TAUGHT_NOISE = 2, 0.75, 0.1
# The rollouts between two trials. After imitation, they last as long as a trial if that is longer.
N_PRACTICES = 3


class MetricRL(ExtOnPolicy):
    """The mean action is a blend of experts, each of which says: near this state, which really occurred, do this.

    Any argument not listed here is PPO's. ``learning_rate`` is the critics'.

    :param teacher: An SB3 model, its file, a Zoo run's folder, or a controller ``f(obs) -> action``. The rules are fitted
        to it first, then improved by the reward, and ``learn`` ends with those that did best in real episodes.
    :param temperature: τ: an expert's reach falls off as exp(−τ · distance²).
    :param distance_scale: What each dimension is divided by in that distance: a number, one for each dimension, or
        "auto" to learn them. Only with given scales is the update the paper's, which has ``delete``, ``n_proposals``,
        ``n_epochs`` and the three rates below.
    :param max_kl: The bound on each iteration's change of the policy, or its schedule.
    :param entropy_decay: The most that the entropy of each action falls in an iteration. "auto" allows 2.2 nats over the
        run. With given scales, as in the paper, it is that of all actions together, once that has halved.
    :param swap: Move the centres: along the gradient or, in the paper's update, to where they tell the experts apart better.
    :param delete: Replace experts that the policy can do without.
    :param n_proposals: The moves compared in one attempt to swap.
    :param n_experts: The number of rules, at least 3.
    :param weight_learning_rate: Of the experts' weights, or its schedule.
    :param action_learning_rate: Of their actions, or its schedule.
    :param std_learning_rate: Of the noise, or its schedule.
    :param n_steps: By default 3,200 over all environments, but at least 200 in each.
    :param n_epochs: Passes over a rollout for the experts.
    :param critic_epochs: The same for the critics.
    """

    # SB3 sends users of Dict observations to the second name, where they learn what is supported.
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MlpPolicy": MetricPolicy, "MultiInputPolicy": MetricPolicy}
    _fixed_at_load: ClassVar[tuple[str, ...]] = ("policy_kwargs", "n_experts", "temperature", "distance_scale")
    policy: MetricPolicy  # type: ignore[assignment]
    _reward_totals = RewardTotals()
    _variances: np.ndarray | float = 0.0
    _n_variances = 0
    _with_weights = ("_swap_size", "_n_floor_iterations")
    # Where ``VecNormalize`` clips the observations, in its deviations.
    _observation_clip = math.inf
    _course: Course | None = None
    _teacher: Teacher | None = None

    def __init__(
        self,
        policy: str | type[MetricPolicy],
        env: GymEnv | str | None,
        *,
        teacher: Any = None,
        n_experts: int = 20,
        temperature: float = 1.0,
        distance_scale: float | Sequence[float] | str = "auto",
        max_kl: ScheduleLike = "piecewise_0.5:0.15_1:0.005",
        entropy_decay: float | Literal["auto"] = "auto",
        swap: bool = True,
        delete: bool = True,
        n_proposals: int = 500,
        weight_learning_rate: ScheduleLike = 0.03,
        action_learning_rate: ScheduleLike = 0.03,
        std_learning_rate: ScheduleLike = 0.003,
        learning_rate: ScheduleLike = 3e-3,
        n_steps: int | None = None,
        batch_size: int = 640,
        n_epochs: int = 10,
        critic_epochs: int = 6,
        gamma: float = 0.99,
        gae_lambda: float = 0.9,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(
            policy,  # type: ignore[arg-type]
            env,  # type: ignore[arg-type]
            learning_rate,  # type: ignore[arg-type]
            steps_per_env(n_steps, env, 3200, 200),
            gamma,
            gae_lambda,
            ent_coef=0.0,
            vf_coef=1.0,
            max_grad_norm=math.inf,
            use_sde=False,
            sde_sample_freq=-1,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
            supported_action_spaces=(spaces.Box,),
        )
        self.n_experts, self.temperature, self.distance_scale = n_experts, temperature, distance_scale
        self.teacher, self.max_kl, self.entropy_decay = teacher, max_kl, entropy_decay
        self.swap, self.delete, self.n_proposals = swap, delete, n_proposals
        self.weight_learning_rate = weight_learning_rate
        self.action_learning_rate = action_learning_rate
        self.std_learning_rate = std_learning_rate
        self.batch_size, self.n_epochs, self.critic_epochs = batch_size, n_epochs, critic_epochs
        self._n_floor_iterations = 0
        self._swap_size = float(n_experts)
        if _init_setup_model:
            self._setup_model()

    def _check_settings(self) -> None:
        if isinstance(self.teacher, os.PathLike):
            vars(self)["teacher"] = os.fspath(self.teacher)
        check_settings(self)
        super()._check_settings()

    def _apply_overrides(self, previous: dict[str, Any]) -> None:
        super()._apply_overrides(previous)
        if hasattr(self, "_discounted_returns"):
            self._discounted_returns.gamma = self.gamma
        if previous.get("teacher", self.teacher) != self.teacher:
            self._teacher = self._course = None

    def _setup_model(self) -> None:
        turn_on_scaling(self)
        self._share_with_policy("n_experts", "temperature")
        super()._setup_model()
        # SB3 saves a tuple as a list.
        self._reward_totals = RewardTotals(*self._reward_totals)
        self.policy.value_unit = self._reward_totals.unit(self.gamma)

    @classmethod
    def _migrate(cls, path: ModelPath, saved: dict[str, Any]) -> dict[str, Any]:
        return super()._migrate(path, saved) | totals_of_old_model(saved)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        check_normalization(self)
        self._meet_teacher()
        self.policy.value_unit = self._reward_totals.unit(self.gamma)
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)

    def _on_env_reset(self) -> None:
        self._discounted_returns = EpisodeReturns(self.n_envs, self._stats_window_size, self.gamma)
        if self._course is not None and self._course.trial:
            self._course.trial = []

    def _meet_teacher(self) -> None:
        if self.teacher is not None and self._course is None:
            self._course = Course(trial=[] if self._n_updates > 0 else None)
        if self._course is None or not self._course.imitates:
            return
        if self.teacher is None:
            warnings.warn("The teacher was not saved, so only the reward is used. Give teacher to load.", stacklevel=5)
            self._course.imitates = False
        elif self._teacher is None or self._teacher.n_envs != self.n_envs:
            self._teacher = Teacher(self.teacher, self.n_envs, self.observation_space, self.action_space)

    def _on_schedules_start(self) -> None:
        if (course := self._course) is not None and self._n_updates > 0:
            # The task or the rules may have changed since the best return was measured.
            self._course = Course(course.imitates, course.lessons, trial=[])

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        callbacks = super()._init_callback(callback, progress_bar)
        if self._course is not None:
            assert isinstance(callbacks, CallbackList)
            callbacks.callbacks.insert(0, keeper := BestRules(self._course))
            keeper.init_callback(self)
            at_end_of_learning(self, keeper.on_training_end)
        return callbacks

    def collect_rollouts(self, env: VecEnv, *args: Any, **kwargs: Any) -> bool:
        trial = None if self._course is None else self._course.trial
        if trial == [] and not np.all(self._last_episode_starts):
            self._last_obs, self._last_episode_starts = Border(env).reset(), np.ones(self.n_envs, bool)
            self._on_env_reset()
        self.policy.is_on_trial, is_whole, start = trial is not None, False, self.num_timesteps
        if self._course is not None and self._course.imitates:
            env = Guided(env, self._guide)
        try:
            return (is_whole := super().collect_rollouts(env, *args, **kwargs))
        finally:
            self.policy.is_on_trial = False
            if trial and not is_whole and self.num_timesteps > start:
                trial.clear()

    def _guide(self, actions: np.ndarray) -> np.ndarray:
        """Untaught rules fall at once, so on their own they would never see the states of a good episode."""
        assert self._teacher is not None and self._last_episode_starts is not None
        self._rollout.advice.append(advice := self._teacher(self._rollout.states[-1], self._last_episode_starts))
        return actions if self.policy.is_on_trial else self._teacher.step_in(actions, advice, self.policy.log_std)

    def _rollout_observer(self) -> BaseCallback:
        self._rollout = RawStates()
        return self._rollout

    def train(self) -> None:
        self._fit_critics()
        samples = self._samples()
        self._follow_spread(samples)
        if self._n_updates == 0:
            self._place_experts(samples)
        if self._course is None:
            self._improve(samples)
        else:
            self._study(self._course, samples)
        self._n_updates += 1
        for expert, weight in enumerate(self.policy.weights.tolist()):
            self.logger.record(f"experts/weight_{expert}", weight)
        self._discounted_returns.add(np.array(self._rollout.rewards), np.array(self._rollout.dones))
        self._discounted_returns.log(self.logger, "rollout/ep_discounted_rew_mean")

    def _study(self, course: Course, samples: Samples) -> None:
        """Noisy rollouts, which change the rules, alternate with trials, in which they are held still."""
        self._compare_with_teacher(course, samples.states)
        is_practice, rollout_steps = course.trial is None, len(samples.states)
        if course.trial is not None:
            course.trial.append(np.array([self._rollout.rewards, self._rollout.dones], float))
            if (result := verdict(np.concatenate(course.trial, 1), course.best_return)) is None:
                return
            course.judge(result, self.policy.rules(), len(course.trial))
            self.logger.record("teacher/trial_return", result)
            self.logger.record("teacher/best_return", course.best_return)
            if course.imitates and (course.n_failures >= PATIENCE or self._current_progress_remaining < 1 - IMITATION_SHARE):
                course.file_lessons()
                course.imitates = False
            if not course.imitates:
                self.policy.load_state_dict(course.best or {}, strict=False)
        if course.imitates:
            self._fit(self.policy, course.file_lessons())
        elif is_practice:
            self._improve(samples)
        course.n_practices += is_practice
        is_last_chance = self._total_timesteps - self.num_timesteps < (course.trial_length + 1) * rollout_steps
        is_due = course.n_practices >= (N_PRACTICES if course.imitates else max(course.trial_length, N_PRACTICES))
        if is_due or (is_last_chance and (is_practice or course.imitates)):
            course.trial = []

    @th.no_grad()
    def _compare_with_teacher(self, course: Course, states: Tensor) -> None:
        """On this rollout's states for as long as the teacher is asked, and then on the lessons."""
        lessons, space = course.lessons, self.action_space
        if course.imitates:
            lessons = np.hstack([states.cpu().numpy(), np.concatenate(self._rollout.advice)], dtype=np.float32)
        if lessons is not None:
            low, high = space.low.ravel(), space.high.ravel()  # type: ignore[attr-defined]
            own = self.policy.mean(states.new_tensor(lessons[:, : -len(low)])).cpu().numpy().clip(low, high)
            misses = own - lessons[:, -len(low) :]
            self.logger.record("teacher/distance", np.sqrt(np.mean(misses**2)).item())
            if course.imitates:
                course.new_lessons.append((lessons, np.abs(misses / np.maximum(high - low, 1e-12)).mean(1)))

    @th.no_grad()
    def _fit(self, policy: MetricPolicy, lessons: np.ndarray) -> None:
        middle, spread = policy.default_action, self._spread()
        states, actions = middle.new_tensor(lessons).split([len(spread), len(middle)], 1)
        bound = middle.new_tensor(self.action_space.high).flatten() - middle  # type: ignore[attr-defined]
        holds_scales = not isinstance(self.distance_scale, str)
        policy.take(
            fitting.fit(policy.shape, states, actions - middle, bound, None if holds_scales else spread, self.temperature)
        )
        policy.log_std[:] = policy.log_action_unit + policy.log_std_init + math.log(TAUGHT_NOISE)

    def _improve(self, samples: Samples) -> None:
        policy = self.policy
        centres, _, old = policy.shape
        anchor = Anchor(losses.mixture_mean(policy.closeness(samples.states), old.weights, old.actions), old.log_std)
        if isinstance(self.distance_scale, str):
            self._improve_naturally(samples, anchor)
            n_swapped, n_deleted = int((policy.centres != centres).any(1).sum()), 0
        else:
            # The projections know nothing of scales.
            n_swapped, n_deleted = self._move_centres(samples, anchor) if self._n_updates % 2 == 1 else (0, 0)
            self._improve_by_projections(samples, anchor, self._entropy_floor(), hold_weights=n_swapped + n_deleted > 0)
        mean = policy.mean(samples.states) - policy.default_action
        self.logger.record("train/kl", (losses.mean_kl(mean, anchor) + losses.spread_kl(policy.log_std, anchor)).item())
        self.logger.record("train/entropy", losses.entropy(policy.log_std).item())
        self.logger.record("experts/swapped", n_swapped)
        self.logger.record("experts/deleted", n_deleted)

    @property
    def _kl_bound(self) -> float:
        # A schedule may end at 0, where the projections have no gradient.
        return max(self._now("max_kl"), losses.SLACK)

    @property
    def _entropy_step(self) -> float:
        if self.entropy_decay != "auto":
            return self.entropy_decay
        share = self.n_steps * self.n_envs / max(self._total_timesteps, 1)
        if not isinstance(self.distance_scale, str):
            return min(max(share, SLOWEST_DECAY), FASTEST_DECAY)
        # Much noise tunes the mean for that noise. Too little, too soon, leaves it in a local optimum.
        return min(TOTAL_DECAY * share, FASTEST_DECAY)

    def _flat(self, array: np.ndarray) -> Tensor:
        return th.as_tensor(array, dtype=th.float32, device=self.device).reshape(self.n_steps * self.n_envs, -1)

    def _samples(self) -> Samples:
        states, buffer = self._flat(np.array(self._rollout.states[:-1])), self.rollout_buffer
        actions = self._flat(buffer.actions) - self.policy.default_action
        return Samples(states, actions, standardized(self._flat(buffer.advantages)[:, 0]))

    def _minibatches(self, n_epochs: int) -> Iterator[Tensor]:
        for _ in range(n_epochs):
            yield from th.randperm(self.n_steps * self.n_envs, device=self.device).split(self.batch_size)

    def _fit_critics(self) -> None:
        obs, returns = self._flat(self.rollout_buffer.observations), self._flat(self.rollout_buffer.returns)
        follow_units(self.policy, self.rollout_buffer.observations)
        if self._n_updates == 0 and isinstance(self.distance_scale, str):
            self.policy.standardize_critics(self.rollout_buffer.observations)
        self._update_learning_rate(self.policy.optimizer)
        self._reward_totals = self._reward_totals.plus(np.array(self._rollout.paid), np.array(self._rollout.dones))
        self.policy.value_unit = unit = self._reward_totals.unit(self.gamma)
        self.logger.record("train/return_unit", unit)
        for rows in self._minibatches(self.critic_epochs):
            loss = ((self.policy.both_values(obs[rows]) - returns[rows]) / unit).square().mean()
            self.policy.optimizer.zero_grad()
            loss.backward()
            self.policy.optimizer.step()
        self.logger.record("train/value_loss", loss.item())
        if isinstance(self.distance_scale, str):
            # The advantages come from the critics that have seen this rollout. Steps are long, so the earlier ones lag.
            with th.no_grad():
                buffer, last = self.rollout_buffer, self.policy.obs_to_tensor(self._last_obs)[0]  # type: ignore[arg-type]
                buffer.values[:] = self.policy.predict_values(obs).view(buffer.values.shape).cpu().numpy()
                buffer.compute_returns_and_advantage(self.policy.predict_values(last), self._last_episode_starts)  # type: ignore[arg-type]

    def _follow_spread(self, samples: Samples) -> None:
        states = samples.states.cpu().numpy().reshape(self.n_steps, self.n_envs, -1)
        variances = without_spikes("the observations", states).var((0, 1), dtype=float)
        self._variances = self._variances + (variances - self._variances) / (self._n_variances + 1)
        self._n_variances += 1

    def _spread(self) -> Tensor:
        """√n times each feature's deviation within a rollout, over all so far. A feature that is constant keeps its scale."""
        deviation = self.policy.distance_scale.new_tensor(np.sqrt(self._variances))
        return th.where(deviation > 1e-6, deviation * math.sqrt(len(deviation)), self.policy.distance_scale)

    @th.no_grad()
    def _place_experts(self, samples: Samples) -> None:
        """The policy is still the default expert's alone, so none of this changes it."""
        given = self.distance_scale
        self.policy.distance_scale[:] = self._spread() if isinstance(given, str) else th.tensor(given).flatten()
        if isinstance(given, str) or self._course is not None:
            self.policy.scatter(samples.states)
        else:
            self.policy.centres[0] = samples.states[0]
            paper_update.centre_on_best(self.policy, th.arange(1, self.n_experts, device=self.device), samples)

    @th.no_grad()
    def _move_centres(self, samples: Samples, anchor: Anchor) -> tuple[int, int]:
        """The numbers of experts swapped and deleted."""
        policy, scale = self.policy, self.policy.distance_scale
        search, n_swapped, n_deleted = CentreSearch(samples.states / scale, anchor, self.temperature, self._kl_bound), 0, 0
        if self.swap:
            experts, rows, self._swap_size = search.swap(
                policy.centres / scale, policy.mixture, self._swap_size, self.n_proposals
            )
            policy.centres[experts], n_swapped = samples.states[rows], len(experts)
        if self.delete and (n_deleted := len(experts := search.deletable(policy.centres / scale, policy.mixture))):
            paper_update.centre_on_best(policy, experts, samples)
            policy.weights[experts] = search.refill_weight(policy.centres / scale, policy.mixture, experts)
        return n_swapped, n_deleted

    def _entropy_floor(self) -> float | None:
        log_std = self.policy.log_std.detach() - self.policy.log_action_unit
        initial, current = (
            losses.entropy(th.full_like(log_std, self.policy.log_std_init)).item(),
            losses.entropy(log_std).item(),
        )
        self._n_floor_iterations += self._n_floor_iterations > 0 or current <= initial / 2
        floor = losses.entropy_floor(initial, self._n_floor_iterations, self._entropy_step, current)
        return None if floor is None else floor + self.policy.log_action_unit.sum().item()

    def _improve_by_projections(self, samples: Samples, anchor: Anchor, min_entropy: float | None, hold_weights: bool) -> None:
        policy = self.policy
        for group, name in zip(policy.expert_optimizer.param_groups, RATES, strict=True):
            group["lr"] = self._now(name) * (
                policy.log_action_unit.mean().exp().item() if name == "action_learning_rate" else 1
            )
        batches = self._minibatches(self.n_epochs)
        paper_update.ascend(policy, samples, anchor, batches, self._kl_bound, min_entropy, hold_weights)
        if min_entropy is not None:
            self.logger.record("train/entropy_floor", min_entropy)

    @th.no_grad()
    def _improve_naturally(self, samples: Samples, anchor: Anchor) -> None:
        """One step of the natural gradient, which also moves the scales toward the spread of the states."""
        policy, max_kl = self.policy, self._kl_bound
        movers = natural.draw_movers(policy.centres)[: None if self.swap else 0]
        around = natural.Neighbourhood(policy.shape, samples.states, movers, self.temperature)
        noise = (samples.actions - anchor.mean) / anchor.log_std.exp()
        step = natural.direction(around.jacobian(), noise, samples.advantages, *around.springs(self._spread()), max_kl)
        self.logger.record("train/entropy_floor", floor := losses.entropy(anchor.log_std - self._entropy_step).item())
        policy.take(natural.within_bounds(around, *step, anchor, max_kl, floor))

    def explain(self, observation: np.ndarray) -> rules.Explanation:
        """Why the policy acts as it does on an observation, or a batch of them, as ``predict`` would be given it."""
        return rules.explain(self.policy, observation)

    def export(self, path: str | Path, feature_names: Sequence[str] | None = None) -> None:
        """Write the rules as JSON. They take raw observations, whether or not training normalised them."""
        content = rules.as_rules(self.policy, feature_names, self._observation_clip)
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        with atomic_write(Path(path)) as file:
            file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())

    def _excluded_save_params(self) -> list[str]:
        # Where a teacher is to be found is saved, and the teacher itself is not.
        is_named = isinstance(self.teacher, str | Mapping)
        return [*super()._excluded_save_params(), "_teacher", *([] if is_named else ["teacher"])]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "policy.expert_optimizer"], []
