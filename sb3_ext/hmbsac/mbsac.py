"""MBSAC: SAC trained inside a learned model (Janner et al. 2019), by value gradients through it (Amos et al. 2021)."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate
from torch import Tensor
from tqdm.auto import tqdm

from sb3_ext.common.arguments import FunctionLike, require_count
from sb3_ext.common.feedback import ControllerBank, make_controller
from sb3_ext.common.replay import n_transitions
from sb3_ext.common.schedules import ScheduleLike, make_schedule
from sb3_ext.common.threads import training_threads
from sb3_ext.demonstrations.loading import DemonstrationsLike
from sb3_ext.hmbsac import rules
from sb3_ext.hmbsac.model.losses import trusted_deviations
from sb3_ext.hmbsac.model.world_model import WorldModel
from sb3_ext.hmbsac.modelling import Modelling
from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.hmbsac.simulator import Distrust, Optimism, Simulator
from sb3_ext.hmbsac.start_states import given_states, visited_states
from sb3_ext.hmbsac.updates import Agent
from sb3_ext.hmbsac.validation import check_model, check_settings
from sb3_ext.offpolicy.cloning import clone_actor
from sb3_ext.offpolicy.compiled_sac import CompiledSAC
from sb3_ext.offpolicy.compiler import eagerly
from sb3_ext.offpolicy.observations import ObservationLayout
from sb3_ext.offpolicy.own_loop import OwnLoop
from sb3_ext.offpolicy.transitions import RealData, Transitions
from sb3_ext.robotics.preloading import preload_demonstrations

# Steps between updates of the policy's scales.
SCALE_FREQ = 20
# Offline updates between rounds of rollouts, and between lines of the log.
OFFLINE_ROUND, OFFLINE_LOG_FREQ = 100, 500
# The real transitions that set how far the model is trusted.
N_TRUSTED = 2048

SelfMBSAC = TypeVar("SelfMBSAC", bound="MBSAC")


class MBSAC(Modelling, OwnLoop, CompiledSAC):
    """Model-based SAC. Arguments not listed here are SAC's. Intervals count environment steps, over all environments.

    Where an argument is None by default, a rule in ``sb3_ext.hmbsac.rules`` sets it from the task's size and the data so far.

    :param learning_rate: Of the actor, the critics and the entropy coefficient.
    :param gradient_steps: Critic updates after every ``train_freq`` steps.
    :param policy_delay: Critic updates per update of the actor and the entropy coefficient.
    :param real_ratio: Share of real transitions in what the critics learn from, or its schedule. At 1 no model is fitted:
        that is plain SAC.
    :param model_type: "heteroscedastic", "homoscedastic" or "deterministic" ensemble, or "gp".
    :param model_kwargs: Arguments of ``WorldModel``, and through it of ``Ensemble`` or ``SparseGP``.
    :param model_learning_rate: A rate or its schedule. By default 1e-3 for an ensemble and 2e-2 for a GP, and twice that
        at the start of a fit whose rate falls.
    :param model_train_freq: Steps between fits.
    :param model_gradient_steps: Most gradient steps in a fit.
    :param model_batch_size: Minibatch size of each member.
    :param model_patience: Holdout checks without progress, 50 gradient steps apart, that end a fit early. With None, each
        fit takes all its steps, at a falling rate.
    :param holdout_ratio: Share of the real data that the model never trains on.
    :param calibrate: Scale the model's deviations by a temperature fitted on the holdout.
    :param rollout_freq: Steps between rounds of rollouts. Each fit also starts one, and each replaces the last.
    :param n_rollouts: Rollouts in a round. Updates start from their states or, at ``gradient_horizon=0``, train on them.
    :param rollout_length: Their length, or its schedule.
    :param rollout_n_steps: Imagined rewards summed into each target (n-step returns), if more than ``gradient_horizon``.
    :param sampling: "ds" steps by the elites' mean, and "ts1" by a random elite. By default "ts1", but for a GP.
    :param aleatoric_noise: Add the noise that the model predicts to each imagined step. By default, if it predicts any.
    :param reward_fn: ``(obs, action, next_obs) -> (batch,)`` on tensors in the environment's units. Learned if None.
    :param termination_fn: The same for termination.
    :param start_state_fn: ``n -> n observations`` to start rollouts from, besides the visited ones.
    :param start_state_ratio: Share of rollouts that start from ``start_state_fn``, if there is one.
    :param torch_compile: Compile the update. "auto" does where that works and the run is long enough to repay it.
    :param gradient_horizon: Steps that the actor's gradient runs through the model. At 0, SAC trains on stored rollouts.
    :param auto_scale: Scale observations and rewards by their own statistics, so that their units do not matter.
    :param warmup_policy: A controller ``f(obs) -> action`` for one environment, or its dotted path, in place of the random
        warm-up. Its ``reset``, if it has one, is called as each episode starts. The policy then starts as its clone.
    :param pessimism: What an imagined step costs where the model is unsure, in deviations of the reward. "auto" is 0 unless
        the model has learned from logs or has a ``warmup_policy``. Above 0, HMBSAC does not explore by optimism.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MlpPolicy": MBSACPolicy, "MultiInputPolicy": MBSACPolicy}
    _fixed_at_load = ("policy_kwargs", "model_type", "model_kwargs", "auto_scale")
    _before_format: ClassVar[dict[int, dict[str, Any]]] = {
        2: {"gradient_horizon": 0, "auto_scale": False, "_train_freq_by_rule": False}
    }
    policy: MBSACPolicy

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
        model_patience: int | None = None,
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
        gradient_horizon: int = 5,
        auto_scale: bool = True,
        warmup_policy: FunctionLike | None = None,
        pessimism: float | Literal["auto"] = "auto",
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
            rules.train_freq(gradient_steps) if train_freq is None else train_freq,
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
            supported_action_spaces=(spaces.Box,),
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
        self.model_patience = model_patience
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
        self.auto_scale = auto_scale
        self.warmup_policy = warmup_policy
        self.pessimism = pessimism
        self._starts_from_data = False
        # The members' disagreement up to which a step costs nothing, for each output.
        self._trusted = np.ones(1, np.float32)
        self._controllers: ControllerBank | None = None
        self._train_freq_by_rule = train_freq is None
        self._steps_since_scaling = 0
        self._steps_since_rollouts = 0
        self._phase_seconds = dict.fromkeys(("model_fit", "rollouts", "updates"), 0.0)
        if _init_setup_model:
            self._setup_model()

    def _check_settings(self) -> None:
        if self.learning_starts is None:
            self.learning_starts = rules.warm_up(self._task_size())
        if self.train_freq is None:
            self.train_freq, self._train_freq_by_rule = rules.train_freq(self.gradient_steps), True
        super()._check_settings()
        check_settings(self)

    def _apply_overrides(self, previous: dict[str, Any]) -> None:
        check_model(self)
        by_rule = rules.train_freq(self.gradient_steps)
        if "train_freq" in previous:
            self._convert_train_freq()
            self._train_freq_by_rule &= self.train_freq == TrainFreq(by_rule, TrainFrequencyUnit.STEP)
        elif self._train_freq_by_rule:
            self.train_freq = by_rule
        super()._apply_overrides(previous)
        if "pessimism" in previous:
            self._imagined = None
        if "warmup_policy" in previous:
            self._controllers = None

    def _setup_model(self) -> None:
        layout, task_size = ObservationLayout(self.observation_space), self._task_size()
        if not hasattr(self, "_sb3_ext_format"):
            # A loaded model keeps the networks that it was saved with, whatever the rules say now.
            self._share_with_policy("auto_scale")
            self.policy_kwargs = (
                rules.policy_kwargs(task_size) | self.policy_kwargs | {"value_gradients": self.gradient_horizon > 0}
            )
            if self.model_type != "gp":
                self.model_kwargs = rules.ensemble_kwargs(task_size, self.model_kwargs)
        super()._setup_model()
        self._setup_optimizers(self.policy.log_ent_coefs)
        self.world_model = WorldModel(
            layout.size, self.policy.action_dim, self.model_type, auto_scale=self.auto_scale, **self.model_kwargs
        ).to(self.device)
        check_model(self)

        dynamics = self.world_model.dynamics
        trainable = [parameter for parameter in dynamics.parameters() if parameter.requires_grad]
        self.model_optimizer = th.optim.Adam(trainable, weight_decay=dynamics.weight_decay, fused=True)
        self.termination_optimizer = th.optim.Adam(self.world_model.termination.parameters(), 3e-3, fused=True)
        self._imagined: Transitions | None = None
        self._complained_of = set()
        self._n_buffered, self._is_continued = 0, self._n_updates > 0

    def _setup_lr_schedule(self) -> None:
        rate = rules.learning_rate(self._task_size(), 0) if self.learning_rate is None else self.learning_rate
        self.lr_schedule = FloatSchedule(make_schedule(rate, "learning_rate"))
        # Users of SB3 may replace the schedule itself, and then the rule no longer holds.
        self._schedule_by_rule = self.lr_schedule if self.learning_rate is None else None

    def _on_env_reset(self) -> None:
        self._controllers = None

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.warmup_policy is None or self._n_updates > 0:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        if self._controllers is None:
            controller = make_controller(self.warmup_policy, "warmup_policy")
            self._controllers = ControllerBank(controller, n_envs, self.policy.action_space.shape, "warmup_policy")
        action = self._controllers(self._last_obs if self._vec_normalize_env is None else self._last_original_obs)
        space = self.policy.action_space
        if action_noise is not None:
            action = (
                action
                + action_noise().reshape(action.shape[1:] if n_envs == 1 else action.shape) * (space.high - space.low) / 2
            )
        action = action.clip(space.low, space.high).astype(space.dtype)
        return action, self.policy.scale_action(action)

    def _store_transition(
        self, replay_buffer: Any, action: Any, new_obs: Any, reward: Any, dones: np.ndarray, infos: Any
    ) -> None:
        super()._store_transition(replay_buffer, action, new_obs, reward, dones, infos)
        self._count_new(self.n_envs)
        if self._controllers is not None:
            self._controllers.reset(dones)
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
        if self._controllers is not None and self._n_updates == 0 and self.gradient_horizon > 0:
            self._take_over(self._real_data())
        self._controllers, real = None, self._real_data()
        if self.auto_scale:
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

    def _take_over(self, real: RealData) -> None:
        """Follow the controller that gathered the data: clone it, and let the critics catch up before the actor moves."""
        self._starts_from_data = True
        if self.auto_scale:
            self._update_scales(real)
        view = self.policy.view(self._normalizer())

        def sample(n: int) -> tuple[Tensor, Tensor]:
            steps = real.sample(n)
            return view.obs(steps.obs), steps.action

        clone_actor(self.policy.actor, self.policy.average_actor, sample, rules.cloning_steps(len(real)))
        if self._n_real(self.batch_size) < self.batch_size and real.buffer.size() >= 2:
            self._fit_model(real, rules.offline_fits(len(real)))
            self._imagine(real)
            self._update_agent(real, self._n_real(self.batch_size), min(len(real), 300), self.batch_size, with_actor=False)

    def learn_offline(
        self: SelfMBSAC,
        data: DemonstrationsLike,
        gradient_steps: int = 10_000,
        tb_log_name: str | None = None,
        progress_bar: bool = False,
    ) -> SelfMBSAC:
        """Learn from logs alone: fit the world model, and train a policy that distrusts it. ``learn`` goes on from there.

        :param data: Anything that ``load_demonstrations`` takes, with actions and rewards. It is added to the replay buffer.
        :param gradient_steps: Updates of the policy. At 0, the policy is a clone of the logged behaviour.
        """
        require_count("gradient_steps", gradient_steps, 0)
        if self.gradient_horizon == 0 or self._n_real(self.batch_size) == self.batch_size:
            raise ValueError(
                "learn_offline trains inside the model: it needs gradient_horizon above 0 and real_ratio below 1."
            )
        self._prepare_buffer()
        preload_demonstrations(self, data, exact_actions=True, min_steps=2 * self.n_envs)
        self._count_added()
        if not self._custom_logger:
            self._logger = self._new_logger(tb_log_name or f"{type(self).__name__}_offline")
        self._loop_is_ready, self._refilling = False, False
        self._starts_from_data = self._is_continued = True
        if self._runner is None or not self._runner.compiled:
            self._choose_runner(gradient_steps)
        with training_threads(self.policy), tqdm(total=gradient_steps, disable=not progress_bar) as bar:
            real = self._real_data()
            if self._n_updates == 0:
                self._take_over(real)
            else:
                if self.auto_scale:
                    self._update_scales(real)
                self._watch_for_drift()
                self._fit_model(real := self._real_data(), rules.offline_fits(len(real)))
            self.logger.dump(self._n_updates)
            for done in range(0, gradient_steps, OFFLINE_ROUND):
                n_steps = min(OFFLINE_ROUND, gradient_steps - done)
                self._imagine(real)
                self._update_agent(real, self._n_real(self.batch_size), n_steps, self.batch_size)
                bar.update(n_steps)
                if (done + n_steps) % OFFLINE_LOG_FREQ == 0 or done + n_steps == gradient_steps:
                    self.logger.dump(self._n_updates)
        return self

    def _update_scales(self, real: RealData) -> None:
        first = self.policy.obs_scaler.count == 0
        if first or self._steps_since_scaling >= SCALE_FREQ:
            self.policy.observe(real.latest(len(real) if first else self._steps_since_scaling), self._normalizer())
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
        return Distrust(world.dynamics.predictors()[0], *self._tensors([self._trusted]), cost)

    def _simulator(self, batch_size: int) -> Simulator:
        parts = self._imagination(), self._structure(), batch_size
        return Simulator(*parts, self._optimism(batch_size), self._update_runner(), self._distrust())

    def _n_given_starts(self) -> int:
        return 0 if self.start_state_fn is None else round(self.start_state_ratio * self.n_rollouts)

    def _start_states(self, real: RealData) -> Tensor:
        n_given = self._n_given_starts()
        starts = visited_states(real, self.world_model, self.n_rollouts - n_given, self.gradient_horizon > 0)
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

    def _least_updates_to_compile(self) -> float:
        # Each step of a differentiable rollout saves about as much as a whole SAC update.
        return super()._least_updates_to_compile() / max(self.gradient_horizon, 1)

    def _learning_rate(self) -> float:
        by_rule = self.lr_schedule is self._schedule_by_rule
        rate = (
            rules.learning_rate(self._task_size(), self._n_updates)
            if by_rule
            else self.lr_schedule(self._current_progress_remaining)
        )
        for optimizer in self._optimizers():
            update_learning_rate(optimizer, rate)
        self.logger.record("train/learning_rate", rate)
        return rate

    def _update_agent(
        self, real: RealData, n_real: int, gradient_steps: int, batch_size: int, with_actor: bool = True
    ) -> None:
        with self._timed("updates"):
            rate = th.tensor(self._learning_rate(), device=self.device)
            agent = Agent(
                self.policy, *self._learner(), self._update_runner(), self._normalizer(), self.gamma, rate, self._n_updates
            )
            flags = [with_actor and (self._n_updates + i + 1) % self.policy_delay == 0 for i in range(gradient_steps)]
            if self.gradient_horizon > 0 and n_real < batch_size:
                assert self._imagined is not None
                lengths = self.gradient_horizon, max(self.gradient_horizon, self.rollout_n_steps)
                losses = agent.follow_gradients(self._simulator(batch_size), real, n_real, self._imagined.obs, *lengths, flags)
            else:
                losses = agent.replay(real, n_real, self._imagined, batch_size, flags)
            self._n_updates += gradient_steps
            self._log_updates(th.stack(losses).sum(0).tolist(), gradient_steps, sum(flags), agent.structure.learn_ent_coef)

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
        check_model(self)
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def get_checkpoint_state(self) -> dict[str, Any]:
        """What an exact resume needs beyond the saved model."""
        return {
            "imagined": None if self._imagined is None else {k: v.cpu() for k, v in self._imagined._asdict().items()},
            "compiled": self._is_compiled(),
            "is_continued": self._is_continued,
        }

    def set_checkpoint_state(self, state: dict[str, Any]) -> None:
        assert self.replay_buffer is not None
        self._n_buffered, self._is_continued = n_transitions(self.replay_buffer), state.get("is_continued", False)
        if state["imagined"] is not None:
            self._imagined = Transitions(**{name: field.to(self.device) for name, field in state["imagined"].items()})
        self._restore_runner(state["compiled"])

    def _excluded_save_params(self) -> list[str]:
        # A controller that has done its part may hold what cannot be saved, such as a connection.
        spent = ["warmup_policy"] if self._n_updates > 0 and not isinstance(self.warmup_policy, str | Mapping) else []
        return [*super()._excluded_save_params(), "_imagined", "_schedule_by_rule", *spent]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        optimizers = [f"{name}_optimizer" for name in ("actor", "critic", "ent_coef", "model", "termination")]
        return ["policy", "world_model", *optimizers], []
