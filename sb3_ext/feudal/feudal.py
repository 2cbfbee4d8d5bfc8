"""FeUdal networks (Vezhnevets et al. 2017), with PPO's clipping at both levels."""

import math
from typing import Any, ClassVar, Literal, NamedTuple

import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from torch import Tensor

from sb3_ext.common.arguments import arguments_for, require_integers, require_numbers, steps_per_env
from sb3_ext.common.losses import advantages, approximate_kl
from sb3_ext.common.saved_models import ModelPath
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.common.spaces import map_parts
from sb3_ext.feudal import losses, migrate
from sb3_ext.feudal.policies import FeudalCnnPolicy, FeudalPolicy, FeudalState
from sb3_ext.onpolicy.stateful_ppo import Rollout, StatefulPPO


class Targets(NamedTuple):
    """What both levels learn from, as (steps, envs, ...). ``returns`` has the columns of the policy's values."""

    worker_advantage: Tensor
    manager_advantage: Tensor
    returns: Tensor
    direction: Tensor
    is_known: Tensor
    old_cosine: Tensor


class Feudal(StatefulPPO):
    """A manager sets directions in a learned state space, and a worker is paid for following them as well as for the task.

    Any argument not listed here is PPO's. ``gamma`` is the worker's.

    :param horizon: The steps that a goal looks ahead. It must not exceed ``n_steps``.
    :param intrinsic_coef: α: the weight of following the goals in the worker's advantage. "auto" sets it in each rollout, so
        that this part has a tenth of the deviation of the task's part.
    :param manager_gamma: The manager's discount.
    :param manager_gae_lambda: The manager's ``gae_lambda``. "auto" decays over ``horizon`` steps as the worker's does over
        one.
    :param goal_change_coef: What the manager pays for the square of the change that its update makes to the worker's outputs.
    :param n_steps: By default 256 over all environments, but at least 64 and ``horizon`` in each.
    :param batch_size: A minibatch is as many whole environments' ``n_steps`` as fit in it, and at least one.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": FeudalPolicy,
        "CnnPolicy": FeudalCnnPolicy,
        "MultiInputPolicy": FeudalPolicy,
    }
    _fixed_at_load: ClassVar[tuple[str, ...]] = ("policy_kwargs", "horizon")
    policy: FeudalPolicy

    def __init__(
        self,
        policy: str | type[FeudalPolicy],
        env: GymEnv | str | None,
        *,
        horizon: int = 10,
        intrinsic_coef: float | Literal["auto"] = "auto",
        manager_gamma: float = 0.99,
        manager_gae_lambda: float | Literal["auto"] = "auto",
        goal_change_coef: float = 5.0,
        learning_rate: ScheduleLike = "lin_0.002_0.0002",
        n_steps: int | None = None,
        batch_size: int = 256,
        n_epochs: int = 4,
        gamma: float = 0.985,
        gae_lambda: float = 0.95,
        clip_range: ScheduleLike = 0.2,
        normalize_advantage: bool = True,
        ent_coef: float = 0.005,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        target_kl: float | None = 0.02,
        settling_threshold: float = 0.75,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self.horizon = horizon
        self.intrinsic_coef = intrinsic_coef
        self.manager_gamma = manager_gamma
        self.manager_gae_lambda = manager_gae_lambda
        self.goal_change_coef = goal_change_coef
        require_integers(self, 1, "horizon")
        n_steps = steps_per_env(n_steps, env, 256, max(64, horizon))
        super().__init__(**arguments_for(StatefulPPO, locals()))

    def _check_settings(self) -> None:
        super()._check_settings()
        require_integers(self, 1, "horizon")
        require_numbers(self, 0, math.inf, "intrinsic_coef", unless=("auto",))
        require_numbers(self, 0, 1, "manager_gae_lambda", unless=("auto",))
        require_numbers(self, 0, math.inf, "goal_change_coef")
        require_numbers(self, 0, 1, "manager_gamma")
        if self.horizon > self.n_steps:
            raise ValueError(f"horizon={self.horizon} exceeds n_steps={self.n_steps}, so no goal's outcome would be seen.")

    def _setup_model(self) -> None:
        self._share_with_policy("horizon")
        super()._setup_model()

    @classmethod
    def _migrate(cls, path: ModelPath, saved: dict[str, Any]) -> dict[str, Any]:
        changes = super()._migrate(path, saved) | {"policy_kwargs": migrate.present_arguments(saved["policy_kwargs"])}
        if saved.get("manager_gae_lambda", "auto") is None:
            changes["manager_gae_lambda"] = saved["gae_lambda"]
        return changes

    def _present_parameters(self, saved: dict[str, Any]) -> dict[str, Any]:
        if migrate.is_old(weights := saved.get("policy", {}), self.policy):
            saved["policy"] = migrate.present_weights(weights, self.policy)
            if "policy.optimizer" in saved:
                saved["policy.optimizer"] = migrate.present_optimizer(saved["policy.optimizer"], weights, self.policy)
        return saved

    def _manager_lambda(self) -> float:
        return self.gae_lambda ** (1 / self.horizon) if self.manager_gae_lambda == "auto" else self.manager_gae_lambda

    def train(self) -> None:
        targets = self._targets(self._in_return_units(self._rollout))
        scale = self._step_scale(targets.worker_advantage)
        self._optimize(self._whole_sequences, lambda envs: self._losses(self._rollout, targets, envs), scale)

    def _targets(self, rollout: Rollout) -> Targets:
        first, record, next_latents = FeudalState(*rollout.first_state), rollout.record, rollout.following["latent"]
        intrinsic = losses.intrinsic_rewards(
            first.latents.transpose(0, 1),
            record["latent"],
            next_latents,
            first.goals.transpose(0, 1),
            record["goal"],
            record["age"],
        )
        # Centred, or a worker that follows its goals well would be paid for never ending the episode.
        rewards = th.stack([rollout.rewards, intrinsic - intrinsic.mean(), rollout.rewards], 2)
        gammas = rewards.new_tensor([self.gamma, self.gamma, self.manager_gamma])
        lambdas = rewards.new_tensor([self.gae_lambda, self.gae_lambda, self._manager_lambda()])
        next_values = rollout.following["values"] * ~rollout.terminations[..., None]
        estimates = advantages(rewards, record["values"], next_values, rollout.dones[..., None], gammas, lambdas)
        direction, is_known = losses.transitions(record["latent"], next_latents, rollout.dones, self.horizon)

        cosine = losses.cosine(direction, record["own_goal"])
        directions, goals = direction[is_known], record["own_goal"][is_known]
        self.logger.record("feudal/manager_cosine", cosine[is_known].mean().item())
        self.logger.record("feudal/shuffled_cosine", losses.shuffled_cosine(directions, goals).item())
        self.logger.record("feudal/intrinsic_reward", intrinsic.mean().item())
        task, following = estimates[..., 0], estimates[..., 1]
        coef = losses.intrinsic_weight(task, following) if self.intrinsic_coef == "auto" else self.intrinsic_coef
        self.logger.record("feudal/intrinsic_coef", coef)
        # Each value's errors count as they do in the advantage, or the intrinsic one's would drown the task's in their layers.
        self._intrinsic_value_weight = coef**2
        worker = task + coef * following
        returns, bonus = estimates + record["values"], rollout.advantage_bonus
        for column in (0, 2):
            returns[..., column] += rollout.return_bonus
        return Targets(worker + bonus, estimates[..., 2] + bonus, returns, direction, is_known, cosine)

    def _losses(self, rollout: Rollout, targets: Targets, envs: Tensor) -> dict[str, Tensor]:
        def flat(sequence: Tensor) -> Tensor:
            return sequence[:, envs].flatten(0, 1)

        record, batch = rollout.record, Targets(*map(flat, targets))
        state = tuple(part[envs] for part in rollout.first_state)
        # With the manager's present goals, so that the clipping and target_kl also see what their change does to the worker.
        goals = record["goal"][:, envs]
        imposed = goals * (goals != record["own_goal"][:, envs]).any(2, keepdim=True)
        observations, ages, earlier = (
            map_parts(flat, rollout.observations),
            record["age"][:, envs],
            record["goal_sum"][:, envs],
        )
        now = self.policy.replay(observations, state, ages, imposed=imposed, earlier_sums=earlier)

        log_ratio = now.distribution.log_prob(flat(rollout.actions)) - flat(record["log_prob"])
        worker_loss = self._surrogate(log_ratio, batch.worker_advantage).mean()
        # The cosine is a direction's log-likelihood under a von Mises-Fisher distribution, so its change is a log-ratio.
        change = losses.cosine(batch.direction, now.goals) - batch.old_cosine
        manager_loss = self._surrogate(change, batch.manager_advantage)[batch.is_known].mean()
        assert now.goal_effect is not None
        # The manager's objective does not know what the worker makes of a goal, so its noise would steer the worker at random.
        goal_change = now.goal_effect.square().mean()
        value_losses = (now.values - batch.returns).square().mean(0)
        weights = value_losses.new_tensor([1, self._intrinsic_value_weight, 1])
        entropy = now.distribution.entropy().mean()  # type: ignore[union-attr]
        actor_losses = worker_loss + manager_loss + self.goal_change_coef * goal_change
        return {
            "loss": actor_losses + self.vf_coef * (weights * value_losses).sum() - self.ent_coef * entropy,
            "worker_loss": worker_loss,
            "manager_loss": manager_loss,
            "goal_change": goal_change,
            "worker_value_loss": value_losses[:2].sum(),
            "manager_value_loss": value_losses[2],
            "entropy": entropy,
            "approx_kl": approximate_kl(log_ratio.detach()),
        }
