"""The interface of a model of the dynamics. All is in scaled units."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import torch as th
from torch import Tensor, nn

from sb3_ext.world.losses import Moments


class Predictor(Protocol):
    """The model as pure functions of (batch, inputs), which pass gradients to those inputs."""

    def __call__(self, inputs: Tensor) -> Moments:
        """By the whole model."""

    def sample(self, inputs: Tensor, deal: Any) -> tuple[Tensor, Tensor]:
        """The mean and the noise's deviation by each row's draw from the model's uncertainty or, with no deal, by all."""

    def trusted(self) -> "Predictor":
        """The part that is fit to predict."""

    def loss(self, weights: list[Tensor], inputs: Tensor, targets: Tensor, counts: Tensor, n_steps: Tensor) -> Tensor:
        """On (members, batch, ...) rows out of ``n_steps``, with these in place of its own trainable weights.

        :param counts: 1 for each target that is learned.
        """


class Dynamics(nn.Module, ABC):
    """A regressor that knows its own uncertainty."""

    default_learning_rate: ClassVar[float]
    # Whether its functions are plain tensor code, which can be compiled and captured.
    is_traceable: ClassVar[bool]
    # Whether it predicts the task's noise, the minibatches that a step of training takes, and the members that predict.
    has_noise: bool = True
    n_members: int = 1
    n_elites: int | None = None
    # Whether it has a linear fit beside a network. It then answers (1 − share) · fit + share · (network + lean · fit), and
    # trains as if the share were 1.
    linear_part: bool = False
    share: Tensor
    # The lean moves toward what is due, which is the less, the more the network improves on the fit. Far from linear, a fit
    # has false slopes across the data, which nothing teaches the network to cancel, and rollouts run away along them.
    lean: Tensor
    due_lean: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("share", "lean", "due_lean"):
            self.register_buffer(name, th.ones(()))

    @abstractmethod
    def predictor(self, bfloat16: bool = False) -> Predictor:
        """On views of the weights, so that it follows their training."""

    @abstractmethod
    def deal(self, n: int, turn: int, generator: th.Generator) -> Any:
        """A draw from the model's uncertainty for each of ``n`` rows. Each ``turn`` gives a row another."""

    def mean_function(self) -> Callable[[Tensor], Tensor]:
        """The whole model's mean alone, until its next fit."""
        predictor = self.predictor().trusted()
        return lambda inputs: predictor(inputs).mean

    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def before_fit(self, inputs: Tensor, targets: Tensor) -> None:
        """Called with the training data."""

    def after_fit(self, inputs: Tensor, targets: Tensor) -> None:
        """Called with the held-out data."""
