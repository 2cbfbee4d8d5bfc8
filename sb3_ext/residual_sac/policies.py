"""SAC's policies, with an actor whose output is added to a base controller's action."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.sac.policies import Actor, SACPolicy
from torch import Tensor, nn

from sb3_ext.common.normalization import ObservationStatistics
from sb3_ext.common.spaces import Batch, length, map_parts
from sb3_ext.export.graph import env_actions
from sb3_ext.export.inputs import normalize
from sb3_ext.residual_sac.stateful import StatefulController


class ResidualActor(Actor):
    """It gives whole actions, with the log-probability of their corrections. The mean correction starts at 0."""

    def __init__(self, base: Any, residual_scale: float, statistics: ObservationStatistics, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.base, self.residual_scale, self.statistics = base, residual_scale, statistics
        # For a base with a state: batches of observations, each with the base's actions for it.
        self.known: list[tuple[Any, Tensor]] = []
        for parameter in self.mu.parameters():
            nn.init.zeros_(parameter)

    def base_action(self, obs: PyTorchObs) -> Tensor:
        """Scaled to [-1, 1]."""
        if isinstance(self.base, StatefulController):
            for seen, actions in self.known:
                if seen is obs:
                    return actions
            raise ValueError("base_policy has a state, so it acts only through predict, and cannot be exported.")
        if th.jit.is_tracing() or th.compiler.is_compiling():
            return self._traced_base_action(obs)
        seen = map_parts(lambda part: part.detach().cpu().numpy().copy(), obs)
        return self.scaled(self.base(self.statistics.unnormalize(seen)))

    def scaled(self, actions: np.ndarray) -> Tensor:
        scaled = th.as_tensor(self.scale_action(actions), dtype=th.float32, device=self.device)
        return scaled.reshape(len(scaled), -1).clamp(-1, 1)

    def _traced_base_action(self, obs: PyTorchObs) -> Tensor:
        base, space = self.base.function, self.action_space
        if not hasattr(base, "policy"):
            raise ValueError(
                "base_policy is a Python function, which a graph cannot hold. Only a model as the base can be exported."
            )
        seen = normalize(base.statistics, normalize(self.statistics, obs, inverse=True))
        actions = env_actions(base.policy, base.policy.requires_grad_(False)._predict(seen, deterministic=True))
        low, high = (th.tensor(bound, dtype=th.float32) for bound in (space.low, space.high))
        return (2 * (actions - low) / (high - low) - 1).unsqueeze(-1).flatten(1).clamp(-1, 1)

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
    :param base: The controller to correct.
    :param residual_scale: The largest correction, as a share of half of each action's range.
    """

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    actor: ResidualActor

    def __init__(self, *args: Any, base: Any, residual_scale: float, statistics: ObservationStatistics, **kwargs: Any) -> None:
        self._own_arguments: dict[str, Any] = {"base": base, "residual_scale": residual_scale, "statistics": statistics}
        kwargs.setdefault("features_extractor_class", self.default_extractor)
        super().__init__(*args, **kwargs)
        self.critic_target.requires_grad_(False)

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> ResidualActor:
        arguments = self._update_features_extractor(self.actor_kwargs, features_extractor)
        return ResidualActor(**self._own_arguments, **arguments).to(self.device)

    @th.no_grad()
    def predict(
        self, observation: Batch, state: Any = None, episode_start: np.ndarray | None = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        """If the base has a state, pass the returned one to the next call. Without it, every step is an episode's first."""
        actor = self.actor
        if not isinstance(actor.base, StatefulController):
            return super().predict(observation, state, episode_start, deterministic)
        obs, is_batch = self.obs_to_tensor(observation)
        [bank] = state or [actor.base.bank(length(obs))]
        if state is not None and episode_start is not None:
            bank.reset(np.ravel(episode_start))
        base = actor.scaled(bank(actor.statistics.unnormalize(map_parts(lambda part: part.cpu().numpy(), obs))))
        actions = self.unscale_action(self.act_on(obs, base, deterministic))
        return actions if is_batch else actions[0], (bank,)

    @th.no_grad()
    def act_on(self, obs: PyTorchObs, base: Tensor, deterministic: bool) -> np.ndarray:
        """Whole actions in [-1, 1], given the base's."""
        self.set_training_mode(False)
        known, self.actor.known = self.actor.known, [(obs, base)]
        try:
            return self.actor(obs, deterministic).cpu().numpy().reshape(-1, *self.actor.base.shape)
        finally:
            self.actor.known = known

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {name: getattr(self.actor, name) for name in self._own_arguments}


class ResidualCnnPolicy(ResidualPolicy):
    """``ResidualPolicy`` for images."""

    default_extractor = NatureCNN


class ResidualMultiInputPolicy(ResidualPolicy):
    """``ResidualPolicy`` for Dict observations."""

    default_extractor = CombinedExtractor
