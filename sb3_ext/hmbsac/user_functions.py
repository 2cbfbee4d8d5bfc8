"""Calls the user's ``reward_fn``, ``termination_fn`` and ``constraint_fn``."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th
from torch import Tensor

from sb3_ext.hmbsac.actions import Actions
from sb3_ext.offpolicy.observations import ObservationLayout

# The step of a finite difference, as a share of a value's size.
DIFFERENCE = 1e-3


class UserFunction(NamedTuple):
    """A function of (obs, action, next_obs) in the environment's units, called with flat states and actions' vectors.

    :param name: The argument to blame.
    :param n_axes: 1 if it answers with shape (batch,), and 2 if with (batch, n).
    """

    function: Callable[..., Any]
    name: str
    layout: ObservationLayout
    actions: Actions
    action_shape: tuple[int, ...]
    n_axes: int = 1

    def __call__(self, state: Tensor, action: Tensor, next_state: Tensor) -> Tensor:
        # Copies, so that a function that writes into its arguments cannot change the rollout.
        obs, next_obs = (self.layout.unflatten(x[:, : self.layout.size].clone()) for x in (state, next_state))
        return self.checked(self.function(obs, self.actions.to_env(action).reshape(-1, *self.action_shape), next_obs), action)

    def checked(self, answer: Any, action: Tensor) -> Tensor:
        """:param action: The batch that was asked about."""
        answer = th.as_tensor(answer, dtype=th.float32, device=action.device)
        answer = answer[:, None] if (self.n_axes, answer.ndim) == (2, 1) else answer
        if answer.ndim != self.n_axes or len(answer) != len(action) or 0 in answer.shape[1:]:
            wanted = f"(batch,), here {(len(action),)}" if self.n_axes == 1 else f"(batch, n), here with batch={len(action)}"
            raise ValueError(f"{self.name} must return shape {wanted}, but returned {tuple(answer.shape)}")
        return answer

    def with_gradient(self, steps: list[Tensor], stand_in: Tensor | None = None) -> Tensor:
        """Its answer for (state, action, next state), with its own slope if it has one.

        :param stand_in: Lends its slope otherwise. Without one, finite differences give it.
        """
        if not th.is_grad_enabled():
            return self(*steps)
        leaves = [tensor.detach().requires_grad_() for tensor in steps]
        try:
            answer = self(*leaves)
            columns = answer.reshape(len(answer), -1).unbind(1)
            slopes = [th.cat(th.autograd.grad(x.sum(), leaves, retain_graph=True, materialize_grads=True), 1) for x in columns]
        except RuntimeError:
            # It goes through NumPy, or returns steps. A fault of its own is raised again here.
            answer = self(*(tensor.detach() for tensor in steps))
            if stand_in is not None:
                return answer + (stand_in - stand_in.detach())
            slopes = self._differences([tensor.detach() for tensor in steps])
        joined = th.cat(steps, 1)
        # A square root, for one, has no finite slope at 0.
        changes = [(slope.nan_to_num(0.0, 0.0, 0.0) * (joined - joined.detach())).sum(1) for slope in slopes]
        return answer.detach() + th.stack(changes, 1).view_as(answer)

    def _differences(self, steps: list[Tensor]) -> list[Tensor]:
        joined, sizes = th.cat(steps, 1), [tensor.shape[1] for tensor in steps]
        slopes = []
        for move in th.diag(DIFFERENCE * joined.abs().mean(0).clamp(min=DIFFERENCE)):
            above, below = (self(*(joined + sign * move).split(sizes, 1)).reshape(len(joined), -1) for sign in (1, -1))
            slopes.append((above - below) / (2 * move.sum()))
        return list(th.stack(slopes, 1).unbind(2))
