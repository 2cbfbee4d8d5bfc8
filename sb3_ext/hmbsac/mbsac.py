"""MBSAC: SAC trained inside a learned model (Janner et al. 2019), by value gradients through it (Amos et al. 2021)."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch as th
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import FloatSchedule
from torch import Tensor

from sb3_ext.checkpoint.plain import capture_generators, restore_generators
from sb3_ext.common.arguments import (
    FunctionLike,
    arguments_for,
    require_between,
    require_booleans,
    require_integers,
    resolve_function,
)
from sb3_ext.common.saved_models import ModelPath
from sb3_ext.common.schedules import ScheduleLike, make_schedule
from sb3_ext.hmbsac import defaults, migrate
from sb3_ext.hmbsac.learner import Chains, Inputs, Report, State, learn_step
from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.offpolicy.cloning import clone_actor
from sb3_ext.offpolicy.compiled_sac import CompiledSAC
from sb3_ext.offpolicy.compiler import MIN_UPDATES_TO_COMPILE, UpdateRunner, eagerly
from sb3_ext.offpolicy.losses import value_range
from sb3_ext.offpolicy.update import Setting
from sb3_ext.plants.algorithm import ModelBased
from sb3_ext.plants.identification import excitation
from sb3_ext.plants.replay import Sequences
from sb3_ext.plants.terms import Pessimism
from sb3_ext.plants.validation import check_sampling, check_schedule, given
from sb3_ext.world.model import default_width


class MBSAC(ModelBased, CompiledSAC):
    """Model-based SAC. Arguments not listed here are SAC's. Intervals count environment steps, over all environments.

    Where an argument is None by default, it is set from the task's size and the data so far.

    :param learning_rate: Of the actor, the critics and the entropy coefficient.
    :param gradient_steps: Updates after every ``train_freq`` steps. Each trains the model on one batch too.
    :param policy_delay: Critic updates per update of the actor and the entropy coefficient.
    :param real_ratio: Share of real transitions in what the critics learn from, or its schedule. At 1 no model is trained:
        that is plain SAC.
    :param model_type: "heteroscedastic", "homoscedastic" or "deterministic" ensemble, or "gp".
    :param model_kwargs: Arguments of ``WorldModel``, and through it of ``Ensemble`` or ``SparseGP``.
    :param model_learning_rate: The model's rate, or its schedule. 1.5e-3 for an ensemble and 4e-2 for a GP.
    :param model_train_freq: Steps between fits, at which the model takes in the new steps.
    :param model_gradient_steps: The model's gradient steps from one fit to the next. A fit makes those that updates have not.
    :param model_batch_size: Minibatch size of each member.
    :param holdout_ratio: Share of the real data that the dynamics are never trained on.
    :param calibrate: Scale the model's uncertainty by a temperature fitted on the holdout.
    :param rollout_freq: Steps after which all rollouts start afresh, as they do after each fit.
    :param n_rollouts: Rollouts that are under way. Each update goes on with a batch of them.
    :param rollout_length: Their mean length, or its schedule.
    :param rollout_n_steps: Imagined rewards summed into each target (n-step returns), if more than ``gradient_horizon``.
    :param sampling: "ds" steps by the elites' mean, and "ts1" by another elite at each step. By default "ts1", but for a GP.
    :param aleatoric_noise: Add predicted noise to each imagined step. By default, unless the model is deterministic.
    :param reward_fn: ``(obs, action, next_obs) -> (batch,)`` on tensors in the environment's units. If None, it is a goal
        environment's ``compute_reward``, or else learned.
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
    :param move_cost: What a squared move of an action costs, in the reward's units: one number, or one for each.
    :param backup_policy: The controller that takes over where the shield finds no safe action. By default ``warmup_policy``.
    :param shield: Where there are limits, look ahead in the model before each real action, and overrule an unsafe one.
    :param max_outage: The steps that the plant may go without a new action. The shield admits only what is safe that long.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MlpPolicy": MBSACPolicy, "MultiInputPolicy": MBSACPolicy}
    _with_weights = ("_starts_from_data", "_excitation")
    policy: MBSACPolicy
    real_ratio: ScheduleLike
    rollout_freq: int
    n_rollouts: int
    rollout_n_steps: int
    sampling: str | None
    aleatoric_noise: bool | None
    start_state_fn: FunctionLike | None
    start_state_ratio: float
    gradient_horizon: int | None
    pessimism: float | str
    # Whether the policy began from logs or from a controller, and so stays near its data.
    _starts_from_data = False
    # After logs, the deviation of the noise that moves each action as much as their own did.
    _excitation: Sequence[float] = ()
    # The steps that had been seen when the rollouts last started afresh.
    _n_at_rollouts = 0

    def __init__(
        self,
        policy: str | type[MBSACPolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleLike | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        tau: float = 0.03,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        action_noise: ActionNoise | None = None,
        ent_coef: str | float = "auto_0.1",
        target_entropy: str | float = "auto",
        policy_delay: int = 1,
        real_ratio: ScheduleLike = 0.4,
        model_type: Literal["heteroscedastic", "homoscedastic", "deterministic", "gp"] = "heteroscedastic",
        model_kwargs: dict[str, Any] | None = None,
        model_learning_rate: ScheduleLike | None = None,
        model_train_freq: int | None = None,
        model_gradient_steps: int | None = None,
        model_batch_size: int | None = None,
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
        move_cost: float | Sequence[float] | None = None,
        backup_policy: FunctionLike | None = None,
        shield: bool = True,
        max_outage: int = 0,
    ) -> None:
        self._train_freq_by_rule = train_freq is None
        train_freq = defaults.train_freq(gradient_steps) if train_freq is None else train_freq
        super().__init__(**arguments_for(MBSAC, locals()))

    # Settings

    def _check_settings(self) -> None:
        if self.train_freq is None:
            self.train_freq, self._train_freq_by_rule = defaults.train_freq(self.gradient_steps), True
        super()._check_settings()
        require_integers(self, 1, "rollout_freq", "n_rollouts", "rollout_n_steps")
        require_integers(self, 0, *given(self, "gradient_horizon"))
        require_integers(self, -1, *given(self, "gradient_steps"))
        require_booleans(self, *given(self, "aleatoric_noise"))
        require_between("start_state_ratio", self.start_state_ratio, 0, 1)
        check_schedule("real_ratio", self.real_ratio, 0, 1)
        for name in given(self, "rollout_length", "learning_rate"):
            check_schedule(name, getattr(self, name), 1 if name == "rollout_length" else 0)
        if self.pessimism != "auto":
            require_between("pessimism", self.pessimism, 0, math.inf)
        check_sampling(self.sampling, self.aleatoric_noise, self.model_type)
        if self._has_limits() and not self._uses_model():
            raise ValueError("Limits are kept by the model, and real_ratio=1 fits none.")

    def _apply_overrides(self, previous: dict[str, Any]) -> None:
        by_rule = defaults.train_freq(self.gradient_steps)
        if "train_freq" in previous:
            self._convert_train_freq()
            self._train_freq_by_rule &= self.train_freq == TrainFreq(by_rule, TrainFrequencyUnit.STEP)
        elif self._train_freq_by_rule:
            self.train_freq = by_rule
        super()._apply_overrides(previous)

    def _rate_by_rule(self, n_updates: int) -> float:
        return defaults.learning_rate(default_width(self._task_size()), n_updates)

    def _setup_lr_schedule(self) -> None:
        rate = self._rate_by_rule(0) if self.learning_rate is None else self.learning_rate
        self.lr_schedule = FloatSchedule(make_schedule(rate, "learning_rate"))
        # Users of SB3 may replace the schedule itself, and then the default no longer holds.
        self._schedule_by_rule = self.lr_schedule if self.learning_rate is None else None

    def _auto_target_entropy(self) -> float:
        return self.policy.actions.target_entropy()

    def _uses_model(self) -> bool:
        return self._now("real_ratio") < 1

    def _pessimism(self) -> float:
        return defaults.PESSIMISM * self._starts_from_data if self.pessimism == "auto" else float(self.pessimism)

    def _n_known(self) -> int:
        """The steps seen of the task as it is now. After a change they are scarce again, and each is worth more updates."""
        return self._ledger.n_seen if self._regimes.is_settled else len(self._replay())

    def _updates_due(self, n_steps: int) -> int:
        is_given = self.gradient_steps is not None
        return super()._updates_due(n_steps) if is_given else round(n_steps * defaults.updates_per_step(self._n_known()))

    def _updates_ahead(self) -> float:
        is_given, n_more = self.gradient_steps is not None, self._total_timesteps - self.num_timesteps
        return super()._updates_ahead() if is_given else defaults.updates_ahead(self._n_known(), n_more)

    def _model_pace(self) -> float:
        n_steps, n_new = self.n_envs * self.train_freq.frequency, self._fit_interval()  # type: ignore[union-attr]
        return defaults.model_pace(self._updates_due(n_steps) / n_steps * n_new, self._steps_of_fit(n_new))

    def _least_updates_to_compile(self) -> float:
        # An update along a rollout gains about three times as much as SAC's.
        return 1 / 3 * MIN_UPDATES_TO_COMPILE

    def _model_runner(self) -> UpdateRunner:
        return self._update_runner()

    # Building the parts

    @classmethod
    def _migrate(cls, path: ModelPath, saved: dict[str, Any]) -> dict[str, Any]:
        return super()._migrate(path, saved) | migrate.settings(saved)

    def _present_parameters(self, saved: dict[str, Any]) -> dict[str, Any]:
        return super()._present_parameters(migrate.parameters(self, saved))

    def _setup_model(self) -> None:
        if not hasattr(self, "_sb3_ext_format"):
            width = default_width(self._task_size())
            self.policy_kwargs = {"net_arch": [width, width], "activation_fn": "silu"} | self.policy_kwargs
        elif self._sb3_ext_format < 4:
            migrate.set_aside(self)
        super()._setup_model()

    def _setup_networks(self) -> None:
        super()._setup_networks()
        self._setup_optimizers()
        self._chains: dict[str, Chains] = {}

    def _try_functions(self) -> None:
        super()._try_functions()
        generators = capture_generators()
        self._given_starts()
        restore_generators(generators)

    def _given_starts(self) -> Tensor:
        n, layout = self.batch_size, self.policy.layout
        if self.start_state_fn is None:
            return self.world_model.visited[:1]
        try:
            starts = layout.flatten(resolve_function(self.start_state_fn, "start_state_fn")(n), self.device)
        except TypeError as error:
            raise ValueError(f"start_state_fn(n) must return n observations, but TypeError: {error}") from error
        if starts.shape != (n, layout.size) or not starts.isfinite().all():
            raise ValueError(
                f"start_state_fn(n) must return n finite observations, {(n, layout.size)}, got {tuple(starts.shape)}"
            )
        return self.policy.window.start(starts)

    # Training

    def train(self, gradient_steps: int, batch_size: int) -> None:
        if self._gate.warmup is not None and self._n_updates == 0:
            self._take_over(batch_size)
        elif self._fit_is_due():
            self._fit(trains=self._uses_model())
        if self._steps is not None:
            self._update(self._actor_turns(gradient_steps), batch_size, trains_model=self._uses_model())

    def _fit(self, is_long: bool = False, trains: bool = True) -> Sequences:
        data = super()._fit(is_long, trains)
        if self.policy.values[1] == 0:
            pays, discounts = data.steps.reward.new_tensor([th.inf, -th.inf]), self.gamma * (1 - data.steps.terminated)
            self.policy.values.copy_(value_range(data.steps.reward, discounts, pays, self.world_model.units().reward_std))
        self._n_at_rollouts = -self.rollout_freq
        return data

    def _step_arguments(self, batch_size: int, trains_model: bool) -> tuple[State, Inputs]:
        task, world, policy, (structure, learner) = self._task(), self.world_model, self.policy, self._learner()
        usual = defaults.gradient_horizon(policy.window.n_actions)
        horizon = usual if self.gradient_horizon is None else self.gradient_horizon
        horizon, length = (horizon, max(horizon, self.rollout_n_steps)) if self._uses_model() else (0, 0)
        by_rule = self._rate_by_rule(self._n_updates)
        rate = by_rule if self.lr_schedule is self._schedule_by_rule else self.lr_schedule(self._current_progress_remaining)
        self._set_learning_rate(rate)
        self._follow_normalizer()
        fit, frame, normalizer = self._model_fit(), task.frame(), self._vec_normalize_env
        # A learned entropy coefficient has no unit. A fixed one is in that of the reward, as in SAC.
        unit = (
            math.sqrt(normalizer.ret_rms.var + normalizer.epsilon)
            if normalizer is not None and normalizer.norm_reward
            else 1.0
        )
        has_noise = world.dynamics.has_noise and self.aleatoric_noise is not False
        numbers = rate, defaults.ENT_COEF_SPEEDUP * rate, self.gamma, unit, self._now("real_ratio")
        shares = self.start_state_ratio * (self.start_state_fn is not None), has_noise, 0.0
        model_rates = [each * self._model_pace() for each in fit.rates]
        tensors = world.visited.new_tensor([*numbers, *shares, *defaults.paces(self._n_updates), *model_rates])
        setting = Setting(*tensors[:5])._replace(**{"ent_unit": frame.units.reward_std} if structure.learn_ent_coef else {})
        # The space's bounds, and three deviations beyond what was seen.
        margin, terms = 3 * frame.units.inputs.std[: policy.layout.size], self._terms()
        frame = frame._replace(low=frame.low.maximum(world.seen[0] - margin), high=frame.high.minimum(world.seen[1] + margin))
        if self._pessimism() > 0:
            terms.append(Pessimism(world.trusted, self._pessimism() * frame.units.reward_std))
        is_dealt = self.sampling != "ds" and self.model_type != "gp"
        inputs = Inputs(
            frame,
            policy.agent(normalizer is not None, self._bfloat16),
            setting,
            task.rules,
            terms,
            [world.dynamics.deal(batch_size, turn, th.default_generator) if is_dealt else None for turn in range(length)],
            world.is_exogenous,
            (th.arange(batch_size, device=self.device) < self.n_rollouts) * (1 - length / self._now("rollout_length")),
            self._given_starts(),
            *tensors[5:8],
            *tensors[8:].chunk(2),
        )
        parts = structure._replace(horizon=horizon), learner._replace(values=policy.values), policy.average_actor.detached()
        return State(*parts, None, self._rollouts("agent", batch_size), fit.trainer, length, trains_model, True), inputs

    def _rollouts(self, whose: str, batch_size: int) -> Chains:
        n = max(self.n_rollouts, batch_size)
        if whose not in self._chains or len(self._chains[whose].alive) != n:
            self._chains[whose] = Chains.empty(n, self.policy.window.size, self.device)
        return self._chains[whose]

    def _run_steps(self, whose: str, state: State, inputs: Inputs, with_actor: list[bool]) -> Report:
        """One step for each flag. The report has the sums of their losses."""
        runner, task = self._update_runner(), self._task()
        functions = [function for function in (*task.rules, task.limits and task.limits.constraint_fn) if function is not None]
        for name in [function.name for function in functions if function.needs_cpu]:
            runner.graphs.give_up(f"{name} runs on the CPU")
        # The critics' head start would not repay a compile.
        run = runner if state.trainer.is_traceable and (self._n_updates > 0 or any(with_actor)) else eagerly
        # Pieces compile sooner than the whole does, which suits an agent that gets only some of the updates.
        fixed = {flag: (run, bool(functions) or whose != "agent", state._replace(with_actor=flag)) for flag in set(with_actor)}
        steps = {flag: runner.graphs.bind((whose, flag), learn_step, each, inputs) for flag, each in fixed.items()}
        total = inputs.beta.new_zeros(4)
        for flag in with_actor:
            total += (report := steps[flag]()).losses
        return report._replace(losses=total)

    def _update(self, with_actor: list[bool], batch_size: int, trains_model: bool) -> tuple[State, Inputs]:
        if self._ledger.n_seen - self._n_at_rollouts >= self.rollout_freq:
            self._n_at_rollouts = self._ledger.n_seen
            for chains in self._chains.values():
                chains.alive.zero_()
        state, inputs = self._step_arguments(batch_size, trains_model)
        report = self._run_steps("agent", state, inputs, with_actor)
        self._log_updates(report.losses, with_actor)
        self._reviewer.n_trained += len(with_actor) * trains_model * self._model_pace()
        if (limits := self._task().limits) is not None:
            with th.no_grad():
                self._keeper.adapt(limits.margins(*report.last_steps)[report.is_late | ~report.is_late.any()], len(with_actor))
            self.logger.record("limits/weight", max(self._keeper.weights))
        return state, inputs

    def _take_over(self, batch_size: int) -> Sequences:
        """Follow the controller that gathered the data: clone it, and let the critics catch up before the actor moves."""
        self._starts_from_data = True
        data, policy = self._fit(is_long=True), self.policy
        features = policy.agent(self._vec_normalize_env is not None).features(data.steps.obs)

        def sample(n: int) -> tuple[Tensor, Tensor]:
            rows = th.randint(len(features), (n,))
            return features[rows], data.steps.action[rows]

        clone_actor(
            policy.actor,
            policy.average_actor,
            sample,
            min(len(features), defaults.CLONING_STEPS),
            policy.actions.cloning_error,
        )
        self._update([False] * min(len(features), defaults.CRITICS_HEAD_START), batch_size, trains_model=False)
        return data

    def _train_offline(self, gradient_steps: int, at_once: int) -> Iterator[int]:
        if not self._uses_model():
            raise ValueError("learn_offline trains inside the model: it needs real_ratio below 1.")
        if self._runner is None or not self._runner.compiled:
            self._choose_runner(gradient_steps)
        is_first, self._starts_from_data = self._n_updates == 0, True
        data = self._take_over(self.batch_size) if is_first else self._fit(is_long=True)
        self._excitation = self._excitation or excitation(data, self.world_model).tolist()
        yield 0
        for done in range(0, gradient_steps, at_once):
            self._update(flags := self._actor_turns(min(at_once, gradient_steps - done)), self.batch_size, trains_model=False)
            self._record_losses()
            yield len(flags)

    # Real steps

    def _start_loop(self) -> None:
        super()._start_loop()
        if self.torch_compile == "auto":
            # The compiler could hold up any call, since a new kind of data may need new code.
            self._restore_runner(False)

    def _propose(self, states: Tensor, deterministic: bool) -> Tensor:
        policy, seen = self.policy, states if self._vec_normalize_env is None else self.policy.outer_scale()(states)
        if deterministic or not (self._excitation and self._pessimism() > 0 and policy.squash_output):
            return policy.decide(seen, deterministic)
        best = policy.decide(seen, deterministic=True)
        return (best + best.new_tensor(self._excitation) * th.randn_like(best)).clamp(-1, 1)

    # Saving

    def get_checkpoint_state(self) -> dict[str, Any]:
        chains = {whose: [part.cpu() for part in parts] for whose, parts in self._chains.items()}
        return super().get_checkpoint_state() | {"chains": chains, **self._runner_state()}

    def set_checkpoint_state(self, state: dict[str, Any]) -> None:
        super().set_checkpoint_state(state)
        self._chains = {
            whose: Chains(*(part.to(self.device) for part in parts)) for whose, parts in state.get("chains", {}).items()
        }
        self._restore_runner(state["compiled"], state.get("bfloat16", False))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_chains", "_schedule_by_rule"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return [*super()._get_torch_save_params()[0], "actor_optimizer", "critic_optimizer", "ent_coef_optimizer"], []
