"""The window of past observations and actions that turns an observation into a state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch as th
from torch import Tensor
from torch.nn import functional as F

from sb3_ext.offpolicy.scaler import Scaler, Standardization
from sb3_ext.offpolicy.transitions import Transitions


class Window(NamedTuple):
    """A state is (o_t, o_t − o_t-1, …, a_t-1, …, known), with the newest change and action first.

    Raw past observations would be nearly collinear, so their changes stand for them. ``known`` is the share of the window
    that lies within the episode, and the rest of the window is 0. With no past, the state is the observation.

    :param n_changes: The past observations.
    :param n_actions: The past actions.
    """

    obs_size: int
    action_size: int
    n_changes: int = 0
    n_actions: int = 0

    @property
    def length(self) -> int:
        return max(self.n_changes, self.n_actions)

    @property
    def first_action(self) -> int:
        """The column of a state at which the past actions begin."""
        return (1 + self.n_changes) * self.obs_size

    @property
    def size(self) -> int:
        return self.first_action + self.n_actions * self.action_size + min(self.length, 1)

    def start(self, obs: Tensor) -> Tensor:
        """The states in which episodes begin."""
        return F.pad(obs, (0, self.size - self.obs_size))

    def rest(self, obs: Tensor, action: Tensor) -> Tensor:
        """The states of plants that have long shown these observations under these actions."""
        past = [obs.new_zeros(len(obs), self.n_changes * self.obs_size), action.repeat(1, self.n_actions)]
        return F.pad(th.cat([obs, *past], dim=1), (0, min(self.length, 1)), value=1.0)

    def shift(self, state: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """The (batch, size) states that follow, in real steps as in imagined ones."""
        if self.length == 0:
            return next_obs
        n, parts = self.obs_size, [next_obs]
        if self.n_changes > 0:
            parts += [next_obs - state[:, :n], state[:, n : self.first_action - n]]
        if self.n_actions > 0:
            parts += [action, state[:, self.first_action : self.size - 1 - self.action_size]]
        return th.cat([*parts, (state[:, self.size - 1 :] + 1 / self.length).clamp(max=1)], dim=1)

    def last_action(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The (batch, action size) actions before, and (batch, 1) whether there was one."""
        return state[:, self.first_action : self.first_action + self.action_size], state[:, self.size - 1 :] > 0

    def is_filled(self, state: Tensor) -> Tensor:
        """(batch,) whether the whole window lies within the episode. Where that is rare, all states count as such."""
        is_filled = (state[:, -1] > 1 - 0.5 / max(self.length, 1)) | (self.length == 0)
        return is_filled | (is_filled.float().mean() < 0.5)

    def fill_in(self, state: Tensor, action: Tensor) -> Tensor:
        """The states as if the plants had been at rest under this (action size,) before their episodes began."""
        is_unknown = th.arange(self.n_actions, device=state.device) + 0.5 > state[:, -1:] * self.length
        past = state[:, self.first_action : -1] + (is_unknown[..., None] * action).flatten(1)
        return F.pad(th.cat([state[:, : self.first_action], past], dim=1), (0, 1), value=1.0)

    def fill(self, steps: Transitions, ages: Tensor) -> Transitions:
        """Consecutive steps with states in place of their observations.

        :param ages: For each step, how many of those right before it belong to its episode.
        """
        if self.length == 0:
            return steps

        def past(values: Tensor, n: int) -> list[Tensor]:
            return [values.roll(lag, 0) * (ages >= lag)[:, None] for lag in range(1, n + 1)]

        changes, actions = past(steps.next_obs - steps.obs, self.n_changes), past(steps.action, self.n_actions)
        state = th.cat([steps.obs, *changes, *actions, (ages[:, None] / self.length).clamp(max=1)], dim=1)
        return steps._replace(obs=state, next_obs=self.shift(state, steps.action, steps.next_obs))

    def spread(self, of_obs: Tensor, of_changes: Tensor, of_actions: Tensor | float, of_known: float) -> Tensor:
        """A (size,) vector from a value for each column of an observation, of a change and of an action."""
        actions = (of_obs.new_ones(self.action_size) * of_actions).repeat(self.n_actions)
        return th.cat([of_obs, of_changes.repeat(self.n_changes), actions, of_obs.new_full((min(self.length, 1),), of_known)])

    def extend(self, scale: Standardization) -> Standardization:
        """What becomes of a state if its observations are scaled."""
        zeros, unlimited = th.zeros_like(scale.mean), th.full_like(scale.mean, th.inf)
        return Standardization(
            self.spread(scale.mean, zeros, 0.0, 0.0),
            self.spread(scale.std, scale.std, 1.0, 1.0),
            self.spread(scale.limit, unlimited, th.inf, th.inf),
        )

    def leave_unscaled(self, scaler: Scaler) -> None:
        """``known`` is nearly always 1, so standardising it would make each episode's start an outlier."""
        if self.length > 0:
            scaler.mean[self.size - 1] = scaler.variance[self.size - 1] = 1

    def columns_in(self, wider: "Window") -> Tensor:
        """Where the columns of this window's states lie in those of a longer one."""
        actions = wider.first_action + th.arange(self.n_actions * self.action_size)
        return th.cat([th.arange(self.first_action), actions, th.full((min(self.length, 1),), wider.size - 1)])


def widened(saved: Mapping[str, Any], blank: Mapping[str, Any], old: Window, new: Window) -> dict[str, Any]:
    """A module's weights for a longer window, with which it answers as before.

    Each axis that has grown is one of inputs, which start with the state. The new ones get the value that they have in
    ``blank``, and no weight in a network.
    """
    grown, weights = new.size - old.size, dict(saved)
    for name, value in saved.items():
        if isinstance(value, Tensor) and name in blank and value.shape != blank[name].shape:
            axis = next(axis for axis, size in enumerate(value.shape) if size != blank[name].shape[axis])
            places = th.cat([old.columns_in(new), th.arange(old.size, value.shape[axis]) + grown]).to(blank[name].device)
            base = blank[name] * (".weights." not in name)
            weights[name] = base.index_copy(axis, places, value.to(base.device))
    return weights
