"""Each kind of action space, as pure functions.

An action has three forms. The environment takes it in its own units. A replay buffer stores it, scaled to [-1, 1] if it is
a real number and otherwise as it is. The networks see a flat vector, with one-hot vectors for choices.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from torch import Tensor

from sb3_ext.offpolicy.cloning import squashed_error
from sb3_ext.offpolicy.losses import squashed_gaussian
from sb3_ext.world.history import Window

# The entropy that choices keep, as a share of the most that they can have.
CHOICE_ENTROPY = 0.3
# A limit on an action's change is tightened by this, so that it also holds after rounding.
ROUNDING = 1e-6
# An update asks the model about every alternative, so its cost grows with the square of their number.
MAX_ALTERNATIVES = 256

# From (batch, size) states and actions to (batch, outputs).
Effect = Callable[[Tensor, Tensor], Tensor]


def straight_through(value: Tensor, smooth: Tensor) -> Tensor:
    """``value``, with the gradient of ``smooth``."""
    return value.detach() + (smooth - smooth.detach())


class Levels(NamedTuple):
    """A Box. With whole numbers, [-1, 1] is cut into one cell for each, and the networks see the cell's centre.

    :param counts: How many whole numbers each column has, or None for real numbers.
    :param max_change: The most that each column of the vector may move in a step, or None.
    """

    low: Tensor
    high: Tensor
    counts: Tensor | None
    max_change: Tensor | None

    @property
    def size(self) -> int:
        return self.low.shape[0]

    def target_entropy(self) -> float:
        """SAC's, but no less than that of one cell."""
        return -self.size if self.counts is None else float((2 / self.counts).log().clamp(min=-1).sum())

    def noise(self, normal: Tensor) -> Tensor:
        return normal

    def _cells(self, vector: Tensor) -> Tensor:
        assert self.counts is not None
        return th.minimum(((vector + 1) / 2 * self.counts).floor().clamp(min=0), self.counts - 1)

    def nearest(self, vector: Tensor) -> Tensor:
        """The vectors that stand for actions, from any within [-1, 1]."""
        return vector if self.counts is None else straight_through((2 * self._cells(vector) + 1) / self.counts - 1, vector)

    def sample(self, mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, size) vectors and their (batch,) log-densities."""
        vector, log_prob = squashed_gaussian(mean, log_std, noise)
        return self.nearest(vector), log_prob.sum(-1)

    def mode(self, mean: Tensor) -> Tensor:
        return self.nearest(mean.tanh())

    def fed_back(self, state: Tensor) -> Tensor:
        """The state as the actor takes it within a rollout."""
        return state

    def through(self, function: Effect, state: Tensor, vector: Tensor) -> Tensor:
        """A learned function of states and actions, with a gradient toward both."""
        return function(state, vector)

    def encode(self, stored: Tensor) -> Tensor:
        return stored if self.counts is None else (2 * (stored - self.low) + 1) / self.counts - 1

    def decode(self, vector: Tensor) -> Tensor:
        return vector if self.counts is None else self.low + self._cells(vector)

    def to_env(self, vector: Tensor) -> Tensor:
        """Flat, and with a gradient."""
        smooth = self.low + (vector + 1) / 2 * (self.high - self.low)
        return smooth if self.counts is None else straight_through(self.decode(vector), smooth)

    def cloning_error(self, mean: Tensor, vector: Tensor) -> Tensor:
        return squashed_error(mean, vector)


class Choices(NamedTuple):
    """A Discrete, MultiDiscrete or MultiBinary. A sample has the gradient of its probabilities (Bengio et al. 2013).

    :param counts: The alternatives of each choice.
    :param low: The number of its first one.
    """

    counts: tuple[int, ...]
    low: Tensor
    max_change: None = None

    @property
    def size(self) -> int:
        return sum(self.counts)

    def target_entropy(self) -> float:
        return CHOICE_ENTROPY * sum(map(math.log, self.counts))

    def noise(self, normal: Tensor) -> Tensor:
        """Gumbel noise, with which the largest logit is a sample."""
        return -(-th.special.log_ndtr(normal)).log()

    def _split(self, vector: Tensor) -> Sequence[Tensor]:
        return vector.split(list(self.counts), dim=-1)

    def _one_hot(self, picks: Sequence[Tensor]) -> Tensor:
        hot = [pick[:, None] == th.arange(n, device=pick.device) for pick, n in zip(picks, self.counts, strict=True)]
        return th.cat(hot, dim=-1).float()

    def _log_probs(self, logits: Tensor) -> Tensor:
        return th.cat([part.log_softmax(-1) for part in self._split(logits)], dim=-1)

    def nearest(self, vector: Tensor) -> Tensor:
        return self._one_hot([part.argmax(-1) for part in self._split(vector)])

    def sample(self, mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, size) vectors, and minus their (batch,) entropy, which is the mean of their log-probability."""
        log_probs = self._log_probs(mean)
        return straight_through(self.nearest(log_probs + noise), log_probs.exp()), (log_probs.exp() * log_probs).sum(-1)

    def mode(self, mean: Tensor) -> Tensor:
        return self.nearest(mean)

    def fed_back(self, state: Tensor) -> Tensor:
        """A small change of the state changes no choice. The slope of a sharp policy's probabilities would only explode."""
        return state.detach()

    def through(self, function: Effect, state: Tensor, vector: Tensor) -> Tensor:
        """The gradient toward each alternative is what the function gives for it.

        A network's own slope says nothing of that, since it was never trained between one-hot vectors.
        """
        if not vector.requires_grad:
            return function(state, vector)
        taken = vector.detach()
        others = self.nearest((taken + 2 * th.eye(self.size, device=taken.device)[:, None]).flatten(0, 1))
        results = function(state.detach().repeat(self.size, 1), others).detach().unflatten(0, (self.size, -1))
        return function(state, taken) + ((vector - taken).T[..., None] * results).sum(0)

    def encode(self, stored: Tensor) -> Tensor:
        return self._one_hot((stored - self.low).unbind(-1))

    def decode(self, vector: Tensor) -> Tensor:
        return self.low + th.stack([part.argmax(-1) for part in self._split(vector)], dim=-1)

    def to_env(self, vector: Tensor) -> Tensor:
        """Flat, and with a gradient."""
        numbers = [(part * th.arange(part.shape[-1], device=part.device)).sum(-1) for part in self._split(vector)]
        return self.low + th.stack(numbers, dim=-1)

    def cloning_error(self, mean: Tensor, vector: Tensor) -> Tensor:
        return -(self._log_probs(mean) * vector).sum(-1).mean()


