"""The experts, and the twin critic that trains them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from sb3_ext.metricrl import losses
from sb3_ext.metricrl.losses import Mixture
from sb3_ext.metricrl.natural import Shape
from sb3_ext.onpolicy.units import ScaledFlatten, action_units


class MetricPolicy(BasePolicy):
    """Its ``centres`` are in the environment's own units. It undoes ``VecNormalize`` to compare observations with them.

    :param net_arch: Of each of the two critics, which play no part in acting.
    :param auto_scale: Fit the noise, the actions' steps and the critics' inputs to physical units. A new model turns it on.
    :param n_experts: The number of rules.
    :param temperature: As in ``MetricRL``.
    """

    centres: Tensor
    distance_scale: Tensor
    default_action: Tensor
    obs_mean: Tensor
    obs_std: Tensor
    log_action_unit: Tensor
    # The critics count in typical returns. The algorithm keeps this up to date.
    value_unit = 1.0
    # Whether rollouts are collected without noise.
    is_on_trial = False

    def __init__(
        self,
        observation_space: spaces.Box,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        n_experts: int = 10,
        temperature: float = 1.0,
        log_std_init: float = 0.0,
        net_arch: Sequence[int] = (64, 64),
        activation_fn: type[nn.Module] = nn.Tanh,
        use_sde: bool = False,
        auto_scale: bool = False,
    ) -> None:
        super().__init__(observation_space, action_space)
        self.n_experts, self.temperature, self.log_std_init = n_experts, temperature, log_std_init
        self.net_arch, self.activation_fn = list(net_arch), activation_fn
        n_features, n_actions = spaces.flatdim(observation_space), spaces.flatdim(action_space)
        self.register_buffer("centres", th.zeros(n_experts, n_features))
        self.register_buffer("distance_scale", th.ones(n_features))
        self.register_buffer("default_action", th.as_tensor((action_space.low + action_space.high) / 2).float().flatten())
        self.register_buffer("obs_mean", th.zeros(n_features))
        self.register_buffer("obs_std", th.ones(n_features))
        self.weights = nn.Parameter((th.arange(n_experts) == 0).float())
        self.actions = nn.Parameter(th.zeros(n_experts, n_actions))
        self.auto_scale, units = auto_scale, action_units(action_space) if auto_scale else None
        # What counts as 1 for each action, as a logarithm.
        self.register_buffer("log_action_unit", th.zeros(n_actions) if units is None else units[1].log(), persistent=False)
        self.log_std = nn.Parameter(self.log_action_unit + float(log_std_init))
        self.critic_inputs = ScaledFlatten(observation_space) if auto_scale else nn.Flatten()
        self.critics = nn.ModuleList(nn.Sequential(*create_mlp(n_features, 1, self.net_arch, activation_fn)) for _ in range(2))
        self.optimizer = th.optim.Adam(self.critics.parameters(), lr_schedule(1), fused=True)
        self.expert_optimizer = th.optim.Adam([{"params": [parameter]} for parameter in self.mixture], fused=True)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = (
            "observation_space",
            "action_space",
            "n_experts",
            "temperature",
            "log_std_init",
            "net_arch",
            "activation_fn",
            "auto_scale",
        )
        return {name: getattr(self, name) for name in names} | {"lr_schedule": self._dummy_schedule}

    @property
    def mixture(self) -> Mixture:
        return Mixture(self.weights, self.actions, self.log_std)

    @property
    def shape(self) -> Shape:
        """A copy of all that decides the actions."""
        return Shape(self.centres.clone(), self.distance_scale.clone(), Mixture(*(p.detach().clone() for p in self.mixture)))

    @th.no_grad()
    def take(self, shape: Shape) -> None:
        for own, given in zip((self.centres, self.distance_scale, *self.mixture), (*shape[:2], *shape.mixture), strict=True):
            own.copy_(given)

    def rules(self) -> dict[str, Tensor]:
        """The same as a part of ``state_dict``, on the CPU."""
        names = ("centres", "distance_scale", *Mixture._fields)
        return {name: getattr(self, name).detach().cpu().clone() for name in names}

    @th.no_grad()
    def scatter(self, states: Tensor) -> None:
        """Put the experts on some of these states, with an equal say."""
        self.centres[:], self.weights[:] = states[th.randperm(len(states))[: self.n_experts]], 1

    def standardize_critics(self, observations: np.ndarray) -> None:
        """Also where the units are near 1. Those stay unclipped, since a better policy sees much more than the first."""
        if isinstance(inputs := self.critic_inputs, ScaledFlatten) and inputs.limit.isinf():
            inputs.is_adapted.fill_(False)
            inputs.adapt(observations, always=True)
            inputs.limit.fill_(th.inf)

    def set_normalization(self, mean: np.ndarray, std: np.ndarray) -> None:
        self.obs_mean.copy_(th.as_tensor(mean).flatten())
        self.obs_std.copy_(th.as_tensor(std).flatten())

    def raw(self, obs: Tensor) -> Tensor:
        return obs.flatten(1).float() * self.obs_std + self.obs_mean

    def closeness(self, raw_states: Tensor) -> Tensor:
        """(batch, K)"""
        return losses.closeness(raw_states / self.distance_scale, self.centres / self.distance_scale, self.temperature)

    def mean(self, raw_states: Tensor) -> Tensor:
        return self.default_action + losses.mixture_mean(self.closeness(raw_states), self.weights, self.actions)

    def both_values(self, obs: Tensor) -> Tensor:
        """(batch, 2)"""
        return self.value_unit * th.cat([critic(self.critic_inputs(obs.float())) for critic in self.critics], 1)

    def predict_values(self, obs: Tensor) -> Tensor:
        return self.both_values(obs).amin(1, keepdim=True)

    def forward(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Sampled actions, values and log-probabilities, as SB3 collects them."""
        mean = self.mean(self.raw(obs))
        actions = mean if deterministic or self.is_on_trial else self._noisy(mean)
        log_prob = losses.log_density(actions, mean, self.log_std)
        return actions.view(-1, *self.action_space.shape), self.predict_values(obs), log_prob  # type: ignore[misc]

    def _predict(self, observation: Tensor, deterministic: bool = False) -> Tensor:  # type: ignore[override]
        mean = self.mean(self.raw(observation))
        return mean if deterministic else self._noisy(mean)

    def _noisy(self, mean: Tensor) -> Tensor:
        return mean + self.log_std.exp() * th.randn_like(mean)
