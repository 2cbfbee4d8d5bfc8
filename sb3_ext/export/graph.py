"""A policy's deterministic ``predict``, from raw observations to actions in the environment's units, as a module to trace."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor, nn

from sb3_ext.common.normalization import ObservationStatistics
from sb3_ext.common.spaces import parts


def normalize(statistics: ObservationStatistics, obs: Any, inverse: bool = False) -> Any:
    """``ObservationStatistics.normalize``, or its inverse, on tensors. Frames may have been stacked since."""
    seen = parts(obs)
    for key, (mean, deviation, limit) in statistics.scales().items():
        repeats = [size // own for size, own in zip(tuple(map(int, seen[key].shape[1:])), mean.shape, strict=True)]
        shift, scale = (th.tensor(np.tile(part, repeats), dtype=th.float32) for part in (mean, deviation))
        seen[key] = seen[key] * scale + shift if inverse else ((seen[key] - shift) / scale).clamp(-limit, limit)
    return seen if isinstance(obs, dict) else seen[""]


def env_actions(policy: BasePolicy, actions: Tensor) -> Tensor:
    """What ``predict`` makes of a network's actions."""
    space = policy.action_space
    actions = actions.reshape(-1, *(space.shape or ()))
    if not isinstance(space, spaces.Box):
        return actions.long()
    low, high = (th.tensor(bound, dtype=th.float32) for bound in (space.low, space.high))
    return low + (actions + 1) / 2 * (high - low) if policy.squash_output else th.minimum(th.maximum(actions, low), high)


def first_state(policy: Any, n_envs: int) -> tuple[Tensor, ...]:
    """The parts of a policy's state at the start of an episode, each with the environments first. Most have none."""
    if hasattr(policy, "initial_state"):
        return tuple(policy.initial_state(n_envs))
    if hasattr(policy, "lstm_hidden_state_shape"):
        n_layers, _, size = policy.lstm_hidden_state_shape
        return th.zeros(n_envs, n_layers, size), th.zeros(n_envs, n_layers, size)
    return ()


def _step_lstm(policy: Any, obs: Any, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """sb3-contrib's own step loops over its batch in Python, which a trace would fix at one size."""
    features = BasePolicy.extract_features(policy, obs, policy.pi_features_extractor)
    output, following = policy.lstm_actor(features[None], tuple(part.transpose(0, 1).contiguous() for part in state))
    distribution = policy._get_action_dist_from_latent(policy.mlp_extractor.forward_actor(output[0]))
    return distribution.get_actions(deterministic=True), [part.transpose(0, 1) for part in following]


class Deployed(nn.Module):
    """Its inputs are the parts of an observation and, if the policy has a state, that state as one vector and a flag.

    :param transposed: The parts that are pictures with their channels last, which the policy takes with them first.
    """

    def __init__(self, policy: Any, statistics: ObservationStatistics, transposed: set[str]) -> None:
        super().__init__()
        self.policy, self.statistics, self.transposed = policy, statistics, transposed
        self.keys = list(parts(policy.observation_space))
        self.state_parts = [(part.shape[1:], part.dtype) for part in first_state(policy, 1)]
        self.state_sizes = [shape.numel() for shape, _ in self.state_parts]

    def forward(self, *inputs: Tensor) -> Any:
        seen = dict(zip(self.keys, inputs, strict=False))
        is_dict = isinstance(self.policy.observation_space, spaces.Dict)
        seen = parts(normalize(self.statistics, seen if is_dict else seen[""]))
        seen = {key: part.permute(0, 3, 1, 2) if key in self.transposed else part for key, part in seen.items()}
        obs = seen if is_dict else seen[""]
        if not self.state_parts:
            return env_actions(self.policy, self.policy._predict(obs, deterministic=True))
        flat, episode_start = inputs[len(self.keys) :]
        pieces = th.where(episode_start[:, None], th.zeros_like(flat), flat).split(self.state_sizes, 1)
        state = [piece.reshape(-1, *shape).to(dtype) for piece, (shape, dtype) in zip(pieces, self.state_parts, strict=True)]
        if hasattr(self.policy, "initial_state"):
            actions, state, _ = self.policy.step(obs, tuple(state), deterministic=True)
        else:
            actions, state = _step_lstm(self.policy, obs, state)
        following = [part.reshape(-1, size).float() for part, size in zip(state, self.state_sizes, strict=True)]
        return env_actions(self.policy, actions), th.cat(following, 1)
