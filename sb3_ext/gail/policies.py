"""The policies of GAIL and BC, which are PPO's in any units, and that of DAC."""

from copy import deepcopy
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import (
    ActorCriticCnnPolicy,
    ActorCriticPolicy,
    BasePolicy,
    MultiInputActorCriticPolicy,
)
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, get_actor_critic_arch
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from sb3_ext.common.spaces import FEATURE_LIMIT
from sb3_ext.offpolicy.losses import squashed_gaussian
from sb3_ext.offpolicy.networks import Actor, MLPFunction, StackedMLP, make_activation
from sb3_ext.offpolicy.observations import ObservationLayout
from sb3_ext.offpolicy.scaler import Scaler
from sb3_ext.onpolicy.units import ActionUnits, action_units, with_scaling


class ScaledPolicy(ActorCriticPolicy):
    """``ActorCriticPolicy``, with observations and actions scaled inside it where their units call for that."""

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        return with_scaling(super().make_features_extractor(), self.observation_space)

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        # A squashed output is scaled by SB3.
        if not self.squash_output and (units := action_units(self.action_space)) is not None:
            self.action_net = nn.Sequential(self.action_net, ActionUnits(*units))
            self.log_std.data += units[1].log()


class ScaledCnnPolicy(ScaledPolicy, ActorCriticCnnPolicy):
    pass


class ScaledMultiInputPolicy(ScaledPolicy, MultiInputActorCriticPolicy):
    pass


SCALED_POLICIES: dict[str, type[BasePolicy]] = {
    "MlpPolicy": ScaledPolicy,
    "CnnPolicy": ScaledCnnPolicy,
    "MultiInputPolicy": ScaledMultiInputPolicy,
}


class DACPolicy(BasePolicy):
    """A squashed Gaussian actor and two layer-normalised critics, for Box observations and Dicts of them.

    Deterministic actions come from a trailing average of the actor's weights.

    :param net_arch: Hidden layer widths, or ``dict(pi=[...], qf=[...])``.
    :param activation_fn: A module class without parameters, or "relu", "gelu", "silu" or "tanh".
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] | str = nn.ReLU,
    ) -> None:
        super().__init__(observation_space, action_space, squash_output=True)
        self.net_arch, self.activation_fn = [128, 128] if net_arch is None else net_arch, activation_fn
        self.layout, self.action_dim = ObservationLayout(observation_space), get_action_dim(action_space)
        (actor_arch, critic_arch), activation = get_actor_critic_arch(self.net_arch), make_activation(activation_fn)
        self.actor = Actor(1, [self.layout.size, *actor_arch, 2 * self.action_dim], MLPFunction(activation))
        self.critic = StackedMLP(2, [self.layout.size + self.action_dim, *critic_arch, 1], MLPFunction(activation, True))
        self.average_actor, self.critic_target = (deepcopy(part).requires_grad_(False) for part in (self.actor, self.critic))
        self.actor.decide = self._predict
        self.log_ent_coef = nn.Parameter(th.zeros(()))
        self.obs_scaler = Scaler(self.layout.size)

    def features(self, flat_obs: Tensor) -> Tensor:
        return self.obs_scaler.frozen(FEATURE_LIMIT)(flat_obs)

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self._predict(obs, deterministic)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        actor = self.average_actor if deterministic else self.actor
        mean, log_std = actor(self.features(self.layout.flatten(observation)))[0].chunk(2, dim=-1)
        return mean.tanh() if deterministic else squashed_gaussian(mean, log_std, th.randn_like(mean))[0]

    def set_training_mode(self, mode: bool) -> None:
        # No layer here depends on the mode, and SB3 sets it on every step: skip the walk over the modules.
        self.training = mode

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = ("observation_space", "action_space", "net_arch", "activation_fn")
        return {name: getattr(self, name) for name in names} | {"lr_schedule": self._dummy_schedule}
