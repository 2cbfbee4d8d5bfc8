"""The interface of a dynamics model, and the loop that fits any of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch as th
from torch import Tensor, nn

from sb3_ext.hmbsac.model.losses import Moments
from sb3_ext.offpolicy.compiler import eagerly

# Gradient steps between two looks at the holdout.
CHECK_INTERVAL = 50
# The relative drop in holdout error that counts as progress.
MIN_IMPROVEMENT = 0.01
# The share of its learning rate at which a fit without early stopping ends.
FINAL_RATE = 0.05

Predictor = Callable[[Tensor], Moments]


class Dataset(NamedTuple):
    """Scaled (n, inputs) and (n, outputs). The model learns the first columns of its output, as many as ``targets`` has."""

    inputs: Tensor
    targets: Tensor


class Dynamics(nn.Module, ABC):
    """A regressor that knows its own uncertainty.

    It consists of independent units, the members of an ensemble or the outputs of a GP. They run along the first
    dimension of every trainable parameter, so that each can be stopped early on its own.
    """

    default_learning_rate: ClassVar[float]
    # Whether the model predicts the environment's noise, and how many alternative predictions rollouts can draw on.
    has_noise: bool = True
    n_elites: int | None = None
    weight_decay: float = 0.0

    @abstractmethod
    def minibatch_loss(self, data: Dataset, batch_size: int, run: Callable[..., Any] = eagerly) -> Tensor:
        """The training loss on a random minibatch. ``run`` calls a function, and may compile it."""

    @abstractmethod
    def unit_errors(self, data: Dataset) -> Tensor:
        """(units,) mean squared errors."""

    @abstractmethod
    def predict(self, inputs: Tensor, random_member: bool = False) -> Moments:
        """With ``random_member``, each row's mean and noise are one elite's instead of their average."""

    def predictors(self) -> tuple[Predictor, list[Predictor]]:
        """The whole model and each elite, as functions that pass gradients to their inputs."""
        return self.predict, [self.predict]

    def before_fit(self, data: Dataset, n_seen: int) -> None:
        """Called with the training data and the number of transitions that it stands for."""

    def after_fit(self, errors: Tensor) -> None:
        """Called with each unit's holdout error."""


def fit(
    model: Dynamics,
    optimizer: th.optim.Optimizer,
    train: Dataset,
    holdout: Dataset,
    max_steps: int,
    batch_size: int,
    patience: int,
) -> tuple[Tensor, int]:
    """Train until ``patience`` holdout checks in a row bring no progress, and leave each unit at its best weights.

    :return: The last minibatch's loss and the number of gradient steps taken.
    """
    weights = [parameter.detach() for parameter in model.parameters() if parameter.requires_grad]
    with th.no_grad():
        best_errors = model.eval().unit_errors(holdout)
    best_weights = [weight.clone() for weight in weights]
    n_steps = n_stalled = 0
    while n_steps < max_steps and n_stalled < patience:
        model.train()
        for _ in range(min(CHECK_INTERVAL, max_steps - n_steps)):
            loss = _step(optimizer, model.minibatch_loss(train, batch_size))
            n_steps += 1
        with th.no_grad():
            errors = model.eval().unit_errors(holdout)
        n_stalled = 0 if (errors < (1 - MIN_IMPROVEMENT) * best_errors).any() else n_stalled + 1
        better = errors < best_errors
        best_errors = th.where(better, errors, best_errors)
        for best, weight in zip(best_weights, weights, strict=True):
            best[better] = weight[better]
    th._foreach_copy_(weights, best_weights)
    # Passing through training mode drops whatever a model has cached for the weights just replaced.
    model.train().eval().after_fit(best_errors)
    return loss, n_steps


def anneal(
    model: Dynamics,
    optimizer: th.optim.Optimizer,
    train: Dataset,
    holdout: Dataset,
    n_steps: int,
    batch_size: int,
    run: Callable[..., Any],
) -> Tensor:
    """Train for ``n_steps`` at a rate that falls from the optimiser's own, and return the last minibatch's loss.

    Early stopping would judge by a holdout that hardly knows the newest states, and so undo what was learned of them.
    """
    group = optimizer.param_groups[0]
    first_rate = group["lr"]
    model.train()
    for step in range(n_steps):
        group["lr"] = first_rate * (FINAL_RATE + (1 - FINAL_RATE) * (1 + math.cos(math.pi * step / n_steps)) / 2)
        loss = _step(optimizer, model.minibatch_loss(train, batch_size, run))
    group["lr"] = first_rate
    with th.no_grad():
        model.eval().after_fit(model.unit_errors(holdout))
    return loss


def _step(optimizer: th.optim.Optimizer, loss: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()
