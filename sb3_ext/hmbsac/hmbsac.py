"""HMBSAC: MBSAC with the hallucinated control of H-UCRL (Curi et al. 2020), and a reward for novelty."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch as th
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ext.common.arguments import FunctionLike, arguments_for, require_between
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.hmbsac import defaults
from sb3_ext.hmbsac.losses import value_horizon
from sb3_ext.hmbsac.mbsac import MBSAC
from sb3_ext.hmbsac.policies import HMBSACPolicy
from sb3_ext.hmbsac.terms import Optimism
from sb3_ext.hmbsac.training import Survey
from sb3_ext.hmbsac.validation import check_schedule


class HMBSAC(MBSAC):
    """Optimistic model-based SAC. It takes MBSAC's arguments, and two more.

    The actor has two modes. The optimistic one also picks η, which moves each imagined state within the model's
    uncertainty, and is paid for reaching states unlike the real ones. The neutral one takes the model as it is, and
    is what ``predict`` uses. They take turns to gather data.

    :param beta: How far η reaches, in epistemic standard deviations, or its schedule. Where there are limits, it is 0.
    :param novelty_coef: What novelty pays, in deviations of the reward. "auto" pays more the less the real rewards show
        a way up.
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
        beta: ScheduleLike = 0.3,
        novelty_coef: float | Literal["auto"] = "auto",
    ) -> None:
        self.beta = beta
        self.novelty_coef = novelty_coef
        self._novelty_gain = 1.0
        super().__init__(**arguments_for(MBSAC, locals()))

    def _check_settings(self) -> None:
        super()._check_settings()
        check_schedule("beta", self.beta, 0)
        if self.novelty_coef != "auto":
            require_between("novelty_coef", self.novelty_coef, 0, math.inf)

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.policy.n_modes == 1:
            raise ValueError(f"HMBSAC needs a policy that picks η, got {type(self.policy).__name__}. Use MBSAC with it.")
        if self.world_model.dynamics.n_elites == 1:
            raise ValueError("n_elites=1 leaves no disagreement for η to work with. Use more elites, or MBSAC.")

    def _is_optimistic(self) -> bool:
        """Real data alone does not train the optimistic mode."""
        return self.batch_size > 1 and self._pessimism() == 0 and self._now("real_ratio") < 1

    def _novelty_coef(self) -> float:
        if self.novelty_coef != "auto":
            return float(self.novelty_coef)
        earned = self.policy.value_shift[0] / value_horizon(self.gamma)
        headroom = (self.world_model.good_reward - earned) / self.policy.reward_scaler.std[0]
        return self._novelty_gain * defaults.novelty_coef(float(headroom))

    def _take_note(self, survey: Survey) -> None:
        super()._take_note(survey)
        if self._is_optimistic():
            self._novelty_gain = defaults.next_novelty_gain(self._novelty_gain, survey.figures["novelty"])

    def _optimism(self, batch_size: int) -> Optimism | None:
        """A quarter of each batch trains the optimistic mode."""
        if not self._is_optimistic() or batch_size == 1:
            return None
        world, coef = self.world_model, self._novelty_coef()
        # η would steer imagined states clear of a limit that the real ones break.
        beta = 0.0 if self._has_limits() else self._now("beta")
        self._record("imagined", {"beta": beta, "novelty_coef": coef})
        self.logger.record("train/n_adoptions", self._selector.n_adoptions)
        pay, n_rows = coef * self.policy.reward_scaler.std[0], max(batch_size // 4, 1)
        return Optimism(world.dynamics.whole(self._bfloat16), world.coverage(), pay, n_rows, beta * world.temperature)
