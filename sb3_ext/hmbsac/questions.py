"""Turns what a user passes to ``simulate`` and ``estimate_return`` into particles and plans, and the answers back."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from sb3_ext.common.feedback import ControllerBank, make_controller
from sb3_ext.common.normalization import ObservationStatistics
from sb3_ext.common.playing import acting
from sb3_ext.common.spaces import Batch, conform, map_parts, require_within
from sb3_ext.hmbsac.forecasts import Plan, Simulation
from sb3_ext.hmbsac.policies import MBSACPolicy


def start_states(policy: MBSACPolicy, obs: Batch, name: str, n_particles: int, many: bool) -> Tensor:
    """(particles, size). If there may be ``many`` observations, each starts equally many particles, and at least one."""
    try:
        batch = map_parts(lambda part: part[None], conform(name, obs, policy.observation_space))
    except ValueError:
        if not many:
            raise
        batch = conform(name, obs, policy.observation_space, batched=True)
    flat = policy.layout.flatten(batch, policy.device)
    return flat.repeat(-(-n_particles // len(flat)), 1)


def _scaled(policy: MBSACPolicy, actions: np.ndarray) -> Tensor:
    scaled = policy.scale_action(actions).clip(-1, 1).reshape(len(actions), -1)
    return th.as_tensor(scaled, dtype=th.float32, device=policy.device)


def _observations(policy: MBSACPolicy, flat: Tensor) -> Batch:
    return map_parts(lambda part: part.cpu().numpy(), policy.layout.unflatten(flat))


def fixed_plan(policy: MBSACPolicy, actions: np.ndarray) -> tuple[Plan, int]:
    """The same (steps, ...) actions for every particle, and their number."""
    actions = conform("actions", actions, policy.action_space, batched=True)
    require_within("actions", actions, policy.action_space)
    scaled = _scaled(policy, actions)
    return lambda step, obs: scaled[step].expand(len(obs), -1), len(scaled)


def policy_plans(own: MBSACPolicy, policy: Any, n_particles: int) -> Callable[[], Plan]:
    """Each call gives ``policy`` as at the start of an episode. The user's own object is never stepped."""
    shape = own.action_space.shape

    def make_plan() -> Plan:
        if hasattr(policy, "predict"):
            normalizer = policy.get_vec_normalize_env() if isinstance(policy, BaseAlgorithm) else None
            if normalizer is None and getattr(policy, "_expects_normalized_obs", False):
                raise ValueError("policy was trained on normalised observations: load it with its VecNormalize.")
            statistics, act = ObservationStatistics(normalizer), acting(policy)
            return lambda step, obs: _scaled(
                own,
                np.reshape(act(statistics.normalize(_observations(own, obs)), np.full(len(obs), step == 0)), (-1, *shape)),
            )
        bank = ControllerBank(copy.deepcopy(make_controller(policy, "policy")), n_particles, shape, "policy")
        return lambda step, obs: _scaled(own, bank(_observations(own, obs)))

    return make_plan


def as_simulation(policy: MBSACPolicy, observations: Tensor, rewards: Tensor, alive: Tensor) -> Simulation:
    rows = _observations(policy, observations.flatten(0, 1))
    shaped = map_parts(lambda part: part.reshape(*rewards.shape, *part.shape[1:]), rows)
    return Simulation(shaped, rewards.cpu().numpy(), alive.cpu().numpy())
