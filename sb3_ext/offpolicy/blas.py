"""Two operations whose gradients are spelt out for the compiler, in the forms that BLAS is fast at.

The values are those of plain broadcasting and ``th.bmm``, which eager code uses: there, a custom function's own
overhead would outweigh the gain.
"""

from typing import Any

import torch as th
from torch import Tensor

NARROW = 32
# Products with fewer inputs or outputs than this, or fewer rows than ``NARROW``, gain nothing from bfloat16.
WIDE = 128


def has_fast_bfloat16(device: th.device) -> bool:
    """Whether the CPU multiplies bfloat16 in hardware. Others emulate it, many times slower than float32."""
    # Older releases of PyTorch cannot tell.
    capabilities: dict[str, Any] = getattr(th.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and any(capabilities.get(name, False) for name in ("avx512_bf16", "amx_bf16"))


def per_row(row: Tensor, batch_size: int) -> Tensor:
    """A (members, 1, width) tensor that is about to be broadcast over a batch."""
    return _Expand.apply(row, batch_size) if th.compiler.is_compiling() else row


def bmm(left: Tensor, right: Tensor, bfloat16: bool = False) -> Tensor:
    """:param bfloat16: In compiled code, round the factors and the result of a wide product to it. The sums stay float32."""
    if not th.compiler.is_compiling():
        return th.bmm(left, right)
    if bfloat16 and left.shape[1] >= NARROW and min(right.shape[1:]) >= WIDE:
        return _Product.apply(left.bfloat16(), right.bfloat16()).float()
    return _Product.apply(left, right)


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
