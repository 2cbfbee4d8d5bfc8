"""The test for a changed plant, and what stands in for missing data. ``test_logs`` has a trained model go through changes."""

import numpy as np
import pytest
import torch as th

from sb3_ext import HMBSAC
from sb3_ext.hmbsac import defaults, drift
from sb3_ext.hmbsac.replay import Ledger, Sequences
from sb3_ext.offpolicy.transitions import Transitions
from tests.algorithms import CONTRACTS, tiny
from tests.hmbsac.test_model import fitted
from tests.plants import Heater, logs

pytestmark = pytest.mark.filterwarnings("ignore:The data may not support")

SPACES = Heater().observation_space, Heater().action_space
TINY = CONTRACTS["hmbsac"].tiny | dict(seed=0)


def test_an_error_surprises_less_where_the_model_knew_that_it_was_unsure():
    errors, usual = th.tensor([-0.3, 0.25]).expand(40, 2), th.tensor([0.1, 0.5])
    assert drift.surprise(errors, usual, th.zeros(40)).tolist() == pytest.approx([3, 0.5])
    assert drift.surprise(errors, usual, th.full((40,), 5.0).log()).tolist() == pytest.approx([3 / 25, 0.5 / 25])


@pytest.mark.parametrize(
    ("size", "n_steps", "surprises", "first_alarm"),
    [
        (4, 10_000, [1, 1.5], 1),
        (4, 300, [5, 5, 5], None),
        (14, 10_000, [5, 0, 0, 0, 0, 5, 5], None),
        (14, 10_000, [5, 5, 0.5, 6], 3),
    ],
)
def test_a_larger_task_or_less_data_takes_a_greater_or_more_lasting_surprise(size, n_steps, surprises, first_alarm):
    evidence, alarms = 0.0, []
    for surprise in surprises:
        evidence = drift.next_evidence(evidence, surprise, 25)
        alarms.append(evidence > defaults.evidence_for_drift(size, n_steps))
    assert alarms == [index == first_alarm for index in range(len(surprises))]


def test_the_trend_of_errors_is_followed_where_the_steps_show_it_and_a_jump_is_not():
    inputs = th.stack([th.randn(2000), th.ones(2000)], 1)
    errors = th.stack([0.2 + 0.5 * inputs[:, 0], 100.0 * (th.arange(2000) % 50 == 0)], 1)
    trend = drift.error_trend(inputs, errors, th.tensor([[0.0, 1], [1, 9]]))
    th.testing.assert_close(trend, th.tensor([[0.2, 0], [0.7, 0]]), atol=0.1, rtol=0)


class StartsCool(Heater):
    def reset(self, **options):
        super().reset(**options)
        self.temperature = 307.0
        return self._observe(), {}


def test_a_loaded_model_does_not_forget_its_terminations_or_its_rewards():
    data = logs(15)
    data["terminations"] = data["next_observations"][:, 0] > 314
    data["rewards"] = data["rewards"] - 1000 * data["terminations"]
    HMBSAC.from_spaces(*SPACES, **TINY | dict(model_gradient_steps=150)).learn_offline(data, 0).save("model")
    model = HMBSAC.load("model", StartsCool(), gradient_steps=1, train_freq=20)
    n_fits = int(model.world_model.n_fits)
    result = model.learn(60).simulate([319], [[320.0]] * 2)
    assert model.world_model.n_fits > n_fits
    assert result.alive[:, 0].mean() < 0.1 and np.median(result.rewards, axis=0).tolist() == pytest.approx([-1000, 0], abs=100)


@pytest.mark.parametrize(
    ("state", "reward", "has_changed"),
    [(-0.8, 1.5, True), (-0.8, 0.27, False), (0.0, 1.5, False), (0.95, 1.5, False)],
    ids=["usual", "slight", "gap", "best"],
)
def test_a_reward_that_is_found_or_slightly_misjudged_is_not_taken_for_a_change(state, reward, has_changed):
    def steps(obs, reward):
        return Transitions(obs, th.zeros_like(obs), reward, obs, th.zeros(len(obs)))

    obs = th.cat([th.linspace(-1, -0.5, 200), th.linspace(0.5, 1, 200)])[th.randperm(400), None]
    world = fitted("deterministic", steps(obs, 3.0 * (obs[:, 0] > 0.9)))[0]
    world.visited, world.good_reward, regimes, rows = obs, th.tensor(1.0), drift.Regimes(), th.arange(50)
    world.familiar.fill_(th.inf)
    world.usual_error.zero_()
    new = Sequences(steps(th.full((50, 1), state), th.full((50,), reward)), rows, rows, rows >= 0)
    change = regimes.watch(world, tiny("mbsac").policy, Ledger(), new, 10, judges_reward=True)
    assert change == (drift.Change(1, 50) if has_changed else None)
