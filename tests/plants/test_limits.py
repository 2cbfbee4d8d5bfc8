"""Limits, the cost of nearing them, the shield and its backup controller."""

from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box, Dict
from stable_baselines3.common.noise import NormalActionNoise

from sb3_ext import MBSAC
from sb3_ext.checkpoint import ResumableCallback, resume
from sb3_ext.offpolicy.observations import ObservationLayout
from sb3_ext.plants import shield, views
from sb3_ext.plants.limits import LimitKeeper, hinge, parse_bounds
from sb3_ext.viewing import ViewOptions
from sb3_ext.world.actions import make_actions
from tests.algorithms import tiny
from tests.plants import PI, AsController, Heater, StartsAt, drive, logs, record
from tests.support import SignalAt, differences, logged

pytestmark = pytest.mark.filterwarnings("ignore:The data may not support")

LIMIT = 308.0
SMALL = dict(
    seed=0, batch_size=32, gamma=0.8, policy_kwargs=dict(net_arch=[16]), model_kwargs=dict(net_arch=[16], n_members=2)
)


# It starts below the limit, and its best temperature lies above it.
Cool = partial(StartsAt, 304.0)


def careful(obs, rng=None):
    return np.float32([305 + (0 if rng is None else rng.normal(0, 4))])


@pytest.fixture(scope="module")
def trained():
    settings = dict(model_learning_rate=0.02, model_gradient_steps=100, learning_rate=0.01, gradient_horizon=2, pessimism=0)
    model = MBSAC("MlpPolicy", Cool(), observation_limits={0: (None, LIMIT)}, history=0, **settings, **SMALL)
    return model.learn_offline(record(Cool(), careful, 600), 200)


def test_bounds_name_their_columns_by_index_or_key_also_as_text():
    layout = ObservationLayout(Dict({"flow": Box(0, 1, (2,)), "heat": Box(0, 1, (1,))}))
    bounds = parse_bounds({"heat": (None, 5), "1": [-2, 3.5]}, layout)
    assert [bound[:2] for bound in bounds] == [("heat <= 5", 2), ("flow[1] >= -2", 1), ("flow[1] <= 3.5", 1)]


def test_the_cost_is_smooth_and_grows_ever_more_slowly():
    assert hinge(th.tensor([-5.0, 0, 1000])).tolist() == pytest.approx([0, np.arcsinh(np.log(2) / 2), np.log(2000)], abs=1e-4)


def test_each_weight_rises_while_its_limit_is_neared_and_falls_while_it_is_not():
    keeper = LimitKeeper()
    keeper.deviations, keeper.weights = [1.0, 0.1], [1.0, 1.0]
    keeper.adapt(th.full((50, 2), -1.0), 10)
    assert keeper.weights[0] > 1 > keeper.weights[1]


def test_the_policy_comes_near_the_limit_and_keeps_it_by_itself(trained):
    controller = AsController(trained.policy)
    temperatures = record(Cool(), lambda obs, rng: controller(obs), 200)["next_observations"]
    assert np.median(temperatures) > LIMIT - 1.5 and temperatures.max() < LIMIT


def test_forecasts_give_the_chance_of_breaking_each_limit(trained):
    name = "observation 0 <= 308"
    assert [trained.simulate([306], [[heat]] * 9).violation_chances for heat in (306, 310)] == [{name: 0}, {name: 1}]
    assert [trained.estimate_return(c, [306], 9, 8).violation_chances[name] for c in (careful, PI())] == [0, 1]
    [axes] = [a for a in views.figures(trained, ViewOptions(Path(), n_episodes=1))["trajectories"].axes if a.lines]
    assert [line.get_ydata()[0] for line in axes.lines if line.get_label() == "limit"] == [LIMIT]


@pytest.mark.parametrize(
    ("settings", "is_kept"), [(dict(backup_policy=careful), True), ({}, True), (dict(shield=False), False)]
)
def test_the_shield_keeps_the_limit_under_a_policy_that_would_break_it(trained, settings, is_kept):
    trained.save("model", with_steps=True)
    model = MBSAC.load("model", gradient_steps=0, tensorboard_log="tb", **settings)
    model.actor.weights[-1].data[..., 0] += 0.5
    drive(model, Cool(), 20)
    temperatures, tags = model.replay_buffer.next_observations[600:620], logged("tb/MBSAC_1")
    assert (temperatures.max() < LIMIT) == is_kept and temperatures.max() > LIMIT - 1.5
    assert tags["limits/violations"][-1][1] == (temperatures > LIMIT).sum()
    assert tags["limits/worst_margin"][-1][1] == pytest.approx(temperatures.max() - LIMIT, abs=1e-3)
    assert not is_kept or tags["limits/overruled"][-1][1] > 0.5


@pytest.mark.parametrize(("most", "chosen"), [(0.9, (0.25, True)), (0.1, (0, True)), (-5, (-0.5, False))])
def test_the_nearest_safe_action_is_taken_or_else_the_safest(most, chosen):
    candidates = th.tensor([[-0.5], [0.25], [0.0]])
    assert shield.choose(lambda first: (first[:, 0] - most).clamp(min=0), th.tensor([0.5]), candidates) == chosen


