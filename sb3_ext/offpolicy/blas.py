"""Two operations whose gradients are spelt out for the compiler, in the forms that BLAS is fast at.

The values are those of plain broadcasting and ``th.bmm``, which eager code uses: there, a custom function's own
overhead would outweigh the gain.
"""

from typing import Any

import torch as th
from torch import Tensor

NARROW = 32


def per_row(row: Tensor, batch_size: int) -> Tensor:
    """A (members, 1, width) tensor that is about to be broadcast over a batch."""
    return _Expand.apply(row, batch_size) if th.compiler.is_compiling() else row


def bmm(left: Tensor, right: Tensor) -> Tensor:
    return _Product.apply(left, right) if th.compiler.is_compiling() else th.bmm(left, right)


def _wide_bmm(left: Tensor, right: Tensor) -> Tensor:
    # A result with few columns takes several times as long as its transpose.
    return th.bmm(right.mT, left.mT).mT if right.shape[2] < NARROW <= left.shape[1] else th.bmm(left, right)


@th.compiler.allow_in_graph
class _Product(th.autograd.Function):
    @staticmethod
    def forward(left: Tensor, right: Tensor) -> Tensor:
        return _wide_bmm(left, right)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        left, right = ctx.saved_tensors
        # The compiler drops whichever of the two is not used.
        return _wide_bmm(gradient, right.mT), _wide_bmm(left.mT, gradient)


@th.compiler.allow_in_graph
class _Expand(th.autograd.Function):
    @staticmethod
    def forward(row: Tensor, batch_size: int) -> Tensor:
        return row.expand(-1, batch_size, -1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        """Nothing to keep."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # The compiler's own sum down the columns is ten times slower than this product.
        return th.bmm(gradient.new_ones(len(gradient), 1, gradient.shape[1]), gradient), None
