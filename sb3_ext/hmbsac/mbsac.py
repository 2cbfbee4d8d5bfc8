"""MBSAC: SAC trained inside a learned model (Janner et al. 2019), by value gradients through it (Amos et al. 2021)."""

import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import FloatSchedule
from torch import Tensor
from tqdm.auto import tqdm

from sb3_ext.checkpoint.plain import capture_generators, restore_generators
from sb3_ext.common.arguments import FunctionLike, require_count, resolve_function
from sb3_ext.common.feedback import pickled
from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.common.replay import close_episodes
from sb3_ext.common.saved_models import ModelPath
from sb3_ext.common.schedules import ScheduleLike, make_schedule
from sb3_ext.common.spaces import Batch, SpacesOnly, conform, default_policy, take
from sb3_ext.common.threads import training_threads
from sb3_ext.demonstrations.loading import DemonstrationsLike
from sb3_ext.hmbsac import defaults, drift, migrate, offline, own_loop, questions, saved_steps, starts, training
from sb3_ext.hmbsac.acting import Acting, Orders
from sb3_ext.hmbsac.fitting import FitSettings
from sb3_ext.hmbsac.forecast import ReturnEstimate, Simulation
from sb3_ext.hmbsac.growth import widened
from sb3_ext.hmbsac.history import Window
from sb3_ext.hmbsac.imagine import Trajectory, training_residuals
from sb3_ext.hmbsac.learner import Setting
from sb3_ext.hmbsac.limits import LimitKeeper
from sb3_ext.hmbsac.model.world_model import WorldModel
from sb3_ext.hmbsac.model_trainer import ModelTrainer
from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.hmbsac.replay import Ledger, Replay, Sequences
from sb3_ext.hmbsac.selection import Selector
from sb3_ext.hmbsac.task import Task, make_limits, user_function
from sb3_ext.hmbsac.terms import Optimism, Pessimism, Term
from sb3_ext.hmbsac.validation import check_settings, exogenous_columns, given_window
from sb3_ext.offpolicy.compiled_sac import CompiledSAC
from sb3_ext.offpolicy.compiler import MIN_UPDATES_TO_COMPILE, eagerly
from sb3_ext.offpolicy.observations import Normalizer
from sb3_ext.robotics.preloading import preload_demonstrations

SelfMBSAC = TypeVar("SelfMBSAC", bound="MBSAC")

# The attributes that hold the parts which keep books. A saved model holds their state.
PARTS = {
    "_ledger": Ledger,
    "_model_trainer": ModelTrainer,
    "_regimes": drift.Regimes,
    "_selector": Selector,
    "_keeper": LimitKeeper,
    "_acting": Acting,
    "_loop": own_loop.OwnLoop,
}
# Where there are limits, the model is fitted during the warm-up too, from this many steps on.
LEAST_DATA_TO_GUARD = 50


