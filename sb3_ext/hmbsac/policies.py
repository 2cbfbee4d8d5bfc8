"""The actor and critics of MBSAC and HMBSAC."""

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
from sb3_ext.offpolicy.losses import squashed_gaussian
from sb3_ext.offpolicy.networks import MLPFunction, StackedMLP, make_activation
from sb3_ext.offpolicy.observations import ObservationLayout


class MBSACPolicy(BasePolicy):
    """A squashed Gaussian actor and stacked critics, for Box observations and Dicts of them.

    :param net_arch: Hidden layer widths, or ``dict(pi=[...], qf=[...])``.
    :param activation_fn: A module class without parameters, or "relu", "gelu", "silu" or "tanh".
    :param n_critics: Number of critics; the target takes their minimum.
    :param layer_norm: Normalise the critics' hidden layers, which keeps Q bounded at many updates per step.
    """

    action_space: spaces.Box

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] | str = nn.ReLU,
        n_critics: int = 2,
        layer_norm: bool = True,
    ) -> None:
        super().__init__(observation_space, action_space, squash_output=True)
        self.net_arch = [128, 128] if net_arch is None else net_arch
        self.activation_fn = activation_fn
        self.n_critics = n_critics
        self.layer_norm = layer_norm
        require_integers(self, 1, "n_critics")
        require_booleans(self, "layer_norm")

        self.layout = ObservationLayout(observation_space)
        self.action_dim = get_action_dim(action_space)
        self.output_dim = self.action_dim + self.eta_dim
        actor_arch, critic_arch = get_actor_critic_arch(self.net_arch)
        activation = make_activation(activation_fn)
        self.actor = StackedMLP(1, [self.layout.size, *actor_arch, 2 * self.output_dim], MLPFunction(activation))
        critic_sizes = [self.layout.size + self.output_dim, *critic_arch, 1]
        self.critic = StackedMLP(n_critics, critic_sizes, MLPFunction(activation, layer_norm))
        self.critic_target = deepcopy(self.critic).requires_grad_(False)
        self.log_ent_coef = nn.Parameter(th.zeros(()))

    @property
    def eta_dim(self) -> int:
        """Size of the hallucinated action η."""
        return 0

    def sample(self, flat_obs: Tensor, deterministic: bool = False) -> Tensor:
        """(a, η) in [-1, 1] for a batch of flat observations."""
        mean, log_std = self.actor(flat_obs)[0].chunk(2, dim=-1)
        return mean.tanh() if deterministic else squashed_gaussian(mean, log_std, th.randn_like(mean))[0]

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self._predict(obs, deterministic)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self.sample(self.layout.flatten(observation), deterministic)[:, : self.action_dim]

    def set_training_mode(self, mode: bool) -> None:
        # No layer here depends on the mode, and SB3 sets it on every step: skip the walk over the modules.
        self.training = mode

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = ("observation_space", "action_space", "net_arch", "activation_fn", "n_critics", "layer_norm")
        return {name: getattr(self, name) for name in names} | {"lr_schedule": self._dummy_schedule}


class HMBSACPolicy(MBSACPolicy):
    """Also picks η, one value per observation dimension. ``predict`` returns the real action alone."""

    @property
    def eta_dim(self) -> int:
        return self.layout.size
