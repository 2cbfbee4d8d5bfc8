"""SAC's policies, with an actor whose output is added to a base controller's action."""

from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.sac.policies import Actor, SACPolicy
from torch import Tensor, nn

from sb3_ext.common.normalization import ObservationStatistics
from sb3_ext.common.spaces import map_parts
from sb3_ext.robotics.controllers import Controller


class ResidualActor(Actor):
    """It gives whole actions, with the log-probability of their corrections. The mean correction starts at 0."""

    def __init__(self, base: Controller, residual_scale: float, statistics: ObservationStatistics, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.base, self.residual_scale, self.statistics = base, residual_scale, statistics
        for parameter in self.mu.parameters():
            nn.init.zeros_(parameter)

    def base_action(self, obs: PyTorchObs) -> Tensor:
        """Scaled to [-1, 1]."""
        seen = map_parts(lambda part: part.detach().cpu().numpy().copy(), obs)
        actions = self.base(self.statistics.unnormalize(seen))
        return th.as_tensor(self.scale_action(actions), dtype=th.float32, device=self.device).flatten(1).clamp(-1, 1)

    def _whole(self, obs: PyTorchObs, correction: Tensor) -> Tensor:
        return (self.base_action(obs) + self.residual_scale * correction).clamp(-1, 1)

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self._whole(obs, super().forward(obs, deterministic))

    def action_log_prob(self, obs: PyTorchObs) -> tuple[Tensor, Tensor]:
        correction, log_prob = super().action_log_prob(obs)
        return self._whole(obs, correction), log_prob


class ResidualPolicy(SACPolicy):
    """It takes ``SACPolicy``'s arguments. ``ResidualSAC`` supplies the three of its own.

    :param statistics: The normalisation to undo, so that ``base`` sees raw observations.
    """

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    actor: ResidualActor

    def __init__(
        self, *args: Any, base: Controller, residual_scale: float, statistics: ObservationStatistics, **kwargs: Any
    ) -> None:
        self._own_arguments: dict[str, Any] = {"base": base, "residual_scale": residual_scale, "statistics": statistics}
        kwargs.setdefault("features_extractor_class", self.default_extractor)
        super().__init__(*args, **kwargs)
        self.critic_target.requires_grad_(False)

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> ResidualActor:
        arguments = self._update_features_extractor(self.actor_kwargs, features_extractor)
        return ResidualActor(**self._own_arguments, **arguments).to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {name: getattr(self.actor, name) for name in self._own_arguments}


class ResidualCnnPolicy(ResidualPolicy):
    default_extractor = NatureCNN


class ResidualMultiInputPolicy(ResidualPolicy):
    default_extractor = CombinedExtractor
