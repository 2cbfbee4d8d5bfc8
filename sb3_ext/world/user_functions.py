"""Calls the user's ``reward_fn``, ``termination_fn`` and ``constraint_fn``."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.offpolicy.observations import ObservationLayout
from sb3_ext.world.actions import Actions, straight_through

# The step of a finite difference, as a share of a value's size.
DIFFERENCE = 1e-3
# No other axis of the batch on which a function is tried is likely to be this long.
N_TRIED = 7


class UserFunction(NamedTuple):
    """A function of (obs, action, next_obs) in the environment's units, called with flat states and actions' vectors.

    :param name: The argument to blame.
    :param n_axes: 1 if it answers with shape (batch,), and 2 if with (batch, n).
    :param has_gradient: Whether it takes tensors that ask for a gradient, and passes it on. ``tried`` finds that out.
    :param needs_cpu: Whether it only takes tensors on the CPU.
    """

    function: Callable[..., Any]
    name: str
    layout: ObservationLayout
    action_shape: tuple[int, ...]
    n_axes: int = 1
    has_gradient: bool = False
    needs_cpu: bool = False

    def __call__(self, actions: Actions, state: Tensor, action: Tensor, next_state: Tensor) -> Tensor:
        size, given = self.layout.size, []
        for tensor in (state[:, :size], actions.to_env(action).reshape(-1, *self.action_shape), next_state[:, :size]):
            # Copies, so that a function that writes into its arguments cannot change the rollout.
            given.append((tensor if self.has_gradient else tensor.detach()).to("cpu" if self.needs_cpu else None, copy=True))
            if given[-1].requires_grad:
                # A square root, for one, has no finite slope at 0.
                given[-1].register_hook(lambda slope: slope.nan_to_num(0.0, 0.0, 0.0))
        answer = self.function(self.layout.unflatten(given[0]), given[1], self.layout.unflatten(given[2]))
        answer = th.as_tensor(answer, dtype=th.float32, device=action.device)
        answer = answer[:, None] if (self.n_axes, answer.ndim) == (2, 1) else answer
        if answer.ndim != self.n_axes or len(answer) != len(action) or 0 in answer.shape[1:]:
            raise ValueError(f"for a batch of {len(action)}, it returned shape {tuple(answer.shape)}")
        return answer

    @th.enable_grad()
    def tried(self, actions: Actions) -> "UserFunction":
        """The same, knowing how it has to be called. Raises if it works in no way."""
        low, high = self.layout.bounds(actions.low.device)
        shares = th.linspace(0.3, 0.7, N_TRIED, device=low.device)[:, None]
        low, high = (
            bound.where(bound.abs() < 1e30, other.where(other.abs() < 1e30, 0) + side)
            for bound, other, side in ((low, high, -1), (high, low, 1))
        )
        obs, action = low.lerp(high, shares), actions.nearest((shares - 0.5).repeat(1, actions.size))
        for has_gradient, needs_cpu in ((True, False), (True, True), (False, False), (False, True)):
            way = self._replace(has_gradient=has_gradient, needs_cpu=needs_cpu and low.device.type != "cpu")
            try:
                if way(actions, *(part.clone().requires_grad_() for part in (obs, action, obs))).requires_grad == has_gradient:
                    return way
            # The user's code may raise anything.
            except Exception as error:
                cause = error
        shape = "(batch,)" if self.n_axes == 1 else "(batch, n)"
        raise ValueError(
            f"{self.name} must return shape {shape} when called as {self.name}(obs, action, next_obs) with batches of "
            f"tensors, but {type(cause).__name__}: {cause}"
        ) from cause

    def with_gradient(self, actions: Actions, steps: list[Tensor], stand_in: Tensor | None = None) -> Tensor:
        """Its answer for (state, action, next state), with its own slope if it has one.

        :param stand_in: Lends its slope otherwise. Without one, finite differences give it.
        """
        answer = self(actions, *steps)
        if self.has_gradient or not th.is_grad_enabled():
            return answer
        if stand_in is not None:
            return straight_through(answer, stand_in)
        joined, sizes = th.cat(steps, 1), [tensor.shape[1] for tensor in steps]
        fixed, slopes = joined.detach(), []
        for move in th.diag(DIFFERENCE * fixed.abs().mean(0).clamp(min=DIFFERENCE)):
            above, below = (self(actions, *(fixed + sign * move).split(sizes, 1)) for sign in (1, -1))
            slopes.append(((above - below) / (2 * move.sum())).nan_to_num(0.0, 0.0, 0.0))
        return answer + th.einsum("bi,ib...->b...", joined - fixed, th.stack(slopes))
