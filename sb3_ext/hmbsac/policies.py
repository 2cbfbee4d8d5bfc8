"""The actor and critics of MBSAC and HMBSAC."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import get_actor_critic_arch
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.common.utils import get_device
from torch import Tensor, nn

from sb3_ext.common.arguments import require_booleans, require_integers
from sb3_ext.common.spaces import FEATURE_LIMIT, Batch, map_parts
from sb3_ext.hmbsac import migrate
from sb3_ext.hmbsac.actions import Actions, Levels, is_real_valued, make_actions
from sb3_ext.hmbsac.history import Window
from sb3_ext.offpolicy.losses import squashed_gaussian
from sb3_ext.offpolicy.networks import Actor, MLPFunction, StackedMLP, make_activation
from sb3_ext.offpolicy.observations import Normalizer, ObservationLayout
from sb3_ext.offpolicy.scaler import Scaler, Standardization

SelfPolicy = TypeVar("SelfPolicy", bound="MBSACPolicy")


class Decision(NamedTuple):
    """(batch, dim(a) + dim(η)) actions, and the (batch,) log-densities of a and of η."""

    action: Tensor
    log_prob: Tensor
    eta_log_prob: Tensor


def _within_reach(actions: Actions, window: Window, action: Tensor, state: Tensor) -> Tensor:
    if isinstance(actions, Levels) and actions.max_change is not None:
        return actions.limit_change(action, *window.last_action(state))
    return action


class Agent(NamedTuple):
    """The stochastic actor as a pure function of states in the environment's units.

    :param scales: They turn a state into the networks' features.
    :param flags: (batch, modes - 1), with a 1 in the rows of the optimistic mode. η is 0 in the others.
    """

    function: MLPFunction
    weights: list[Tensor]
    scales: list[Standardization]
    flags: Tensor
    actions: Actions
    window: Window

    def using(self, weights: list[Tensor]) -> "Agent":
        return Agent(self.function, weights, self.scales, self.flags, self.actions, self.window)

    def features(self, state: Tensor) -> Tensor:
        """For (..., batch, size) states."""
        for scale in self.scales:
            state = scale(state)
        return th.cat([state, self.flags.expand(*state.shape[:-1], -1)], dim=-1) if self.flags.shape[1] > 0 else state

    def noise(self, normal: Tensor) -> Tensor:
        """What a call takes, from (..., dim(a) + dim(η)) standard normal numbers."""
        return th.cat([self.actions.noise(normal[..., : self.actions.size]), normal[..., self.actions.size :]], dim=-1)

    def __call__(self, state: Tensor, noise: Tensor) -> Decision:
        mean, log_std = self.function(self.weights, self.features(self.actions.fed_back(state)))[0].chunk(2, dim=-1)
        n = self.actions.size
        action, log_prob = self.actions.sample(mean[:, :n], log_std[:, :n], noise[:, :n])
        action = _within_reach(self.actions, self.window, action, state)
        if self.flags.shape[1] == 0:
            return Decision(action, log_prob, th.zeros_like(log_prob))
        eta, eta_log_prob = squashed_gaussian(mean[:, n:], log_std[:, n:], noise[:, n:])
        return Decision(th.cat([action, eta * self.flags], dim=1), log_prob, (eta_log_prob * self.flags).sum(1))


class FrozenActor(nn.Module):
    """An actor's weights at one moment, with the scales that it saw its states by."""

    mean: Tensor
    std: Tensor
    limit: Tensor

    def __init__(self, network: StackedMLP, scale: Standardization) -> None:
        super().__init__()
        self.network = deepcopy(network).requires_grad_(False)
        for name, value in scale._asdict().items():
            self.register_buffer(name, value.clone())

    @property
    def scale(self) -> Standardization:
        return Standardization(self.mean, self.std, self.limit)

    def become(self, network: StackedMLP, scale: Standardization) -> None:
        th._foreach_copy_([*self.network.parameters(), *self.scale], [*network.parameters(), *scale])


