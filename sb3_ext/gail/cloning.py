"""Behaviour cloning, to start the policy and to keep it near the expert."""

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import obs_as_tensor

from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.demonstrations import Demonstrations

BATCH_SIZE = 128
LEARNING_RATE = 1e-3
N_NORMALIZER_SAMPLES = 2048
# The agent steps that the expert's statistics count for. A cloned policy fails when its inputs' scale shifts, and its
# failures shift the scale further, so the statistics must move more slowly than PPO can follow.
NORMALIZER_WEIGHT = 1_000_000


def pretrain(policy: ActorCriticPolicy, expert: Demonstrations, pipeline: ObservationPipeline, n_steps: int) -> None:
    """Scale the observations by the expert's, and clone."""
    rows = np.random.randint(len(expert), size=N_NORMALIZER_SAMPLES)
    pipeline.fit_normalizers(expert.observations, expert.ages, rows, NORMALIZER_WEIGHT)
    clone_behaviour(policy, expert, pipeline, n_steps, LEARNING_RATE)


def clone_behaviour(
    policy: ActorCriticPolicy, expert: Demonstrations, pipeline: ObservationPipeline, n_steps: int, learning_rate: float
) -> None:
    """Raise the likelihood of the expert's actions."""
    assert expert.actions is not None
    ages = expert.ages
    # The noise stays as it was set: fitted to a deterministic expert, it would leave PPO nothing to explore with.
    optimizer = th.optim.Adam([p for name, p in policy.named_parameters() if name != "log_std"], learning_rate)
    policy.set_training_mode(True)
    for _ in range(n_steps):
        rows = np.random.randint(len(expert), size=BATCH_SIZE)
        observations = obs_as_tensor(pipeline.to_policy(expert.observations, ages, rows), policy.device)
        actions = policy.scale_action(expert.actions[rows]) if policy.squash_output else expert.actions[rows]
        _, log_prob, _ = policy.evaluate_actions(observations, th.as_tensor(actions, device=policy.device).float())
        policy.zero_grad()
        (-log_prob.mean()).backward()
        optimizer.step()
