"""The base of policies that carry something from step to step: an option, goals or a recurrent network's memory."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution, make_proba_distribution
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
    create_mlp,
)
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from sb3_ext.common.spaces import Batch, length, parts
from sb3_ext.onpolicy.units import ActionUnits, action_units, with_scaling

# Tensors whose first axis is the environment. All zeros is the state at an episode's start.
State = tuple[Tensor, ...]


class Step(NamedTuple):
    """One decision. ``record`` holds whatever training or ``inspect`` wants to know of it, by environment."""

    actions: Tensor
    state: State
    record: dict[str, Tensor]


def reset_state(state: State, episode_starts: np.ndarray) -> State:
    if not episode_starts.any():
        return state
    starts = th.as_tensor(episode_starts, dtype=th.bool, device=state[0].device)
    return tuple(part.masked_fill(starts.view(-1, *[1] * (part.ndim - 1)), 0) for part in state)


class StatefulPolicy(BasePolicy):
    """The state is passed in and handed back, never kept, so that an evaluation cannot disturb training.

    The arguments are those of SB3's policies. A subclass builds its networks and then calls ``_finish``.

    :param auto_scale: Scale observations and actions that are in physical units. A new model turns it on.
    """

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    features_extractor: BaseFeaturesExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        net_arch: Sequence[int] = (64, 64),
        activation_fn: type[nn.Module] | None = None,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        use_sde: bool = False,
        auto_scale: bool = False,
    ) -> None:
        if use_sde or not isinstance(net_arch, list | tuple):
            raise ValueError(f"{type(self).__name__} takes a list of widths as net_arch, and no gSDE. Got {net_arch!r}.")
        if optimizer_kwargs is None and optimizer_class is th.optim.Adam:
            optimizer_kwargs = {"eps": 1e-5, "fused": True}
        default = CombinedExtractor if isinstance(observation_space, spaces.Dict) else self.default_extractor
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class or default,
            features_extractor_kwargs,
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )
        # A tanh after a CNN may saturate within a few updates, and leave the agent blind.
        has_image = any(
            is_image_space(space, normalized_image=not normalize_images) for space in parts(observation_space).values()
        )
        self.net_arch, self.activation_fn = list(net_arch), activation_fn or (nn.ReLU if has_image else nn.Tanh)
        self.features_extractor = self.make_features_extractor()
        # With torch's own weights, a CNN's features hardly differ between pictures. A user's extractor may be pretrained.
        if self.features_extractor_class in (NatureCNN, CombinedExtractor):
            self.features_extractor.apply(partial(ActorCriticPolicy.init_weights, gain=2**0.5))
        self.auto_scale, units = auto_scale, action_units(action_space) if auto_scale else None
        self.action_units = None if units is None else ActionUnits(*units)
        if auto_scale:
            self.features_extractor = with_scaling(self.features_extractor, observation_space)
        self.action_dist = make_proba_distribution(action_space)
        # The number of means or logits that describe one distribution over actions.
        self.n_action_parameters = spaces.flatdim(action_space)

    def _mlp(self, n_inputs: int, n_outputs: int, gain: float = 1.0, net_arch: list[int] | None = None) -> nn.Sequential:
        """With PPO's orthogonal weights. ``gain`` is the last layer's."""
        layers = create_mlp(n_inputs, n_outputs, self.net_arch if net_arch is None else net_arch, self.activation_fn)
        for layer in layers:
            ActorCriticPolicy.init_weights(layer, gain if layer is layers[-1] else 2**0.5)
        return nn.Sequential(*layers)

    def _finish(self, lr_schedule: Schedule, **own_arguments: Any) -> None:
        """:param own_arguments: What the subclass's constructor needs to build this policy again."""
        self._own_arguments = own_arguments
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        shared = ("net_arch", "activation_fn", "features_extractor_class", "features_extractor_kwargs", "optimizer_class")
        arguments = {name: getattr(self, name) for name in (*shared, "optimizer_kwargs", "auto_scale")}
        return super()._get_constructor_parameters() | arguments | self._own_arguments | {"lr_schedule": self._dummy_schedule}

    def features(self, obs: PyTorchObs) -> Tensor:
        return self.extract_features(obs, self.features_extractor)

    def distribution(self, parameters: Tensor, log_std: Tensor | None) -> Distribution:
        """From (batch, n_action_parameters) means or logits. It holds until the next call."""
        if self.action_units is not None and log_std is not None:
            parameters, log_std = self.action_units(parameters), log_std + self.action_units.half_width.log()
        return self.action_dist.proba_distribution(parameters, *([] if log_std is None else [log_std]))

    @abstractmethod
    def initial_state(self, n_envs: int) -> State: ...

    @abstractmethod
    def step(self, obs: PyTorchObs, state: State, deterministic: bool = False) -> Step:
        """Decide on a batch of observations. A deterministic step draws no random number."""

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self.step(observation, self.initial_state(length(observation)), deterministic).actions

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> Tensor:
        """The actions at the first step of an episode. ``step`` carries the state on from there."""
        return self._predict(obs, deterministic)

    def to_env_actions(self, actions: Tensor) -> np.ndarray:
        array = actions.cpu().numpy().reshape(-1, *self.action_space.shape)  # type: ignore[misc]
        return (
            array.clip(self.action_space.low, self.action_space.high) if isinstance(self.action_space, spaces.Box) else array
        )

    @th.no_grad()
    def predict(
        self,
        observation: Batch,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """The actions, and the state to pass to the next call. Without a state, every step is an episode's first."""
        self.set_training_mode(False)
        obs, is_batch = self.obs_to_tensor(observation)
        carried = (
            self.initial_state(length(obs)) if state is None else tuple(th.as_tensor(p, device=self.device) for p in state)
        )
        if len(carried[0]) != length(obs):
            raise ValueError(f"state is for {len(carried[0])} environments, but there are {length(obs)} observations.")
        step = self.step(obs, reset_state(carried, np.asarray(episode_start, bool)), deterministic)
        actions = self.to_env_actions(step.actions)
        return actions if is_batch else actions.squeeze(0), tuple(part.cpu().numpy() for part in step.state)
