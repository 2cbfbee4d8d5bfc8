"""The interface of a dynamics model, and the loop that fits any of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import torch as th
from torch import Tensor, nn

from sb3_ext.hmbsac.model.losses import Moments
from sb3_ext.hmbsac.model.reward_code import code_error

# The share of its learning rate at which a fit ends.
FINAL_RATE = 0.05


class Predictor(Protocol):
    """A fitted model as functions of (batch, inputs), which pass gradients to those inputs. All is in scaled units."""

    def __call__(self, inputs: Tensor) -> Moments: ...

    def mean(self, inputs: Tensor) -> Tensor: ...

    def epistemic_std(self, inputs: Tensor) -> Tensor: ...


class Dataset(NamedTuple):
    """Scaled (..., inputs) and (..., outputs). The last output is the reward's code. Targets that are NaN are not learned.

    :param is_smooth: (outputs,) where a rare large error may be taken for an outlier, without biasing the mean.
    :param code_mean: What the reward's code was shifted by, and ``code_std`` what it was divided by.
    """

    inputs: Tensor
    targets: Tensor
    is_smooth: Tensor
    code_mean: Tensor
    code_std: Tensor

    def take(self, rows: Tensor) -> "Dataset":
        return self._replace(inputs=self.inputs[rows], targets=self.targets[rows])

    def errors(self, predicted: Tensor) -> Tensor:
        """Targets less predictions. The reward's is a ``code_error``."""
        fixed = predicted[..., -1:].detach()
        codes = (self.code_mean + self.code_std * scaled for scaled in (fixed, self.targets[..., -1:]))
        targets = self.targets[..., :-1].expand_as(predicted[..., :-1]), fixed + code_error(*codes) / self.code_std
        return th.cat(targets, dim=-1) - predicted


class Dynamics(nn.Module, ABC):
    """A regressor that knows its own uncertainty."""

    default_learning_rate: ClassVar[float]
    # Whether the model predicts the environment's noise, and how many alternative predictions rollouts can draw on.
    has_noise: bool = True
    n_elites: int | None = None
    weight_decay: float = 0.0

    @abstractmethod
    def minibatch_loss(self, data: Dataset, batch_size: int, run: Callable[..., Any], bfloat16: bool) -> Tensor:
        """The training loss on a random minibatch. ``run`` calls a function, and may compile it."""

    @abstractmethod
    def whole(self, bfloat16: bool = False) -> Predictor:
        """The model's mean and uncertainty."""

    @abstractmethod
    def alternatives(self, bfloat16: bool = False) -> list[Predictor]:
        """Each of its elites."""

    @abstractmethod
    def particles(self, n: int, generator: th.Generator) -> Predictor:
        """For batches of ``n`` rows, each of which keeps one draw from the model's uncertainty."""

    def before_fit(self, data: Dataset) -> None:
        """Called with the training data."""

    def after_fit(self, holdout: Dataset) -> None:
        """Called with the held-out data."""


def fit(
    model: Dynamics,
    optimizer: th.optim.Optimizer,
    train: Dataset,
    n_steps: int,
    batch_size: int,
    first_rate: float,
    run: Callable[..., Any],
    bfloat16: bool,
) -> Tensor:
    """Train at a falling rate, and return the last minibatch's loss.

    Early stopping would judge by a holdout that hardly knows the newest states, and so undo what was learned of them.
    """
    model.before_fit(train)
    model.train()
    for step in range(n_steps):
        share = FINAL_RATE + (1 - FINAL_RATE) * (1 + math.cos(math.pi * step / n_steps)) / 2
        optimizer.param_groups[0]["lr"] = first_rate * share
        loss = model.minibatch_loss(train, batch_size, run, bfloat16)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    optimizer.param_groups[0]["lr"] = first_rate
    model.eval()
    return loss.detach()
