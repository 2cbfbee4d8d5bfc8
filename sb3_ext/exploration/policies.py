"""Actors with layer normalisation, under which one size of noise suits the weights of every layer."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import nn


def _normalized(layers: nn.Sequential, n_hidden: int) -> nn.Sequential:
    """SB3's layers, in which each hidden one is followed by its activation."""
    result = nn.Sequential()
    for index, layer in enumerate(layers):
        result.append(layer)
        if isinstance(layer, nn.Linear) and index < 2 * n_hidden:
            result.append(nn.LayerNorm(layer.out_features, device=layer.weight.device))
    return result


def _with_extractor(observation_space: spaces.Space, kwargs: dict[str, Any]) -> dict[str, Any]:
    return ({"features_extractor_class": CombinedExtractor} if isinstance(observation_space, spaces.Dict) else {}) | kwargs


class LayerNormTD3Policy(TD3Policy):
    """The policy of TD3 and DDPG, for vectors and Dicts, with layer normalisation in the actor. The arguments are SB3's."""

    def __init__(self, observation_space: spaces.Space, *args: Any, **kwargs: Any) -> None:
        super().__init__(observation_space, *args, **_with_extractor(observation_space, kwargs))

    def make_actor(self, features_extractor: Any = None) -> Any:
        actor = super().make_actor(features_extractor)
        actor.mu = _normalized(actor.mu, len(actor.net_arch))
        return actor


class LayerNormSACPolicy(SACPolicy):
    """The same for SAC."""

    def __init__(self, observation_space: spaces.Space, *args: Any, **kwargs: Any) -> None:
        super().__init__(observation_space, *args, **_with_extractor(observation_space, kwargs))

    def make_actor(self, features_extractor: Any = None) -> Any:
        actor = super().make_actor(features_extractor)
        actor.latent_pi = _normalized(actor.latent_pi, len(actor.net_arch))
        return actor
