"""Real and imagined transitions, and the batches that mix them."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from torch import Tensor

from sb3_ext.common.replay import n_transitions
from sb3_ext.offpolicy.observations import AgentView, Normalizer, ObservationLayout
from sb3_ext.offpolicy.update import Batch


class Transitions(NamedTuple):
    """Flat observations and rewards in the environment's units, actions in [-1, 1].

    ``terminated`` excludes time-outs. For a transition that spans several steps it also holds their extra discount, so
    that the next value always counts ``gamma * (1 - terminated)``.
    """

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor

    def take(self, rows: Tensor) -> "Transitions":
        return Transitions(*(field.index_select(0, rows) for field in self))

    def join(self, *others: "Transitions") -> "Transitions":
        return Transitions(*map(th.cat, zip(self, *others, strict=True)))


def held_out(rows: np.ndarray, ratio: float) -> np.ndarray:
    """Which of a buffer's rows are holdout: evenly spaced ones, starting with the first, and the same ones for good."""
    return np.floor(rows * ratio) > np.floor((rows - 1) * ratio)


class RealData:
    """A replay buffer read as ``Transitions``. Every method's cost follows what it returns, not the buffer's size.

    :param newest: If given, all but this many transitions are passed over.
    """

    def __init__(self, buffer: ReplayBuffer, layout: ObservationLayout, device: th.device, newest: int | None = None) -> None:
        self.buffer = buffer
        self.layout = layout
        self.device = device
        self.newest = newest

    def __len__(self) -> int:
        return n_transitions(self.buffer) if self.newest is None else min(n_transitions(self.buffer), self.newest)

    @property
    def capacity(self) -> int:
        return self.buffer.buffer_size * self.buffer.n_envs

    def _places(self, indices: np.ndarray) -> np.ndarray:
        """Where those in use, counted from 0, lie in the buffer."""
        stored = n_transitions(self.buffer)
        return indices if len(self) == stored else (indices + self.buffer.pos * self.buffer.n_envs - len(self)) % stored

    def _last_places(self, n: int) -> np.ndarray:
        end = self.buffer.pos * self.buffer.n_envs
        return np.arange(end - min(n, len(self)), end) % n_transitions(self.buffer)

    def take(self, indices: np.ndarray) -> Transitions:
        buffer, where = self.buffer, np.divmod(indices, self.buffer.n_envs)

        def observations(stored: Any) -> Tensor:
            picked = {key: part[where] for key, part in stored.items()} if self.layout.is_dict else stored[where]
            return self.layout.flatten(picked, self.device)

        def tensor(values: np.ndarray) -> Tensor:
            return th.as_tensor(values, dtype=th.float32, device=self.device)

        return Transitions(
            observations(buffer.observations),
            tensor(buffer.actions[where]),
            tensor(buffer.rewards[where]),
            observations(buffer.next_observations),
            tensor(buffer.dones[where] * (1 - buffer.timeouts[where])),
        )

    def sample(self, n: int) -> Transitions:
        return self.take(self._places(np.random.randint(len(self), size=n)))

    def latest(self, n: int, holdout_ratio: float = 0.0) -> Transitions:
        """The last ``n`` transitions, less those that are holdout."""
        indices = self._last_places(n)
        return self.take(indices[~held_out(indices // self.buffer.n_envs, holdout_ratio)])

    def consecutive(self, n: int) -> Transitions:
        """The last ``n`` transitions, one environment's after another's."""
        indices = self._last_places(n)
        return self.take(indices[np.argsort(indices % self.buffer.n_envs, kind="stable")])

    def split(self, holdout_ratio: float, limit: int) -> tuple[Transitions, Transitions]:
        """Training and holdout data: all there is, or a random ``limit`` transitions of it."""
        indices = self._places(np.arange(len(self)) if len(self) <= limit else np.random.randint(len(self), size=limit))
        holdout = held_out(indices // self.buffer.n_envs, holdout_ratio)
        # A short stretch may hold no row that is set aside.
        holdout[0] |= not holdout.any()
        return self.take(indices[~holdout]), self.take(np.random.permutation(indices[holdout]))


def mixed_batches(
    real: RealData, imagined: Transitions | None, n_real: int, shape: tuple[int, int], action_size: int
) -> Transitions:
    """(batches, batch size) transitions, of which the first ``n_real`` in each batch are real."""
    n_batches, batch_size = shape
    parts = []
    if n_real > 0:
        sample = real.sample(n_batches * n_real)
        # What really happened is what η = 0 predicts. The sampled η would teach the critics that η does nothing.
        parts.append(sample._replace(action=th.nn.functional.pad(sample.action, (0, action_size - sample.action.shape[1]))))
    if n_real < batch_size:
        assert imagined is not None
        parts.append(imagined.take(th.randint(len(imagined.obs), (n_batches * (batch_size - n_real),), device=real.device)))
    return Transitions(
        *(th.cat([part.unflatten(0, (n_batches, -1)) for part in field], 1) for field in zip(*parts, strict=True))
    )


def agent_batches(data: Transitions, normalize: Normalizer | AgentView, gamma: float) -> list[Batch]:
    """Split (batches, batch size) transitions into batches as the agent sees them."""
    obs, next_obs = normalize.obs(data.obs), normalize.obs(data.next_obs)
    fields = obs, data.action, normalize.reward(data.reward), next_obs, gamma * (1 - data.terminated)
    return [Batch(*batch) for batch in zip(*(field.unbind() for field in fields), strict=True)]
