"""How long the model is fitted, and how far it leans on its linear part."""

from unittest.mock import patch

import numpy as np
import pytest
import torch as th

from sb3_ext import MPC
from sb3_ext.plants import accuracy
from sb3_ext.plants.review import steps_of_fit
from sb3_ext.world.ensemble import Ensemble
from sb3_ext.world.fitting import Fit, long_rounds
from tests.mpc.test_mpc import SMALL, Valve, tracking
from tests.plants import Delayed, record


def from_logs(env, n_steps):
    model = MPC("MlpPolicy", env, 0.01, reward_fn=tracking, exogenous=[1], history=0, **SMALL)
    return model.learn_offline(record(env, lambda obs, rng: rng.uniform(-1, 1, 1), n_steps))


@pytest.mark.parametrize(("n_new", "n_steps", "expected"), [(25, 100, 200), (100, 1000, 200), (50, 10_000, 10), (0, 0, 0)])
def test_a_fit_is_as_long_as_its_new_steps_are_worth(n_new, n_steps, expected):
    assert steps_of_fit(n_new, n_steps) == expected


@pytest.mark.parametrize(
    ("n_steps", "learns_outcomes", "expected"),
    [(10, False, [1] * 4), (1000, True, [5] * 4), (4000, False, [5] * 4), (4000, True, [20]), (10**6, False, [5] * 10)],
)
def test_the_rounds_of_a_long_fit(n_steps, learns_outcomes, expected):
    assert long_rounds(n_steps, learns_outcomes) == expected


def test_a_long_fit_goes_on_only_while_the_network_improves():
    counts = []
    for env in (Delayed(delay=0), Valve()):
        with patch.object(Fit, "run", autospec=True, side_effect=Fit.run) as run:
            from_logs(env, 600)
        counts.append(run.call_count)
    assert counts[0] == 2 < counts[1]


@pytest.mark.parametrize(("share", "lean", "expected"), [(0, 0.25, 8), (1, 1, 11), (1, 0.25, 5), (0.5, 0.25, 6.5)])
def test_the_answer_blends_the_linear_fit_with_the_network_and_what_it_leans_on(share, lean, expected):
    ensemble = Ensemble(1, 1, "deterministic", 1, 1, [])
    th._foreach_copy_([*ensemble.members.detached(), ensemble.linear], [th.tensor(each) for each in (0.0, 3.0, 4.0)])
    ensemble.share.fill_(share), ensemble.lean.fill_(lean)
    assert ensemble.predictor()(th.tensor([[2.0]])).mean.item() == expected


@pytest.mark.parametrize(("env", "is_linear"), [(Delayed(delay=0), True), (Valve(), False)])
def test_only_far_from_linear_does_the_lean_fade_and_no_faster_than_the_data_grows(env, is_linear):
    model = from_logs(env, 600)
    dynamics, due = model.world_model.dynamics, model.world_model.dynamics.due_lean.item()
    assert dynamics.lean == 1 and (due == 1 if is_linear else due < 0.5)
    model.learn_offline(record(env, lambda obs, rng: np.sin(9 * rng.uniform(-1, 1, 1)), 40))
    assert dynamics.lean.item() == pytest.approx(1 - (1 - due) * 2 * 40 / 640, abs=0.01)


@pytest.mark.parametrize(("first", "later", "expected"), [(1.1, 0.1, 0), (0.7, 5, 0.5), (0.9, 5, 0), (0.9, 0.5, 0.5)])
def test_later_steps_decide_the_share_only_where_single_ones_leave_it_open(monkeypatch, first, later, expected):
    model = from_logs(Delayed(delay=0), 300)

    def errors_ahead(predict, window, steps, rows, is_known):
        squares = th.ones(*rows.shape, 2)
        if model.world_model.dynamics.share > 0:
            squares[0], squares[1:] = first, later
        return squares

    monkeypatch.setattr(accuracy, "errors_ahead", errors_ahead)
    data = model._replay().read()[0]
    assert accuracy.weigh_network(model._task(), data, data.is_held_out(0.1), True)["network_share"] == expected