Actions = Levels | Choices


def is_real_valued(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)


def within_reach(actions: Actions, window: Window, vector: Tensor, state: Tensor) -> Tensor:
    """The nearest vectors that keep the limit on a change, from the last actions in these states."""
    if actions.max_change is None:
        return vector
    previous, has_previous = window.last_action(state)
    limited = vector.clamp(previous - actions.max_change, previous + actions.max_change)
    return straight_through(th.where(has_previous, limited, vector), vector)


def make_actions(space: spaces.Space, max_change: float | Sequence[float] | None, device: th.device) -> Actions:
    """:param max_change: In the environment's units."""

    def flat(values: object) -> Tensor:
        return th.tensor(np.ravel(np.asarray(values)).astype(np.float32), device=device)

    if not isinstance(space, spaces.Box):
        if max_change is not None:
            raise ValueError(f"max_action_change needs a Box of actions, got {space}.")
        assert isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
        each = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", 2)
        counts = np.broadcast_to(each, space.shape or ()).ravel()
        if counts.sum() > MAX_ALTERNATIVES:
            raise ValueError(
                f"A model-based agent only supports {MAX_ALTERNATIVES} alternatives in all, and {space} has {counts.sum()}. "
                "If they are ordered, use a Box of integers."
            )
        return Choices(tuple(counts.tolist()), flat(getattr(space, "start", 0 * counts)))
    low, high = flat(space.low), flat(space.high)
    n_levels = None if is_real_valued(space) else high - low + 1
    if max_change is None:
        return Levels(low, high, n_levels, None)
    try:
        change = flat(np.broadcast_to(np.asarray(max_change, float), space.shape))
    except (TypeError, ValueError):
        raise ValueError(f"max_action_change must be a number, or one for each action, got {max_change!r}") from None
    rounding = ROUNDING * th.maximum(low.abs(), high.abs())
    scaled = 2 * (change - rounding) / (high - low) if n_levels is None else 2 * change.floor() / n_levels
    if not (scaled > 0).all():
        raise ValueError(f"max_action_change={max_change!r} leaves an action of {space} no room to move.")
    return Levels(low, high, n_levels, scaled)
