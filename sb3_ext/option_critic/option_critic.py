"""Option-Critic (Bacon, Harb and Precup 2017)."""

import math
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor
from torch.nn import functional as F

from sb3_ext.common.arguments import arguments_for, require_between, require_integers, require_numbers, steps_per_env
from sb3_ext.common.descent import descend
from sb3_ext.common.losses import of_index
from sb3_ext.common.replay import read_transitions
from sb3_ext.common.reward_unit import RewardTotals
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.common.spaces import map_parts, refuse_shifted
from sb3_ext.offpolicy.base import ExtOffPolicy
from sb3_ext.onpolicy.stateful_policy import reset_state
from sb3_ext.onpolicy.units import follow_units, turn_on_scaling
from sb3_ext.option_critic import losses
from sb3_ext.option_critic.buffers import DictOptionReplayBuffer, OptionReplayBuffer
from sb3_ext.option_critic.policies import OptionCriticCnnPolicy, OptionCriticPolicy
from sb3_ext.option_critic.usage import OptionUsage

# The latest steps, over all environments, that the scales of the observations follow.
SCALE_STEPS = 512


class OptionCritic(ExtOffPolicy):
    """Option values are learned from replay; the options' policies and terminations from the newest steps alone.

    Any argument not listed here is DQN's. Its exploration rate is the chance of choosing an option at random.

    :param termination_margin: ξ: an option is taught to stop only where it is this much worse than the best, as a
        share of a typical return.
    :param ent_coef: The weight of the entropy of the options' policies.
    :param diversity_coef: The weight of a bonus for acting unlike the other options, or its schedule.
    :param diversity_target: The bonus is paid only while an action tells less than this many nats of the option that took it,
        so that options differ no more than it takes to tell them apart. None pays it always.
    :param balance_rate: How fast an option that runs less than its share gains a bonus in the choice of options.
    :param train_freq: By default 64 steps over all environments.
    :param gradient_steps: Updates of the values after each rollout. The options get one.
    :param n_options: The number of options.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": OptionCriticPolicy,
        "CnnPolicy": OptionCriticCnnPolicy,
        "MultiInputPolicy": OptionCriticPolicy,
    }
    _fixed_at_load: ClassVar[tuple[str, ...]] = ("policy_kwargs", "n_options")
    policy: OptionCriticPolicy
    replay_buffer: ReplayBuffer
    _reward_totals = RewardTotals()

    def __init__(
        self,
        policy: str | type[OptionCriticPolicy],
        env: GymEnv | str | None,
        *,
        n_options: int = 4,
        termination_margin: float = 0.01,
        ent_coef: float = 0.001,
        diversity_coef: ScheduleLike = 0.01,
        diversity_target: float | None = 0.3,
        balance_rate: float = 0.002,
        learning_rate: ScheduleLike = "lin_0.0013_0.00001",
        buffer_size: int = 10_000,
        learning_starts: int = 500,
        batch_size: int = 256,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int = 2,
        target_update_interval: int = 200,
        exploration_fraction: float = 0.2,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.1,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        train_freq = steps_per_env(train_freq, env, 64)
        shared = arguments_for(OffPolicyAlgorithm, locals())
        super().__init__(**shared, support_multi_env=True, sde_support=False, supported_action_spaces=(spaces.Discrete,))
        self.n_options = n_options
        self.termination_margin = termination_margin
        self.ent_coef = ent_coef
        self.diversity_coef = diversity_coef
        self.diversity_target = diversity_target
        self.balance_rate = balance_rate
        self.target_update_interval = target_update_interval
        self.exploration_fraction = exploration_fraction
        self.exploration_initial_eps = exploration_initial_eps
        self.exploration_final_eps = exploration_final_eps
        self.max_grad_norm = max_grad_norm
        self._steps_since_target = 0
        if _init_setup_model:
            self._setup_model()

    def _check_settings(self) -> None:
        refuse_shifted(self, self.observation_space, self.action_space)
        require_integers(self, 1, "n_options", "batch_size", "buffer_size", "target_update_interval")
        require_numbers(self, 0, math.inf, "termination_margin", "balance_rate")
        require_numbers(self, 0, math.inf, "diversity_target", unless=(None,))
        require_between("diversity_coef", self._now("diversity_coef"), 0, math.inf)
        require_numbers(self, 1e-9, 1, "exploration_fraction")
        require_numbers(self, 0, 1, "gamma", "tau", "exploration_initial_eps", "exploration_final_eps")

    def _setup_model(self) -> None:
        turn_on_scaling(self)
        self._share_with_policy("n_options")
        is_dict = isinstance(self.observation_space, spaces.Dict)
        self.replay_buffer_class = DictOptionReplayBuffer if is_dict else OptionReplayBuffer
        self.replay_buffer_kwargs = {"n_options": self.n_options}
        super()._setup_model()
        self._state = self.policy.initial_state(self.n_envs)
        self._usage = OptionUsage(self.n_options)

    def _on_env_reset(self) -> None:
        self._state = self.policy.initial_state(self.n_envs)

    @property
    def exploration_rate(self) -> float:
        return self._epsilon_schedule()(self._current_progress_remaining)

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> Any:
        self._n_fresh_steps = 0
        return super().collect_rollouts(*args, **kwargs)

    @th.no_grad()
    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        # The warm-up needs no sampler of its own: untrained options act uniformly.
        obs = obs_as_tensor(self._last_obs, self.device)  # type: ignore[arg-type]
        actions, self._state, record = self.policy.step(obs, self._state, epsilon=self.exploration_rate)
        self._usage.add(record)
        return self.policy.to_env_actions(actions), th.stack([actions, record["option"]], 1).cpu().numpy()

    def _store_transition(
        self, replay_buffer: Any, action: Any, new_obs: Any, reward: Any, dones: np.ndarray, infos: Any
    ) -> None:
        super()._store_transition(replay_buffer, action, new_obs, reward, dones, infos)
        self._state = reset_state(self._state, dones)
        self._n_fresh_steps += 1
        self._steps_since_target += self.n_envs

    def train(self, gradient_steps: int, batch_size: int) -> None:
        is_target_due = self._steps_since_target >= self.target_update_interval
        if is_target_due or self._n_updates == 0:
            latest = self._latest_transitions(max(SCALE_STEPS // self.n_envs, 16)).observations
            follow_units(self.policy, map_parts(lambda part: part.unflatten(0, (-1, self.n_envs)), latest))
        fresh = self._latest_transitions(self._n_fresh_steps)
        self._reward_totals = self._reward_totals.plus(fresh.rewards.cpu().numpy(), fresh.dones.cpu().numpy() > 0)
        self.logger.record("train/return_unit", self._reward_totals.unit(self.gamma))
        self.policy.choice_bias += self.balance_rate * losses.usage_shortfall(fresh.actions[:, 1], self.n_options)

        def all_losses(step: int) -> dict[str, Tensor]:
            # Batch normalisation cannot learn from a single step.
            self.policy.set_training_mode(len(fresh.actions) > 1)
            figures = self._option_losses(fresh) if step == 0 else {}
            self.policy.set_training_mode(True)
            figures["value_loss"] = self._value_loss(self.replay_buffer.sample(batch_size, self._vec_normalize_env))
            return figures | {"loss": th.stack(list(figures.values())).sum()}

        descend(self, ([all_losses(step)] for step in range(gradient_steps)))
        if is_target_due:
            self.policy.update_target(self.tau)
            self._steps_since_target = 0

    def _latest_transitions(self, n_steps: int) -> Any:
        """So many of each environment, or all that there are."""
        buffer = self.replay_buffer
        steps, envs = np.indices((min(n_steps, buffer.size()), self.n_envs)).reshape(2, -1)
        return read_transitions(buffer, (buffer.pos - 1 - steps) % buffer.buffer_size, envs, self._vec_normalize_env)

    @th.no_grad()
    def _targets(self, batch: Any, stop_prob: Tensor) -> Tensor:
        arrival = losses.arrival_value(stop_prob, self.policy.target_q_values(batch.next_observations), batch.actions[:, 1])
        return batch.rewards[:, 0] / self._reward_totals.unit(self.gamma) + self.gamma * (1 - batch.dones[:, 0]) * arrival

    def _value_loss(self, batch: Any) -> Tensor:
        policy, option = self.policy, batch.actions[:, 1]
        with th.no_grad():
            stop_prob = of_index(policy.stop_logits(policy.features(batch.next_observations)), option).sigmoid()
        q_value = of_index(policy.q_net(policy.features(batch.observations)), option)
        return F.mse_loss(q_value, self._targets(batch, stop_prob))

    def _option_losses(self, batch: Any) -> dict[str, Tensor]:
        policy, (action, option) = self.policy, batch.actions.unbind(1)
        features, next_features = policy.features(batch.observations), policy.features(batch.next_observations)
        stop_prob = of_index(policy.stop_logits(next_features), option).sigmoid()
        with th.no_grad():
            advantage = self._targets(batch, stop_prob) - of_index(policy.q_net(features), option)
            preferences = policy.preferences(next_features)
        log_probs, entropies = policy.evaluate_options(features, action)
        log_prob = of_index(log_probs, option)
        stopping = losses.termination_loss(stop_prob, preferences, option, self.termination_margin)
        diversity = losses.diversity(log_probs.detach(), option)
        diversity_coef = self._now("diversity_coef") * losses.is_wanted(diversity, self.diversity_target)
        return {
            "policy_gradient_loss": -(log_prob * advantage).mean(),
            "entropy_loss": -self.ent_coef * of_index(entropies, option).mean(),
            # Paid like a reward: over one step on fresh actions, its own gradient averages to 0.
            "diversity_loss": -diversity_coef * (log_prob * diversity).mean(),
            "termination_loss": (stopping * (1 - batch.dones[:, 0])).mean(),
        }

    def dump_logs(self) -> None:
        # Several episodes may end on one step, and each asks for a dump.
        if self._usage.steps.any():
            for tag, value in self._usage.figures().items():
                self.logger.record(tag, value)
            self._usage = OptionUsage(self.n_options)
            self.logger.record("options/divergence", self.policy.divergence(obs_as_tensor(self._last_obs, self.device)))  # type: ignore[arg-type]
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        super().dump_logs()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_state", "_usage"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []
