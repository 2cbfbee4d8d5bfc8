"""MBSAC: SAC trained on short rollouts of a learned model (Janner et al. 2019)."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, TypeVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, TrainFreq, TrainFrequencyUnit
from torch import Tensor

from sb3_ext.common.arguments import FunctionLike, resolve_function
from sb3_ext.common.base import ExtAlgorithm
from sb3_ext.common.safeguards import OffPolicySafeguards
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.hmbsac.imagination import Imagination
from sb3_ext.hmbsac.model.world_model import WorldModel
from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.hmbsac.start_states import given_states, missing_data, visited_states
from sb3_ext.hmbsac.validation import check_model, check_settings, initial_ent_coef
from sb3_ext.offpolicy.adam import adam_state
from sb3_ext.offpolicy.compiler import MIN_UPDATES_TO_COMPILE, UpdateRunner
from sb3_ext.offpolicy.observations import Normalizer, ObservationLayout
from sb3_ext.offpolicy.transitions import RealData, Transitions, agent_batches, mixed_batches
from sb3_ext.offpolicy.update import Learner, Structure

# Batches sampled at once. It bounds memory when ``gradient_steps`` is large.
BATCHES_AT_ONCE = 32
# A fit draws from at most this many real transitions, so that its cost stops growing with the buffer.
MAX_FIT_DATA = 100_000

SelfMBSAC = TypeVar("SelfMBSAC", bound="MBSAC")


class MBSAC(ExtAlgorithm, OffPolicySafeguards):
    """Model-based SAC. Arguments not listed here are SAC's. Intervals count environment steps, over all environments.

    :param learning_rate: Of the actor, the critics and the entropy coefficient.
    :param gradient_steps: Critic updates after every ``train_freq`` steps.
    :param policy_delay: Critic updates per update of the actor and the entropy coefficient.
    :param real_ratio: Share of real transitions in a batch, or its schedule. At 1 no model is fitted: that is plain SAC.
    :param model_type: "heteroscedastic", "homoscedastic" or "deterministic" ensemble, or "gp".
    :param model_kwargs: Arguments of ``WorldModel``, and through it of ``Ensemble`` or ``SparseGP``.
    :param model_learning_rate: A rate or its schedule. By default 1e-3 for an ensemble and 2e-2 for a GP.
    :param model_train_freq: Steps between fits.
    :param model_gradient_steps: Most gradient steps in a fit.
    :param model_batch_size: Minibatch size of each member.
    :param model_patience: Holdout checks without progress, 50 gradient steps apart, that end a fit early.
    :param holdout_ratio: Share of the real data that the model never trains on.
    :param calibrate: Scale the model's deviations by a temperature fitted on the holdout.
    :param rollout_freq: Steps between rounds of rollouts. Each fit also starts one, and each replaces the last.
    :param n_rollouts: Rollouts in a round.
    :param rollout_length: Their length, or its schedule.
    :param rollout_n_steps: Imagined rewards summed into each target (n-step returns).
    :param sampling: "ds" steps by the elites' mean, "ts1" by a random elite per sample and step.
    :param aleatoric_noise: Add the noise that the model predicts to each imagined step.
    :param reward_fn: ``(obs, action, next_obs) -> (batch,)`` on tensors in the environment's units. Learned if None.
    :param termination_fn: The same for termination.
    :param start_state_fn: ``n -> n observations`` to start rollouts from, besides the visited ones.
    :param start_state_ratio: Share of rollouts that start from ``start_state_fn``, if there is one.
    :param torch_compile: Compile the update. "auto" does where that works and the run is long enough to repay it.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MlpPolicy": MBSACPolicy, "MultiInputPolicy": MBSACPolicy}
    _fixed_at_load = ("policy_kwargs", "model_type", "model_kwargs")
    policy: MBSACPolicy

    def __init__(
        self,
        policy: str | type[MBSACPolicy],
        env: GymEnv | str | None,
        learning_rate: ScheduleLike = 1e-3,
        buffer_size: int = 1_000_000,
        learning_starts: int = 200,
        batch_size: int = 128,
        tau: float = 0.01,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 10,
        action_noise: ActionNoise | None = None,
        ent_coef: str | float = "auto_0.1",
        target_entropy: str | float = "auto",
        policy_delay: int = 2,
        real_ratio: ScheduleLike = 0.05,
        model_type: Literal["heteroscedastic", "homoscedastic", "deterministic", "gp"] = "heteroscedastic",
        model_kwargs: dict[str, Any] | None = None,
        model_learning_rate: ScheduleLike | None = None,
        model_train_freq: int = 100,
        model_gradient_steps: int = 200,
        model_batch_size: int = 128,
        model_patience: int = 3,
        holdout_ratio: float = 0.1,
        calibrate: bool = True,
        rollout_freq: int = 50,
        n_rollouts: int = 1000,
        rollout_length: ScheduleLike = 10,
        rollout_n_steps: int = 1,
        sampling: Literal["ds", "ts1"] = "ds",
        aleatoric_noise: bool = False,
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
    ) -> None:
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            learning_rate,  # type: ignore[arg-type]
            buffer_size,
            learning_starts,
            batch_size,
            tau,
            gamma,
            train_freq,
            gradient_steps,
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
        self._steps_since_fit = 0
        self._steps_since_rollouts = 0
        self._phase_seconds = dict.fromkeys(("model_fit", "rollouts", "updates"), 0.0)
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        layout = ObservationLayout(self.observation_space)
        check_settings(self)
        super()._setup_model()
        self.actor, self.critic = self.policy.actor, self.policy.critic
        self.policy.log_ent_coef.data.fill_(math.log(initial_ent_coef(self.ent_coef)))
        self.world_model = WorldModel(layout.size, self.policy.action_dim, self.model_type, **self.model_kwargs)
        self.world_model.to(self.device)
        check_model(self)

        self.actor_optimizer = th.optim.Adam(self.actor.parameters(), self.lr_schedule(1))
        self.critic_optimizer = th.optim.Adam(self.critic.parameters(), self.lr_schedule(1))
        self.ent_coef_optimizer = th.optim.Adam([self.policy.log_ent_coef], self.lr_schedule(1))
        dynamics = self.world_model.dynamics
        trainable = [parameter for parameter in dynamics.parameters() if parameter.requires_grad]
        self.model_optimizer = th.optim.Adam(trainable, weight_decay=dynamics.weight_decay, fused=True)
        self.termination_optimizer = th.optim.Adam(self.world_model.termination.parameters(), 3e-3, fused=True)
        self._imagined: Transitions | None = None
        self._runner: UpdateRunner | None = None

    def _store_transition(self, *args: Any, **kwargs: Any) -> None:
        super()._store_transition(*args, **kwargs)
        self._steps_since_fit += self.n_envs
        self._steps_since_rollouts += self.n_envs

    def train(self, gradient_steps: int, batch_size: int) -> None:
        assert self.replay_buffer is not None
        real = RealData(self.replay_buffer, self.policy.layout, self.device)
        n_real = min(max(round(self._now("real_ratio") * batch_size), 0), batch_size)
        if self.replay_buffer.size() < 2:
            # Too little to split into training and holdout data.
            n_real = batch_size
        if n_real < batch_size:
            due = self._steps_since_fit >= self.model_train_freq or self.world_model.n_fits == 0
            if due and missing_data(real, self.world_model) == 0:
                self._fit_model(real)
            if self._steps_since_rollouts >= self.rollout_freq or self._imagined is None:
                self._imagine(real)
        self._update_agent(real, n_real, gradient_steps, batch_size)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._phase_seconds[phase] += time.perf_counter() - start
        self.logger.record(f"time/{phase}", self._phase_seconds[phase])

    def _fit_model(self, real: RealData) -> None:
        world = self.world_model
        with self._timed("model_fit"):
            rate = (
                world.dynamics.default_learning_rate if self.model_learning_rate is None else self._now("model_learning_rate")
            )
            self.model_optimizer.param_groups[0]["lr"] = rate
            train, holdout = real.split(self.holdout_ratio, MAX_FIT_DATA)
            everything = Transitions(*map(th.cat, zip(train, holdout, strict=True)))
            world.fit_terminal_bonus(everything)
            world.observe(real.latest(self._steps_since_fit if world.n_fits > 0 else len(real)))
            figures = world.fit(
                self.model_optimizer,
                train,
                holdout,
                max_steps=self.model_gradient_steps,
                batch_size=self.model_batch_size,
                patience=self.model_patience,
                learn_reward=self.reward_fn is None,
                calibrate=self.calibrate,
            )
            if self.termination_fn is None:
                world.fit_termination(self.termination_optimizer, everything, self.model_gradient_steps, self.model_batch_size)
        for name, value in figures.items():
            self.logger.record(f"model/{name}", value)
        self._steps_since_fit = 0
        self._imagined = None

    def _imagination(self) -> Imagination:
        return Imagination(
            self.policy,
            self.world_model,
            Normalizer(self._vec_normalize_env, self.policy.layout, self.device),
            reward_fn=None if self.reward_fn is None else resolve_function(self.reward_fn, "reward_fn"),
            termination_fn=None if self.termination_fn is None else resolve_function(self.termination_fn, "termination_fn"),
            random_member=self.sampling == "ts1",
            aleatoric_noise=self.aleatoric_noise,
        )

    def _start_states(self, real: RealData) -> Tensor:
        n_given = 0 if self.start_state_fn is None else round(self.start_state_ratio * self.n_rollouts)
        starts = visited_states(real, self.world_model, self.n_rollouts - n_given)
        if self.start_state_fn is None or n_given == 0:
            return starts
        return th.cat([starts, given_states(self.start_state_fn, n_given, self.policy.layout, self.device)])

    def _imagine(self, real: RealData) -> None:
        length = max(round(self._now("rollout_length")), 1)
        with self._timed("rollouts"):
            starts = self._start_states(real)
            self._imagined, deviation = self._imagination().rollouts(starts, length, self.rollout_n_steps, self.gamma)
        self._steps_since_rollouts = 0
        self.logger.record("imagined/epistemic_std", float(deviation))
        self.logger.record("imagined/rollout_length", length)
        self.logger.record("imagined/mean_length", len(self._imagined.obs) / self.n_rollouts)

    def _update_runner(self) -> UpdateRunner:
        if self._runner is None:
            assert isinstance(self.train_freq, TrainFreq)
            steps_per_round = self.n_envs * self.train_freq.frequency
            if self.train_freq.unit == TrainFrequencyUnit.EPISODE:
                steps_per_round = max(self.num_timesteps - self._num_timesteps_at_start, 1)
            per_step = self.gradient_steps / steps_per_round if self.gradient_steps >= 0 else 1
            repays = per_step * (self._total_timesteps - self.num_timesteps) >= MIN_UPDATES_TO_COMPILE
            compiled = repays if self.torch_compile == "auto" else bool(self.torch_compile)
            self._runner = UpdateRunner(compiled, self.torch_compile != "auto", self.device)
            self.logger.info(
                f"torch_compile={self.torch_compile!r}: {'compiling the update' if compiled else 'running eagerly'}"
            )
        return self._runner

    def _learner(self) -> tuple[Structure, Learner]:
        policy = self.policy
        learn_ent_coef = str(self.ent_coef).startswith("auto")
        if not learn_ent_coef:
            policy.log_ent_coef.data.fill_(math.log(initial_ent_coef(self.ent_coef)))
        target_entropy = float(-policy.action_dim if self.target_entropy == "auto" else self.target_entropy)
        functions = policy.actor.function, policy.critic.function
        actor, critic, ent_coef = map(adam_state, (self.actor_optimizer, self.critic_optimizer, self.ent_coef_optimizer))
        return (
            Structure(*functions, policy.action_dim, self.tau, target_entropy, learn_ent_coef),
            Learner(actor, critic, ent_coef, [weight.detach() for weight in policy.critic_target.parameters()]),
        )

    def _update_agent(self, real: RealData, n_real: int, gradient_steps: int, batch_size: int) -> None:
        with self._timed("updates"):
            self._update_learning_rate([self.actor_optimizer, self.critic_optimizer, self.ent_coef_optimizer])
            rate = th.tensor(self.lr_schedule(self._current_progress_remaining), device=self.device)
            runner, (structure, learner), size = self._update_runner(), self._learner(), self.policy.output_dim
            normalize = Normalizer(self._vec_normalize_env, self.policy.layout, self.device)
            # Real data cannot teach what η does, so without imagined data it is held at 0.
            mask = (th.arange(size, device=self.device) < (size if n_real < batch_size else structure.action_dim)).float()
            with_actor = [(self._n_updates + i + 1) % self.policy_delay == 0 for i in range(gradient_steps)]
            losses = []
            for first in range(0, gradient_steps, BATCHES_AT_ONCE):
                flags = with_actor[first : first + BATCHES_AT_ONCE]
                data = mixed_batches(real, self._imagined, n_real, (len(flags), batch_size), size)
                noises = th.randn(len(flags) + sum(flags), batch_size, size, device=self.device).split([1 + f for f in flags])
                steps = zip(agent_batches(data, normalize, self.gamma), noises, flags, strict=True)
                losses += runner.run([(structure, learner, batch, noise, mask, rate, flag) for batch, noise, flag in steps])
            self._n_updates += gradient_steps
            self._log_updates(th.stack(losses).sum(0).tolist(), gradient_steps, sum(with_actor), structure.learn_ent_coef)

    def _log_updates(self, loss_sums: list[float], n_critic_steps: int, n_actor_steps: int, learn_ent_coef: bool) -> None:
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/compiled", int(self._update_runner().compiled))
        self.logger.record("train/ent_coef", math.exp(self.policy.log_ent_coef.item()))
        self.logger.record("train/critic_loss", loss_sums[0] / n_critic_steps)
        if n_actor_steps > 0:
            self.logger.record("train/actor_loss", loss_sums[1] / n_actor_steps)
            if learn_ent_coef:
                self.logger.record("train/ent_coef_loss", loss_sums[2] / n_actor_steps)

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
        if self._runner is not None and not self._runner.compiled:
            # This run may be long enough to compile where the last was not.
            self._runner = None
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def get_checkpoint_state(self) -> dict[str, Any]:
        """What an exact resume needs beyond the saved model. Compiled and eager updates round differently."""
        return {
            "imagined": None if self._imagined is None else {k: v.cpu() for k, v in self._imagined._asdict().items()},
            "compiled": None if self._runner is None else self._runner.compiled,
        }

    def set_checkpoint_state(self, state: dict[str, Any]) -> None:
        if state["imagined"] is not None:
            self._imagined = Transitions(**{name: field.to(self.device) for name, field in state["imagined"].items()})
        if state["compiled"] is not None:
            self._runner = UpdateRunner(state["compiled"], self.torch_compile != "auto", self.device)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "actor", "critic", "_imagined", "_runner"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        optimizers = [f"{name}_optimizer" for name in ("actor", "critic", "ent_coef", "model", "termination")]
        return ["policy", "world_model", *optimizers], []
