"""Stacks of equally shaped MLPs, evaluated with one batched matrix product per layer."""

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch as th
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_ext.common.arguments import refuse_unknown
from sb3_ext.offpolicy.blas import bmm, per_row

_ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh}
# PyTorch's default for layer normalisation.
LEAST_EPSILON = 1e-5
# The gain at which a layer keeps the variance of its inputs.
UNIT_GAIN = 3**0.5


@functools.cache
def _instance(cls: Any) -> nn.Module:
    """One object for each kind, so that a model that is loaded again finds its compiled code."""
    return cls()


def make_activation(activation_fn: type[nn.Module] | str) -> nn.Module:
    if isinstance(activation_fn, str):
        refuse_unknown([activation_fn.lower()], _ACTIVATIONS, "activation_fn")
        activation_fn = _ACTIVATIONS[activation_fn.lower()]
    activation = _instance(cast(Any, activation_fn))
    if activation.state_dict():
        raise ValueError(f"activation_fn must have no parameters of its own, got {activation_fn.__name__}")
    return activation


class MLPFunction(NamedTuple):
    """A stack of MLPs as a pure function of its weights.

    :param bfloat16: Let compiled code round the factors of the products between wide hidden layers to bfloat16.
    :param epsilon: What the first layer's normalisation adds to the variance. The later ones add a tenth of it.
    """

    activation: Callable[[Tensor], Tensor]
    layer_norm: bool = False
    bfloat16: bool = False
    epsilon: float = LEAST_EPSILON

    def __call__(self, weights: Sequence[Tensor], inputs: Tensor) -> Tensor:
        """
        :param weights: Per layer, a (members, in, out) matrix and then a (members, 1, out) bias. The last matrix is
            (members, out, in), because BLAS is several times slower when a narrow dimension comes last.
        :param inputs: (batch, in), shared by the members, or (members, batch, in).
        :return: (members, batch, out)
        """
        *body, head, head_bias = weights
        hidden, batch_size = inputs.expand(head.shape[0], -1, -1), inputs.shape[-2]
        for depth, (matrix, bias) in enumerate(zip(body[::2], body[1::2], strict=True)):
            hidden = bmm(hidden, matrix, self.bfloat16 and depth > 0) + per_row(bias, batch_size)
            if self.layer_norm:
                hidden = F.layer_norm(hidden, hidden.shape[-1:], eps=max(self.epsilon / (10 if depth else 1), LEAST_EPSILON))
            hidden = self.activation(hidden)
        if head.shape[1] == 1:
            # The compiler fuses this form with the activation before it.
            return (hidden * per_row(head, batch_size)).sum(-1, keepdim=True) + head_bias
        return bmm(hidden, head.transpose(1, 2)) + head_bias


class StackedMLP(nn.Module):
    """Holds the weights of an ``MLPFunction``, initialised like ``nn.Linear`` times ``gain``.

    :param sizes: Layer widths, from the input to the output.
    :param head_share: A further factor on the last layer.
    """

    def __init__(
        self, n_members: int, sizes: Sequence[int], function: MLPFunction, gain: float = 1.0, head_share: float = 1.0
    ) -> None:
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList()
        for n_in, n_out in pairwise(sizes):
            bound = gain / n_in**0.5
            self.weights.append(th.empty(n_members, n_in, n_out).uniform_(-bound, bound))
            self.weights.append(th.empty(n_members, 1, n_out).uniform_(-bound, bound))
        head = len(self.weights) - 2
        self.weights[head] = head_share * self.weights[head].detach().mT.clone(memory_format=th.contiguous_format)
        self.weights[head + 1].data *= head_share

    def detached(self) -> list[Tensor]:
        """Views of the weights that take no gradient."""
        return [weight.detach() for weight in self.parameters()]

    def forward(self, inputs: Tensor) -> Tensor:
        return self.function(list(self.weights.parameters()), inputs)

    def first_layer(self) -> tuple[Tensor, Tensor]:
        """Views of its (members, in, out) matrix and of its bias, also where it is the last layer."""
        matrix, bias, *later = self.weights
        return (matrix if later else matrix.mT), bias

    @th.no_grad()
    def absorb(self, factor: Tensor, offset: Tensor) -> None:
        """From now on, answer to x as it did to factor · x + offset. These may cover only the first inputs."""
        matrix, bias = self.first_layer()
        of_inputs = matrix[:, : len(factor)]
        bias += (offset @ of_inputs)[:, None]
        of_inputs *= factor[:, None]


class Actor(StackedMLP):
    """Given ``deterministic``, it takes observations and gives actions, as SAC's actor does in SB3's guide to exporting."""

    # The policy's ``_predict``.
    decide: Callable[[Any, bool], Tensor]

    def forward(self, inputs: Any, deterministic: bool | None = None) -> Tensor:
        return super().forward(inputs) if deterministic is None else self.decide(inputs, deterministic)
