import math

import pytest
import torch as th
from torch.distributions import Normal, kl_divergence

from sb3_ext.metricrl import losses
from sb3_ext.metricrl.centres import CentreSearch, draw_by_rank
from sb3_ext.metricrl.losses import Anchor, Mixture

MAX_KL = 0.015


def problem(seed):
    """States, centres, a mixture and the policy that it gives."""
    th.manual_seed(seed)
    states, centres = th.randn(60, 2), th.randn(4, 2)
    old = Mixture(3 * th.rand(4) * (th.rand(4) < 0.8), th.randn(4, 2), 0.3 * th.randn(2))
    return states, centres, old, Anchor(mean_of(states, centres, old), old.log_std)


def mean_of(states, centres, mixture):
    return losses.mixture_mean(losses.closeness(states, centres, 1.0), mixture.weights, mixture.actions)


def true_kl(states, centres, mixture, anchor):
    new = Normal(mean_of(states, centres, mixture), mixture.log_std.exp())
    return kl_divergence(new, Normal(anchor.mean, anchor.log_std.exp())).sum(1).mean().item()


def test_mean():
    phi = losses.closeness(th.tensor([[0.0, 0]]), th.tensor([[0.0, 0], [3, 4], [99, 0]]), math.log(2) / 25)
    assert phi.tolist() == [pytest.approx([1, 0.5, 0])]
    mean = losses.mixture_mean(phi, th.tensor([1.0, 4, 9]), th.tensor([[8.0], [-2], [99]]))
    assert mean.item() == pytest.approx((1 * 8 + 2 * -2) / (1 + 1 + 2))


def test_a_weight_of_zero_has_a_gradient():
    weights = th.tensor([0.0, -2, 3], requires_grad=True)
    losses.magnitude(weights).sum().backward()
    assert weights.grad.tolist() == [1, -1, 1]


def test_gaussian_terms_equal_torchs():
    states, centres, old, anchor = problem(0)
    new = Mixture(old.weights, old.actions + 1, old.log_std + th.tensor([0.3, -0.5]))
    mean, actions = mean_of(states, centres, new), th.randn(60, 2)
    kl = losses.mean_kl(mean, anchor) + losses.spread_kl(new.log_std, anchor)
    assert kl.item() == pytest.approx(true_kl(states, centres, new, anchor), rel=1e-5)
    th.testing.assert_close(
        losses.log_density(actions, mean, new.log_std), Normal(mean, new.log_std.exp()).log_prob(actions).sum(1)
    )
    th.testing.assert_close(losses.entropy(new.log_std), Normal(0, new.log_std.exp()).entropy().sum())


def test_mean_step_uses_all_the_room():
    # From 1 towards 5, m = x² / 2 grows by 1.5 at x = 2.
    anchor = Anchor(th.zeros(1, 1), th.zeros(1))
    assert losses.mean_step(th.tensor([[5.0]]), th.ones(1, 1), anchor, th.tensor(1.5)).item() == pytest.approx(0.25)


@pytest.mark.parametrize("size", [0.001, 0.1, 1, 10])
def test_the_projection_keeps_both_bounds_and_passes_gradients(size):
    for seed in range(50):
        states, centres, old, anchor = problem(seed)
        new = Mixture(
            *(
                (part + min(size, limit) * th.randn_like(part)).requires_grad_()
                for part, limit in zip(old, (99, 99, 1), strict=True)
            )
        )
        floor = losses.entropy(old.log_std).item() - 0.0075
        result = losses.project(losses.closeness(states, centres, 1.0), new, old, anchor, MAX_KL, floor)
        assert true_kl(states, centres, result, anchor) <= MAX_KL + 1e-5
        assert losses.entropy(result.log_std) >= floor - 1e-5
        assert (result.weights >= 0).all()
        assert th.equal(result.actions, new.actions) or size > 0.001
        gradients = th.autograd.grad(mean_of(states, centres, result).sum() + result.log_std.sum(), new)
        assert all(gradient.isfinite().all() for gradient in gradients) and gradients[0].any()


def test_entropy_has_two_phases():
    assert [losses.entropy_floor(4, n, 0.25, current=1.6) for n in (0, 1, 2, 3)] == [None, 1.6, 1.5, 1.25]


def test_distinctness():
    phi = th.rand(7, 9, 5)
    top = phi.topk(3).values
    th.testing.assert_close(losses.distinctness(phi), (top[..., 0] - top.mean(-1)).mean(-1))


def test_draws_favour_the_first_ranks_and_never_repeat():
    drawn = draw_by_rank(th.tensor([2, 0, 1]), 20_000, 2)
    assert (drawn[:, 0].bincount() / 20_000).tolist() == pytest.approx([3 / 11, 2 / 11, 6 / 11], abs=0.01)
    assert (drawn[:, 0] != drawn[:, 1]).all()


def test_a_swap_improves_distinctness_within_the_bound():
    n_moved = 0
    for seed in range(20):
        states, centres, mixture, anchor = problem(seed)
        experts, rows, size = CentreSearch(states, anchor, 1.0, MAX_KL).swap(centres, mixture, 4, 300)
        moved = centres.index_copy(0, experts, states[rows])
        before, after = (losses.distinctness(losses.closeness(states, places, 1.0)) for places in (centres, moved))
        assert true_kl(states, moved, mixture, anchor) < MAX_KL
        assert (after > before, size) == (len(experts) > 0, min(1.8 * len(experts), 4) or 1)
        n_moved += len(experts)
    assert n_moved > 15


def test_deleting_and_refilling_keep_to_their_shares_of_the_bound():
    n_deleted = 0
    for seed in range(20):
        states, centres, mixture, anchor = problem(seed)
        search = CentreSearch(states, anchor, 1.0, MAX_KL)
        experts = search.deletable(centres, mixture)
        assert (
            true_kl(states, centres, mixture._replace(weights=mixture.weights.index_fill(0, experts, 0)), anchor)
            < 0.5 * MAX_KL
        )
        if len(experts):
            centres[experts], mixture.actions[experts] = states[: len(experts)], 3
            mixture.weights[experts] = search.refill_weight(centres, mixture, experts)
            assert true_kl(states, centres, mixture, anchor) == pytest.approx(0.66 * MAX_KL, rel=0.01)
        n_deleted += len(experts)
    assert 10 < n_deleted < 60