class MBSAC(CompiledSAC):
    """Model-based SAC. Arguments not listed here are SAC's. Intervals count environment steps, over all environments.

    Where an argument is None by default, ``sb3_ext.hmbsac.defaults`` sets it from the task's size and the data so far.

    :param learning_rate: Of the actor, the critics and the entropy coefficient.
    :param gradient_steps: Critic updates after every ``train_freq`` steps.
    :param policy_delay: Critic updates per update of the actor and the entropy coefficient.
    :param real_ratio: Share of real transitions in what the critics learn from, or its schedule. At 1 no model is fitted:
        that is plain SAC.
    :param model_type: "heteroscedastic", "homoscedastic" or "deterministic" ensemble, or "gp".
    :param model_kwargs: Arguments of ``WorldModel``, and through it of ``Ensemble`` or ``SparseGP``.
    :param model_learning_rate: The rate at which each fit starts, or its schedule. 2e-3 for an ensemble and 4e-2 for a GP.
    :param model_train_freq: Steps between fits.
    :param model_gradient_steps: Gradient steps in a fit.
    :param model_batch_size: Minibatch size of each member.
    :param holdout_ratio: Share of the real data that the model never trains on.
    :param calibrate: Scale the model's uncertainty by a temperature fitted on the holdout.
    :param rollout_freq: Steps between rounds of long rollouts. Each fit also starts one, and each replaces the last.
    :param n_rollouts: Rollouts in a round. Updates start from their states.
    :param rollout_length: Their length, or its schedule.
    :param rollout_n_steps: Imagined rewards summed into each target (n-step returns), if more than ``gradient_horizon``.
    :param sampling: "ds" steps by the elites' mean, and "ts1" by a random elite. By default "ts1", but for a GP.
    :param aleatoric_noise: Add the model's real errors to each imagined step. By default, unless it is deterministic.
    :param reward_fn: ``(obs, action, next_obs) -> (batch,)`` on tensors in the environment's units. Learned if None.
    :param termination_fn: The same for termination.
    :param start_state_fn: ``n -> n observations`` to start rollouts from, besides the visited ones.
    :param start_state_ratio: Share of rollouts that start from ``start_state_fn``, if there is one.
    :param torch_compile: Compile the update. "auto" does where that works and the run is long enough to repay it.
    :param gradient_horizon: Steps that the actor's gradient runs through the model: by default 5, or two more than the
        history's actions. At 0, SAC trains on imagined steps.
    :param warmup_policy: A controller ``f(obs) -> action`` for one environment, or its dotted path, in place of the random
        warm-up. Its ``reset``, if it has one, is called as each episode starts. The policy then starts as its clone.
    :param pessimism: What an imagined step costs where the model is unsure, in deviations of the reward. "auto" is 0 unless
        the model has learned from logs or has a ``warmup_policy``. Above 0, HMBSAC does not explore by optimism.
    :param history: The past steps that the model and the policy see: a number, (observations, actions), or "auto" to choose
        them from the data. With any, ``predict`` needs its state.
    :param exogenous: The columns that no action causes, such as setpoints and measured disturbances, by index or key.
    :param observation_limits: ``{column: (low, high)}`` to keep. None leaves a side open.
    :param constraint_fn: Other limits, as (batch, n) margins that must stay at or below 0. It is called as ``reward_fn`` is.
    :param max_action_change: The most that an action may move in a step, in its own units: one number, or one for each.
    :param backup_policy: The controller that takes over where the shield finds no safe action. By default ``warmup_policy``.
    :param shield: Where there are limits, look ahead in the model before each real action, and overrule an unsafe one.
    :param real_trials: Let real returns decide which actor ``predict`` uses. Otherwise it is the newest average.
    :param start_focus: How much more often rollouts start from well rewarded states and early in an episode. 0 is uniform.
    :param caution: What it costs that two members of the ensemble disagree about the return, as a share of that gap.
    :param cliff_weights: Bound the weight of a loss far beyond a typical return, so that it does not drown all else.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MlpPolicy": MBSACPolicy, "MultiInputPolicy": MBSACPolicy}
    _fixed_at_load = ("policy_kwargs", "model_type", "model_kwargs", "history")
    _takes_whole_numbers = True
    policy: MBSACPolicy
    _ledger: Ledger
    _model_trainer: ModelTrainer
    _regimes: drift.Regimes
    _selector: Selector
    _keeper: LimitKeeper
    _acting: Acting
    _loop: own_loop.OwnLoop
    # The states from which each mode's updates start.
    _starts: list[Tensor] | None

    def __init__(
        self,
        policy: str | type[MBSACPolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleLike | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int | None = None,
        batch_size: int = 128,
        tau: float = 0.03,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        action_noise: ActionNoise | None = None,
        ent_coef: str | float = "auto_0.1",
        target_entropy: str | float = "auto",
        policy_delay: int = 1,
        real_ratio: ScheduleLike = 0.0,
        model_type: Literal["heteroscedastic", "homoscedastic", "deterministic", "gp"] = "homoscedastic",
        model_kwargs: dict[str, Any] | None = None,
        model_learning_rate: ScheduleLike | None = None,
        model_train_freq: int | None = None,
        model_gradient_steps: int = 200,
        model_batch_size: int = 128,
        holdout_ratio: float = 0.1,
        calibrate: bool = False,
        rollout_freq: int = 50,
        n_rollouts: int = 256,
        rollout_length: ScheduleLike = 20,
        rollout_n_steps: int = 1,
        sampling: Literal["ds", "ts1"] | None = None,
        aleatoric_noise: bool | None = None,
        reward_fn: FunctionLike | None = None,
        termination_fn: FunctionLike | None = None,
        start_state_fn: FunctionLike | None = None,
        start_state_ratio: float = 0.5,
        torch_compile: bool | Literal["auto"] = "auto",
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        gradient_horizon: int | None = None,
        warmup_policy: FunctionLike | None = None,
        pessimism: float | Literal["auto"] = "auto",
        history: int | tuple[int, int] | Literal["auto"] = "auto",
        exogenous: Sequence[int | str] | None = None,
        observation_limits: Mapping[int | str, tuple[float | None, float | None]] | None = None,
        constraint_fn: FunctionLike | None = None,
        max_action_change: float | Sequence[float] | None = None,
        backup_policy: FunctionLike | None = None,
        shield: bool = True,
        real_trials: bool = True,
        start_focus: float = 1.0,
        caution: float = 1.0,
        cliff_weights: bool = True,
    ) -> None:
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            learning_rate,  # type: ignore[arg-type]
            buffer_size,
            learning_starts,  # type: ignore[arg-type]
            batch_size,
            tau,
            gamma,
            defaults.train_freq(gradient_steps) if train_freq is None else train_freq,
            gradient_steps,  # type: ignore[arg-type]
            action_noise,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            seed=seed,
            support_multi_env=True,
            sde_support=False,
            supported_action_spaces=(spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary),
        )
        self.ent_coef = ent_coef
        self.target_entropy = target_entropy
        self.policy_delay = policy_delay
        self.real_ratio = real_ratio
        self.model_type = model_type
        self.model_kwargs = model_kwargs or {}
        self.model_learning_rate = model_learning_rate
        self.model_train_freq = model_train_freq
        self.model_gradient_steps = model_gradient_steps
        self.model_batch_size = model_batch_size
        self.holdout_ratio = holdout_ratio
        self.calibrate = calibrate
        self.rollout_freq = rollout_freq
        self.n_rollouts = n_rollouts
        self.rollout_length = rollout_length
        self.rollout_n_steps = rollout_n_steps
        self.sampling = sampling
        self.aleatoric_noise = aleatoric_noise
        self.reward_fn = reward_fn
        self.termination_fn = termination_fn
        self.start_state_fn = start_state_fn
        self.start_state_ratio = start_state_ratio
        self.torch_compile = torch_compile
        self.gradient_horizon = gradient_horizon
        self.warmup_policy = warmup_policy
        self.pessimism = pessimism
        self.history = history
        self.exogenous = exogenous
        self.observation_limits = observation_limits
        self.constraint_fn = constraint_fn
        self.max_action_change = max_action_change
        self.backup_policy = backup_policy
        self.shield = shield
        self.real_trials = real_trials
        self.start_focus = start_focus
        self.caution = caution
        self.cliff_weights = cliff_weights
        self._train_freq_by_rule = train_freq is None
        # Whether the policy began from logs or from a controller, and so stays near its data.
        self._starts_from_data = False
        # Whether ``save`` adds the real steps, and whether it had to leave the backup controller out.
        self._saves_steps = self._lacks_backup = False
        # The steps that had been seen at the last round of long rollouts.
        self._n_at_survey = 0
        self._phase_seconds = dict.fromkeys(("model_fit", "rollouts", "updates"), 0.0)
        if _init_setup_model:
            self._setup_model()

    @classmethod
    def from_spaces(
        cls: type[SelfMBSAC], observation_space: spaces.Space, action_space: spaces.Space, **kwargs: Any
    ) -> SelfMBSAC:
        """A model with no environment, for ``learn_offline``, ``act`` and ``observe``. ``kwargs`` are the constructor's."""
        for name, space in (("observation_space", observation_space), ("action_space", action_space)):
            if not isinstance(space, spaces.Space):
                raise ValueError(f"{name} must be a Gymnasium space, such as Box(low, high), got {space!r}")
        model = cls(
            kwargs.pop("policy", default_policy(observation_space)), SpacesOnly(observation_space, action_space), **kwargs
        )
        model.env = None
        return model

    # Settings

    def _task_size(self) -> int:
        return spaces.flatdim(self.observation_space) + spaces.flatdim(self.action_space)

    def _check_settings(self) -> None:
        if self.learning_starts is None:
            self.learning_starts = defaults.warm_up(self._task_size())
        if self.train_freq is None:
            self.train_freq, self._train_freq_by_rule = defaults.train_freq(self.gradient_steps), True
        super()._check_settings()
        check_settings(self)

    def _apply_overrides(self, previous: dict[str, Any]) -> None:
        by_rule = defaults.train_freq(self.gradient_steps)
        if "train_freq" in previous:
            self._convert_train_freq()
            self._train_freq_by_rule &= self.train_freq == TrainFreq(by_rule, TrainFrequencyUnit.STEP)
        elif self._train_freq_by_rule:
            self.train_freq = by_rule
        if "max_action_change" in previous:
            self._limit_action_change()
        super()._apply_overrides(previous)
        changed = {name for name, value in previous.items() if repr(value) != repr(getattr(self, name, None))}
        if changed & {"reward_fn", "exogenous", "observation_limits", "constraint_fn"}:
            self._model_trainer.is_outdated, self._selector = True, Selector()
        if changed & {"observation_limits", "constraint_fn"}:
            self._keeper.forget_limits()
        if "pessimism" in previous:
            self._starts = None
        if changed & {"warmup_policy", "backup_policy"}:
            self._acting.warmup = self._acting.backup = None
        self._lacks_backup &= "backup_policy" not in previous

    def _setup_lr_schedule(self) -> None:
        rate = defaults.learning_rate(self._task_size(), 0) if self.learning_rate is None else self.learning_rate
        self.lr_schedule = FloatSchedule(make_schedule(rate, "learning_rate"))
        # Users of SB3 may replace the schedule itself, and then the default no longer holds.
        self._schedule_by_rule = self.lr_schedule if self.learning_rate is None else None

    def _auto_target_entropy(self) -> float:
        return self.policy.actions.target_entropy()

    def _horizon(self) -> int:
        by_rule = defaults.gradient_horizon(self.policy.window.n_actions)
        return by_rule if self.gradient_horizon is None else self.gradient_horizon

    def _pessimism(self) -> float:
        return defaults.PESSIMISM * self._starts_from_data if self.pessimism == "auto" else float(self.pessimism)

    def _focus(self) -> starts.Focus:
        return starts.Focus(self.start_focus, self.gamma)

    def _has_limits(self) -> bool:
        return self.observation_limits is not None or self.constraint_fn is not None

    def _n_known(self) -> int:
        """The steps seen of the task as it is now. After a change they are scarce again, and each is worth more updates."""
        return self._ledger.n_seen if self._regimes.is_settled else len(self._real_data())

    def _updates_due(self, n_steps: int) -> int:
        if self.gradient_steps is None:
            return round(n_steps * defaults.updates_per_step(self._task_size(), self._n_known()))
        return super()._updates_due(n_steps)

    def _updates_ahead(self) -> float:
        if self.gradient_steps is None:
            return defaults.updates_ahead(self._task_size(), self._n_known(), self._total_timesteps - self.num_timesteps)
        return super()._updates_ahead()

    def _least_updates_to_compile(self) -> float:
        # An update along a rollout gains about three times as much as SAC's.
        return 1 / 3 * MIN_UPDATES_TO_COMPILE

    def _data_needed(self) -> int:
        # A fitted model has remembered states to train on, and may have to follow a changed task soon.
        is_fitted = self._n_updates > 0 and self.world_model.n_fits > 0 and self._now("real_ratio") < 1
        return min(super()._data_needed(), defaults.steps_between_fits(self._task_size(), 0) if is_fitted else 2**62)

    # Building the parts

    @classmethod
    def _migrate(cls, path: ModelPath, saved: dict[str, Any]) -> dict[str, Any]:
        return super()._migrate(path, saved) | migrate.settings(saved)

    def _setup_model(self) -> None:
        if not hasattr(self, "_sb3_ext_format"):
            # A loaded model keeps the networks that it was saved with, whatever the defaults say now.
            for name in {"window", "max_action_change"} & self.policy_kwargs.keys():
                raise ValueError(f"policy_kwargs cannot hold {name}. Give history or max_action_change to the algorithm.")
            window = {"window": list(given_window(self.history) or (0, 0))}
            self.policy_kwargs = defaults.policy_kwargs(self._task_size()) | self.policy_kwargs | window
            if self.model_type != "gp":
                self.model_kwargs = defaults.ensemble_kwargs(self._task_size(), self.model_kwargs)
        elif self._sb3_ext_format < 3:
            self._before_migration = {name: vars(self).pop(name) for name in migrate.GONE if name in vars(self)}
        super()._setup_model()
        self._setup_networks()
        vars(self).update({name: part() for name, part in PARTS.items()})
        self._loop_is_ready, self._buffer_files = False, set[Path]()
        for name, state in vars(self).pop("_saved_parts", [{}])[0].items():
            getattr(self, name).load_state_dict(state)
        if (steps := vars(self).pop("_saved_steps", None)) is not None:
            self._use_steps(steps[0])
        if not hasattr(self, "_sb3_ext_format"):
            self._limit_action_change()

    def _setup_networks(self) -> None:
        """The world model and the optimisers that go with the policy."""
        self._setup_optimizers(self.policy.log_ent_coefs)
        self.world_model = WorldModel(self.policy.window, self.model_type, **self.model_kwargs).to(self.device)
        dynamics = self.world_model.dynamics
        trainable = [parameter for parameter in dynamics.parameters() if parameter.requires_grad]
        self.model_optimizer = th.optim.Adam(trainable, weight_decay=dynamics.weight_decay, fused=True)
        self.termination_optimizer = th.optim.Adam(self.world_model.endings.parameters(), 3e-3, fused=True)
        self._starts = None

    def _widen(self, window: Window) -> None:
        """The policy acts as before. The world model starts afresh, since what it learned lacked a part of the state."""
        old = self.policy
        kwargs: dict[str, Any] = self.policy_kwargs | {"window": list(window[2:])}
        policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **kwargs).to(self.device)
        vars(self).update(policy=policy, policy_kwargs=kwargs, _regimes=drift.Regimes())
        self._setup_networks()
        self.policy.load_state_dict(widened(old, policy))
        self._selector = Selector()

    def _limit_action_change(self) -> None:
        """The policy keeps this limit itself, and must know its last action for that."""
        must_widen = self.max_action_change is not None and self.policy.window.n_actions == 0
        if must_widen and self.world_model.n_fits > 0 and self.replay_buffer is not None and self.replay_buffer.size() == 0:
            raise ValueError(
                "max_action_change adds the last action to the state, which takes a new fit, and the model holds no steps. "
                "Load a model that was saved with_steps, or assign it after load_replay_buffer."
            )
        self.policy.limit_action_change(self.max_action_change)
        given = {} if self.max_action_change is None else {"max_action_change": np.asarray(self.max_action_change).tolist()}
        vars(self)["policy_kwargs"] = {k: v for k, v in self.policy_kwargs.items() if k != "max_action_change"} | given
        if must_widen:
            self._widen(self.policy.window._replace(n_actions=1))

    def _real_data(self) -> Replay:
        assert self.replay_buffer is not None
        return Replay(self.replay_buffer, self._ledger, self.policy, user_function(self.reward_fn, "reward_fn", self.policy))

    def _task(self) -> Task:
        policy = self.policy
        return Task(
            policy,
            self.world_model,
            Normalizer(self._vec_normalize_env, policy.layout, self.device),
            user_function(self.reward_fn, "reward_fn", policy),
            user_function(self.termination_fn, "termination_fn", policy),
            make_limits(self.observation_limits, self.constraint_fn, policy),
            self._keeper,
            exogenous_columns(self.exogenous, policy.layout),
            None if self.env is None else ObservationPipeline(self.env),
        )

    def _optimism(self, batch_size: int) -> Optimism | None:
        return None

    def _is_optimistic(self) -> bool:
        return False

    def _rollouts(self, batch_size: int) -> training.Rollouts:
        task, dynamics = self._task(), self.world_model.dynamics
        term: Term | None = self._optimism(batch_size)
        if self._pessimism() > 0:
            cost = self._pessimism() * self.policy.reward_scaler.std[0]
            term = Pessimism(dynamics.whole(self._bfloat16), self.world_model.trusted, -cost)
        members = dynamics.alternatives(self._bfloat16)
        return training.Rollouts(
            task.simulator()._replace(run=eagerly if self.model_type == "gp" else self._update_runner()),
            self.policy.agent(task.normalize, batch_size, term.n_rows if isinstance(term, Optimism) else 0, self._bfloat16),
            [dynamics.whole(self._bfloat16)] if self.sampling == "ds" else members,
            training_residuals(self.world_model) if dynamics.has_noise and self.aleatoric_noise is not False else None,
            term,
            task.penalty(),
            members,
            self.caution * defaults.caution_share(self._n_known()),
        )

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._phase_seconds[phase] += time.perf_counter() - start
        self.logger.record(f"time/{phase}", self._phase_seconds[phase])

    def _record(self, prefix: str, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self.logger.record(f"{prefix}/{name}", value)

    # Training

    def learn(
        self: SelfMBSAC,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfMBSAC:
        """As in SAC, but logging after every episode, since a run has few."""
        if self.env is None:
            raise ValueError("learn needs an environment: call set_env. Without one, use learn_offline, or act and observe.")
        if self.start_state_fn is not None:
            # It is tried now, before the warm-up has cost any steps, and leaves the random generators as they were.
            generators = capture_generators()
            starts.given_states(resolve_function(self.start_state_fn, "start_state_fn"), 2, self.policy)
            restore_generators(generators)
        self._loop, self._loop_is_ready = own_loop.OwnLoop(), False
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def train(self, gradient_steps: int, batch_size: int) -> None:
        if self._acting.warmup is not None and self._n_updates == 0:
            self._take_over(batch_size)
        self._acting.warmup = None
        if self._fit_is_due(batch_size):
            self._fit(batch_size)
        if self._starts is None or self._ledger.n_seen - self._n_at_survey >= self.rollout_freq:
            self._survey(batch_size)
        self._update_agent(self._actor_turns(gradient_steps), batch_size)

    def _uses_model(self, batch_size: int) -> bool:
        """Two steps at least are needed, to split into training and holdout data."""
        return round(self._now("real_ratio") * batch_size) < batch_size and len(self._real_data()) >= 2

    def _fit_is_due(self, batch_size: int) -> bool:
        real = self._real_data()
        interval = self.model_train_freq or defaults.steps_between_fits(self._task_size(), len(real))
        is_first = (self.world_model.n_fits if self._uses_model(batch_size) else self.policy.reward_scaler.count) == 0
        return self._model_trainer.is_outdated or bool(is_first) or self._ledger.n_new >= min(interval, real.capacity)

    def _fit(self, batch_size: int, is_long: bool = False) -> Sequences:
        """Bring the scales and the model up to date with the real steps, and return those.

        :param is_long: Fit for as long as the amount of data calls for, as after any change of what there is to learn.
        """
        trainer, real, run = self._model_trainer, self._real_data(), self._update_runner()
        with self._timed("model_fit"):
            data, has_changed, figures = trainer.read(self._task(), real, self._regimes, self._task_size())
            if has_changed:
                self._selector = Selector()
            window = self.policy.window
            if self.history == "auto":
                window = trainer.choose_history(self._task(), real, self._regimes, data, self.holdout_ratio)
            if window != self.policy.window:
                self.logger.info(f"history: {window.n_changes} observations and {window.n_actions} actions")
                self._widen(window)
                data = (real := self._real_data()).read()[0]
            task, world = self._task(), self.world_model
            data, rehearsed = trainer.prepare(task, real, self._regimes, data, self._n_updates > 0)
            if self._uses_model(batch_size):
                is_long |= self._n_updates > 0 and (trainer.is_outdated or bool(world.n_fits == 0))
                n_steps = self.model_gradient_steps * (defaults.offline_fits(len(real)) if is_long else 1)
                is_given = self.model_learning_rate is not None
                rate = self._now("model_learning_rate") if is_given else world.dynamics.default_learning_rate
                settings = FitSettings(
                    n_steps, self.model_batch_size, rate, self.holdout_ratio, self.calibrate, run, self._bfloat16
                )
                optimizers = self.model_optimizer, self.termination_optimizer
                figures |= trainer.fit(task, real, data, rehearsed, optimizers, settings, self._focus())
        self._record("model", figures | {"past_observations": world.window.n_changes, "past_actions": world.window.n_actions})
        self._ledger.n_new, trainer.is_outdated, self._starts = 0, False, None
        return data

    def _survey(self, batch_size: int) -> None:
        """Renew the states from which updates start, and move the scale of values and the limits' weights."""
        self._n_at_survey, policy = self._ledger.n_seen, self.policy
        if not self._uses_model(batch_size):
            steps = Trajectory.of(self._real_data().sample(self.n_rollouts), policy.output_dim)
            return training.track_values(policy, steps, steps.reward[0].isnan(), self.gamma, None)
        with self._timed("rollouts"), th.set_grad_enabled(self._update_runner().compiled):
            n_given = 0 if self.start_state_fn is None else round(self.start_state_ratio * self.n_rollouts)
            states = starts.draw(self.world_model.visited, self.n_rollouts - n_given)
            if self.start_state_fn is not None and n_given > 0:
                given = starts.given_states(resolve_function(self.start_state_fn, "start_state_fn"), n_given, policy)
                states = th.cat([states, given])
            length = max(round(self._now("rollout_length")), 1)
            self._take_note(training.survey(self._rollouts(batch_size), policy, states, length, self._focus()))

    def _take_note(self, survey: training.Survey) -> None:
        self._starts = survey.states
        self._record("imagined", survey.figures)
        if survey.margins is not None:
            self._keeper.adapt(survey.margins)
            self.logger.record("limits/weight", max(self._keeper.weights))

    def _update_agent(self, with_actor: list[bool], batch_size: int) -> None:
        with self._timed("updates"):
            policy, normalize, (structure, weights) = self.policy, self._task().normalize, self._learner()
            by_rule = self.lr_schedule is self._schedule_by_rule
            rate = (
                defaults.learning_rate(self._task_size(), self._n_updates)
                if by_rule
                else self.lr_schedule(self._current_progress_remaining)
            )
            self._set_learning_rate(rate)
            agent, imagined, horizon = policy.agent(normalize, batch_size, 0, self._bfloat16), None, 0
            if self._uses_model(batch_size):
                assert self._starts is not None
                rollouts, states, horizon = self._rollouts(batch_size), self._starts, self._horizon()
                agent, length = rollouts.agent, max(horizon, self.rollout_n_steps)
                imagined = partial(rollouts.for_update, states, length, horizon)
            number = policy.value_shift.new_tensor
            # A learned entropy coefficient has no unit. A fixed one is in that of the reward, as in SAC.
            ent_unit = policy.reward_scaler.std[0] if structure.learn_ent_coef else number(normalize.reward_std)
            numbers = number(self.gamma), number(round(self._now("real_ratio") * batch_size) / batch_size), number(rate)
            setting = Setting(horizon, policy.value_shift, policy.value_scale, ent_unit, *numbers, bool(self.cliff_weights))
            parts = structure, weights, setting, policy, agent, imagined, self._real_data()
            losses = training.train_agent(self._update_runner(), *parts, with_actor, self._n_updates)
            self._n_updates += len(with_actor)
            self._log_updates(losses, len(with_actor), sum(with_actor), structure.learn_ent_coef)
        if self._selector.follows_average:
            policy.choose_average()
        else:
            self.logger.record("train/trial_record", self._selector.record)

    def _take_over(self, batch_size: int) -> None:
        """Follow the controller that gathered the data: clone it, and let the critics catch up before the actor moves."""
        self._starts_from_data = True
        data = self._fit(batch_size, is_long=True)
        offline.clone(self.policy, self._task().normalize, data.steps)
        self._survey(batch_size)
        self._update_agent([False] * min(len(data.rows), offline.CRITICS_HEAD_START), batch_size)

    def learn_offline(
        self: SelfMBSAC,
        data: DemonstrationsLike = None,
        gradient_steps: int = 10_000,
        tb_log_name: str | None = None,
        progress_bar: bool = False,
    ) -> SelfMBSAC:
        """Learn from logs alone: fit the world model, and train a policy that distrusts it. ``learn`` goes on from there.

        :param data: Anything that ``load_demonstrations`` takes, with actions, and with rewards unless there is a
            ``reward_fn``. Those of its steps that are new are added to the replay buffer. With None, it trains on the buffer.
        :param gradient_steps: Updates of the policy. At 0, a new policy is a clone of the logged behaviour.
        """
        require_count("gradient_steps", gradient_steps, 0)
        if round(self._now("real_ratio") * self.batch_size) == self.batch_size:
            raise ValueError("learn_offline trains inside the model: it needs real_ratio below 1.")
        buffer, n_before = self._prepare_buffer(), self._real_data().buffer.pos
        if data is not None:
            reward_fn = offline.on_arrays(self._task().reward_fn, self.policy)
            preload_demonstrations(self, data, reward_fn=reward_fn, exact_actions=True, min_steps=2 * self.n_envs)
            offline.drop_repeats(buffer, n_before)
        elif buffer.size() < 2:
            raise ValueError("The model holds no steps. Give data, or load a model that was saved with_steps.")
        if not self._custom_logger:
            self._logger = self._new_logger(tb_log_name or f"{type(self).__name__}_offline")
        self._loop_is_ready, self._refilling, self._starts_from_data, self._selector = False, False, True, Selector()
        if self._runner is None or not self._runner.compiled:
            self._choose_runner(gradient_steps)
        with training_threads(self.policy), tqdm(total=gradient_steps, disable=not progress_bar) as bar:
            if self._n_updates == 0:
                self._take_over(self.batch_size)
            else:
                self._fit(self.batch_size, is_long=True)
            self.logger.dump(self._n_updates)
            for done in range(0, gradient_steps, offline.ROUND):
                n_steps = min(offline.ROUND, gradient_steps - done)
                self._survey(self.batch_size)
                self._update_agent(self._actor_turns(n_steps), self.batch_size)
                bar.update(n_steps)
                if (done + n_steps) % offline.LOG_FREQ == 0 or done + n_steps == gradient_steps:
                    self.logger.dump(self._n_updates)
        return self

    # Real steps

    def _on_env_reset(self) -> None:
        self._selector.interrupt()
        self._acting.warmup = self._acting.backup = None

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        obs = self._last_obs if self._vec_normalize_env is None else self._last_original_obs
        return self._decide(obs, learning_starts, action_noise, deterministic=False)

    def _decide(
        self, obs: Batch, learning_starts: int, noise: ActionNoise | None, deterministic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """A batch of actions, in the environment's units and as the buffer stores them."""
        is_trained, is_shielded = self._n_updates > 0, self.shield and self._has_limits()
        if is_shielded and self._lacks_backup:
            raise ValueError("The backup controller could not be saved with this model. Give backup_policy again, or None.")
        must_learn = is_shielded and (not is_trained or self._model_trainer.is_outdated)
        if must_learn and len(self._real_data()) >= LEAST_DATA_TO_GUARD and self._fit_is_due(self.batch_size):
            self._fit(self.batch_size)
        task, turn, acting, space = self._task(), self._selector.turn, self._acting, self.action_space
        orders = Orders(
            controller=None if is_trained else self.warmup_policy,
            # Until the first update gives it scales, the actor would act by the units of the observations.
            is_random=not is_trained and (self.num_timesteps < learning_starts or not self.policy.obs_scaler.count),
            is_trial=turn == "trial",
            is_optimistic=turn == "explore" and self._is_optimistic(),
            deterministic=deterministic,
            noise=noise,
        )
        states = self._real_data().states(self.policy.layout.flatten(obs, self.device))
        vectors = acting.want(task, states, orders, space)
        if is_shielded:
            vectors = acting.guard(task, states, vectors, self.backup_policy or self.warmup_policy, is_trained)
            self.logger.record("limits/overruled", acting.n_overruled / max(acting.n_guarded, 1))
        actions = self.policy.unscale_action(stored := self.policy.to_stored(vectors))
        return actions.clip(space.low, space.high).astype(space.dtype) if isinstance(space, spaces.Box) else actions, stored

    def _store_transition(
        self, replay_buffer: Any, action: Any, new_obs: Any, reward: Any, dones: np.ndarray, infos: Any
    ) -> None:
        self._ledger.count(replay_buffer)
        super()._store_transition(replay_buffer, action, new_obs, reward, dones, infos)
        step = self._acting.finish_step(self._task(), self._real_data(), self.policy.unscale_action(action))
        if self._n_updates > 0:
            self._selector.count(self.policy, step, self.real_trials, self._is_optimistic())
        if self._has_limits():
            self._record("limits", {"violations": self._keeper.n_violations, "worst_margin": self._keeper.worst_margin})

    # The user's own loop

    def _prepare_buffer(self) -> Any:
        """A model that was loaded without an environment has only a stand-in for its buffer."""
        assert self.replay_buffer is not None
        if self._expects_normalized_obs and self.env is None:
            raise ValueError("This model was trained under VecNormalize, so it needs its environment to learn on.")
        if self.env is None and self.replay_buffer.size() == 0:
            self.n_envs = 1
            self._renew_replay_buffer()
        return self.replay_buffer

    def _start_loop(self, obs: Batch) -> None:
        buffer = self._prepare_buffer()
        if buffer.n_envs != 1 or self._vec_normalize_env is not None:
            raise ValueError("act and observe serve one plant, in its own units. Load the model without its environments.")
        self.n_envs = 1
        self._fit_action_noise()
        if not self._custom_logger:
            self._logger = self._new_logger(type(self).__name__)
        if self.ep_info_buffer is None:
            self.ep_info_buffer, self.ep_success_buffer = (deque(maxlen=self._stats_window_size) for _ in range(2))
        if self.torch_compile == "auto":
            # The compiler could hold up any call, since a new kind of data may need new code.
            self._restore_runner(False)
        self.start_time, self._num_timesteps_at_start, self._loop_is_ready = time.time_ns(), self.num_timesteps, True
        if self._loop.acted_on is None and self._loop.episode_length == 0:
            self._on_env_reset()
        if buffer.size() > 0 and not own_loop.same_observation(obs, take(buffer.next_observations, (buffer.pos - 1, 0))):
            # The plant has gone on while nobody was watching.
            close_episodes(buffer)

    def act(self, obs: Batch, deterministic: bool = False) -> np.ndarray:
        """The action to try next. Call ``observe`` once it has been applied. ``predict`` acts without learning."""
        self._loop.check_turn()
        obs = conform("obs", obs, self.observation_space)
        if deterministic and self._n_updates == 0 and self.warmup_policy is None:
            raise ValueError("The policy is untrained, so any action is random. Call learn_offline, or give a warmup_policy.")
        if not self._loop_is_ready:
            self._start_loop(obs)
        if self._loop.acted_on is not None and not own_loop.same_observation(obs, self._loop.acted_on):
            self.skip_step()
        with training_threads(self.policy):
            [action], _ = self._decide(take(obs, None), self.learning_starts, self.action_noise, deterministic)
        self._loop.acted_on, self._loop.may_skip = obs, False
        return action

    def skip_step(self) -> None:
        """Give up the step that the last ``act`` began, as when the plant could not be reached."""
        assert self.replay_buffer is not None
        self._loop.acted_on = None
        close_episodes(self.replay_buffer)

    def observe(
        self, obs: Batch, action: np.ndarray, reward: float, next_obs: Batch, terminated: bool, truncated: bool
    ) -> None:
        """Store the step that the last ``act`` began, and train if that is due. A step that is refused stores nothing.

        :param action: The one that was applied, which may differ from the one that ``act`` gave.
        """
        given = own_loop.Outcome(obs, action, reward, next_obs, terminated, truncated)
        step = self._loop.accept(given, self.observation_space, self.action_space)
        if not self._loop_is_ready:
            self._start_loop(step.obs)
        done, stored = step.terminated or step.truncated, self.policy.to_stored(self.policy.to_vectors(step.action[None]))
        info = {"TimeLimit.truncated": step.truncated and not step.terminated}
        self._loop.acted_on, self._last_obs, self.num_timesteps = None, take(step.obs, None), self.num_timesteps + 1
        try:
            self._store_transition(
                self.replay_buffer, stored, take(step.next_obs, None), np.array([step.reward]), np.array([done]), [info]
            )
        finally:
            # A later ``learn`` must reset its environment.
            self._last_obs = None
        # The length of the run is unknown, so schedules stay where they are.
        self._total_timesteps = max(self._total_timesteps, self.num_timesteps)
        assert isinstance(self.train_freq, TrainFreq) and self.ep_info_buffer is not None
        n_steps = self._loop.steps_due(done, self.train_freq)
        if n_steps > 0 and (gradient_steps := self._updates_due(n_steps)) > 0 and self._ready_to_train():
            with training_threads(self.policy):
                self.train(gradient_steps, self.batch_size)
        if (episode := self._loop.count_reward(step.reward, done)) is not None:
            self.ep_info_buffer.append(episode)
            self._episode_num += 1
            if self.action_noise is not None:
                self.action_noise.reset()
        if self._loop.episode_length % own_loop.LOG_FREQ == 0:
            self.dump_logs()

    # Forecasts

    def simulate(
        self,
        obs: Batch,
        actions: np.ndarray,
        n_particles: int = 200,
        seed: int = 0,
        *,
        exogenous: np.ndarray | Mapping[int | str, np.ndarray] | None = None,
        past: tuple[Batch, np.ndarray] | None = None,
    ) -> Simulation:
        """What may follow from one raw observation under a sequence of actions. Quantiles over the particles give bands.

        :param actions: (steps, ...), in the environment's units.
        :param seed: It alone decides the particles, so two sequences of actions meet the same disturbances.
        :param exogenous: What the exogenous columns will show after each action: (steps, columns) in the order in which they
            were declared, or a dict of some of them.
        :param past: The observations before ``obs`` and the actions taken in them, the oldest first.
        """
        with training_threads(self.policy):
            return questions.simulate(self._task(), obs, actions, n_particles, seed, exogenous, past)

    def estimate_return(
        self,
        policy: Any,
        start_observations: Batch,
        n_steps: int,
        n_particles: int = 100,
        beta: float = 2.0,
        gamma: float = 1.0,
        seed: int = 0,
    ) -> ReturnEstimate:
        """A low, a mean and a high value for a policy's mean return. They know of no danger that the data never showed.

        :param policy: A controller ``f(obs) -> action`` for one environment, which may have a state and a ``reset``, or
            anything with SB3's ``predict``, which is asked for deterministic actions. Only copies of it are stepped.
        :param start_observations: One raw observation with which an episode starts, or a batch of them.
        :param beta: How many epistemic deviations the model may be wrong by, on every step.
        :param gamma: The return is not discounted unless this is below 1.
        """
        with training_threads(self.policy):
            return questions.estimate_return(self._task(), policy, start_observations, n_steps, n_particles, beta, gamma, seed)

    # Saving

    def save(
        self,
        path: ModelPath,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
        *,
        with_steps: bool | None = None,
    ) -> None:
        """As in SB3, but an existing file is replaced only once the new one is whole.

        :param with_steps: Put the real steps into the same file, so that ``load`` brings both back. Once given, it holds for
            later saves, also after a load.
        """
        assert self.replay_buffer is not None
        self._saves_steps = self._saves_steps if with_steps is None else with_steps
        lacked, backup = (
            self._lacks_backup,
            self._has_limits() and ("backup_policy" if self.backup_policy else "warmup_policy"),
        )
        lost = [name for name in ("warmup_policy", "backup_policy") if pickled(getattr(self, name)) is None]
        self._lacks_backup |= backup in lost
        if self._n_updates > 0 and backup != "warmup_policy" and not isinstance(self.warmup_policy, str | Mapping):
            # It has done its part, and whoever loads the model need not have its code.
            lost.append("warmup_policy")
        if self._lacks_backup > lacked:
            warnings.warn(
                "The backup controller cannot be pickled, so it is not saved. Give backup_policy to load.", stacklevel=2
            )
        # In lists, since SB3 would also write the entries of a dict as text.
        self._saved_parts = [{name: getattr(self, name).state_dict() for name in PARTS}]
        self._saved_steps = [saved_steps.export_steps(self.replay_buffer)] if self._saves_steps else None
        try:
            super().save(path, [*(exclude or ()), *lost], include)
        finally:
            self._lacks_backup = lacked
            del self._saved_parts, self._saved_steps

    def _use_steps(self, steps: dict[str, Any]) -> None:
        assert self.replay_buffer is not None
        n_rows, n_envs = steps["rewards"].shape
        if n_rows > 0:
            self.replay_buffer = saved_steps.buffer_with(steps, self.replay_buffer, self.buffer_size)
            self._ledger.renumber(n_rows, n_envs)

    def load_replay_buffer(self, path: ModelPath, truncate_last_traj: bool = True) -> None:
        """As in SB3, but steps from other spaces are refused, and the model keeps its own ``buffer_size``."""
        own = self.replay_buffer
        super().load_replay_buffer(path, truncate_last_traj)
        loaded, self.replay_buffer = self.replay_buffer, own
        assert own is not None and loaded is not None
        saved_steps.refuse_foreign(loaded, own)
        resized = None
        if loaded.buffer_size != max(self.buffer_size // loaded.n_envs, 1):
            resized = saved_steps.buffer_with(saved_steps.export_steps(loaded), own, self.buffer_size)
        self._ledger.count(loaded)
        self.replay_buffer, self._loop_is_ready = resized or loaded, False
        if resized is not None:
            self._ledger.renumber(loaded.size(), loaded.n_envs)
        self._buffer_files |= saved_steps.files_of(path)

    def save_replay_buffer(self, path: ModelPath) -> None:
        """As in SB3, but atomic. A model that was loaded without its steps does not write over a file that it never read."""
        assert self.replay_buffer is not None
        saved_steps.refuse_overwrite(saved_steps.files_of(path) - self._buffer_files, self.replay_buffer, self._ledger.n_seen)
        super().save_replay_buffer(path)
        self._buffer_files |= saved_steps.files_of(path)

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto") -> None:
        """As in SB3, also for the files of earlier releases."""
        saved = load_path_or_dict
        if not isinstance(saved, dict):
            saved = load_from_zip_file(saved, device=device, load_data=False)[1]
        gone = vars(self).pop("_before_migration", None)
        super().set_parameters(migrate.parameters(self, saved, gone or {}), exact_match, device)
        if gone is not None:
            migrate.parts(self, saved, gone)

    def get_checkpoint_state(self) -> dict[str, Any]:
        """What an exact resume needs beyond the saved model."""
        return {"starts": self._starts and [states.cpu() for states in self._starts], **self._runner_state()}

    def set_checkpoint_state(self, state: dict[str, Any]) -> None:
        self._starts = [states.to(self.device) for states in state.get("starts") or ()] or None
        self._restore_runner(state["compiled"], state.get("bfloat16", False))

    def _excluded_save_params(self) -> list[str]:
        transient = "_starts", "_schedule_by_rule", "_loop_is_ready", "_buffer_files"
        return [*super()._excluded_save_params(), *PARTS, *transient]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        optimizers = [f"{name}_optimizer" for name in ("actor", "critic", "ent_coef", "model", "termination")]
        return ["policy", "world_model", *optimizers], []
