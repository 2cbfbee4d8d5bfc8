import math

import pytest
import torch as th
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from torch.testing import assert_close

from sb3_ext.hmbsac.model import losses as model_losses
from sb3_ext.offpolicy import losses
from sb3_ext.offpolicy.adam import adam_state, adam_step
from sb3_ext.offpolicy.scaler import Scaler

T = th.tensor


def test_soft_target_takes_the_lower_critic_and_stops_at_a_termination():
    next_q = T([[10.0, 99.0, 99.0], [77.0, 20.0, 99.0]])
    target = losses.soft_target(T([1.0, 2.0, 3.0]), T([0.5, 0.9, 0.0]), next_q, T([-4.0, 2.0, 55.0]), T(0.5))
    assert_close(target, T([1 + 0.5 * 12, 2 + 0.9 * 19, 3]))


def test_sac_losses_on_worked_examples():
    q = T([[1.0, 5.0], [3.0, 2.0]])
    assert losses.critic_loss(q, T([1.0, 2.0])) == 0.5 * (9 / 2 + 4 / 2)
    assert losses.actor_loss(q, T([2.0, -4.0]), T(0.5)) == ((1 - 1) + (-2 - 2)) / 2
    assert losses.ent_coef_loss(T(2.0), T([3.0, 5.0]), -1.0) == -6


def test_squashed_gaussian_agrees_with_sb3():
    mean, log_std, noise = th.randn(3, 100, 4) / 2
    sample, log_prob = losses.squashed_gaussian(mean, log_std, noise)
    reference = SquashedDiagGaussianDistribution(4).proba_distribution(mean, log_std)
    assert_close(log_prob.sum(1), reference.log_prob(sample, mean + log_std.exp() * noise))


def test_log_variance_is_bounded_and_keeps_its_order():
    bounded = model_losses.bound_log_variance(T([-1e4, -14.0, -5.0, 3.0, 1e4]))
    assert_close(
        bounded[[0, 2, 4]], T([model_losses.LOG_VARIANCE_MIN, -5.0, model_losses.LOG_VARIANCE_MAX]), atol=0.01, rtol=0
    )
    assert (bounded.diff() > 0).all()


def test_ensemble_moments_are_those_of_the_mixture():
    moments = model_losses.ensemble_moments(T([[[1.0]], [[7.0]]]), T([[[2.0]], [[30.0]]]))
    assert [part.item() for part in (*moments, moments.total_std)] == [4, 3, 4, 5]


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


def test_the_regression_loss_is_gaussian_and_passes_over_unknown_targets():
    assert model_losses.regression_loss(T([[0.0], [2.0]]), None, T([False])) == 1
    assert_close(model_losses.regression_loss(T([[2.0]]), T([[math.log(4)]]), T([False])), T(0.5 * (1 + math.log(4))))
    errors = T([[2.0, math.nan]], requires_grad=True)
    model_losses.regression_loss(errors, None, T([False, False])).backward()
    assert errors.grad.tolist() == [[1, 0]]


def test_the_robust_loss_is_gaussian_near_the_mean_and_linear_far_from_it():
    near, far, farther = (model_losses.regression_loss(T([[error]]), None, T([True])).item() for error in (0.1, 1e3, 1001.0))
    assert near == pytest.approx(0.5 * 0.1**2, rel=1e-3)
    assert farther - far == pytest.approx(model_losses.OUTLIER, rel=1e-3)


def test_the_loss_pulls_equally_on_outputs_of_any_precision():
    std = T([[1e-3, 1.0]])
    errors = (1.5 * std).requires_grad_()
    model_losses.regression_loss(errors, 2 * std.log(), T([True, True])).backward()
    assert errors.grad[0, 0].item() == pytest.approx(errors.grad[0, 1].item(), rel=1e-4) != 0
