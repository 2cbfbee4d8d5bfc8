"""GAIL's maths. A logit h is positive where the discriminator believes that it sees the expert."""

import math
from collections.abc import Callable, Sequence

import torch as th
from torch import Tensor
from torch.nn import functional as F

REWARD_FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "logit": lambda logits: logits,  # log D − log(1 − D)
    "positive": F.softplus,  # −log(1 − D)
    "negative": F.logsigmoid,  # log D
}


def discriminator_losses(expert_logits: Tensor, agent_logits: Tensor) -> tuple[Tensor, Tensor]:
    """The cross-entropy on each side (Ho and Ermon 2016, equation 14). Both arguments are (batch,)."""
    return -F.logsigmoid(expert_logits).mean(), -F.logsigmoid(-agent_logits).mean()


def gradient_penalty(
    logits_of: Callable[[list[Tensor]], Tensor], expert: Sequence[Tensor], agent: Sequence[Tensor], mix: Tensor
) -> Tensor:
    """E[max(‖∇h‖ − 1, 0)²] at points between pairs of samples.

    Slopes below 1 are free. Penalising those too would keep a slope that starts with the wrong sign from crossing 0.

    :param expert: The parts of the input, each (batch, ...). The norm is taken over all of them together.
    :param mix: (batch,): the expert's share of each point.
    """
    points = [
        th.lerp(ours, theirs, mix.view(-1, *[1] * (ours.ndim - 1))).detach().requires_grad_()
        for theirs, ours in zip(expert, agent, strict=True)
    ]
    gradients = th.autograd.grad(logits_of(points).sum(), points, create_graph=True)
    return (th.cat([gradient.flatten(1) for gradient in gradients], 1).norm(dim=1) - 1).relu().square().mean()


def absorbing_return(reward: Tensor, gamma: float) -> Tensor:
    """What a terminating step earns by staying in the absorbing state for ever after (Kostrikov et al. 2019)."""
    return gamma * reward / (1 - gamma)


def likeness(accuracy: float) -> float:
    """0 where the discriminator never errs, and 1 where it can only guess."""
    return min(2 * (1 - accuracy), 1.0) ** 2


def share_of_rate(n_updates: float, n_at_full_rate: int) -> float:
    """Two players who keep answering each other at a constant rate need never settle. With ``n_at_full_rate`` 0, it is 1."""
    return math.sqrt(n_at_full_rate / n_updates) if 0 < n_at_full_rate < n_updates else 1.0
