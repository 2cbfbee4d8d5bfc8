"""MPC from logs, on small plants."""

import copy
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary

from sb3_ext import MPC
from sb3_ext.export import export_onnx
from sb3_ext.mpc import views
from sb3_ext.plants import planner
from sb3_ext.viewing import ViewOptions
from tests.plants import Delayed, record
from tests.support import sb3_ext

pytestmark = pytest.mark.filterwarnings("ignore:The data may not support")

SMALL = dict(seed=0, model_kwargs=dict(net_arch=[32], n_members=2), model_gradient_steps=40)


def tracking(obs, action, next_obs):
    return -((next_obs[:, 0] - obs[:, 1]) ** 2)


def noisy_p(obs, rng):
    return [obs[1] + 0.3 * (obs[1] - obs[0]) + rng.normal(0, 0.3)]


@pytest.fixture(scope="module")
def fitted():
    model = MPC("MlpPolicy", Delayed(), reward_fn=tracking, exogenous=[1], **SMALL)
    return model.learn_offline(record(Delayed(), noisy_p, 1500))


@pytest.fixture
def model(fitted):
    return copy.deepcopy(fitted)


def run(model, setpoints, load=0.0, knows_future=False):
    """The levels and the actions of ``Delayed`` without its noise, from rest."""
    level, pipe, rows, state = 0.0, [0.0] * 3, [], model.start_state([0, setpoints[0]], [0.0])
    for step, setpoint in enumerate(setpoints):
        future = setpoints[min(step + 1, len(setpoints) - 1) :] if knows_future else None
        action, state = model.predict(np.float32([level, setpoint]), state, future=future)
        pipe.append(action.item())
        level += 0.3 * (pipe.pop(0) + load - level)
        rows.append((level, action.item()))
    return np.array(rows).T


def test_a_linear_plant_gets_a_linear_model_and_a_horizon_past_its_settling(model):
    assert model.world_model.dynamics.share == 0 and model.policy.window.n_actions >= 3
    assert 10 <= model._planner().horizon <= 12
    levels, _ = run(model, [0.25] * 10)
    assert levels[:3].tolist() == [0, 0, 0] and levels[4:] == pytest.approx(0.25, abs=0.02)


def test_an_unmeasured_load_leaves_no_offset(model, monkeypatch):
    assert run(model, [0.2] * 160, load=0.3)[0][-1] == pytest.approx(0.2, abs=0.003)
    monkeypatch.setattr(planner, "LOAD_FILTER", 0.0)
    assert run(model, [0.2] * 30, load=0.3)[0][-1] > 0.3


def test_a_known_setpoint_is_met_on_time_despite_the_dead_time(model):
    setpoints = [0.0] * 8 + [0.25] * 4
    assert run(model, setpoints)[0][8] == pytest.approx(0, abs=0.02)
    assert run(model, setpoints, knows_future=True)[0][[5, 8]] == pytest.approx([0, 0.25], abs=0.03)


@pytest.mark.parametrize(
    ("future", "message"), [({0: [0.0]}, "told are exogenous"), ([[0, 0]], "future"), ([np.nan], "future"), ([], "future")]
)
def test_a_wrong_future_is_refused_and_costs_no_turn(model, future, message):
    with pytest.raises(ValueError, match=message):
        model.act([0, 0], future=future)
    assert model.act([0, 0], last_action=[0.0], future={1: [0.0]}) == pytest.approx([0], abs=0.02)


def test_a_new_reward_counts_at_once_and_needs_no_gradient(model):
    model.reward_fn = lambda obs, action, next_obs: -np.abs(next_obs.numpy()[:, 0] + 0.3)
    assert run(model, [0.4] * 12)[0][-1] == pytest.approx(-0.3, abs=0.03)
    model.reward_fn = lambda obs, action, next_obs: ((next_obs[:, 0] - 0.6).abs() < 0.1).float()
    assert run(model, [0.0] * 12)[0][-1] == pytest.approx(0.6, abs=0.11)


@pytest.mark.parametrize(
    "limit", [{"observation_limits": {0: (None, 0.3)}}, {"constraint_fn": lambda obs, action, after: after[:, 0] ** 2 - 0.09}]
)
def test_a_new_limit_is_kept_with_a_margin(model, limit):
    setattr(model, *next(iter(limit.items())))
    levels = run(model, [0.5] * 20)[0]
    assert 0.24 < levels[-1] <= levels.max() < 0.295


