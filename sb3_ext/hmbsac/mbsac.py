"""MBSAC: SAC trained inside a learned model (Janner et al. 2019), by value gradients through it (Amos et al. 2021)."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, TrainFreq, TrainFrequencyUnit

from sb3_ext.checkpoint.plain import capture_generators, restore_generators
from sb3_ext.common.arguments import FunctionLike
from sb3_ext.common.replay import n_transitions
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.hmbsac import rules
from sb3_ext.hmbsac.from_data import FromData
from sb3_ext.hmbsac.model.world_model import WorldModel
from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.hmbsac.start_states import given_states
from sb3_ext.hmbsac.validation import check_model, check_settings
from sb3_ext.offpolicy.compiler import MIN_UPDATES_TO_COMPILE
from sb3_ext.offpolicy.observations import ObservationLayout
from sb3_ext.offpolicy.transitions import Transitions

SelfMBSAC = TypeVar("SelfMBSAC", bound="MBSAC")


class MBSAC(FromData):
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
        self._imagined = None
        self._complained_of = set()
        self._n_buffered, self._is_continued = 0, self._n_updates > 0

    def _least_updates_to_compile(self) -> float:
        # Each step of a differentiable rollout saves about as much as a whole SAC update.
        return MIN_UPDATES_TO_COMPILE / max(self.gradient_horizon, 1)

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
        if self.start_state_fn is not None:
            # It is tried now, before the warm-up has cost any steps, and leaves the random generators as they were.
            generators = capture_generators()
            given_states(self.start_state_fn, 2, self.policy.layout, self.device)
            restore_generators(generators)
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
