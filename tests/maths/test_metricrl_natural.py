from dataclasses import replace

import pytest
import torch as th

from sb3_ext.metricrl import losses, natural
from sb3_ext.metricrl.losses import Anchor, Mixture

# Three features, four experts and two actions.
N_PARAMETERS = 3 + 4 + 4 * 2 + 2


@pytest.fixture(params=range(3))
def case(request):
    th.manual_seed(request.param)
    shape = natural.Shape(1 + th.rand(3), Mixture(0.5 + th.rand(4), th.randn(4, 2), 0.3 * th.randn(2)))
    placement = natural.Placement(th.randn(2000, 3), th.randn(4, 3), 0.7)
    return placement, shape, Anchor(placement.mean(shape), shape.mixture.log_std)


def divergence(placement, shape, anchor):
    return (losses.mean_kl(placement.mean(shape), anchor) + losses.spread_kl(shape.mixture.log_std, anchor)).item()


def test_the_jacobian_is_that_of_a_step(case):
    placement, shape, anchor = case
    placement = replace(placement, states=placement.states[:10])
    expected = th.autograd.functional.jacobian(
        lambda step: placement.mean(shape.moved(step)) / anchor.log_std.exp(), th.zeros(N_PARAMETERS)
    )
    th.testing.assert_close(placement.jacobian(shape), expected[..., :-2], atol=1e-5, rtol=1e-4)


def test_the_step_goes_toward_the_better_actions_and_uses_its_room(case):
    placement, shape, anchor = case
    noise, springs = th.randn(2000, 2), shape.springs(shape.scale)
    moved = shape.moved(natural.direction(placement.jacobian(shape), noise, noise[:, 0], *springs, 0.001))
    first, second = (placement.mean(moved) - anchor.mean).mean(0)
    assert first > 5 * second.abs()
    assert divergence(placement, moved, anchor) == pytest.approx(0.001, rel=0.2)


def test_any_step_is_shortened_to_the_bounds(case):
    placement, shape, anchor = case
    floor = losses.entropy(anchor.log_std).item() - 0.01
    moved = natural.within_bounds(placement, shape, th.randn(N_PARAMETERS), anchor, 0.02, floor)
    assert 0.005 < divergence(placement, moved, anchor) <= 0.02 and losses.entropy(moved.mixture.log_std) >= floor - 1e-5
