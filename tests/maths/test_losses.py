import math

import pytest
import torch as th
from torch.testing import assert_close

from sb3_ext.offpolicy import losses
from sb3_ext.offpolicy.adam import adam_state, adam_step
from sb3_ext.offpolicy.scaler import Scaler
from sb3_ext.world import losses as model_losses

T = th.tensor


def test_the_critics_loss_on_a_worked_example():
    assert losses.critic_loss(T([[1.0, 5.0], [3.0, 2.0]]), T([1.0, 2.0]), T([0.5, 0.25])) == 0.5 * (9 / 4 + 4 / 2)


def test_squashed_gaussian_agrees_with_pytorch():
    mean, log_std, noise = th.randn(3, 100, 4, dtype=th.float64) / 2
    sample, log_prob = losses.squashed_gaussian(mean, log_std, noise)
    reference = th.distributions.TransformedDistribution(th.distributions.Normal(mean, log_std.exp()), th.distributions.TanhTransform())
    assert_close(log_prob, reference.log_prob(sample))


def test_a_saturated_action_keeps_the_slope_of_its_density():
    mean = T([[30.0]], requires_grad=True)
    assert th.autograd.grad(losses.squashed_gaussian(mean, T([[0.0]]), T([[0.0]]))[1].sum(), mean)[0] == 2


def test_ensemble_moments_are_those_of_the_mixture():
    moments = model_losses.ensemble_moments(T([[[1.0]], [[7.0]]]), T([[[2.0]], [[30.0]]]).sqrt())
    assert [part.item() for part in (*moments, moments.total_std)] == pytest.approx([4, 3, 4, 5])


def test_calibration_score_limits():
    assert model_losses.calibration_score(th.randn(20_000)) < 1e-3
    assert model_losses.calibration_score(th.full((10,), 100.0)) == pytest.approx(2.85)
    assert model_losses.calibration_score(th.zeros(10)) == pytest.approx(2.85)


@pytest.mark.parametrize("scale", [0.2, 1.0, 4.0])
def test_temperature_recovers_the_true_scale(scale):
    assert model_losses.fit_temperature(scale * th.randn(5000)) == pytest.approx(scale, rel=0.08)


def test_adam_step_is_pytorchs_adam():
    theirs = [th.randn(4, 3, requires_grad=True), th.randn((), requires_grad=True)]
    ours = [p.detach().clone().requires_grad_() for p in theirs]
    reference, holder = th.optim.Adam(theirs, 0.01), th.optim.Adam(ours, 0.01)
    for _ in range(20):
        for p in theirs:
            p.grad = th.randn_like(p)
        reference.step()
        adam_step(adam_state(holder), [p.grad for p in theirs], T(0.01))
    assert_close(ours, theirs)
    assert_close(holder.state_dict()["state"], reference.state_dict()["state"])


def test_a_constant_column_never_seems_to_vary_whatever_the_number_of_rows():
    for n_rows in range(1, 300):
        scaler = Scaler(3)
        scaler.fit(T([[0.0, 1, 350]]).expand(n_rows, 3))
        assert scaler.std.tolist() == [1, 1, 350]


def test_fixed_scales_ignore_the_data():
    scaler = Scaler(2, [1, 8])
    scaler.fit(th.randn(9, 2))
    assert scaler(T([[3.0, 4.0]])).tolist() == [[3, 0.5]]


def test_a_scaler_takes_the_statistics_of_its_last_fit():
    rows, scaler = th.randn(50, 3) * T([1, 100, 1e-3]) + T([5, -40, 0]), Scaler(3)
    scaler.fit(1e6 * rows)
    scaler.fit(rows)
    assert_close(scaler(rows), (rows - rows.mean(0)) / rows.std(0, correction=0), atol=1e-4, rtol=1e-4)


def test_the_models_loss_is_least_at_the_errors_own_deviation():
    log_std = T(math.log(2), requires_grad=True)
    loss = model_losses.weighted_nll(T([2.0, -2.0]), log_std).mean()
    assert loss.item() == pytest.approx(2 * (0.5 + math.log(2))) and th.autograd.grad(loss, log_std)[0].abs() < 1e-6


def test_the_loss_pulls_equally_on_outputs_of_any_precision():
    std = T([1e-3, 1.0])
    errors = (1.5 * std).requires_grad_()
    model_losses.weighted_nll(errors, std.log()).sum().backward()
    assert errors.grad.tolist() == pytest.approx([1.5, 1.5])
