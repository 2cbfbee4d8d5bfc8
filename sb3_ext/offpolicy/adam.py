"""Adam as a tensor function that a compiler can fuse, working on the state of an ordinary ``torch.optim.Adam``."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th
from torch import Tensor
from torch.utils._pytree import tree_map

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
# Without it, the moments of a dead unit decay into denormal numbers, which CPUs handle very slowly.
GRADIENT_FLOOR = 1e-16
SPIKE_LIMIT = 3.0


class AdamState(NamedTuple):
    weights: list[Tensor]
    exp_avg: list[Tensor]
    exp_avg_sq: list[Tensor]
    step: Tensor


def adam_state(optimizer: th.optim.Optimizer, group: int = 0) -> AdamState:
    """Views of an optimizer's tensors, so that ``adam_step`` shows in its ``state_dict``. Loading one outdates them."""
    parameters = optimizer.param_groups[group]["params"]
    states = [optimizer.state[parameter] for parameter in parameters]
    step = states[0].get("step", th.zeros(())).to(parameters[0].device)
    for parameter, state in zip(parameters, states, strict=True):
        if not state:
            state.update(exp_avg=th.zeros_like(parameter), exp_avg_sq=th.zeros_like(parameter))
        state["step"] = step
    weights = [parameter.detach() for parameter in parameters]
    return AdamState(weights, [state["exp_avg"] for state in states], [state["exp_avg_sq"] for state in states], step)


def gradients_of(
    loss: Callable[[list[Tensor]], tuple[Tensor, Any]], weights: list[Tensor]
) -> tuple[list[Tensor], Tensor, Any]:
    """The gradients of a function's first result, and both its results. Only ``torch.func`` compiles, but it is slow eager."""
    if th.compiler.is_compiling():
        gradients, (value, others) = th.func.grad_and_value(loss, has_aux=True)(weights)
        return gradients, value, others
    with th.enable_grad():
        leaves = [weight if weight.requires_grad else weight.detach().requires_grad_() for weight in weights]
        value, others = loss(leaves)
        gradients = list(th.autograd.grad(value, leaves, materialize_grads=True))
    return gradients, value.detach(), tree_map(Tensor.detach, others)


def adam_step(state: AdamState, gradients: list[Tensor], learning_rate: Tensor) -> None:
    """One step of Adam (Kingma and Ba 2015) with PyTorch's defaults, in place."""
    state.step.add_(1)
    root_correction = (1 - BETA_2**state.step).sqrt()
    # Stacking makes the compiler work these out once. It would otherwise repeat the powers for every weight.
    step_size, epsilon = th.stack([learning_rate * root_correction / (1 - BETA_1**state.step), EPSILON * root_correction])
    floored = th._foreach_add(gradients, GRADIENT_FLOOR)
    th._foreach_lerp_(state.exp_avg, floored, 1 - BETA_1)
    th._foreach_lerp_(state.exp_avg_sq, th._foreach_mul(floored, floored), 1 - BETA_2)
    roots = [root + epsilon for root in th._foreach_sqrt(state.exp_avg_sq)]
    th._foreach_addcdiv_(state.weights, th._foreach_mul(state.exp_avg, step_size), roots, -1)


def limit_spikes(state: AdamState, gradients: list[Tensor]) -> list[Tensor]:
    """Shorten a gradient to ``SPIKE_LIMIT`` times the usual length that Adam's second moments record.

    A gradient through unstable dynamics is now and then huge. Unlike a fixed limit, this one has no unit.
    """
    gradients = [gradient.nan_to_num(0.0, 0.0, 0.0) for gradient in gradients]
    length = th.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
    usual = (th.stack([moment.sum() for moment in state.exp_avg_sq]).sum() / (1 - BETA_2**state.step)).sqrt()
    factor = th.where((state.step > 0) & (length > SPIKE_LIMIT * usual), SPIKE_LIMIT * usual / length, 1.0)
    return [factor * gradient for gradient in gradients]
