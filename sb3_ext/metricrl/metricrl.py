"""MetricRL (Akrour, Tateo and Peters 2021)."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from torch import Tensor

from sb3_ext.common.arguments import steps_per_env
from sb3_ext.common.files import atomic_write
from sb3_ext.common.losses import standardized
from sb3_ext.common.outliers import without_spikes
from sb3_ext.common.reward_unit import RewardTotals, totals_of_old_model
from sb3_ext.common.saved_models import ModelPath
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.metricrl import losses, natural, rules
from sb3_ext.metricrl.centres import CentreSearch
from sb3_ext.metricrl.losses import Anchor, Mixture
from sb3_ext.metricrl.policies import MetricPolicy
from sb3_ext.metricrl.rollouts import RawStates
from sb3_ext.metricrl.validation import RATES, check_normalization, check_settings
from sb3_ext.onpolicy.base import ExtOnPolicy
from sb3_ext.onpolicy.episode_returns import EpisodeReturns
from sb3_ext.onpolicy.units import follow_units, turn_on_scaling

# What the entropy may fall by in an iteration: the paper's, and the most in a short run.
SLOWEST_DECAY, FASTEST_DECAY = 0.0075, 0.05


class Samples(NamedTuple):
    """A rollout's raw states, its actions as offsets from the default expert's, and their standardised advantages."""

    states: Tensor
    actions: Tensor
    advantages: Tensor


class MetricRL(ExtOnPolicy):
    """The mean action is a blend of experts, each of which says: near this state, which really occurred, do this.

    Any argument not listed here is PPO's. ``learning_rate`` is the critics'.

    :param temperature: τ: an expert's reach falls off as exp(−τ · distance²).
    :param distance_scale: What each dimension is divided by in that distance: a number, one for each dimension, or
        "auto" to learn them. Only with given scales are the experts trained by ``n_epochs`` and the three rates below.
    :param max_kl: The bound on each iteration's change of the policy, or its schedule.
    :param entropy_decay: The most that the entropy of each action falls in an iteration. With given scales, as in the paper,
        it is that of all actions together, once their entropy has halved. "auto" allows one nat over the whole run, but
        from 0.0075 to 0.05 in an iteration.
    :param swap: On every second iteration, move centres to states where they tell the experts apart better.
    :param delete: On those iterations, replace experts that the policy can do without.
    :param n_proposals: The moves compared in one attempt to swap.
    :param n_experts: The number of rules, at least 3.
    :param weight_learning_rate: Of the experts' weights, or its schedule.
    :param action_learning_rate: Of their actions, or its schedule.
    :param std_learning_rate: Of the noise, or its schedule.
    :param n_steps: By default 3,200 over all environments, but at least 200 in each.
    :param n_epochs: Passes over a rollout for the experts.
    :param critic_epochs: The same for the critics.
    """

    # SB3 sends users of Dict observations to the second name, where they learn what is supported.
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MlpPolicy": MetricPolicy, "MultiInputPolicy": MetricPolicy}
    _fixed_at_load: ClassVar[tuple[str, ...]] = ("policy_kwargs", "n_experts", "temperature", "distance_scale")
    policy: MetricPolicy  # type: ignore[assignment]
    _reward_totals = RewardTotals()
    _variances: np.ndarray | float = 0.0
    _n_variances = 0
    _with_weights = ("_swap_size", "_n_floor_iterations")
    # Where ``VecNormalize`` clips the observations, in its deviations.
    _observation_clip = math.inf

    def __init__(
        self,
        policy: str | type[MetricPolicy],
        env: GymEnv | str | None,
        *,
        n_experts: int = 20,
        temperature: float = 1.0,
        distance_scale: float | Sequence[float] | str = "auto",
        max_kl: ScheduleLike = "piecewise_0.3:0.04_1:0.002",
        entropy_decay: float | Literal["auto"] = "auto",
        swap: bool = True,
        delete: bool = True,
        n_proposals: int = 500,
        weight_learning_rate: ScheduleLike = 0.03,
        action_learning_rate: ScheduleLike = 0.03,
        std_learning_rate: ScheduleLike = 0.003,
        learning_rate: ScheduleLike = 3e-3,
        n_steps: int | None = None,
        batch_size: int = 640,
        n_epochs: int = 10,
        critic_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.9,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(
            policy,  # type: ignore[arg-type]
            env,  # type: ignore[arg-type]
            learning_rate,  # type: ignore[arg-type]
            steps_per_env(n_steps, env, 3200, 200),
            gamma,
            gae_lambda,
            ent_coef=0.0,
            vf_coef=1.0,
            max_grad_norm=math.inf,
            use_sde=False,
            sde_sample_freq=-1,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
            supported_action_spaces=(spaces.Box,),
        )
        self.n_experts, self.temperature, self.distance_scale = n_experts, temperature, distance_scale
        self.max_kl, self.entropy_decay = max_kl, entropy_decay
        self.swap, self.delete, self.n_proposals = swap, delete, n_proposals
        self.weight_learning_rate = weight_learning_rate
        self.action_learning_rate = action_learning_rate
        self.std_learning_rate = std_learning_rate
        self.batch_size, self.n_epochs, self.critic_epochs = batch_size, n_epochs, critic_epochs
        self._n_floor_iterations = 0
        self._swap_size = float(n_experts)
        if _init_setup_model:
            self._setup_model()

    def _check_settings(self) -> None:
        check_settings(self)
        super()._check_settings()

    def _apply_overrides(self, previous: dict[str, Any]) -> None:
        super()._apply_overrides(previous)
        if hasattr(self, "_discounted_returns"):
            self._discounted_returns.gamma = self.gamma

    def _setup_model(self) -> None:
        turn_on_scaling(self)
        self._share_with_policy("n_experts", "temperature")
        super()._setup_model()
        # SB3 saves a tuple as a list.
        self._reward_totals = RewardTotals(*self._reward_totals)
        self.policy.value_unit = self._reward_totals.unit(self.gamma)

    @classmethod
    def _migrate(cls, path: ModelPath, saved: dict[str, Any]) -> dict[str, Any]:
        return super()._migrate(path, saved) | totals_of_old_model(saved)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        check_normalization(self)
        self.policy.value_unit = self._reward_totals.unit(self.gamma)
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)

    def _on_env_reset(self) -> None:
        self._discounted_returns = EpisodeReturns(self.n_envs, self._stats_window_size, self.gamma)

    def _rollout_observer(self) -> BaseCallback:
        self._rollout = RawStates()
        return self._rollout

    def train(self) -> None:
        samples = self._samples()
        self._fit_critics()
        self._follow_spread(samples)
        if self._n_updates == 0:
            self._place_experts(samples)
        old = Mixture(*(parameter.detach().clone() for parameter in self.policy.mixture))
        anchor = Anchor(losses.mixture_mean(self.policy.closeness(samples.states), old.weights, old.actions), old.log_std)
        n_swapped, n_deleted = self._move_centres(samples, anchor) if self._n_updates % 2 == 1 else (0, 0)
        # The projections know nothing of scales. The natural gradient cannot raise a weight from 0, where all but one start.
        if isinstance(self.distance_scale, str) and self._n_updates > 0:
            self._improve_with_scales(samples, anchor)
        else:
            self._improve(samples, anchor, self._entropy_floor(), hold_weights=n_swapped + n_deleted > 0)
        self._n_updates += 1
        self._log(samples, anchor, n_swapped, n_deleted)

    @property
    def _kl_bound(self) -> float:
        # A schedule may end at 0, where the projections have no gradient.
        return max(self._now("max_kl"), losses.SLACK)

    @property
    def _entropy_step(self) -> float:
        if self.entropy_decay != "auto":
            return self.entropy_decay
        # A run that ends with its first noise has tuned the mean for that noise, and not for acting without it.
        return min(max(self.n_steps * self.n_envs / max(self._total_timesteps, 1), SLOWEST_DECAY), FASTEST_DECAY)

    def _flat(self, array: np.ndarray) -> Tensor:
        return th.as_tensor(array, dtype=th.float32, device=self.device).reshape(self.n_steps * self.n_envs, -1)

    def _samples(self) -> Samples:
        states, buffer = self._flat(np.array(self._rollout.states[:-1])), self.rollout_buffer
        actions = self._flat(buffer.actions) - self.policy.default_action
        return Samples(states, actions, standardized(self._flat(buffer.advantages)[:, 0]))

    def _minibatches(self, n_epochs: int) -> Iterator[Tensor]:
        for _ in range(n_epochs):
            yield from th.randperm(self.n_steps * self.n_envs, device=self.device).split(self.batch_size)

    def _fit_critics(self) -> None:
        obs, returns = self._flat(self.rollout_buffer.observations), self._flat(self.rollout_buffer.returns)
        follow_units(self.policy, self.rollout_buffer.observations)
        self._update_learning_rate(self.policy.optimizer)
        self._reward_totals = self._reward_totals.plus(np.array(self._rollout.paid), np.array(self._rollout.dones))
        self.policy.value_unit = unit = self._reward_totals.unit(self.gamma)
        self.logger.record("train/return_unit", unit)
        for rows in self._minibatches(self.critic_epochs):
            loss = ((self.policy.both_values(obs[rows]) - returns[rows]) / unit).square().mean()
            self.policy.optimizer.zero_grad()
            loss.backward()
            self.policy.optimizer.step()
        self.logger.record("train/value_loss", loss.item())

    def _follow_spread(self, samples: Samples) -> None:
        states = samples.states.cpu().numpy().reshape(self.n_steps, self.n_envs, -1)
        variances = without_spikes("the observations", states).var((0, 1), dtype=float)
        self._variances = self._variances + (variances - self._variances) / (self._n_variances + 1)
        self._n_variances += 1

    def _spread(self) -> Tensor:
        """√n times each feature's deviation within a rollout, over all so far. A feature that is constant keeps its scale."""
        deviation = self.policy.distance_scale.new_tensor(np.sqrt(self._variances))
        return th.where(deviation > 1e-6, deviation * math.sqrt(len(deviation)), self.policy.distance_scale)

    @th.no_grad()
    def _place_experts(self, samples: Samples) -> None:
        """The policy is still the default expert's alone, so none of this changes it."""
        given = self.distance_scale
        self.policy.distance_scale[:] = self._spread() if isinstance(given, str) else th.tensor(given).flatten()
        self.policy.centres[0] = samples.states[0]
        self._centre_on_best(th.arange(1, self.n_experts, device=self.device), samples)

    def _centre_on_best(self, experts: Tensor, samples: Samples) -> None:
        rows = samples.advantages.argsort(descending=True, stable=True)[: len(experts)]
        self.policy.centres[experts], self.policy.actions[experts] = samples.states[rows], samples.actions[rows]

    @th.no_grad()
    def _move_centres(self, samples: Samples, anchor: Anchor) -> tuple[int, int]:
        """The numbers of experts swapped and deleted."""
        policy, scale = self.policy, self.policy.distance_scale
        search, n_swapped, n_deleted = CentreSearch(samples.states / scale, anchor, self.temperature, self._kl_bound), 0, 0
        if self.swap:
            experts, rows, self._swap_size = search.swap(
                policy.centres / scale, policy.mixture, self._swap_size, self.n_proposals
            )
            policy.centres[experts], n_swapped = samples.states[rows], len(experts)
        if self.delete and (n_deleted := len(experts := search.deletable(policy.centres / scale, policy.mixture))):
            self._centre_on_best(experts, samples)
            policy.weights[experts] = search.refill_weight(policy.centres / scale, policy.mixture, experts)
        return n_swapped, n_deleted

    def _entropy_floor(self) -> float | None:
        log_std = self.policy.log_std.detach() - self.policy.log_action_unit
        initial, current = (
            losses.entropy(th.full_like(log_std, self.policy.log_std_init)).item(),
            losses.entropy(log_std).item(),
        )
        self._n_floor_iterations += self._n_floor_iterations > 0 or current <= initial / 2
        floor = losses.entropy_floor(initial, self._n_floor_iterations, self._entropy_step, current)
        return None if floor is None else floor + self.policy.log_action_unit.sum().item()

    def _improve(self, samples: Samples, anchor: Anchor, min_entropy: float | None, hold_weights: bool) -> None:
        """Ascend the surrogate through the projections, and then project once on all the data."""
        policy, optimizer, max_kl = self.policy, self.policy.expert_optimizer, self._kl_bound
        for group, name in zip(optimizer.param_groups, RATES, strict=True):
            group["lr"] = self._now(name) * (
                policy.log_action_unit.mean().exp().item() if name == "action_learning_rate" else 1
            )
        phi, old = policy.closeness(samples.states), Mixture(*(parameter.detach().clone() for parameter in policy.mixture))
        new = policy.mixture._replace(weights=old.weights) if hold_weights else policy.mixture
        old_log_prob, start = losses.log_density(samples.actions, *anchor), losses.mixture_mean(phi, old.weights, old.actions)
        for rows in self._minibatches(self.n_epochs):
            some_phi, some_anchor = phi[rows], anchor._replace(mean=anchor.mean[rows])
            if hold_weights and losses.mean_kl(start[rows], some_anchor) >= max_kl:
                # On these states, moving the centres has used up the bound.
                continue
            weights, actions, log_std = losses.project(some_phi, new, old, some_anchor, max_kl, min_entropy)
            log_prob = losses.log_density(samples.actions[rows], losses.mixture_mean(some_phi, weights, actions), log_std)
            optimizer.zero_grad()
            (-((log_prob - old_log_prob[rows]).exp() * samples.advantages[rows]).mean()).backward()
            optimizer.step()
        with th.no_grad():
            for parameter, value in zip(
                policy.mixture, losses.project(phi, new, old, anchor, max_kl, min_entropy), strict=True
            ):
                parameter.copy_(value)
        if min_entropy is not None:
            self.logger.record("train/entropy_floor", min_entropy)

    @th.no_grad()
    def _improve_with_scales(self, samples: Samples, anchor: Anchor) -> None:
        """One step of the natural gradient, which also moves the scales toward the spread of the states."""
        policy, max_kl = self.policy, self._kl_bound
        placement = natural.Placement(samples.states, policy.centres, self.temperature)
        shape, noise = (
            natural.Shape(policy.distance_scale, policy.mixture),
            (samples.actions - anchor.mean) / anchor.log_std.exp(),
        )
        step = natural.direction(placement.jacobian(shape), noise, samples.advantages, *shape.springs(self._spread()), max_kl)
        self.logger.record("train/entropy_floor", floor := losses.entropy(anchor.log_std - self._entropy_step).item())
        scale, mixture = natural.within_bounds(placement, shape, step, anchor, max_kl, floor)
        for parameter, value in zip((policy.distance_scale, *policy.mixture), (scale, *mixture), strict=True):
            parameter.copy_(value)

    @th.no_grad()
    def _log(self, samples: Samples, anchor: Anchor, n_swapped: int, n_deleted: int) -> None:
        policy = self.policy
        kl = losses.mean_kl(policy.mean(samples.states) - policy.default_action, anchor) + losses.spread_kl(
            policy.log_std, anchor
        )
        figures = {"train/kl": kl.item(), "train/entropy": losses.entropy(policy.log_std).item()}
        figures |= {f"experts/weight_{expert}": weight for expert, weight in enumerate(policy.weights.tolist())}
        for tag, value in (figures | {"experts/swapped": n_swapped, "experts/deleted": n_deleted}).items():
            self.logger.record(tag, value)
        self._discounted_returns.add(np.array(self._rollout.rewards), np.array(self._rollout.dones))
        self._discounted_returns.log(self.logger, "rollout/ep_discounted_rew_mean")

    def explain(self, observation: np.ndarray) -> rules.Explanation:
        """Why the policy acts as it does on an observation, or a batch of them, as ``predict`` would be given it."""
        return rules.explain(self.policy, observation)

    def export(self, path: str | Path, feature_names: Sequence[str] | None = None) -> None:
        """Write the rules as JSON. They take raw observations, whether or not training normalised them."""
        content = rules.as_rules(self.policy, feature_names, self._observation_clip)
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        with atomic_write(Path(path)) as file:
            file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_rollout"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "policy.expert_optimizer"], []
