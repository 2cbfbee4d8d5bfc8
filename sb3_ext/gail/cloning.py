"""Behaviour cloning, to start the policy and to keep it near the expert."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy

from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.demonstrations import Demonstrations
from sb3_ext.onpolicy.units import ActionUnits, adapt_units

BATCH_SIZE = 128
LEARNING_RATE = 1e-3
N_NORMALIZER_SAMPLES = 2048
# The agent steps that the expert's statistics count for. A cloned policy fails when its inputs' scale shifts, and its
# failures shift the scale further, so the statistics must move more slowly than PPO can follow.
NORMALIZER_WEIGHT = 1_000_000
# A model that starts as a clone takes these steps, and then explores with this share of the actions' deviation.
START_STEPS, START_NOISE = 2000, 0.3
# GAIL's clone explores with at most this share of half the actions' range.
PRETRAINED_NOISE = 0.4
# The change of a probability that counts as a deviation.
PROBABILITY_UNIT = 0.3


def fit_normalizers(expert: Demonstrations, pipeline: ObservationPipeline) -> None:
    """Set any ``VecNormalize`` by the expert's observations."""
    rows = np.random.randint(len(expert), size=N_NORMALIZER_SAMPLES)
    pipeline.fit_normalizers(expert.observations, expert.ages, rows, NORMALIZER_WEIGHT)


