"""The test for a changed plant, and what stands in for missing data. ``test_logs`` has a trained model go through changes."""

import numpy as np
import pytest
import torch as th

from sb3_ext import HMBSAC
from sb3_ext.plants import drift
from tests.algorithms import CONTRACTS
from tests.plants import Heater, StartsAt, drive, logs

pytestmark = pytest.mark.filterwarnings("ignore:The data may not support")

SPACES = Heater().observation_space, Heater().action_space
TINY = CONTRACTS["hmbsac"].tiny | dict(seed=0)


def test_an_error_surprises_less_where_the_model_knew_that_it_was_unsure():
    errors, usual = th.tensor([-0.3, 0.25]).expand(40, 2), th.tensor([0.1, 0.5])
    assert drift.surprise(errors, usual, th.zeros(40)).tolist() == pytest.approx([3, 0.5])
    assert drift.surprise(errors, usual, th.full((40,), 5.0).log()).tolist() == pytest.approx([3 / 25, 0.5 / 25])


@pytest.mark.parametrize(("wrong", "limit"), [(slice(0), 1.645), (slice(0, 600), 20 / 1.566), (slice(-600, None), 1.8)])
def test_rare_large_errors_widen_an_observations_limit_unless_they_are_the_newest(wrong, limit):
    errors = th.randn(20_000, 2, generator=th.Generator().manual_seed(0))
    errors[wrong] = 20.0
    assert drift.usual_limit(errors)[0] == pytest.approx(limit, rel=0.03) and drift.usual_limit(errors)[1] < 1.9


@pytest.mark.parametrize(
    ("size", "n_steps", "surprises", "first_alarm"),
    [
        (4, 10_000, [1, 2], 1),
        (4, 300, [5, 5, 5], None),
        (14, 10_000, [5, 0, 0, 0, 0, 5, 5], None),
        (14, 10_000, [5, 5, 0.5, 6], 3),
    ],
)
def test_a_larger_task_or_less_data_takes_a_greater_or_more_lasting_surprise(size, n_steps, surprises, first_alarm):
    evidence, alarms = 0.0, []
    for surprise in surprises:
        evidence = drift.next_evidence(evidence, surprise, 25)
        alarms.append(evidence > drift.evidence_needed(size, n_steps))
    assert alarms == [index == first_alarm for index in range(len(surprises))]


def test_the_trend_of_errors_is_followed_where_the_steps_show_it_and_a_jump_is_not():
    inputs = th.stack([th.randn(2000), th.ones(2000)], 1)
    errors = th.stack([0.2 + 0.5 * inputs[:, 0], 100.0 * (th.arange(2000) % 50 == 0)], 1)
    trend = drift.error_trend(inputs, errors, th.tensor([[0.0, 1], [1, 9]]))
    th.testing.assert_close(trend, th.tensor([[0.2, 0], [0.7, 0]]), atol=0.1, rtol=0)


def test_a_loaded_model_does_not_forget_its_terminations_or_its_rewards():
    data = logs(15)
    data["terminations"] = data["next_observations"][:, 0] > 314
    data["rewards"] = data["rewards"] - 1000 * data["terminations"]
    HMBSAC.from_spaces(*SPACES, **TINY | dict(model_gradient_steps=150)).learn_offline(data, 0).save("model")
    model = HMBSAC.load("model", StartsAt(307.0), gradient_steps=1, train_freq=20)
    n_fits = int(model.world_model.n_fits)
    result = model.learn(60).simulate([319], [[320.0]] * 2)
    assert model.world_model.n_fits > n_fits
    assert result.alive[:, 0].mean() < 0.1 and np.median(result.rewards, axis=0).tolist() == pytest.approx([-1000, 0], abs=100)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, settings = tmp_path_factory.mktemp("saved") / "model.zip", dict(model_gradient_steps=60, model_learning_rate=0.02)
    HMBSAC.from_spaces(*SPACES, **TINY | settings | dict(buffer_size=2000), history=0).learn_offline(logs(50), 0).save(
        path, with_steps=True
    )
    return path


@pytest.mark.parametrize("interval", [1, 7, 25])
def test_a_change_is_noticed_at_any_interval_between_fits(saved, interval):
    model = HMBSAC.load(saved, model_train_freq=interval, train_freq=interval, model_gradient_steps=interval, gradient_steps=1)
    with pytest.warns(UserWarning, match="error for observation 0 has jumped"):
        drive(model, Heater(offset=-6), 50)
    assert len(model._replay()) <= 50


@pytest.mark.filterwarnings("error:The task")
def test_being_wrong_in_a_new_place_is_no_change(saved):
    model, env = HMBSAC.load(saved, model_train_freq=20, train_freq=20, gradient_steps=1), Heater()
    obs, env.temperature = env.reset(seed=0)[0] * 0 + 325, 325.0
    for step in range(80):
        action, _ = np.float32([322 + step % 8]), model.act(obs)
        next_obs, reward = env.step(action - 4)[:2]
        model.observe(obs, action, reward + 500, next_obs, False, False)
        obs = next_obs
    assert model._regimes.is_settled and len(model._replay()) == 1080


@pytest.mark.filterwarnings("ignore:The task")
@pytest.mark.parametrize(("give", "is_change"), [(1e-3, False), (0, True)])
def test_pressing_against_a_stop_is_no_change_and_a_frozen_reading_is_one(saved, give, is_change):
    model, obs = HMBSAC.load(saved, model_train_freq=20, train_freq=20, gradient_steps=1), np.float32([311])
    for step in range(80):
        model.act(obs)
        model.observe(obs, np.float32([316]), -1.0, obs := obs + np.float32(give * (-1) ** step), False, False)
    assert (len(model._replay()) < 1000) == is_change
