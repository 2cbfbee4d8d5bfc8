from dataclasses import replace

import pytest
import torch as th

from sb3_ext.metricrl import fitting, losses, natural
from sb3_ext.metricrl.losses import Anchor, Mixture

# Three features, four experts, of which two move, and two actions.
N_MOVES, N_OTHERS = 2 * 3, 3 + 4 + 4 * 2


@pytest.fixture(params=range(3))
def around(request):
    th.manual_seed(request.param)
    states = th.randn(2000, 3)
    shape = natural.Shape(states[:4], 1 + th.rand(3), Mixture(1 + th.rand(4), th.randn(4, 2), 0.3 * th.randn(2)))
    return natural.Neighbourhood(shape, states, th.tensor([3, 1]), 0.7)


def anchor_of(around):
    return Anchor(around.mean(around.shape), around.shape.mixture.log_std)


def divergence(around, shape):
    anchor = anchor_of(around)
    return (losses.mean_kl(around.mean(shape), anchor) + losses.spread_kl(shape.mixture.log_std, anchor)).item()


def are_states(centres, states):
    return (centres[:, None] == states).all(2).any(1).all()


def ascent(around, room):
    """For a reward that grows with the first action."""
    noise = th.randn(len(around.states), 2)
    return natural.direction(around.jacobian(), noise, noise[:, 0], *around.springs(around.shape.scale), room)


def test_the_jacobian_is_that_of_a_step(around):
    around = replace(around, states=around.states[:10])

    def mean_after(step):
        shape = replace(around, movers=around.movers[:0]).moved(step[N_MOVES:], th.eye(N_OTHERS))
        centres = shape.centres.index_add(0, around.movers, step[:N_MOVES].view(2, 3) * around.shape.scale)
        return around.mean(shape._replace(centres=centres)) / around.shape.mixture.log_std.exp()

    expected = th.autograd.functional.jacobian(mean_after, th.zeros(N_MOVES + N_OTHERS + 2))
    th.testing.assert_close(around.jacobian(), expected[..., :-2], atol=1e-5, rtol=1e-4)


def test_the_step_goes_toward_the_better_actions_and_uses_its_room(around):
    around = replace(around, movers=around.movers[:0])
    moved = around.moved(*ascent(around, 0.001))
    first, second = (around.mean(moved) - anchor_of(around).mean).mean(0)
    assert first > 5 * second.abs()
    assert divergence(around, moved) == pytest.approx(0.001, rel=0.2)


def test_a_centre_takes_the_nearest_state_and_the_rest_makes_up_for_it():
    """It should move by 0.8 and gets 1. What is tied to it with a correlation of 0.5 moves by half of the difference."""
    shape = natural.Shape(th.zeros(1, 1), th.ones(1), Mixture(th.ones(1), th.zeros(1, 1), th.zeros(1)))
    covariance = th.eye(4).double()
    covariance[0, 3] = covariance[3, 0] = 0.5
    around = natural.Neighbourhood(shape, th.tensor([[-0.8], [1.0], [3.0]]), th.tensor([0]), 1.0)
    centres, scale, mixture = around.moved(th.tensor([0.8, 0, 0, 2, -1]), covariance)
    assert [part.item() for part in (centres, scale, *mixture)] == pytest.approx([1, 1, 1, 2.1, -1])
    assert around.moved(th.tensor([0.4, 0, 0, 0, 0]), covariance).centres.item() == 0


def test_any_step_is_shortened_to_the_bounds(around):
    anchor, (step, covariance) = anchor_of(around), ascent(around, 1.0)
    floor = losses.entropy(anchor.log_std).item() - 0.01
    moved = natural.within_bounds(around, step + th.randn(len(step)), covariance, anchor, 0.02, floor)
    assert 0.005 < divergence(around, moved) <= 0.02 and losses.entropy(moved.mixture.log_std) >= floor - 1e-5
    assert are_states(moved.centres, around.states)


def test_an_expert_without_weight_regains_some(around):
    around.shape.mixture.weights[0] = 0
    for _ in range(15):
        around = replace(around, shape=natural.within_bounds(around, *ascent(around, 0.05), anchor_of(around), 0.05, -9))
    assert around.shape.mixture.weights[0] > 0.01


def test_with_many_features_the_centres_take_turns():
    assert sorted(natural.draw_movers(th.zeros(20, 11)).tolist()) == list(range(20))
    assert [len(natural.draw_movers(th.zeros(20, size))) for size in (100, 5000)] == [4, 1]


def test_to_overshoot_a_bound_is_no_miss():
    mean, targets = th.tensor([3.0, 0.5, -3, 3, -2]), th.tensor([1.0, 1, 1, 0.5, -1])
    assert fitting.misses(mean, targets).tolist() == [0, 0.5, 2, -2.5, 0]


def test_a_fit_finds_a_steep_controller_across_states_that_nearly_lie_on_a_line(around):
    bound, states = th.tensor([2.0, 50.0]), th.randn(500, 1) + 0.05 * th.randn(500, 3)
    actions = (states @ th.tensor([[10.0, 0], [-10, 0], [0, 0.5]])).clamp(-1, 1) * bound
    start = natural.Shape(states[:6], th.ones(3), Mixture(th.ones(6), th.zeros(6, 2), th.tensor([0.1, 0.2])))
    shape = fitting.fit(start, states, actions, bound, th.full((3,), 2.0), around.temperature)
    mean = replace(around, states=states).mean(shape).clamp(-bound, bound)
    assert ((mean - actions).std(0) < 0.1 * actions.std(0)).all()
    assert are_states(shape.centres, states) and th.equal(shape.mixture.log_std, start.mixture.log_std)
