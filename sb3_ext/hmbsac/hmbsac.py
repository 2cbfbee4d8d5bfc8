"""HMBSAC: MBSAC with the hallucinated control of H-UCRL (Curi et al. 2020)."""

from dataclasses import replace
from typing import Any, ClassVar

from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.hmbsac.imagination import Imagination
from sb3_ext.hmbsac.mbsac import MBSAC
from sb3_ext.hmbsac.policies import HMBSACPolicy
from sb3_ext.hmbsac.validation import check_schedule
from sb3_ext.offpolicy.transitions import RealData


class HMBSAC(MBSAC):
    """Optimistic model-based SAC: the policy also picks η, which moves each imagined state within the model's uncertainty.

    :param beta: How far η reaches, in epistemic standard deviations, or its schedule. The other arguments are MBSAC's.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MlpPolicy": HMBSACPolicy, "MultiInputPolicy": HMBSACPolicy}

    def __init__(
        self, policy: str | type[HMBSACPolicy], env: GymEnv | str | None, *args: Any, beta: ScheduleLike = 0.3, **kwargs: Any
    ) -> None:
        self.beta = beta
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        check_schedule("beta", self.beta, 0)
        super()._setup_model()
        if self.policy.eta_dim == 0:
            raise ValueError(f"HMBSAC needs a policy that picks η, got {type(self.policy).__name__}. Use MBSAC with it.")
        if self.world_model.dynamics.n_elites == 1:
            raise ValueError("n_elites=1 leaves no disagreement for η to work with. Use more elites, or MBSAC.")

    def _imagination(self) -> Imagination:
        return replace(super()._imagination(), beta=self._now("beta"))

    def _imagine(self, real: RealData) -> None:
        super()._imagine(real)
        assert self._imagined is not None
        self.logger.record("imagined/beta", self._now("beta"))
        self.logger.record("imagined/abs_eta", float(self._imagined.action[:, self.policy.action_dim :].abs().mean()))
