"""The real steps as sequences of states."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.plants import replay
from sb3_ext.plants.readings import bad_readings
from sb3_ext.plants.replay import held_out
from sb3_ext.world.history import Window
from tests.algorithms import tiny


def counting(n_rows, n_envs=1, length=5, **settings):
    """A model whose steps count up by 1. A reward is its row's number, and an action a thousandth of it."""
    model = tiny("mbsac", make_vec_env("SB3Ext/Point-v0", n_envs), **settings)
    for row in range(n_rows):
        obs, done = np.float32([[row, env] for env in range(n_envs)]), np.full(n_envs, row % length == length - 1)
        model.replay_buffer.add(obs, obs + np.float32([1, 0]), np.full((n_envs, 2), row / 1000), row, done, [{}] * n_envs)
        model._replay()
    return model


def test_a_window_shifts_and_starts_empty():
    window = Window(1, 1, 2, 3)
    state = window.start(th.tensor([[10.0]]))
    for action, obs in ((0.1, 11.0), (0.2, 13.0)):
        state = window.shift(state, th.tensor([[action]]), th.tensor([[obs]]))
    assert state[0].tolist() == pytest.approx([13, 2, 1, 0.2, 0.1, 0, 2 / 3])


@pytest.mark.parametrize("history", [(2, 3), (0, 1), (1, 0)])
@pytest.mark.parametrize(("n_envs", "buffer_size"), [(1, 100), (2, 40)])
def test_real_states_are_those_that_imagination_would_reach_and_never_cross_an_ending(history, n_envs, buffer_size):
    model = counting(27, n_envs, history=history, buffer_size=buffer_size)
    real, window = model._replay(), model.policy.window
    data, known = real.read()[0], {}
    for step, age in enumerate(data.ages):
        state = data.steps.obs[step]
        assert th.allclose(state, data.steps.next_obs[step - 1] if age else window.start(state[:2]))
        known[tuple(state[:2].tolist())] = state
    assert data.ages.max() == 4 and len(known) == min(27 * n_envs, buffer_size)
    assert (data.ages + data.ahead())[data.rows > 9].unique().tolist() == [2, 5]


def test_steps_of_another_plant_are_passed_over_and_those_of_another_price_only_for_their_rewards():
    model = counting(30, buffer_size=25)
    model._ledger.plants, model._ledger.stretches = [0, 1, 0], [[0, 0], [10, 1], [20, 2]]
    real = model._replay()
    data = real.read()[0]
    assert data.steps.reward.tolist() == [*range(5, 10), *range(20, 30)] and len(real) == 15
    assert data.steps.reward[data.is_priced].tolist() == list(range(20, 30))


def test_a_fit_reads_a_bounded_number_of_steps_with_the_newest_among_them(monkeypatch):
    monkeypatch.setattr(replay, "MAX_FIT_DATA", 40)
    monkeypatch.setattr(replay, "BLOCK", 5)
    rows = counting(300)._replay().read()[0].rows
    assert 20 < len(rows) <= 40 and rows[-20:].tolist() == list(range(280, 300)) and rows[0] < 250


def test_a_spike_breaks_its_sequence_and_a_lasting_move_does_not():
    model = counting(200, length=200)
    buffer = model.replay_buffer
    buffer.next_observations[49, 0, 1] = buffer.observations[50, 0, 1] = 1e6
    data, reports = model._replay().read()
    assert reports == [(1, 1e6)] and data.ages[48:51].tolist() == [48, 0, 1] and len(data.rows) == 198
    buffer.next_observations[49:, 0, 1] = buffer.observations[50:, 0, 1] = 1e6
    assert len(model._replay().read()[0].rows) == 200


@pytest.mark.parametrize(
    ("values", "actions", "is_real"),
    [
        ([7], [0.1], False),
        ([7], [1], True),
        ([7, 7, 7, 7], [0.1, -0.5, 0.3, 0], False),
        ([7, 7, 7, 7], [0.85, 0.88, 0.89, 0.87], True),
        ([7, 8, 7.5], [0.1, -0.5, 0.3], True),
        ([99, 98, 97], [1, 1, 1], False),
    ],
    ids=["once", "explained", "a code", "saturated", "recurs", "outside the space"],
)
def test_a_spike_within_the_space_is_real_if_it_recurs_or_the_actions_explain_it(values, actions, is_real):
    readings, action, rows = 0.01 * th.randn(401, 1), th.linspace(-0.9, 0.9, 400)[:, None], 50 * th.arange(1, len(values) + 1)
    readings[rows + 1, 0], action[rows, 0] = th.tensor(values).float(), th.tensor(actions).float()
    steps = Transitions(readings[:-1], action, None, readings[1:], None)
    assert [int(flags.sum()) for flags in bad_readings(steps, -th.ones(1), th.full((1,), 10))] == [
        0 if is_real else len(values)
    ] * 2


def test_a_step_whose_outcome_is_unknown_teaches_no_dynamics_and_is_kept_only_as_an_ending():
    model = counting(10)
    buffer = model.replay_buffer
    buffer.next_observations[[4, 9]], buffer.timeouts[4] = buffer.observations[[4, 9]], 1
    data = model._replay().read()[0]
    assert data.rows.tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 9] and data.has_outcome.tolist() == [True] * 8 + [False]


@pytest.mark.parametrize("ratio", [0.1, 0.3])
def test_whole_stretches_are_held_out_which_grow_with_the_data(ratio):
    is_held = held_out(th.arange(20_000), ratio)
    lengths = is_held.unique_consecutive(return_counts=True)[1][1:-1:2]
    assert lengths[0] <= 5 and lengths[-1] == pytest.approx(32, abs=1)
    assert [is_held[:n].float().mean().item() for n in (1000, 20_000)] == pytest.approx([ratio] * 2, abs=0.03)