def test_a_limit_that_no_plan_keeps_is_broken_least(model):
    model.observation_limits = {0: (1.5, None)}
    assert run(model, [0.0] * 6)[1] == pytest.approx(1, abs=1e-3)


def test_the_plan_allows_for_the_limit_on_a_change(model):
    model.max_action_change = 0.05
    levels, actions = run(model, [0.4] * 30)
    assert 0.0499 < abs(np.diff(actions, prepend=0)).max() <= 0.05
    assert levels.max() < 0.43 and levels[-1] == pytest.approx(0.4, abs=0.01)


def test_a_cost_of_moves_is_in_the_units_of_the_action_and_the_reward():
    """With one step's horizon on next = action / 10, the best move from 0 toward a setpoint of 1 is 0.1 / (0.01 + cost)."""
    actions = np.random.default_rng(0).uniform(-20, 20, (200, 1))
    obs = np.column_stack([np.append(0, actions / 10), np.ones(201)])
    data = dict(observations=obs[:-1], next_observations=obs[1:], actions=actions, truncations=np.arange(200) == 199)
    spaces = Box(-3, 3, (2,)), Box(-20, 20, (1,))
    model = MPC.from_spaces(*spaces, reward_fn=tracking, exogenous=[1], horizon=1, move_cost=0.03, **SMALL).learn_offline(data)
    assert model.act([0, 1], last_action=[0.0]) == pytest.approx([2.5], rel=0.03)


def test_if_the_solver_fails_the_last_plan_goes_on(model, monkeypatch):
    def fail(*_):
        raise RuntimeError("Maximum number of iterations reached.")

    state = model.predict([0, 0.5], model.start_state([0, 0.5], [0.0]))[1]
    plan = state[3][0, :, 0]
    monkeypatch.setattr("sb3_ext.plants.planner_maths.nnls", fail)
    for expected in plan[1:4]:
        with pytest.warns(UserWarning, match="last plan goes on"):
            action, state = model.predict([0, -0.5], state)
        assert action == pytest.approx([expected], abs=1e-6)


def test_act_and_predict_agree_also_across_a_save(model):
    env, state = Delayed(), None
    obs = env.reset(seed=3)[0]
    for step in range(10):
        if step == 5:
            model.save("model")
            model = MPC.load("model", gamma=1.0)
        expected, state = model.predict(obs, state, step == 0)
        assert model.act(obs) == pytest.approx(expected, abs=1e-3)
        next_obs, reward, *flags, _ = env.step(expected + 0.1)
        model.observe(obs, expected, reward, next_obs, *flags)
        obs = next_obs


def test_each_environment_has_its_own_plan_and_an_episode_forgets_the_last(model):
    obs = np.float32([[0, 0.2], [0.1, -0.2]])
    first, state = model.predict(obs, None, np.ones(2, bool))
    assert first[1] == pytest.approx(model.predict(obs[1], None, True)[0], abs=1e-4)
    second, _ = model.predict(obs, state, np.array([True, False]))
    assert second[0] == pytest.approx(first[0], abs=1e-3) and abs(second[1] - first[1]) > 0.05
    with pytest.raises(ValueError, match="needs the state"):
        model.predict(obs)


class Switched(Delayed):
    """Its actuator is on or off."""

    def __init__(self, space):
        super().__init__(delay=1)
        self.action_space = space

    def step(self, action):
        return super().step([2 * np.ravel(action)[0] - 1])


@pytest.mark.parametrize("space", [Discrete(2), MultiBinary(1), Box(0, 1, (1,), int)], ids=str)
def test_a_switched_actuator_holds_a_level_and_switches_less_if_that_costs(space):
    env, rng = Switched(space), np.random.default_rng(0)
    actions = rng.integers(2, size=(400, *space.shape))
    obs = np.array([env.reset(seed=0)[0], *(env.step(action)[0] for action in actions)])
    data = dict(observations=obs[:-1], next_observations=obs[1:], actions=actions, truncations=np.arange(400) == 399)
    model = MPC("MlpPolicy", env, reward_fn=tracking, exogenous=[1], horizon=6, **SMALL).learn_offline(data)

    def play():
        obs, state, rows = env.reset(seed=1)[0], None, []
        for step in range(24):
            action, state = model.predict([obs[0], 0.5], state, step == 0)
            rows.append(((obs := env.step(action)[0])[0], action.item()))
        return np.array(rows[4:]).T

    levels, actions = play()
    assert levels.mean() == pytest.approx(0.5, abs=0.1) and levels.std() < 0.25
    model.move_cost = 1.0
    assert abs(np.diff(play()[1])).sum() < abs(np.diff(actions)).sum() / 2


