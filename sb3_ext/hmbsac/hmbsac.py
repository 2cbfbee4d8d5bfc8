"""HMBSAC: MBSAC with an explorer, which has the hallucinated control of H-UCRL (Curi et al. 2020) and a reward for novelty."""

import inspect
import math
from collections import deque
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor

from sb3_ext.common.arguments import require_between
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.hmbsac.explorer import MEAN_PAY, Novelty, Turns, features
from sb3_ext.hmbsac.learner import Inputs, State
from sb3_ext.hmbsac.mbsac import MBSAC
from sb3_ext.hmbsac.policies import HMBSACPolicy
from sb3_ext.offpolicy.adam import adam_state
from sb3_ext.offpolicy.update import Learner
from sb3_ext.plants.replay import Sequences
from sb3_ext.plants.validation import check_schedule
from sb3_ext.world.coverage import Coverage

# The explorer gets one update for so many of the agent's.
EXPLORER_DELAY = 2


class HMBSAC(MBSAC):
    """Optimistic model-based SAC. It takes MBSAC's arguments, and two more.

    When the rewards stop rising, an explorer takes every other episode. It is a second agent, which is paid for reaching
    states unlike the real ones, and also picks η, which moves each imagined state within the model's uncertainty.

    :param beta: How far η reaches, in epistemic standard deviations, or its schedule. Where there are limits, it is 0.
    :param novelty_coef: What a unit of novelty pays, in deviations of the reward. With "auto", the mean imagined step
        earns three.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MlpPolicy": HMBSACPolicy, "MultiInputPolicy": HMBSACPolicy}
    policy: HMBSACPolicy

    def __init__(
        self, *args: Any, beta: ScheduleLike = 1.0, novelty_coef: float | Literal["auto"] = "auto", **kwargs: Any
    ) -> None:
        self.beta = beta
        self.novelty_coef = novelty_coef
        self._turns = Turns()
        # The last episodes' returns and successes, for the agent and for the explorer.
        self._outcomes: dict[str, deque] = {}
        super().__init__(*args, **kwargs)

    _shared, _own = (list(inspect.signature(each).parameters.values()) for each in (MBSAC.__init__, __init__))
    __init__.__signature__ = inspect.Signature(_shared + _own[2:-1])  # type: ignore[attr-defined]
    del _shared, _own

    def _check_settings(self) -> None:
        super()._check_settings()
        check_schedule("beta", self.beta, 0)
        if self.novelty_coef != "auto":
            require_between("novelty_coef", self.novelty_coef, 0, math.inf)

    def _setup_networks(self) -> None:
        super()._setup_networks()
        if not isinstance(self.policy, HMBSACPolicy):
            raise ValueError(f"HMBSAC needs a policy that picks η, got {type(self.policy).__name__}. Use MBSAC with it.")
        if self.world_model.dynamics.n_elites == 1:
            raise ValueError("n_elites=1 leaves no disagreement for η to work with. Use more elites, or MBSAC.")
        explorer = self.policy.explorer
        groups = explorer.actor.parameters(), explorer.critic.parameters(), [explorer.log_ent_coef], explorer.eta.parameters()
        self.explorer_optimizer = th.optim.Adam([{"params": group} for group in groups])

    def _explores(self) -> bool:
        return self._turns.is_stalled and self._pessimism() == 0 and self._uses_model()

    def _fit(self, is_long: bool = False, trains: bool = True) -> Sequences:
        data, world = super()._fit(is_long, trains), self.world_model
        recent = data.newest(len(data.rows) // 10 + 1).steps.reward.clamp(*world.reward_range)
        levels = [float(recent.mean()), float(world.good_reward)]
        if self._turns.review(levels, float(world.units().reward_std), self._ledger.n_seen):
            self.policy.explorer.start_as(self.policy)
            self.explorer_optimizer.state.clear()
        self.logger.record("explorer/is_called", int(self._explores()), "stdout")
        return data

    def _update(self, with_actor: list[bool], batch_size: int, trains_model: bool) -> tuple[State, Inputs]:
        n_before = self._n_updates
        state, inputs = super()._update(with_actor, batch_size, trains_model)
        if self._explores() and (n_updates := self._n_updates // EXPLORER_DELAY - n_before // EXPLORER_DELAY) > 0:
            self._run_steps("explorer", *self._as_explorer(state, inputs), [True] * n_updates)
        return state, inputs

    def _as_explorer(self, state: State, inputs: Inputs) -> tuple[State, Inputs]:
        explorer, world, units = self.policy.explorer, self.world_model, inputs.frame.units
        actor, critic, ent_coef, eta = (adam_state(self.explorer_optimizer, group) for group in range(4))
        # η would steer imagined states clear of a limit that the real ones break.
        beta = 0.0 if self._has_limits() else self._now("beta")
        is_relative = self.novelty_coef == "auto"
        pay = units.reward_std * (MEAN_PAY if is_relative else float(self.novelty_coef))
        novelty = Novelty(Coverage.of(features(units, world.visited)), pay, is_relative)
        state = state._replace(
            learner=Learner(actor, critic, ent_coef, explorer.critic_target.detached(), explorer.values),
            average=[],
            eta=eta if beta > 0 else None,
            chains=self._rollouts("explorer", len(inputs.going_on)),
            trains_model=False,
        )
        return state, inputs._replace(terms=[*inputs.terms, novelty], beta=beta * world.temperature)

    def _propose(self, states: Tensor, deterministic: bool) -> Tensor:
        wanted, is_explorers = super()._propose(states, deterministic), self._turns.is_explorers
        if deterministic or not (len(is_explorers) == len(states) and is_explorers.any() and self._pessimism() == 0):
            return wanted
        seen = states if self._vec_normalize_env is None else self.policy.outer_scale()(states)
        explored = self.policy.decide(seen, False, self.policy.explorer.actor)
        return th.where(th.as_tensor(is_explorers, device=self.device)[:, None], explored, wanted)

    def _store_transition(
        self, replay_buffer: Any, action: Any, new_obs: Any, reward: Any, dones: np.ndarray, infos: Any
    ) -> None:
        super()._store_transition(replay_buffer, action, new_obs, reward, dones, infos)
        for env in np.flatnonzero(dones):
            whose = "explorer" if self._turns.is_explorers[env : env + 1].any() else "policy"
            figures = {"ep_rew_mean": infos[env].get("episode", {}).get("r"), "success_rate": infos[env].get("is_success")}
            for name in [name for name, value in figures.items() if value is not None]:
                (recent := self._outcomes.setdefault(f"{whose}/{name}", deque(maxlen=10))).append(float(figures[name]))
                self.logger.record(f"{whose}/{name}", np.mean(recent))
        self._turns.is_stalled &= self._explores()
        self._turns.count(dones)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return [*super()._get_torch_save_params()[0], "explorer_optimizer"], []
