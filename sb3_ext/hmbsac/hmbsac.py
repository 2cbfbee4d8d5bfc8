"""HMBSAC: MBSAC with the hallucinated control of H-UCRL (Curi et al. 2020), and a reward for uncertainty itself."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ext.common.arguments import FunctionLike, arguments_for, require_between
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.hmbsac import rules
from sb3_ext.hmbsac.imagination import Imagination
from sb3_ext.hmbsac.mbsac import MBSAC
from sb3_ext.hmbsac.model import losses
from sb3_ext.hmbsac.policies import HMBSACPolicy
from sb3_ext.hmbsac.simulator import Optimism
from sb3_ext.hmbsac.start_states import visited_states
from sb3_ext.hmbsac.validation import check_schedule
from sb3_ext.offpolicy.losses import value_horizon
from sb3_ext.offpolicy.transitions import RealData

# The real transitions that set what is familiar.
N_FAMILIAR = 1024


class HMBSAC(MBSAC):
    """Optimistic model-based SAC. It takes MBSAC's arguments, and two more.

    The actor has two modes. The optimistic one also picks η, which moves each imagined state within the model's
    uncertainty, and is paid for reaching states that the model is unsure of. The neutral one takes the model as it is, and
    is what ``predict`` uses. They take turns to gather data. At ``gradient_horizon=0`` there is one mode, with η.

    :param beta: How far η reaches, in epistemic standard deviations, or its schedule.
    :param novelty_coef: What uncertainty pays, in deviations of the reward. "auto" sets it so that the optimistic mode keeps
        reaching new states. It needs a ``gradient_horizon`` above 0.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MlpPolicy": HMBSACPolicy, "MultiInputPolicy": HMBSACPolicy}

    def __init__(
        self,
        policy: str | type[HMBSACPolicy],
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
        beta: ScheduleLike = 0.3,
        novelty_coef: float | Literal["auto"] = "auto",
    ) -> None:
        self.beta = beta
        self.novelty_coef = novelty_coef
        self._auto_novelty_coef = rules.FIRST_NOVELTY_COEF
        # The members' disagreement on the real data at the last fit, for each output.
        self._familiar = [1.0]
        # What the real data itself then scores, and so what a rollout gets without trying.
        self._usual_novelty = 0.0
        # The 99% quantile of the real rewards, and their deviation.
        self._good_reward, self._reward_deviation = 0.0, 0.0
        self._n_adoptions = 0
        super().__init__(**arguments_for(MBSAC, locals()))

    def _check_settings(self) -> None:
        super()._check_settings()
        check_schedule("beta", self.beta, 0)
        if self.novelty_coef != "auto":
            require_between("novelty_coef", self.novelty_coef, 0, math.inf)
            if self.novelty_coef > 0 and self.gradient_horizon == 0:
                raise ValueError(f"novelty_coef={self.novelty_coef} needs a gradient_horizon above 0.")

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.policy.eta_dim == 0:
            raise ValueError(f"HMBSAC needs a policy that picks η, got {type(self.policy).__name__}. Use MBSAC with it.")
        if self.world_model.dynamics.n_elites == 1:
            raise ValueError("n_elites=1 leaves no disagreement for η to work with. Use more elites, or MBSAC.")

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        # Real data alone does not train the optimistic mode.
        is_trained = self.world_model.n_fits > 0 and self._now("real_ratio") < 1 and self._pessimism() == 0
        self.policy.optimistic = bool(is_trained) and rules.is_optimistic_turn(self.num_timesteps // n_envs)
        try:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        finally:
            self.policy.optimistic = False

    def _fit_model(self, real: RealData, length: int = 1) -> dict[str, float]:
        figures = super()._fit_model(real, length)
        if self.gradient_horizon > 0:
            sample = real.sample(N_FAMILIAR)
            self._good_reward, self._reward_deviation = float(sample.reward.quantile(0.99)), float(sample.reward.std())
            deviations = self.world_model.epistemic_deviations(sample)
            familiar = losses.familiar_deviations(deviations)
            self._familiar, self._usual_novelty = familiar.tolist(), float(losses.novelty(deviations, familiar).mean())
            if self.batch_size > 1 and self.world_model.n_fits > 1 and self._pessimism() == 0:
                self._compare_modes(real)
        return figures

    def _compare_modes(self, real: RealData) -> None:
        """Gradients only improve a policy locally, so the neutral mode would not find its own way to what the other found."""
        with self._timed("rollouts"):
            simulator, starts = self._simulator(self.batch_size), visited_states(real, self.world_model, self.batch_size)
            gains = simulator.compare_modes(starts, rules.trial_length(self.gamma), self.gamma)
        # Where episodes end, a gain from a few starts is a rescue from states that only the optimistic mode gets into.
        if rules.is_clear_gain(gains, self.policy.value_scale[0], self.world_model.termination.has_seen_any()):
            self.policy.adopt_optimistic_mode()
            self._n_adoptions += 1
        self.logger.record("train/n_adoptions", self._n_adoptions)

    def _imagination(self) -> Imagination:
        return replace(super()._imagination(), beta=self._now("beta"))

    def _novelty_coef(self) -> float:
        return self._auto_novelty_coef if self.novelty_coef == "auto" else float(self.novelty_coef)

    def _novelty_ceiling(self) -> float:
        earned = float(self.policy.value_shift[0]) / value_horizon(self.gamma)
        return rules.novelty_ceiling((self._good_reward - earned) / (self._reward_deviation or math.inf))

    def _optimism(self, batch_size: int) -> Optimism | None:
        n_rows = rules.optimistic_rows(batch_size)
        if n_rows == 0 or self._pessimism() > 0:
            return None
        beta, familiar, coef = (
            th.tensor(x, dtype=th.float32, device=self.device)
            for x in (self._now("beta"), self._familiar, self._novelty_coef())
        )
        reward_unit = self.policy.view(self._normalizer()).reward_std
        return Optimism(n_rows, self.world_model.dynamics.predictors()[0], beta, familiar, coef * reward_unit)

    def _imagine(self, real: RealData) -> dict[str, float]:
        figures = super()._imagine(real)
        assert self._imagined is not None
        self.logger.record("imagined/beta", self._now("beta"))
        if self._pessimism() > 0:
            return figures
        if "novelty" in figures:
            gained = figures["novelty"] - self._usual_novelty
            ceiling = self._novelty_ceiling()
            floor = rules.novelty_floor(self._task_size(), ceiling)
            self._auto_novelty_coef = rules.next_novelty_coef(self._auto_novelty_coef, gained, ceiling, floor)
            self.logger.record("imagined/novelty_coef", self._novelty_coef())
        else:
            self.logger.record("imagined/abs_eta", float(self._imagined.action[:, self.policy.action_dim :].abs().mean()))
        return figures