class MBSACPolicy(BasePolicy):
    """A stochastic actor and stacked critics, for Box observations and Dicts of them.

    Deterministic actions come from ``chosen``, an average of the actor's weights that the algorithm picks.

    :param net_arch: Hidden layer widths, or ``dict(pi=[...], qf=[...])``.
    :param activation_fn: A module class without parameters, or "relu", "gelu", "silu" or "tanh".
    :param n_critics: Number of critics; the target takes their minimum.
    :param layer_norm: Normalise the critics' hidden layers, which keeps Q bounded at many updates per step.
    :param window: How many past observations and actions it sees. The algorithm sets it.
    :param max_action_change: The most that an action may move in a step. The algorithm sets it.
    """

    # Mode 0 takes the model as it is. An optimistic mode 1 also picks η, and the networks see a flag for it.
    n_modes = 1
    value_shift: Tensor
    value_scale: Tensor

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
        super().__init__(observation_space, action_space, squash_output=is_real_valued(action_space))
        self.net_arch = [128, 128] if net_arch is None else net_arch
        self.activation_fn = activation_fn
        self.n_critics = n_critics
        self.layer_norm = layer_norm
        require_integers(self, 1, "n_critics")
        require_booleans(self, "layer_norm")

        self.layout = ObservationLayout(observation_space)
        self.log_ent_coef = nn.Parameter(th.zeros(()))
        self.limit_action_change(max_action_change)
        self.action_dim = self.actions.size
        self.window = Window(self.layout.size, self.action_dim, *window)
        self.output_dim = self.action_dim + (self.n_modes - 1) * self.layout.size
        actor_arch, critic_arch = get_actor_critic_arch(self.net_arch)
        activation, n_features = make_activation(activation_fn), self.window.size + self.n_modes - 1
        self.actor = Actor(1, [n_features, *actor_arch, 2 * self.output_dim], MLPFunction(activation))
        self.average_actor = deepcopy(self.actor).requires_grad_(False)
        critic_sizes = [n_features + self.output_dim, *critic_arch, 1]
        self.critic = StackedMLP(n_critics, critic_sizes, MLPFunction(activation, layer_norm))
        self.critic_target = deepcopy(self.critic).requires_grad_(False)
        self.log_ent_coefs = [self.log_ent_coef]
        if self.n_modes == 2:
            self.log_optimistic_ent_coef = nn.Parameter(th.zeros(()))
            self.log_ent_coefs.append(self.log_optimistic_ent_coef)
        self.obs_scaler, self.reward_scaler = Scaler(self.window.size), Scaler(1)
        self.tried, self.chosen = (FrozenActor(self.actor, self.scale()) for _ in range(2))
        # A critic's output q stands for the value shift + scale · q, in each mode.
        self.register_buffer("value_shift", th.zeros(self.n_modes))
        self.register_buffer("value_scale", th.zeros(self.n_modes))
        self.actor.decide = self._predict

    def limit_action_change(self, max_action_change: float | Sequence[float] | None) -> None:
        self._actions = make_actions(self.action_space, max_action_change, self.device)
        self.max_action_change = max_action_change

    @property
    def actions(self) -> Actions:
        if self._actions.low.device != self.log_ent_coef.device:
            self.limit_action_change(self.max_action_change)
        return self._actions

    def scale(self) -> Standardization:
        """How the networks see a state. Nothing is clipped until the scales come from data."""
        return self.obs_scaler.frozen(FEATURE_LIMIT if self.obs_scaler.count > 0 else th.inf)

    def agent(self, normalize: Normalizer, batch_size: int, n_optimistic: int = 0, bfloat16: bool = False) -> Agent:
        """The actor for batches whose first ``n_optimistic`` rows are in the optimistic mode."""
        flags = (th.arange(batch_size, device=self.device) < n_optimistic).float()[:, None][:, : self.n_modes - 1]
        scales = [*map(self.window.extend, normalize.obs_steps), self.scale()]
        weights = [weight.detach().requires_grad_() for weight in self.actor.parameters()]
        return Agent(self.actor.function._replace(bfloat16=bfloat16), weights, scales, flags, self.actions, self.window)

    @th.no_grad()
    def rescale(self, states: Tensor, absorbed: float) -> None:
        """Take the scales from these states.

        :param absorbed: The share of their change that the first layers make up for. At 1 the networks answer as before.
        """
        before = deepcopy(self.scale())
        self.obs_scaler.fit(states)
        self.window.leave_unscaled(self.obs_scaler)
        after = self.scale()
        kept = Standardization(after.mean.lerp(before.mean, absorbed), after.std.lerp(before.std, absorbed), after.limit)
        for network in (self.actor, self.average_actor, self.critic, self.critic_target):
            network.absorb(*kept.in_terms_of(after))

    def choose_average(self) -> None:
        self.chosen.become(self.average_actor, self.scale())

    @th.no_grad()
    def adopt_optimistic_mode(self) -> None:
        """Make mode 0 act and value as mode 1 does, by moving the weights of the flag into the first layer's bias."""
        for network in (self.actor, self.average_actor, self.critic, self.critic_target):
            matrix, bias = network.first_layer()
            of_flag = matrix[:, self.window.size]
            bias += of_flag[:, None]
            of_flag.zero_()
        for neutral, optimistic in (self.value_shift, self.value_scale, self.log_ent_coefs):
            neutral.copy_(optimistic)

    def normalized(self, state: Tensor, normalize: Normalizer) -> Tensor:
        """States in the environment's units, as ``predict`` would get them."""
        for scale in normalize.obs_steps:
            state = self.window.extend(scale)(state)
        return state

    def decide(self, state: Tensor, frozen: FrozenActor | None = None, optimistic: bool = False) -> Tensor:
        """(batch, dim(a)) vectors: the best of a frozen actor, or else a sample of the newest one.

        :param state: After ``VecNormalize``, if there is one.
        """
        network, scale = (self.actor, self.scale()) if frozen is None else (frozen.network, frozen.scale)
        features = nn.functional.pad(scale(state), (0, self.n_modes - 1), value=float(optimistic))
        mean, log_std = (part[:, : self.action_dim] for part in network(features)[0].chunk(2, dim=-1))
        if frozen is None:
            action = self.actions.sample(mean, log_std, self.actions.noise(th.randn_like(mean)))[0]
        else:
            action = self.actions.mode(mean)
        return self.within_reach(action, state)

    def within_reach(self, action: Tensor, state: Tensor) -> Tensor:
        """The nearest vectors that keep ``max_action_change``."""
        return _within_reach(self.actions, self.window, action, state)

    def to_observations(self, states: Tensor) -> Batch:
        """(..., size) states as arrays of observations."""
        rows = self.layout.unflatten(states[..., : self.layout.size].flatten(0, -2))
        return map_parts(lambda part: part.unflatten(0, states.shape[:-1]).cpu().numpy(), rows)

    def to_vectors(self, actions: np.ndarray) -> Tensor:
        """From a batch of actions in the environment's units."""
        stored = th.as_tensor(self.scale_action(actions), dtype=th.float32, device=self.device)
        return self.actions.encode(stored.reshape(len(actions), -1)).clamp(-1, 1)

    def to_stored(self, vectors: Tensor) -> np.ndarray:
        """A batch as the replay buffer holds it. ``unscale_action`` gives it in the environment's units."""
        stored = self.actions.decode(vectors).cpu().numpy().reshape(len(vectors), *(self.action_space.shape or ()))
        return stored if self.squash_output else stored.astype(self.action_space.dtype)

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        """Only real numbers are scaled."""
        return super().scale_action(action) if self.squash_output else action

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        """Only real numbers are scaled."""
        return super().unscale_action(scaled_action) if self.squash_output else scaled_action

    def initial_state(self, n_envs: int) -> tuple[Tensor, ...]:
        """What is carried from step to step: the last state, the last action, and a 1 if there was one."""
        size = self.window.size + self.action_dim + 1
        return (th.zeros(n_envs, size, device=self.device),) if self.window.length > 0 else ()

    def _next(self, obs: PyTorchObs, carried: tuple[Tensor, ...], deterministic: bool) -> tuple[Tensor, tuple[Tensor, ...]]:
        state = flat = self.layout.flatten(obs)
        if carried:
            last, action, goes_on = carried[0].split([self.window.size, self.action_dim, 1], dim=1)
            state = th.where(goes_on > 0, self.window.shift(last, action, flat), self.window.start(flat))
        action = self.decide(state, self.chosen if deterministic else None)
        return action, (th.cat([state, action, th.ones_like(flat[:, :1])], dim=1),) if carried else ()

    def step(
        self, obs: PyTorchObs, carried: tuple[Tensor, ...], deterministic: bool = False
    ) -> tuple[Tensor, tuple[Tensor, ...], None]:
        """``_predict`` with a state, and the next one."""
        action, carried = self._next(obs, carried, deterministic)
        return self.actions.decode(action), carried, None

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self._predict(obs, deterministic)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        if self.window.length > 0:
            raise ValueError("This policy has a history, so it needs a state. Call predict, or export it with export_onnx.")
        return self.step(observation, (), deterministic)[0]

    def predict(
        self,
        observation: Batch,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The actions and, if the policy has a history, the state to pass to the next call."""
        if self.window.length == 0:
            actions = super().predict(observation, state, episode_start, deterministic)[0]
            return actions if self.squash_output else actions.astype(self.action_space.dtype), None
        obs, is_batch = self.obs_to_tensor(observation)
        [blank] = self.initial_state(len(self.layout.flatten(obs)))
        starts = th.as_tensor(np.asarray(episode_start, bool), device=self.device).reshape(-1, 1)
        if state is None and not starts.all():
            raise ValueError(
                f"This policy has a history of {self.window.length} steps, so predict needs the state that it last returned: "
                "action, state = model.predict(obs, state, episode_start). Give episode_start=True as an episode starts."
            )
        carried = blank if state is None else th.as_tensor(state[0], dtype=th.float32, device=self.device)
        if carried.shape != blank.shape:
            raise ValueError(f"state must hold an array of shape {tuple(blank.shape)}, got {tuple(carried.shape)}.")
        with th.no_grad():
            action, [carried] = self._next(obs, (th.where(starts, blank, carried),), deterministic)
        actions = self.unscale_action(self.to_stored(action))
        return actions if is_batch else actions[0], (carried.cpu().numpy(),)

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
            "max_action_change",
        )
        return {name: getattr(self, name) for name in names} | {"lr_schedule": self._dummy_schedule, "window": self.window[2:]}

    @classmethod
    def load(cls: type[SelfPolicy], path: str, device: th.device | str = "auto") -> SelfPolicy:
        """As in SB3, also for the files of earlier releases."""
        saved = th.load(path, map_location=get_device(device), weights_only=False)
        policy = cls(**migrate.policy_kwargs(saved["data"])).to(get_device(device))
        policy.load_state_dict(migrate.policy_weights(saved["state_dict"], policy))
        return policy


class HMBSACPolicy(MBSACPolicy):
    """Has a second, optimistic mode that also picks η, one value per observation dimension. ``predict`` never uses it."""

    n_modes = 2