class Valve(Delayed):
    """Its flow grows with the cube of its opening."""

    def __init__(self):
        super().__init__(delay=0)

    def step(self, action):
        return super().step(action**3)


def test_a_network_earns_its_share_on_a_nonlinear_plant_and_the_reward_may_be_learned(capsys):
    model = MPC("MlpPolicy", Valve(), 0.01, exogenous=[1], history=0, verbose=1, **SMALL | dict(model_gradient_steps=120))
    model.learn_offline(record(Valve(), lambda obs, rng: rng.uniform(-1, 1, 1), 1000))
    own, linear = model.world_model.errors_ahead[:, -1, 0]
    assert model.world_model.dynamics.share == 1 and own < linear / 3
    assert f"{own:.3g} ({linear:.3g})" in capsys.readouterr().out
    env, state = Valve(), None
    obs = env.reset(seed=0)[0]
    for step in range(8):
        action, state = model.predict([obs[0], 0.3], state, step == 0)
        obs = env.step(action)[0]
    assert obs[0] == pytest.approx(0.3, abs=0.08)


def test_logs_with_many_gaps_do_not_bias_the_linear_fit():
    """The plant works far from the middle of its action's range, so zeros for an unknown past would be far out."""
    data = record(Delayed(), lambda obs, rng: 0.8 + rng.normal(0, 0.05, 1), 1500)
    is_kept = np.arange(1500) % 50 >= 20
    data = {name: values[is_kept] for name, values in data.items()}
    model = MPC("MlpPolicy", Delayed(), reward_fn=tracking, exogenous=[1], history=(0, 4), **SMALL).learn_offline(data)
    past = np.tile([0.8, 0], (4, 1)), np.full((4, 1), 0.8)
    levels = model.simulate([0.8, 0], np.full((20, 1), 0.9), past=past).observations[..., 0].mean(0)
    assert levels[[2, 3, -1]] == pytest.approx([0.8, 0.83, 0.9], abs=0.008)


def test_there_is_no_file_to_export_and_no_policy_to_call(model):
    with pytest.raises(ValueError, match=r"no ONNX file.*MBSAC"):
        export_onnx(model, "model.onnx")
    with pytest.raises(ValueError, match="policy alone cannot act"):
        model.policy.predict([0, 0], None, True)
    assert not Path("model.onnx").exists()


def test_it_can_estimate_its_own_return(model):
    own, held = (model.estimate_return(each, [0, 0.4], 8, n_particles=2).mean for each in (model, lambda obs: [0.0]))
    assert held < 1.5 * own < 0


def test_inspect_draws_a_plan_with_its_limits_and_the_table_of_gains(model):
    model.observation_limits = {0: (-0.9, 0.9)}
    np.savez("logs.npz", **record(Delayed(), noisy_p, 50, seed=1))
    figures = views.figures(model, ViewOptions(Path(), episodes="logs.npz"))
    level, _, action = figures["plan"].axes
    assert [line.get_ydata()[0] for line in level.lines[2:]] == [-0.9, 0.9] and level.collections
    assert len(action.patches[1].get_data().values) == model._planner().horizon
    [table] = figures["gains"].axes[0].tables
    gain, dead_time = (float(table[1, column].get_text().get_text()) for column in (2, 3))
    assert (gain, dead_time) == (pytest.approx(1, abs=0.03), 3)
    model.save("model")
    sb3_ext("inspect", "model.zip", "--demonstrations", "logs.npz", "--out", "views")
    assert Path("views/plan.png").is_file()


@pytest.mark.parametrize("horizon", [0, 2.5, 10**6, "long"])
def test_a_horizon_without_meaning_is_refused(horizon):
    with pytest.raises(ValueError, match="horizon"):
        MPC("MlpPolicy", Delayed(), horizon=horizon)
