"""The actors and critics of MBSAC and HMBSAC."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, TypeVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import get_actor_critic_arch
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import get_device
from torch import Tensor, nn

from sb3_ext.common.arguments import require_booleans, require_integers
from sb3_ext.common.spaces import FEATURE_LIMIT
from sb3_ext.hmbsac.learner import Agent
from sb3_ext.hmbsac.old_weights import policy_kwargs, policy_weights
from sb3_ext.offpolicy.networks import UNIT_GAIN, Actor, MLPFunction, StackedMLP, make_activation
from sb3_ext.offpolicy.scaler import Standardization
from sb3_ext.world.policy import WindowPolicy

SelfPolicy = TypeVar("SelfPolicy", bound="MBSACPolicy")

# The logarithm of the deviation that the actor starts with.
FIRST_LOG_STD = -0.8


class MBSACPolicy(WindowPolicy):
    """A stochastic actor and stacked critics. Deterministic actions come from a trailing average of the actor's weights.

    :param net_arch: Hidden layer widths, or ``dict(pi=[...], qf=[...])``.
    :param activation_fn: A module class without parameters, or "relu", "gelu", "silu" or "tanh".
    :param n_critics: Number of critics; the target takes their minimum.
    :param layer_norm: Normalise the critics' hidden layers, which keeps Q bounded at many updates per step.
    :param window: How many past observations and actions it sees. The algorithm sets it.
    :param max_action_change: The most that an action may move in a step. The algorithm sets it.
    """

    # ``Learner.values``, and what features are clipped to. Nothing is until their scales come from data.
    values: Tensor
    feature_limit: Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] | str = nn.ReLU,
        n_critics: int = 2,
        layer_norm: bool = True,
        window: Sequence[int] = (0, 0),
        max_action_change: float | Sequence[float] | None = None,
    ) -> None:
        super().__init__(observation_space, action_space, window, max_action_change)
        self.net_arch = [128, 128] if net_arch is None else net_arch
        self.activation_fn, self.n_critics, self.layer_norm = activation_fn, n_critics, layer_norm
        require_integers(self, 1, "n_critics")
        require_booleans(self, "layer_norm")

        (actor_arch, critic_arch), activation = get_actor_critic_arch(self.net_arch), make_activation(activation_fn)
        size, n_actions = self.window.size, self.action_dim
        self.actor = Actor(1, [size, *actor_arch, 2 * n_actions], MLPFunction(activation), UNIT_GAIN, head_share=0.1)
        self.actor.weights[-1].data[..., n_actions:] += FIRST_LOG_STD
        self.critic = StackedMLP(
            n_critics, [size + n_actions, *critic_arch, 1], MLPFunction(activation, layer_norm), UNIT_GAIN, 0.0
        )
        self.average_actor, self.critic_target = (deepcopy(part).requires_grad_(False) for part in (self.actor, self.critic))
        self.log_ent_coef = nn.Parameter(th.zeros(()))
        self.register_buffer("values", th.zeros(3))
        self.register_buffer("feature_limit", th.tensor(th.inf))
        self._add_networks(actor_arch)
        self.actor.decide = self._predict

    def _add_networks(self, actor_arch: list[int]) -> None:
        """Those of a subclass."""

    def scale(self) -> Standardization:
        """How the networks see a state."""
        return Standardization(self.obs_scaler.mean, self.obs_scaler.std, self.feature_limit)

    def agent(self, is_normalized: bool, bfloat16: bool = False) -> Agent:
        """:param is_normalized: Whether a ``VecNormalize`` lies between the environment and this policy."""
        scales = [self.outer_scale(), self.scale()] if is_normalized else [self.scale()]
        return Agent(self.actor.function._replace(bfloat16=bfloat16), scales, self.actions, self.window)

    def rescale(self, states: Tensor, is_trained: bool) -> None:
        """The networks simply follow, unless they were trained without any scales."""
        before, had_scales = deepcopy(self.scale()), bool(self.obs_scaler.count > 0)
        super().rescale(states, is_trained)
        self.feature_limit.fill_(FEATURE_LIMIT)
        for network in self.modules() if is_trained and not had_scales else ():
            if isinstance(network, StackedMLP):
                network.absorb(*before.in_terms_of(self.scale()))

    def decide(self, state: Tensor, deterministic: bool, actor: StackedMLP | None = None) -> Tensor:
        """The best vectors of the average actor, or else a sample of the newest one, or of the given one."""
        actor = actor or (self.average_actor if deterministic else self.actor)
        mean, log_std = actor(self.scale()(state))[0].chunk(2, dim=-1)
        if deterministic:
            return self.within_reach(self.actions.mode(mean), state)
        return self.within_reach(self.actions.sample(mean, log_std, self.actions.noise(th.randn_like(mean)))[0], state)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = "net_arch", "activation_fn", "n_critics", "layer_norm"
        return super()._get_constructor_parameters() | {name: getattr(self, name) for name in names}

    @classmethod
    def load(cls: type[SelfPolicy], path: str, device: th.device | str = "auto") -> SelfPolicy:
        """As in SB3, also for the files of earlier releases."""
        saved = th.load(path, map_location=get_device(device), weights_only=False)
        policy = cls(**policy_kwargs(saved["data"])).to(get_device(device))
        policy.load_state_dict(policy_weights(saved["state_dict"], policy))
        return policy


class Explorer(nn.Module):
    """A second actor with its critics, and the network that picks η for each observation."""

    values: Tensor

    def __init__(self, policy: MBSACPolicy, arch: list[int]) -> None:
        super().__init__()
        self.actor, self.critic, self.critic_target = map(deepcopy, (policy.actor, policy.critic, policy.critic_target))
        self.log_ent_coef = deepcopy(policy.log_ent_coef)
        self.eta = StackedMLP(1, [policy.window.size, *arch, policy.layout.size], policy.actor.function, UNIT_GAIN, 0.1)
        self.register_buffer("values", th.zeros(3))

    def start_as(self, policy: MBSACPolicy) -> None:
        own = self.state_dict()
        self.load_state_dict(own | {name: value for name, value in policy.state_dict().items() if name in own})


class HMBSACPolicy(MBSACPolicy):
    """It also holds the explorer, which ``predict`` never uses."""

    def _add_networks(self, actor_arch: list[int]) -> None:
        self.explorer = Explorer(self, actor_arch)
