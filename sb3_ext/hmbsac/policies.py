"""The actor and critics of MBSAC and HMBSAC."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import get_actor_critic_arch
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from sb3_ext.common.arguments import require_booleans, require_integers
from sb3_ext.common.spaces import FEATURE_LIMIT
from sb3_ext.offpolicy.losses import squashed_gaussian
from sb3_ext.offpolicy.networks import Actor, MLPFunction, StackedMLP, make_activation
from sb3_ext.offpolicy.observations import AgentView, Normalizer, ObservationLayout
from sb3_ext.offpolicy.scaler import Scaler
from sb3_ext.offpolicy.transitions import Transitions

VALUE_TRACKING_RATE = 0.2


def _copy_weights(source: nn.Module, target: nn.Module) -> None:
    th._foreach_copy_(list(target.parameters()), list(source.parameters()))


class MBSACPolicy(BasePolicy):
    """A squashed Gaussian actor and stacked critics, for Box observations and Dicts of them.

    :param net_arch: Hidden layer widths, or ``dict(pi=[...], qf=[...])``.
    :param activation_fn: A module class without parameters, or "relu", "gelu", "silu" or "tanh".
    :param n_critics: Number of critics; the target takes their minimum.
    :param layer_norm: Normalise the critics' hidden layers, which keeps Q bounded at many updates per step.
    :param auto_scale: Standardise observations by running statistics, and keep those of the rewards. The algorithm sets it.
    :param value_gradients: Hold what value gradients need: the scale of the critics, an average of the actor's weights,
        one such average that is on trial, and the one that was last chosen, which deterministic actions come from. The
        algorithm sets it.
    """

    action_space: spaces.Box
    value_shift: Tensor
    value_scale: Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] | str = nn.ReLU,
        n_critics: int = 2,
        layer_norm: bool = True,
        auto_scale: bool = False,
        value_gradients: bool = False,
    ) -> None:
        super().__init__(observation_space, action_space, squash_output=True)
        self.net_arch = [128, 128] if net_arch is None else net_arch
        self.activation_fn = activation_fn
        self.n_critics = n_critics
        self.layer_norm = layer_norm
        self.auto_scale = auto_scale
        self.value_gradients = value_gradients
        require_integers(self, 1, "n_critics")
        require_booleans(self, "layer_norm")

        self.layout = ObservationLayout(observation_space)
        self.action_dim = get_action_dim(action_space)
        self.output_dim = self.action_dim + self.eta_dim
        actor_arch, critic_arch = get_actor_critic_arch(self.net_arch)
        activation = make_activation(activation_fn)
        # Mode 0 takes the model as it is. With η there is an optimistic mode 1, which the networks see as a flag.
        self.n_modes = 2 if value_gradients and self.eta_dim > 0 else 1
        self.optimistic = False
        n_features = self.layout.size + self.n_modes - 1
        self.actor = Actor(1, [n_features, *actor_arch, 2 * self.output_dim], MLPFunction(activation))
        critic_sizes = [n_features + self.output_dim, *critic_arch, 1]
        self.critic = StackedMLP(n_critics, critic_sizes, MLPFunction(activation, layer_norm))
        self.critic_target = deepcopy(self.critic).requires_grad_(False)
        self.log_ent_coef = nn.Parameter(th.zeros(()))
        self.log_ent_coefs = [self.log_ent_coef]
        if self.n_modes == 2:
            self.log_optimistic_ent_coef = nn.Parameter(th.zeros(()))
            self.log_ent_coefs.append(self.log_optimistic_ent_coef)
        if auto_scale:
            self.obs_scaler, self.reward_scaler = Scaler(self.layout.size, unit_free=True), Scaler(1, unit_free=True)
        if value_gradients:
            copies = (deepcopy(self.actor).requires_grad_(False) for _ in range(3))
            self.average_actor, self.tried_actor, self.chosen_actor = copies
            self.register_buffer("value_shift", th.zeros(self.n_modes))
            self.register_buffer("value_scale", th.zeros(self.n_modes))
        self.actor.decide = self._predict

    @property
    def eta_dim(self) -> int:
        """Size of the hallucinated action η."""
        return 0

    def view(self, normalize: Normalizer) -> AgentView:
        """The way from the environment's units to the networks' inputs, in mode 0."""
        flags = self.log_ent_coef.new_zeros(1, self.n_modes - 1)
        if self.auto_scale:
            return AgentView(
                [*normalize.obs_steps, self.obs_scaler.frozen(FEATURE_LIMIT)], flags, self.reward_scaler.std[0], th.inf
            )
        return AgentView(normalize.obs_steps, flags, flags.new_tensor(normalize.reward_std), normalize.reward_limit)

    def observe(self, data: Transitions, normalize: Normalizer, correct_all: bool = False) -> None:
        """Add new transitions to the scales. What a termination pays says nothing of the other rewards' size.

        The tried and the chosen actor are corrected, so that they act as before.

        :param correct_all: Also correct the other networks, which must otherwise follow the scales by training.
        """
        before = deepcopy(self.obs_scaler.frozen(FEATURE_LIMIT))
        self.obs_scaler.update(normalize.obs(data.obs))
        self.reward_scaler.update(data.reward[data.terminated == 0, None])
        if self.value_gradients:
            change = before.in_terms_of(self.obs_scaler.frozen(FEATURE_LIMIT))
            others = (self.actor, self.average_actor, self.critic, self.critic_target) if correct_all else ()
            for network in (self.tried_actor, self.chosen_actor, *others):
                network.absorb(*change)

    def track_values(self, mode: int, typical: Tensor, spread: Tensor) -> None:
        """Move the critics' scale in one mode toward these values."""
        rate = VALUE_TRACKING_RATE if self.value_scale[mode] > 0 else 1.0
        self.value_shift[mode].lerp_(typical, rate)
        # A geometric mean, since the spread may have to fall by orders of magnitude.
        self.value_scale[mode] = self.value_scale[mode] ** (1 - rate) * spread**rate

    def choose_average(self) -> None:
        """Let deterministic actions come from the average of the actor's weights, as it is now."""
        _copy_weights(self.average_actor, self.chosen_actor)

    def put_on_trial(self, again: bool) -> None:
        """Let ``tried_actions`` come from the average as it is now or, with ``again``, from the chosen actor."""
        _copy_weights(self.chosen_actor if again else self.average_actor, self.tried_actor)

    def choose_tried(self) -> None:
        """Let deterministic actions come from the actor that was on trial."""
        _copy_weights(self.tried_actor, self.chosen_actor)

    @th.no_grad()
    def adopt_optimistic_mode(self) -> None:
        """Make mode 0 act and value as mode 1 does, by moving the weights of the flag into the first layer's bias."""
        for network in (self.actor, self.average_actor, self.critic, self.critic_target):
            matrix, bias = network.first_layer()
            of_flag = matrix[:, self.layout.size]
            bias += of_flag[:, None]
            of_flag.zero_()
        for neutral, optimistic in (self.value_shift, self.value_scale, self.log_ent_coefs):
            neutral.copy_(optimistic)

    def _features(self, flat_obs: Tensor, optimistic: bool) -> Tensor:
        if self.auto_scale:
            flat_obs = self.obs_scaler.frozen(FEATURE_LIMIT)(flat_obs)
        return nn.functional.pad(flat_obs, (0, 1), value=float(optimistic)) if self.n_modes == 2 else flat_obs

    def sample(self, flat_obs: Tensor, deterministic: bool = False) -> Tensor:
        """(a, η) in [-1, 1] for a batch of flat observations. Only while ``optimistic`` is set does a count on η."""
        actor = self.chosen_actor if deterministic and self.value_gradients else self.actor
        mean, log_std = actor(self._features(flat_obs, self.optimistic))[0].chunk(2, dim=-1)
        return mean.tanh() if deterministic else squashed_gaussian(mean, log_std, th.randn_like(mean))[0]

    def tried_actions(self, observation: PyTorchObs) -> Tensor:
        """The deterministic actions in [-1, 1] of the actor on trial, in mode 0."""
        features = self._features(self.layout.flatten(observation), optimistic=False)
        return self.tried_actor(features)[0, :, : self.action_dim].tanh()

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self._predict(obs, deterministic)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self.sample(self.layout.flatten(observation), deterministic)[:, : self.action_dim]

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """A tried or chosen actor that the saved weights lack starts as their average actor."""
        average = {name: weight for name, weight in state_dict.items() if name.startswith("average_actor.")}
        copies = {name.replace("average", kind): average[name] for name in average for kind in ("tried", "chosen")}
        return super().load_state_dict({**copies, **state_dict}, strict, assign)

    def set_training_mode(self, mode: bool) -> None:
        # No layer here depends on the mode, and SB3 sets it on every step: skip the walk over the modules.
        self.training = mode

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = (
            "observation_space",
            "action_space",
            "net_arch",
            "activation_fn",
            "n_critics",
            "layer_norm",
            "auto_scale",
            "value_gradients",
        )
        return {name: getattr(self, name) for name in names} | {"lr_schedule": self._dummy_schedule}


class HMBSACPolicy(MBSACPolicy):
    """Also picks η, one value per observation dimension. ``predict`` returns the real action alone."""

    @property
    def eta_dim(self) -> int:
        return self.layout.size
