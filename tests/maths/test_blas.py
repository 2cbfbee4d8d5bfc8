import pytest
import torch as th
from torch.testing import assert_close

from sb3_ext.offpolicy.blas import NARROW, bmm, per_row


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
