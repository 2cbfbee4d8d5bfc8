import pytest
import torch as th
from torch.testing import assert_close

from sb3_ext.offpolicy.blas import NARROW, WIDE, bmm, per_row
from sb3_ext.offpolicy.networks import MLPFunction, StackedMLP


@pytest.mark.parametrize(("n_in", "n_out"), [(3, 5), (3, NARROW + 1), (NARROW + 1, 3), (NARROW, NARROW + 1)])
def test_the_compilers_forms_have_the_values_and_gradients_of_the_plain_ones(n_in, n_out, monkeypatch):
    batch_size = NARROW + 2
    shapes = (2, batch_size, n_in), (2, n_in, n_out), (2, 1, n_out)
    inputs, matrix, bias = leaves = [th.randn(shape, dtype=th.float64, requires_grad=True) for shape in shapes]
    plain = (th.bmm(inputs, matrix) + bias).sin()
    monkeypatch.setattr(th.compiler, "is_compiling", lambda: True)
    ours = (bmm(inputs, matrix) + per_row(bias, batch_size)).sin()
    assert_close(ours, plain)
    assert_close(th.autograd.grad(ours.sum(), leaves), th.autograd.grad(plain.sum(), leaves))


@pytest.mark.parametrize(("width", "is_rounded"), [(WIDE, True), (WIDE - 1, False)])
def test_only_wide_products_between_hidden_layers_are_rounded_to_bfloat16(width, is_rounded, monkeypatch):
    def results(depth, bfloat16):
        th.manual_seed(0)
        network = StackedMLP(1, [WIDE, *[width] * depth, WIDE], MLPFunction(th.tanh, bfloat16=bfloat16))
        outputs = network(th.randn(WIDE, WIDE))
        return outputs, *th.autograd.grad(outputs.square().sum(), list(network.parameters()))

    monkeypatch.setattr(th.compiler, "is_compiling", lambda: True)
    assert all(map(th.equal, results(1, True), results(1, False)))
    for rounded, exact in zip(results(2, True), results(2, False), strict=True):
        assert rounded.dtype == th.float32 and th.equal(rounded, exact) != is_rounded
        assert (rounded - exact).norm() < 0.01 * exact.norm()
