"""A policy's deterministic ``predict``, from raw observations to actions in the environment's units, as a module to trace.

A policy with a state has ``initial_state(n_envs)``, a tuple of tensors with the environments first, and
``step(obs, state, deterministic)``, whose result starts with the actions and the next state. Any other has ``_predict``.
"""

import inspect
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor, nn

from sb3_ext.export.inputs import Inputs, needs_float64


def env_actions(policy: BasePolicy, actions: Tensor) -> Tensor:
    """What ``predict`` makes of a network's actions."""
    space = policy.action_space
    actions = actions.reshape(-1, *(space.shape or ()))
    if not isinstance(space, spaces.Box):
        return actions.long()
    is_wide = space.dtype == np.float64 and needs_float64(space.low, space.high - space.low)
    low, high = (th.tensor(bound, dtype=th.float64 if is_wide else th.float32) for bound in (space.low, space.high))
    actions = actions.to(low.dtype)
    return low + (actions + 1) / 2 * (high - low) if policy.squash_output else th.minimum(th.maximum(actions, low), high)


def first_state(policy: Any, n_envs: int) -> tuple[Tensor, ...]:
    """The parts of a policy's state at the start of an episode, each with the environments first. Most have none."""
    if hasattr(policy, "initial_state"):
        return tuple(policy.initial_state(n_envs) or ())
    if hasattr(policy, "lstm_hidden_state_shape"):
        n_layers, _, size = policy.lstm_hidden_state_shape
        return th.zeros(n_envs, n_layers, size), th.zeros(n_envs, n_layers, size)
    return ()


def _step_lstm(policy: Any, obs: Any, state: tuple[Tensor, ...]) -> tuple[Tensor, list[Tensor]]:
    """sb3-contrib's own step loops over its batch in Python, which a trace would fix at one size."""
    features = BasePolicy.extract_features(policy, obs, policy.pi_features_extractor)
    following = []
    # Cell by cell, since the exporter of PyTorch 2.11 and earlier gets the shapes of a whole LSTM wrong.
    for layer, weights in enumerate(policy.lstm_actor.all_weights):
        following.append(th.lstm_cell(features, [part[:, layer] for part in state], *weights))
        features = following[-1][0]
    distribution = policy._get_action_dist_from_latent(policy.mlp_extractor.forward_actor(features))
    return distribution.get_actions(deterministic=True), [th.stack(part, 1) for part in zip(*following, strict=True)]


def _n_masks(policy: Any) -> int:
    if "action_masks" not in inspect.signature(policy._predict).parameters:
        return 0
    # A binary action has a flag for each of its two values.
    return spaces.flatdim(policy.action_space) * (2 if isinstance(policy.action_space, spaces.MultiBinary) else 1)


class Deployed(nn.Module):
    """Its inputs are in the order of ``input_names``. A state is one vector."""

    def __init__(self, policy: Any, inputs: Inputs) -> None:
        super().__init__()
        self.policy, self.inputs, self.n_masks = policy, inputs, _n_masks(policy)
        first = first_state(policy, 1)
        self.state_parts = [(part.shape[1:], part.dtype) for part in first]
        self.state_sizes = [part.numel() for part in first]
        self.register_buffer("start", th.cat([th.zeros(0), *(part.flatten().float() for part in first)])[None])
        self.input_names = [f"obs.{key}".removesuffix(".") for key in inputs.spaces]
        self.input_names += ["state", "episode_start"] * bool(first) + ["action_masks"] * bool(self.n_masks)
        self.output_names = ["action", *["next_state"] * bool(first)]

    def forward(self, *tensors: Tensor) -> Any:
        given = dict(zip(self.input_names, tensors, strict=True))
        seen = self.inputs.seen(dict(zip(self.inputs.spaces, tensors, strict=False)))
        obs = seen if isinstance(self.policy.observation_space, spaces.Dict) else seen[""]
        if not self.state_parts:
            masks = {"action_masks": given["action_masks"]} if self.n_masks else {}
            return env_actions(self.policy, self.policy._predict(obs, deterministic=True, **masks))
        pieces = th.where(given["episode_start"][:, None], self.get_buffer("start"), given["state"]).split(self.state_sizes, 1)
        n = given["state"].shape[0]
        state = tuple(
            piece.reshape(n, *shape).to(dtype) for piece, (shape, dtype) in zip(pieces, self.state_parts, strict=True)
        )
        if hasattr(self.policy, "initial_state"):
            actions, following, *_ = self.policy.step(obs, state, deterministic=True)
        else:
            actions, following = _step_lstm(self.policy, obs, state)
        flat = [part.reshape(n, size).float() for part, size in zip(following, self.state_sizes, strict=True)]
        return env_actions(self.policy, actions), th.cat(flat, 1)
