"""The base of the policies that act on a window of the past."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from sb3_ext.common.spaces import Batch, map_parts
from sb3_ext.offpolicy.observations import Normalizer, ObservationLayout
from sb3_ext.offpolicy.scaler import Scaler, Standardization
from sb3_ext.world.actions import Actions, is_real_valued, make_actions, within_reach
from sb3_ext.world.history import Window, widened

# The work of a fit grows with the square of a state's size.
MAX_STATE_SIZE = 4096

# From states in the environment's units, the wanted vectors and whether each is only held, to those that are to be applied.
Guard = Callable[[Tensor, Tensor, Tensor], Tensor]


class WindowPolicy(BasePolicy):
    """For Box observations and Dicts of them, and any actions. A subclass gives ``decide``.

    :param window: How many past observations and actions it sees. The algorithm sets it.
    :param max_action_change: The most that an action may move in a step. The algorithm sets it.
    """

    # (3, observations) the ``Standardization`` that a ``VecNormalize`` last applied before this policy.
    outer: Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        window: Sequence[int],
        max_action_change: float | Sequence[float] | None,
    ) -> None:
        super().__init__(observation_space, action_space, squash_output=is_real_valued(action_space))
        self.layout = ObservationLayout(observation_space)
        self.register_buffer("outer", th.tensor([[0], [1], [th.inf]]).repeat(1, self.layout.size))
        self.limit_action_change(max_action_change)
        self.action_dim = self.actions.size
        self.window = Window(self.layout.size, self.action_dim, *window)
        if self.window.size > MAX_STATE_SIZE:
            raise ValueError(
                f"A model-based agent only supports states of {MAX_STATE_SIZE} numbers, and these observations and their "
                f"history have {self.window.size}."
            )
        self.obs_scaler = Scaler(self.window.size)

    @abstractmethod
    def decide(self, state: Tensor, deterministic: bool) -> Tensor:
        """(batch, dim(a)) vectors, from states as they are after any ``VecNormalize``."""

    @property
    def device(self) -> th.device:
        return self.outer.device

    def limit_action_change(self, max_action_change: float | Sequence[float] | None) -> None:
        self._actions = make_actions(self.action_space, max_action_change, self.device)
        self.max_action_change = max_action_change

    @property
    def actions(self) -> Actions:
        if self._actions.low.device != self.device:
            self.limit_action_change(self.max_action_change)
        return self._actions

    def get_extra_state(self) -> list[int]:
        return list(self.window)

    def set_extra_state(self, state: list[int]) -> None:
        """``load_state_dict`` has used it."""

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Also that of a policy with a shorter window."""
        old = Window(*state_dict["_extra_state"])
        weights = state_dict if old.size == self.window.size else widened(state_dict, self.state_dict(), old, self.window)
        return super().load_state_dict(weights, strict, assign)

    def rescale(self, states: Tensor, is_trained: bool) -> None:
        """Take the scales from these states, in the environment's units."""
        self.obs_scaler.fit(self.outer_scale()(states))
        self.window.leave_unscaled(self.obs_scaler)

    def follow(self, normalize: Normalizer) -> None:
        for scale in normalize.obs_steps:
            self.outer.copy_(th.stack(scale))

    def outer_scale(self) -> Standardization:
        """From states in the environment's units to those that ``decide`` takes."""
        scale = Standardization(*self.outer)
        return self.window.extend(scale) if self.window.length > 0 else scale

    def within_reach(self, action: Tensor, state: Tensor) -> Tensor:
        """The nearest vectors that keep ``max_action_change``."""
        return within_reach(self.actions, self.window, action, state)

    def to_observations(self, states: Tensor) -> Batch:
        """(..., size) states as arrays of observations."""
        rows = self.layout.unflatten(states[..., : self.layout.size].flatten(0, -2))
        return map_parts(lambda part: part.unflatten(0, states.shape[:-1]).cpu().numpy(), rows)

    def to_vectors(self, actions: np.ndarray) -> Tensor:
        """From a batch of actions in the environment's units."""
        stored = th.as_tensor(self.scale_action(actions), dtype=th.float32, device=self.device)
        return self.actions.encode(stored.reshape(len(actions), -1)).clamp(-1, 1)

    def to_stored(self, vectors: Tensor) -> np.ndarray:
        """A batch as the replay buffer holds it."""
        stored = self.actions.decode(vectors).cpu().numpy().reshape(len(vectors), *(self.action_space.shape or ()))
        return stored if self.squash_output else stored.astype(self.action_space.dtype)

    def to_actions(self, vectors: Tensor) -> np.ndarray:
        """A batch in the environment's units."""
        actions, space = self.unscale_action(self.to_stored(vectors)), self.action_space
        return actions.clip(space.low, space.high).astype(space.dtype) if isinstance(space, spaces.Box) else actions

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

    def state_at_rest(self, obs: Tensor, action: Tensor) -> tuple[Tensor, ...]:
        """The same for plants at rest, from flat observations in the environment's units and the actions' vectors."""
        state = self.outer_scale()(self.window.rest(obs, action))
        return (th.cat([state, action, th.ones_like(obs[:, :1])], dim=1),) if self.window.length > 0 else ()

    def _next(
        self, obs: PyTorchObs, carried: tuple[Tensor, ...], deterministic: bool, guard: Guard | None = None
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """On a reading that is not finite, the last action is held. With none to hold, the column's mean stands in."""
        flat, n = self.layout.flatten(obs), self.layout.size
        is_read = flat.abs() < th.inf
        state = flat = th.where(is_read, flat, self.obs_scaler.mean[:n])
        if carried:
            last, held, flag = carried[0].split([self.window.size, self.action_dim, 1], dim=1)
            following = self.window.shift(last, held, th.where(is_read, flat, last[:, :n]))
            state = th.where(flag > 0, following, self.window.start(flat))
        action, holds = self.decide(state, deterministic), th.zeros_like(is_read[:, :1])
        if carried:
            holds = (flag > 0) & (is_read.float().amin(1, keepdim=True) == 0)
            action = th.where(holds, held, action)
        if guard is not None:
            outer = self.outer_scale()
            action = guard(outer.mean + outer.std * state, action, holds)
        return action, (th.cat([state, action, th.ones_like(flag)], dim=1),) if carried else ()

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

    @th.no_grad()
    def predict(
        self,
        observation: Batch,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        guard: Guard | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The actions and, if the policy has a history, the state to pass to the next call."""
        obs, is_batch = self.obs_to_tensor(observation)
        carried = self.initial_state(len(self.layout.flatten(obs)))
        if carried:
            starts = th.as_tensor(np.asarray(episode_start, bool), device=self.device).reshape(-1, 1)
            if state is None and not starts.all():
                raise ValueError(
                    f"This policy has a history of {self.window.length} steps, so predict needs the state that it last "
                    "returned: action, state = model.predict(obs, state, episode_start). Give episode_start=True as an "
                    "episode starts."
                )
            given = carried[0] if state is None else th.as_tensor(state[0], dtype=th.float32, device=self.device)
            if given.shape != carried[0].shape:
                raise ValueError(f"state must hold an array of shape {tuple(carried[0].shape)}, got {tuple(given.shape)}.")
            carried = (th.where(starts, carried[0], given),)
        vectors, carried = self._next(obs, carried, deterministic, guard)
        actions = self.to_actions(vectors)
        return actions if is_batch else actions[0], tuple(part.cpu().numpy() for part in carried) or None

    def set_training_mode(self, mode: bool) -> None:
        # No layer here depends on the mode, and SB3 sets it on every step: skip the walk over the modules.
        self.training = mode

    def _get_constructor_parameters(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in ("observation_space", "action_space", "max_action_change")}
        return given | {"lr_schedule": self._dummy_schedule, "window": self.window[2:]}
