"""OptionPPO: both levels of an option policy trained by PPO, on one critic."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from torch import Tensor
from torch.nn import functional as F

from sb3_ext.common.arguments import arguments_for, require_numbers, steps_per_env
from sb3_ext.common.losses import advantages, approximate_kl, of_index
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.common.spaces import Batch, count_actions, map_parts, take
from sb3_ext.onpolicy.stateful_ppo import Rollout, StatefulPPO
from sb3_ext.option_critic import losses
from sb3_ext.option_critic.policies import OptionPPOCnnPolicy, OptionPPOPolicy
from sb3_ext.option_critic.usage import OptionUsage


class Samples(NamedTuple):
    """A rollout's steps in one row. "High" is the choice of option, and "low" the choice of action."""

    observations: Batch
    actions: Tensor
    option: Tensor
    previous: Tensor
    low_log_prob: Tensor
    high_log_prob: Tensor
    low_advantage: Tensor
    high_advantage: Tensor
    returns: Tensor


class OptionPPO(StatefulPPO):
    """The double actor-critic of Zhang and Whiteson (2019), with a deliberation cost (Harb et al. 2018).

    Any argument not listed here is PPO's. ``ent_coef`` is for the actions.

    :param deliberation_cost: What each change of option costs, as a share of a typical return.
    :param option_ent_coef: The weight of the entropy of the choice of option.
    :param usage_ent_coef: The weight of the entropy of the options' shares of all steps, which keeps them all in use, or
        its schedule.
    :param diversity_coef: The weight of a bonus for acting unlike the other options, or its schedule.
    :param diversity_target: The bonus is paid only while an action tells less than this many nats of the option that took it,
        so that options differ no more than it takes to tell them apart. None pays it always.
    :param n_options: The number of options.
    :param n_steps: By default 1,024 over all environments.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": OptionPPOPolicy,
        "CnnPolicy": OptionPPOCnnPolicy,
        "MultiInputPolicy": OptionPPOPolicy,
    }
    _fixed_at_load: ClassVar[tuple[str, ...]] = ("policy_kwargs", "n_options")
    policy: OptionPPOPolicy

    def __init__(
        self,
        policy: str | type[OptionPPOPolicy],
        env: GymEnv | str | None,
        *,
        n_options: int = 4,
        deliberation_cost: float = 0.02,
        option_ent_coef: float = 0.0,
        usage_ent_coef: ScheduleLike = 0.5,
        diversity_coef: ScheduleLike = 0.35,
        diversity_target: float | None = 0.45,
        learning_rate: ScheduleLike = "lin_0.002_0.0002",
        n_steps: int | None = None,
        batch_size: int = 256,
        n_epochs: int = 5,
        gamma: float = 0.985,
        gae_lambda: float = 0.95,
        clip_range: ScheduleLike = 0.2,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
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
        self.n_options = n_options
        self.deliberation_cost = deliberation_cost
        self.option_ent_coef = option_ent_coef
        self.usage_ent_coef = usage_ent_coef
        self.diversity_coef = diversity_coef
        self.diversity_target = diversity_target
        n_steps = steps_per_env(n_steps, env, 1024, 16)
        super().__init__(**arguments_for(StatefulPPO, locals()))

    def _check_settings(self) -> None:
        super()._check_settings()
        require_numbers(self, 0, math.inf, "deliberation_cost")
        require_numbers(self, 0, math.inf, "diversity_target", unless=(None,))
        for name in ("diversity_coef", "usage_ent_coef"):
            self._now(name)

    def _setup_model(self) -> None:
        self._share_with_policy("n_options")
        super()._setup_model()

    def train(self) -> None:
        samples = self._samples(self._in_return_units(self._rollout))
        self._optimize(lambda: self._minibatches(samples), self._losses, self._step_scale(samples.low_advantage))
        usage = OptionUsage(self.n_options)
        usage.add(self._rollout.record)
        for tag, value in usage.figures().items():
            self.logger.record(tag, value)
        self.logger.record("options/divergence", self.policy.divergence(take(samples.observations, slice(-256, None))))

    def _high_level(self, record: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The log-probability of each step's option, and the value before it was chosen."""
        stop, choice, q_values, previous, option = (
            record[name].flatten(0, 1) for name in ("stop_logits", "choice_logits", "q_values", "previous", "option")
        )
        log_probs = losses.high_log_probs(stop, choice, previous)
        value = losses.high_value(log_probs, q_values, previous, self.deliberation_cost)
        return of_index(log_probs, option).view_as(record["value"]), value.view_as(record["value"])

    def _samples(self, rollout: Rollout) -> Samples:
        record = rollout.record
        high_log_prob, high_value = self._high_level(record)
        next_value = self._high_level(rollout.following)[1] * ~rollout.terminations
        cost = self.deliberation_cost * losses.is_switch(record["option"], record["previous"])
        high = advantages(rollout.rewards - cost, high_value, next_value, rollout.dones, self.gamma, self.gae_lambda)
        # Q(s, o) is the value once the option is chosen and paid for.
        returns = high + high_value + cost
        taken = rollout.observations, rollout.actions, record["option"], record["previous"]
        both = returns - record["value"] + rollout.advantage_bonus, high + rollout.advantage_bonus
        columns = *taken, record["log_prob"], high_log_prob, *both, returns + rollout.return_bonus
        return Samples(*(map_parts(lambda part: part.flatten(0, 1), column) for column in columns))

    def _minibatches(self, samples: Samples) -> Iterator[Samples]:
        for rows in th.randperm(len(samples.option), device=self.device).split(self.batch_size):
            yield Samples(*(take(column, rows) for column in samples))

    def _losses(self, batch: Samples) -> dict[str, Tensor]:
        policy = self.policy
        features = policy.features(batch.observations)
        log_probs, entropies = policy.evaluate_options(features, batch.actions)
        high_log_probs = losses.high_log_probs(*policy.upper(features).chunk(2, 1), batch.previous)  # type: ignore[call-arg]
        low_log_ratio = of_index(log_probs, batch.option) - batch.low_log_prob
        high_log_ratio = of_index(high_log_probs, batch.option) - batch.high_log_prob

        low_loss = self._surrogate(low_log_ratio, batch.low_advantage).mean()
        high_loss = self._surrogate(high_log_ratio, batch.high_advantage).mean()
        value_loss = F.mse_loss(of_index(policy.q_net(features), batch.option), batch.returns)
        entropy, diversity = of_index(entropies, batch.option).mean(), losses.diversity(log_probs, batch.option).mean()
        option_entropy = -(high_log_probs.exp() * high_log_probs).sum(1).mean()
        bonus = self.ent_coef * entropy + self.option_ent_coef * option_entropy
        # With few actions, options can differ only by doing the opposite, and a full bonus would outweigh the task.
        room = losses.room_to_differ(count_actions(self.action_space), self.n_options)
        target = None if self.diversity_target is None else room * self.diversity_target
        bonus += room * self._now("diversity_coef") * losses.is_wanted(diversity, target) * diversity
        bonus += self._now("usage_ent_coef") * losses.usage_entropy(high_log_probs)
        return {
            "loss": low_loss + high_loss + self.vf_coef * value_loss - bonus,
            "policy_gradient_loss": low_loss,
            "option_loss": high_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "option_entropy": option_entropy,
            "approx_kl": approximate_kl(low_log_ratio.detach()),
        }
