import numpy as np
import pytest
import torch as th
from scipy.optimize import minimize

from sb3_ext.plants.accuracy import timing
from sb3_ext.plants.planner_maths import curvature, knots, quiet_weight, solve_qp
from sb3_ext.world.history import Window


@pytest.mark.parametrize("horizon", [1, 2, 24, 25, 100, 1000])
def test_knots_span_the_horizon_and_begin_a_step_apart(horizon):
    steps, lines = knots(horizon)
    assert steps[0] == 0 and steps[-1] == horizon - 1 and (np.diff(steps) > 0).all() and len(steps) <= 24
    assert steps[:2].tolist() == [0, 1][:horizon]
    assert lines @ steps == pytest.approx(np.arange(horizon))


@pytest.mark.parametrize(("give", "expected"), [(0, 1), (1, 2), (1e9, 3)])
def test_a_side_holds_as_firmly_as_it_is_told(give, expected):
    """½ (x − 3)², with x ≤ 1."""
    assert solve_qp(np.eye(1), np.array([-3.0]), np.eye(1), np.ones(1), np.array([give])) == pytest.approx([expected])


@pytest.mark.parametrize("seed", range(5))
def test_the_programme_agrees_with_a_general_solver(seed):
    rng = np.random.default_rng(seed)
    root, gradient, soft, room = rng.normal(size=(4, 4)), 5 * rng.normal(size=4), rng.normal(size=(3, 4)), rng.normal(size=3)
    hessian = root @ root.T + 0.1 * np.eye(4)

    def cost(x):
        return x @ hessian @ x / 2 + gradient @ x + np.square((soft @ x - room).clip(min=0)).sum() / (2 * 0.1)

    sides, gives = np.vstack([np.eye(4), -np.eye(4), soft]), np.r_[np.zeros(8), np.full(3, 0.1)]
    expected = minimize(cost, np.zeros(4), bounds=[(-1, 1)] * 4, tol=1e-14).x
    assert solve_qp(hessian, gradient, sides, np.r_[np.ones(8), room], gives) == pytest.approx(expected, abs=1e-4)


def test_a_programme_that_is_not_finite_fails_as_one():
    with pytest.raises(np.linalg.LinAlgError):
        solve_qp(np.eye(1), np.array([np.nan]), np.eye(1), np.ones(1), np.zeros(1))


def test_the_curvature_is_that_of_a_quadratic_cost_without_its_concave_part():
    generator = th.Generator().manual_seed(0)
    path = [th.randn(3, size, generator=generator) for size in (2, 1, 2)]
    slopes = [th.randn(5, 3, size, generator=generator) for size in (2, 1, 2)]
    miss = (slopes[2][..., 0] - slopes[0][..., 1]).numpy()

    def cost(state, action, next_state):
        return ((next_state[:, 0] - state[:, 1]) ** 2 + 7 * action[:, 0]).view(3, -1)

    assert curvature(cost, path, slopes, 2) == pytest.approx(2 * miss @ miss.T, abs=0.01)
    assert curvature(lambda *steps: -cost(*steps), path, slopes, 2) == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(("push", "expected"), [(0.01, 1e-4), (0.202, 1), (1.111, 10), (1e6, 100)])
def test_the_cost_of_moves_is_the_least_that_keeps_noise_from_moving_an_action(push, expected):
    """The move is push / (1 + weight), and the weights that are tried lie a factor of 1.54 apart."""
    weight = quiet_weight(np.eye(1), np.eye(1), np.array([[push]]), np.array([0.101]))
    assert expected <= weight < 1.54 * expected


def test_a_step_responses_dead_time_and_settling_time():
    response = -2 * (1 - 0.5 ** (th.arange(30) - 3).clamp(min=0))
    dead_times, settling = timing(th.stack([response, 0 * response], 1)[None])
    assert dead_times.tolist() == [[3, 0]] and settling.tolist() == [[7, 0]]


def test_what_lies_before_an_episode_is_filled_in_and_does_not_count_as_known():
    window, one = Window(1, 1, 1, 3), th.ones(1, 1)
    young = window.shift(window.start(one), 0.2 * one, 3 * one)
    assert window.fill_in(young, th.tensor([0.7]))[0].tolist() == pytest.approx([3, 2, 0.2, 0.7, 0.7, 1])
    old = window.rest(one, one)
    assert window.is_filled(th.cat([young, old, old])).tolist() == [False, True, True]
    assert window.is_filled(th.cat([young, young, old])).all()
