"""The maths of Rainbow's heads."""

import torch as th
from torch import Tensor


def categorical_target(probs: Tensor, rewards: Tensor, discounts: Tensor, atoms: Tensor) -> tuple[Tensor, Tensor]:
    """The distribution of r + discount · Z on the atoms (Bellemare et al. 2017), and the mass that fell outside them.

    :param probs: (batch, atoms): of Z.
    :param rewards: (batch,), like ``discounts``, which are 0 after a termination.
    :param atoms: Evenly spaced.
    """
    last = len(atoms) - 1
    unclipped = (rewards[:, None] + discounts[:, None] * atoms - atoms[0]) * (last / (atoms[-1] - atoms[0]))
    position = unclipped.clamp(0, last)
    # The upper neighbour is always the next atom, so a target that lands exactly on one loses no mass.
    lower = position.long().clamp(max=last - 1)
    upper_mass = probs * (position - lower)
    target = th.zeros_like(probs).scatter_add_(1, lower, probs - upper_mass).scatter_add_(1, lower + 1, upper_mass)
    return target, (probs * ((unclipped - position).abs() > 0.5)).sum(1)


def resampling(old: Tensor, new: Tensor, outside: float = -12.0) -> tuple[Tensor, Tensor]:
    """The (new, old) matrix and the (new,) offset that take logits from one row of evenly spaced atoms to another.

    A new atom gets the mean of the logits near it. One beyond the old range gets the edge's, lowered by ``outside``.
    """
    spacing = th.maximum(old[1] - old[0], new[1] - new[0])
    nearest = new.clamp(old[0], old[-1])
    weights = (1 - (nearest[:, None] - old).abs() / spacing).clamp(min=0)
    distance = (new - nearest).abs()
    return weights / weights.sum(1, keepdim=True), outside * ((distance - distance.min()) / spacing).clamp(max=1)


def categorical_kl(logits: Tensor, target: Tensor) -> Tensor:
    """(batch,) KL(target ‖ prediction). Unlike the cross-entropy, it is 0 when there is nothing left to learn."""
    return (th.xlogy(target, target) - target * logits.log_softmax(1)).sum(1)


def factorised_noise(normal: Tensor) -> Tensor:
    """sign(x) · √|x| (Fortunato et al. 2018)."""
    return normal.abs().sqrt().copysign(normal)