def test_the_search_moves_every_action_that_is_unsafe_and_no_other():
    actions, reach, most = make_actions(Box(-1, 1, (3,)), None, "cpu"), th.tensor([[-1.0], [1.0]]), th.tensor([0.2, 1, 0.6])
    found, is_safe = shield.search(lambda first: (first - most).clamp(min=0).sum(1), actions, reach, th.ones(3))
    assert is_safe and (found <= most).all() and found.tolist() == pytest.approx(most.tolist(), abs=0.21) and found[1] == 1


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_backup_that_would_break_the_limit_is_overruled_once_the_warm_up_is_over(trained, is_trained):
    trained.save("model", with_steps=True)
    model = MBSAC.load("model", gradient_steps=0, backup_policy=lambda obs: np.float32([320]))
    guard = shield.guard
    with patch.object(
        shield, "guard", lambda task, watch, *others: guard(task, watch._replace(is_trained=is_trained), *others)
    ):
        drive(model, Cool(), 10)
    assert (model.replay_buffer.next_observations[600:610].max() < LIMIT) == is_trained


@pytest.mark.parametrize("heat", [305, 320])
def test_where_no_action_is_safe_the_backup_acts_unless_it_would_break_the_limit(trained, heat):
    trained.save("model", with_steps=True)
    model = MBSAC.load("model", gradient_steps=0, backup_policy=lambda obs: np.float32([heat]))
    model._keeper.deviations = [100.0]
    drive(model, Cool(), 10)
    temperatures = model.replay_buffer.next_observations[600:610]
    assert temperatures.max() < LIMIT
    assert heat > LIMIT or temperatures[-1] == pytest.approx(heat, abs=0.3)


class Tracking(PI):
    def track(self, obs, action):
        self.total = float(action[0] - 310 - self.proportional * (310 - obs[0])) / self.integral


@pytest.mark.parametrize(
    ("controller", "applied", "first"), [(Tracking(), 300, 300.25), (PI(), 300, 312.75), (PI(), 320, 320)]
)
def test_the_backup_follows_the_plant_without_winding_up(controller, applied, first):
    backup, obs = shield.Backup(controller, 1, (1,)), np.float32([[305]])
    for _ in range(200):
        backup.propose(obs)
        backup.commit(np.float32([[applied]]), [False], [False])
    assert backup.propose(obs).item() == pytest.approx(first, abs=0.26) and controller.total is None


@pytest.mark.parametrize("through", [th.as_tensor, lambda x: x.numpy()], ids=["torch", "numpy"])
def test_a_constraint_fn_has_a_gradient_however_it_is_written(through):
    def margins(obs, action, next_obs):
        return th.stack([th.as_tensor(3 * through(next_obs)[:, 0] - 9), th.as_tensor(through(action)[:, 0] ** 2)], 1)

    limits, leaves = (
        tiny("mbsac", constraint_fn=margins)._task().limits,
        [th.ones(1, n, requires_grad=True) for n in (3, 1, 3)],
    )
    found = limits.margins(leaves[0], 0.5 * leaves[1], leaves[2])
    assert found.tolist() == [[-6, 1]] and limits.names(2) == ["constraint 0", "constraint 1"]
    assert th.cat(th.autograd.grad(found.sum(), leaves, materialize_grads=True), 1)[0].tolist() == pytest.approx(
        [0, 0, 0, 2, 3, 0, 0], abs=0.01
    )


def test_a_limit_that_most_of_the_data_breaks_is_an_error():
    with pytest.raises(ValueError, match="100% of the 40 real steps break the limit 'observation 0 <= 35'"):
        tiny("mbsac", Heater(), observation_limits={0: (None, 35)}).learn_offline(logs(2), 0)


def test_the_warm_up_is_guarded_and_a_shielded_run_resumes_exactly():
    def model():
        return tiny("hmbsac", Cool(), learning_starts=54, observation_limits={0: (None, 311)}, warmup_policy="tests.plants.PI")

    unbroken = model().learn(62)
    assert unbroken._gate.n_guarded == 62
    with pytest.raises(SystemExit):
        model().learn(62, [SignalAt(57), ResumableCallback(0, "run")])
    resumed = resume("run", Cool())
    assert differences(unbroken, resumed) == []
    assert resumed._gate.backup.bank.controllers[0].total == unbroken._gate.backup.bank.controllers[0].total


def test_a_new_limit_is_guarded_from_the_first_step_of_a_model_without_its_steps(trained):
    trained.save("model", with_steps=False)
    model = MBSAC.load("model", observation_limits={0: (None, 306)})
    drive(model, Cool(), 8)
    assert 305 < model.replay_buffer.next_observations.max() < 306


def test_a_limit_on_change_that_is_given_at_load_keeps_the_model_and_so_the_shield(trained):
    trained.save("model", with_steps=False)
    model = MBSAC.load("model", max_action_change=40, action_noise=NormalActionNoise(np.full(1, 2.0), np.zeros(1)))
    drive(model, Cool(), 8)
    assert LIMIT - 1.5 < model.replay_buffer.next_observations.max() < LIMIT and model.policy.window.n_actions == 1
