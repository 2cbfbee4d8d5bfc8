"""Calls the user's ``reward_fn`` and ``termination_fn``."""

from collections.abc import Callable
from typing import Any

import torch as th
from torch import Tensor

from sb3_ext.hmbsac.policies import MBSACPolicy
from sb3_ext.offpolicy.transitions import Transitions


def ask(function: Callable[..., Any], name: str, policy: MBSACPolicy, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    """The (batch,) answer of the argument ``name``, for flat observations and actions in [-1, 1]."""
    space, layout = policy.action_space, policy.layout
    low, high = (th.as_tensor(bound, dtype=th.float32, device=obs.device) for bound in (space.low, space.high))
    env_action = low + (action.reshape(-1, *low.shape) + 1) / 2 * (high - low)
    # Copies, so that a function that writes into its arguments cannot change the rollout.
    answer = function(layout.unflatten(obs.clone()), env_action, layout.unflatten(next_obs.clone()))
    answer = th.as_tensor(answer, dtype=th.float32, device=obs.device)
    if answer.shape != (len(obs),):
        raise ValueError(f"{name} must return shape (batch,), here {(len(obs),)}, but returned {tuple(answer.shape)}")
    return answer


def reward_with_gradient(reward_fn: Callable[..., Any], policy: MBSACPolicy, step: list[Tensor], learned: Tensor) -> Tensor:
    """The function's reward for (obs, action, next_obs), with its own slope or, if it has none, that of the learned reward."""
    leaves = [tensor.detach().requires_grad_() for tensor in step]
    try:
        reward = ask(reward_fn, "reward_fn", policy, *leaves)
        slopes = th.autograd.grad(reward.sum(), leaves, materialize_grads=True)
    except RuntimeError:
        # It goes through NumPy, or returns steps. A fault of its own is raised again here.
        return ask(reward_fn, "reward_fn", policy, *(tensor.detach() for tensor in step)) + (learned - learned.detach())
    # A square root, for one, has no finite slope at 0.
    changes = [(slope.nan_to_num(0.0, 0.0, 0.0) * (x - x.detach())).sum(1) for slope, x in zip(slopes, step, strict=True)]
    return sum(changes, reward.detach())


def require_finite(imagined: Transitions) -> None:
    if not (imagined.reward.isfinite().all() and imagined.next_obs.isfinite().all()):
        raise ValueError("An imagined reward or state is NaN or infinite. Check reward_fn and start_state_fn, if given.")