def adapt_to_expert(policy: BasePolicy, expert: Demonstrations, pipeline: ObservationPipeline, always: bool = False) -> None:
    """The same for the scales inside a policy."""
    rows = np.arange(len(expert))[:: len(expert) // N_NORMALIZER_SAMPLES + 1]
    adapt_units(policy, pipeline.to_policy(expert.observations, expert.ages, rows), always)


def scale_by_expert(policy: BasePolicy, expert: Demonstrations, pipeline: ObservationPipeline, always: bool = False) -> None:
    fit_normalizers(expert, pipeline)
    adapt_to_expert(policy, expert, pipeline, always)


def pretrain(policy: ActorCriticPolicy, expert: Demonstrations, pipeline: ObservationPipeline, n_steps: int) -> None:
    """Scale the observations by the expert's, and clone."""
    scale_by_expert(policy, expert, pipeline, always=True)
    _fit_actor(policy, batches := Batches(policy, expert, pipeline), n_steps)
    if not any(isinstance(module, ActionUnits) for module in policy.modules()):
        limit_noise(policy, PRETRAINED_NOISE)
    elif not policy.use_sde:
        # Noise across the whole range of a plant's actions would throw it far from any state that the clone knows.
        policy.log_std.data.clamp_(max=(START_NOISE * batches.deviation).log())


def limit_noise(policy: ActorCriticPolicy, share: float) -> None:
    """Keep a Gaussian policy's deviations within this share of half the actions' range."""
    if isinstance(space := policy.action_space, spaces.Box) and not policy.use_sde:
        reach = policy.log_std.new_tensor(space.high / 2 - space.low / 2).flatten()
        # An action whose bounds are equal is clipped anyway.
        policy.log_std.data.clamp_(max=(share * reach.where(reach > 0, 1)).log())


class Batches:
    """The expert's steps as a policy sees them, and the policy's errors on them."""

    def __init__(self, policy: Any, expert: Demonstrations, pipeline: ObservationPipeline) -> None:
        assert expert.actions is not None
        self.policy, self.expert, self.pipeline, self.ages = policy, expert, pipeline, expert.ages
        self.is_box = isinstance(policy.action_space, spaces.Box)
        actions = policy.scale_action(expert.actions) if policy.squash_output else expert.actions
        self.actions = th.as_tensor(actions.reshape(len(expert), -1) if self.is_box else actions, device=policy.device).float()
        deviation = self.actions.std(0, correction=0)
        self.deviation = th.where(deviation > 1e-6 * self.actions.mean(0).abs(), deviation, 1)

    def observations(self, rows: np.ndarray) -> Any:
        return obs_as_tensor(self.pipeline.to_policy(self.expert.observations, self.ages, rows), self.policy.device)

    def errors(self, rows: np.ndarray) -> th.Tensor:
        """(rows, actions) squared errors, in deviations of the expert's actions; if discrete, (rows, 1) cross-entropies."""
        if not self.is_box:
            return -self.policy.get_distribution(self.observations(rows)).log_prob(self.actions[rows])[:, None]
        predicted = self.policy._predict(self.observations(rows), deterministic=True).reshape(len(rows), -1)
        return ((predicted - self.actions[rows]) / self.deviation).square()

    def loss(self) -> th.Tensor:
        """The mean error on a random batch."""
        return self.errors(np.random.randint(len(self.expert), size=BATCH_SIZE)).mean()


def start_as(model: Any, expert: Demonstrations) -> None:
    """Fit a new model's actor to these actions, and let it act from its first step."""
    policy, pipeline = model.policy, ObservationPipeline(model.env)
    if hasattr(model, "start_as_clone"):
        model.start_as_clone(expert)
    elif isinstance(policy, ActorCriticPolicy | SACPolicy | TD3Policy):
        scale_by_expert(policy, expert, pipeline)
        _fit_actor(policy, batches := Batches(policy, expert, pipeline), START_STEPS)
        _start_noise(policy, batches)
    else:
        raise ValueError(f"A clone can start PPO, A2C, SAC, TD3, GAIL or DAC, but not {type(model).__name__}.")
    model._is_pretrained = True
    if isinstance(model, OffPolicyAlgorithm):
        # As after a load: there are no random actions, and updates wait for data.
        model._n_updates, model._refilling = 1, True  # type: ignore[attr-defined]


def guard(model: Any, expert: Demonstrations, given: Collection[str]) -> None:
    """Keep a model that has been started as a clone from falling far below it.

    :param given: The settings that the user has chosen, which stay.
    """
    if hasattr(model, "discriminator"):
        # The expert holds an imitator's learner, which needs no radius.
        model._clone_guard = {"unit": None}
        if model.demonstrations is None or model._expert_data().actions is not None:
            for name in model._holding.keys() - set(given):
                setattr(model, name, model._holding[name])
        return
    batches = Batches(model.policy, expert, ObservationPipeline(model.env))
    deviation = batches.deviation.cpu().numpy()
    model._clone_guard = {"unit": deviation.tolist() if batches.is_box else PROBABILITY_UNIT}
    if isinstance(model.policy, TD3Policy) and "action_noise" not in given:
        # With neither noise nor random actions, its critic could never learn what another action would do.
        noise = START_NOISE * deviation.reshape(model.action_space.shape)
        model.action_noise = NormalActionNoise(np.zeros_like(noise), noise)


def _fit_actor(policy: Any, batches: Batches, n_steps: int) -> None:
    if batches.is_box and isinstance(getattr(policy, "action_net", None), th.nn.Linear) and not policy.squash_output:
        policy.action_net.bias.data.copy_(batches.actions.mean(0))
    optimizer = th.optim.Adam(getattr(policy, "actor", policy).parameters(), 3 * LEARNING_RATE)
    schedule = th.optim.lr_scheduler.CosineAnnealingLR(optimizer, n_steps)
    for _ in range(n_steps):
        optimizer.zero_grad()
        batches.loss().backward()
        optimizer.step()
        schedule.step()
    optimizer.zero_grad()


def _start_noise(policy: Any, batches: Batches) -> None:
    noise = (START_NOISE * batches.deviation).log()
    if isinstance(policy, TD3Policy):
        policy.actor_target.load_state_dict(policy.actor.state_dict())
    elif isinstance(getattr(getattr(policy, "actor", None), "log_std", None), th.nn.Linear):
        policy.actor.log_std.weight.data.zero_()
        policy.actor.log_std.bias.data.copy_(noise)
    elif batches.is_box and isinstance(policy, ActorCriticPolicy) and not policy.use_sde:
        policy.log_std.data.copy_(noise)


def clone_behaviour(
    policy: ActorCriticPolicy, expert: Demonstrations, pipeline: ObservationPipeline, n_steps: int, learning_rate: float
) -> None:
    """Raise the likelihood of the expert's actions."""
    batches = Batches(policy, expert, pipeline)
    # The noise stays as it was set: fitted to a deterministic expert, it would leave PPO nothing to explore with.
    optimizer = th.optim.Adam([p for name, p in policy.named_parameters() if name != "log_std"], learning_rate)
    policy.set_training_mode(True)
    for _ in range(n_steps):
        rows = np.random.randint(len(expert), size=BATCH_SIZE)
        _, log_prob, _ = policy.evaluate_actions(batches.observations(rows), batches.actions[rows])
        policy.zero_grad()
        (-log_prob.mean()).backward()
        optimizer.step()
