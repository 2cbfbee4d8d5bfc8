"""Adam as a tensor function that a compiler can fuse, working on the state of an ordinary ``torch.optim.Adam``."""

from typing import NamedTuple

import torch as th
from torch import Tensor

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8
# Without it, the moments of a dead unit decay into denormal numbers, which CPUs handle very slowly.
GRADIENT_FLOOR = 1e-16
SPIKE_LIMIT = 3.0


class AdamState(NamedTuple):
    weights: list[Tensor]
    exp_avg: list[Tensor]
    exp_avg_sq: list[Tensor]
    step: Tensor


def adam_state(optimizer: th.optim.Optimizer) -> AdamState:
    """Views of an optimizer's tensors, so that ``adam_step`` shows in its ``state_dict``. Loading one outdates them."""
    parameters = optimizer.param_groups[0]["params"]
    states = [optimizer.state[parameter] for parameter in parameters]
    step = states[0].get("step", th.zeros(())).to(parameters[0].device)
    for parameter, state in zip(parameters, states, strict=True):
        if not state:
            state.update(exp_avg=th.zeros_like(parameter), exp_avg_sq=th.zeros_like(parameter))
        state["step"] = step
    weights = [parameter.detach() for parameter in parameters]
    return AdamState(weights, [state["exp_avg"] for state in states], [state["exp_avg_sq"] for state in states], step)


def adam_step(state: AdamState, gradients: list[Tensor], learning_rate: Tensor) -> None:
    """One step of Adam (Kingma and Ba 2015) with PyTorch's defaults, in place."""
    state.step.add_(1)
    root_correction = (1 - BETA_2**state.step).sqrt()
    # Stacking makes the compiler work these out once. It would otherwise repeat the powers for every weight.
    step_size, epsilon = th.stack([learning_rate * root_correction / (1 - BETA_1**state.step), EPSILON * root_correction])
    for weight, exp_avg, exp_avg_sq, gradient in zip(state.weights, state.exp_avg, state.exp_avg_sq, gradients, strict=True):
        gradient = gradient + GRADIENT_FLOOR
        exp_avg.mul_(BETA_1).add_(gradient, alpha=1 - BETA_1)
        exp_avg_sq.mul_(BETA_2).addcmul_(gradient, gradient, value=1 - BETA_2)
        weight.sub_(step_size * exp_avg / (exp_avg_sq.sqrt() + epsilon))


def limit_spikes(state: AdamState, gradients: list[Tensor]) -> list[Tensor]:
    """Shorten a gradient to ``SPIKE_LIMIT`` times the usual length that Adam's second moments record.

    A gradient through unstable dynamics is now and then huge. Unlike a fixed limit, this one has no unit.
    """
    gradients = [gradient.nan_to_num(0.0, 0.0, 0.0) for gradient in gradients]
    length = th.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
    usual = (th.stack([moment.sum() for moment in state.exp_avg_sq]).sum() / (1 - BETA_2**state.step)).sqrt()
    factor = th.where((state.step > 0) & (length > SPIKE_LIMIT * usual), SPIKE_LIMIT * usual / length, 1.0)
    return [factor * gradient for gradient in gradients]
