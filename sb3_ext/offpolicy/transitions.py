"""Transitions as flat tensors."""

from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from torch import Tensor

from sb3_ext.common.replay import n_transitions
from sb3_ext.common.spaces import take
from sb3_ext.offpolicy.observations import ObservationLayout


class Transitions(NamedTuple):
    """Flat observations and rewards in the environment's units, actions in [-1, 1]. ``terminated`` excludes time-outs."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor

    def take(self, rows: Tensor | slice) -> "Transitions":
        """:param rows: Indices, a mask or a slice."""
        return Transitions(*(field[rows] for field in self))

    def join(self, *others: "Transitions") -> "Transitions":
        return Transitions(*map(th.cat, zip(self, *others, strict=True)))


class RealData:
    """A replay buffer read as ``Transitions``. Every method's cost follows what it returns, not the buffer's size."""

    def __init__(self, buffer: ReplayBuffer, layout: ObservationLayout, device: th.device) -> None:
        self.buffer = buffer
        self.layout = layout
        self.device = device

    def take(self, indices: np.ndarray) -> Transitions:
        """:param indices: A row of the buffer times the number of environments, plus the environment's number."""
        buffer, where = self.buffer, np.divmod(indices, self.buffer.n_envs)

        def tensor(values: np.ndarray) -> Tensor:
            return th.as_tensor(values, dtype=th.float32, device=self.device)

        return Transitions(
            self.layout.flatten(take(buffer.observations, where), self.device),
            tensor(buffer.actions[where]),
            tensor(buffer.rewards[where]),
            self.layout.flatten(take(buffer.next_observations, where), self.device),
            tensor(buffer.dones[where] * (1 - buffer.timeouts[where])),
        )

    def sample(self, n: int) -> Transitions:
        return self.take(np.random.randint(n_transitions(self.buffer), size=n))
