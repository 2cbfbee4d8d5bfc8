"""Plants with dead time, hidden state and inputs from outside."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium.spaces import Box
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import HMBSAC, MBSAC
from sb3_ext.checkpoint import ResumableCallback, resume
from sb3_ext.export import export_onnx
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.plants import accuracy, review
from sb3_ext.plants.forecast import band_widening, standard_error
from sb3_ext.plants.identification import choose_window, find_roles
from sb3_ext.plants.replay import Sequences, ages_of
from sb3_ext.world.history import Window
from tests.algorithms import tiny
from tests.plants import Delayed, record
from tests.support import SignalAt, differences

pytestmark = pytest.mark.filterwarnings("ignore:The data may not support")

SMALL = dict(seed=0, batch_size=16, policy_kwargs=dict(net_arch=[8]), model_kwargs=dict(net_arch=[32], n_members=2))


def noisy_p(obs, rng):
    return [obs[1] + 0.3 * (obs[1] - obs[0]) + rng.normal(0, 0.3)]


def sequences(data):
    names = "observations", "actions", "rewards", "next_observations", "terminations"
    steps = Transitions(*(th.tensor(data[name], dtype=th.float32) for name in names))
    ages = th.tensor(ages_of(np.roll(~data["truncations"], 1) & (np.arange(len(steps.obs)) > 0)))
    return Sequences(steps, ages, th.arange(len(ages)), ages >= 0, ages >= 0)


def all_judged(n):
    return th.ones(n, dtype=th.bool), th.zeros(n, dtype=th.bool)


def one_run(obs, actions):
    ends = np.arange(len(actions)) == len(actions) - 1
    steps = dict(observations=obs[:-1], next_observations=obs[1:], actions=actions[:, None], rewards=actions)
    return steps | dict(terminations=ends & False, truncations=ends)


@pytest.fixture(scope="module")
def trained():
    model = MBSAC("MlpPolicy", Delayed(), gamma=0.9, exogenous=[1], model_learning_rate=0.02, model_gradient_steps=60, **SMALL)
    return model.learn_offline(record(Delayed(), noisy_p, 1500), 0)


def test_the_history_covers_the_dead_time_and_the_gradient_reaches_past_it(trained):
    assert trained.policy.window.n_actions == 4 and trained._step_arguments(16, False)[0].structure.horizon == 6


def test_a_hidden_velocity_gets_past_observations_and_a_whole_state_gets_none():
    data = record(gym.make("Pendulum-v1"), lambda obs, rng: rng.uniform(-2, 2, 1), 400)
    assert choose_window(sequences(data), Window(3, 1), *all_judged(3)) == Window(3, 1)
    blind = data | {name: data[name][:, :2] for name in ("observations", "next_observations")}
    window = choose_window(sequences(blind), Window(2, 1), *all_judged(2))
    assert window.n_actions >= window.n_changes > 0


def test_a_past_that_only_makes_up_for_one_stretch_that_lies_apart_is_not_taken():
    """The state is whole. Its drift turns over in the first stretch, which no model can tell from the others."""
    rng, obs = np.random.default_rng(0), [np.float32([0, -1])]
    actions = rng.uniform(-1, 1, 400)
    for action in actions:
        level, place = obs[-1]
        obs.append(np.float32([0.95 * level + 0.1 * action + 0.1 * (place < -0.6), place + 0.005]))
    assert choose_window(sequences(one_run(np.array(obs), actions)), Window(2, 1), *all_judged(2)) == Window(2, 1)


def test_errors_on_steps_unlike_those_learned_from_do_not_ask_for_a_history(monkeypatch):
    def run(n_steps, gain):
        obs = np.zeros((n_steps + 1, 1), dtype=np.float32)
        actions = np.random.default_rng(0).uniform(-1, 1, n_steps) * gain
        obs[1:, 0] = actions
        return one_run(obs, actions) | dict(next_observations=obs[1:] + (gain > 1) * 9)

    model, judged = MBSAC.from_spaces(Box(-99, 99, (1,)), Box(-9, 9, (1,)), **SMALL), []
    model.learn_offline(run(300, 1), 0)
    monkeypatch.setattr(review, "choose_window", lambda data, window, is_judged, *_: judged.append(is_judged) or window)
    model.learn_offline(run(160, 9), 0)
    assert [mask.tolist() for mask in judged] == [[False]]


def test_a_history_that_follows_the_trend_still_grows_to_cover_the_dead_time(monkeypatch):
    model = MBSAC("MlpPolicy", Delayed(6), exogenous=[1], model_gradient_steps=5, **SMALL)
    model.learn_offline(record(Delayed(6), noisy_p, 50), 0)._widen(model.policy.window._replace(n_changes=2, n_actions=2))
    monkeypatch.setattr(review, "is_unexplained", lambda errors, changes: th.zeros(2, dtype=th.bool))
    for seed, n_steps in enumerate((50, 80, 100, 150, 250)):
        model.learn_offline(record(Delayed(6), noisy_p, n_steps, seed + 1), 0)
    assert model.policy.window.n_actions >= 6


def test_no_history_is_taken_if_the_model_forecasts_as_well_without():
    data, judged = sequences(record(Delayed(), lambda obs, rng: rng.uniform(-1, 1, 1), 600)), th.tensor([True, False])
    answers = dict(zip(map(tuple, data.steps.action.tolist()), data.steps.next_obs, strict=True))

    def knows_all(state, action):
        return th.stack([answers[tuple(row)] for row in action.tolist()])

    assert choose_window(data, Window(2, 1), judged, ~judged).n_actions >= 3
    assert choose_window(data, Window(2, 1), judged, ~judged, own=knows_all) == Window(2, 1)


def test_an_integrating_plant_with_a_noisy_sensor_gets_its_past_actions():
    rng, level, flow, readings, valves = np.random.default_rng(0), 0.0, 0.0, [], [0.0] * 3
    for step in range(1501):
        readings.append(level + rng.normal(0, 0.01))
        valves.append(0.2 * (np.sin(7 * (step // 100)) - readings[-1]) + rng.normal(0, 0.3))
        flow += 0.1 * (valves[-4] - flow)
        level += 0.1 * flow
    data = sequences(one_run(np.array(readings)[:, None], np.array(valves[3:-1])))
    assert choose_window(data, Window(1, 1), *all_judged(1)).n_actions > 3


def test_a_forecast_shows_the_dead_time_and_takes_the_past_and_the_setpoints_future(trained):
    rest, setpoints = (np.zeros((4, 2)), np.zeros((4, 1))), np.linspace(0.1, 0.4, 8)
    result = trained.simulate([0, 0], np.full((8, 1), 0.5), past=rest, exogenous=setpoints)
    expected = [0, 0, 0, *(0.5 - 0.5 * 0.7**k for k in range(1, 6))]
    assert result.observations[..., 0].mean(0) == pytest.approx(expected, abs=0.03)
    assert np.allclose(result.observations[..., 1], setpoints) and not result.doubts
    in_the_pipe = trained.simulate([0, 0], np.zeros((1, 1)), past=(np.zeros((4, 2)), [[0], [0.5], [0], [0]]))
    assert in_the_pipe.observations[:, 0, 0].mean() == pytest.approx(0.15, abs=0.03)
    assert "no past was given" in trained.simulate([0, 0], [[0.0]]).doubts[-1]
    for bad, message in [
        (dict(exogenous={0: [0.0]}), "told are exogenous"),
        (dict(exogenous=[0, 0]), "each of the 1 actions"),
        (dict(past=(rest[0], rest[1][1:])), "4 observations and 3 actions"),
    ]:
        with pytest.raises(ValueError, match=message):
            trained.simulate([0, 0], [[0.0]], **bad)


def test_a_setpoint_reaches_the_reward_and_not_the_plant(trained):
    low, high = (trained.simulate([-0.3, aim], np.full((5, 1), -0.3), exogenous={1: np.full(5, aim)}) for aim in (-0.3, 0.4))
    assert np.array_equal(low.observations[..., 0], high.observations[..., 0])
    assert low.rewards[:, 0].mean() > high.rewards[:, 0].mean() + 0.15


def test_the_step_response_shows_the_gain_and_the_dead_time(trained):
    with th.no_grad():
        [response] = accuracy.step_responses(trained._task(), trained._replay().read()[0].steps)
    assert response[[3, 4, -1], 0].tolist() == pytest.approx([0, 0.3, 1], abs=0.12)


@pytest.mark.parametrize("gain", [0.3, 3.0])
def test_the_bounds_hold_a_stable_and_an_unstable_loop(trained, gain):
    def controller(obs, rng=None):
        return np.clip([obs[1] + gain * (obs[1] - obs[0])], -1, 1)

    data = record(Delayed(), controller, 2000, seed=5)
    estimate = trained.estimate_return(controller, data["observations"][::50], 50, 40)
    assert estimate.low < data["rewards"].sum() / 40 < estimate.high
    assert (estimate.mean < -5) == (gain > 1)


def test_bands_are_widened_until_they_hold_the_held_out_data():
    particles, actual = th.randn(3000, 200, 3), th.randn(3000, 3) * th.tensor([1, 3, th.nan])
    assert band_widening(particles, actual).tolist() == pytest.approx([1, 3, 1], rel=0.08)


def test_particles_that_share_their_luck_do_not_shrink_the_standard_error():
    luck, groups = th.tensor([1.0, -1, 1, -1]).repeat_interleave(25), th.arange(100) // 25
    assert standard_error(luck, groups) == pytest.approx(1 / 2)
    assert standard_error(luck, th.arange(100) % 25) == standard_error(luck, th.arange(100)) == pytest.approx(1 / 10)


def roles(column, effect=0.0, declared=False):
    """Of a column that a level's valve follows, and that has this effect on the level itself."""
    rng, levels = np.random.default_rng(0), [0.0]
    valves = column[:-1] + rng.normal(0, 0.3, len(column) - 1)
    for valve, other in zip(valves, column, strict=False):
        levels.append(0.8 * levels[-1] + 0.2 * valve + effect * other + rng.normal(0, 0.01))
    data = sequences(one_run(np.stack([levels, column], 1), valves))
    return [bool(flags[1]) for flags in find_roles(data, Window(2, 1), th.tensor([False, declared]))]


def test_setpoints_disturbances_and_a_sensor_with_a_deadband_are_told_apart():
    jumps, wave = np.random.default_rng(1).uniform(-1, 1, 40).repeat(25), np.sin(np.arange(1000) / 60)
    assert roles(jumps) == [True, False, True]
    assert roles(jumps, effect=0.1) == [True, True, True]
    assert roles((jumps > 0.5) * (np.arange(1000) % 25 < 20) * 1.0) == [False, True, True]
    assert roles((5 * wave).round() / 5) == [False, True, True]
    assert roles(np.zeros(1000)) == [False, True, True]
    assert roles(wave, effect=0.1, declared=True) == [True, True, False]


def test_a_level_logged_with_a_deadband_follows_its_pump():
    pumps, level, stored = np.random.default_rng(0).uniform(0, 10, 20).repeat(40), 5.0, [5.0]
    for volts in pumps:
        level += 0.02 * (volts - level)
        stored.append(level if abs(level - stored[-1]) > 0.4 else stored[-1])
    model = MBSAC.from_spaces(
        Box(0, 10, (1,)), Box(0, 10, (1,)), history=0, model_gradient_steps=50, gradient_horizon=0, **SMALL
    )
    model.learn_offline(one_run(np.float32(stored)[:, None], pumps), 0)
    ends = [model.simulate([5], np.full((40, 1), volts)).observations[:, -1].mean() for volts in (1, 9)]
    assert ends == pytest.approx([2.8, 7.2], abs=0.8)


def test_a_policy_with_a_history_is_never_called_without_its_state_in_silence(trained):
    obs = np.zeros(2, np.float32)
    for call in (
        lambda: trained.predict(obs),
        lambda: trained.predict(obs, None, False),
        lambda: trained.policy(th.zeros(1, 2)),
    ):
        with pytest.raises(ValueError, match="history"):
            call()
    with pytest.raises(ValueError, match="state must hold"):
        trained.predict(np.zeros((3, 2)), trained.predict(obs, None, True)[1])
    assert np.isfinite(evaluate_policy(trained, make_vec_env(Delayed, 2), 2)[0])


def test_act_predict_and_the_exported_file_carry_the_same_history_and_keep_the_limit_on_a_change():
    tiny("hmbsac", Delayed(), history=(2, 3), max_action_change=0.02).learn(50).save("model")
    model, env, state, actions = HMBSAC.load("model", gradient_steps=0), gym.wrappers.TimeLimit(Delayed(), 8), None, []
    export_onnx(model, "model.onnx")
    session, obs, starts = onnxruntime.InferenceSession("model.onnx"), env.reset(seed=0)[0], True
    carried = np.ones((1, session.get_inputs()[1].shape[1]), np.float32)
    for _ in range(16):
        action, state = model.predict(obs, state, starts, deterministic=True)
        exported, carried = session.run(None, {"obs": obs[None], "state": carried, "episode_start": np.array([starts])})
        assert model.act(obs, deterministic=True) == pytest.approx(action, abs=1e-5) == exported[0]
        next_obs, reward, _, starts, _ = env.step([1.0])
        model.observe(obs, action, reward, next_obs, False, starts)
        obs = env.reset()[0] if starts else next_obs
        actions.append(exported.item())
    assert 0.0199 < np.abs(np.diff(np.reshape(actions, (2, 8)))).max() <= 0.02


def test_a_longer_window_changes_no_action_and_no_forecast_and_is_saved():
    model, obs = tiny("hmbsac", Delayed()).learn(30), np.random.randn(4, 2)
    before = model.predict(obs, deterministic=True)[0]
    expected = model.simulate([0, 0], [[0.5]] * 3).observations
    model._widen(Window(2, 1, 1, 2))
    model._widen(Window(2, 1, 2, 4))
    model.save("model")
    loaded = HMBSAC.load("model", Delayed())
    state = loaded.predict(obs + 1, None, True)[1]
    assert loaded.predict(obs, state, deterministic=True)[0] == pytest.approx(before, abs=1e-6)
    assert loaded.simulate([0, 0], [[0.5]] * 3).observations == pytest.approx(expected, abs=1e-5)
    assert loaded.learn(20).world_model.n_fits > 0


def test_a_run_with_a_history_resumes_exactly_under_vec_normalize():
    def env():
        return VecNormalize(make_vec_env("Pendulum-v1", 2, seed=0, env_kwargs=dict(max_episode_steps=9)))

    unbroken = tiny("hmbsac", env(), history=2).learn(44)
    with pytest.raises(SystemExit):
        tiny("hmbsac", env(), history=2).learn(44, [SignalAt(26), ResumableCallback(0, "run")])
    assert differences(unbroken, resume("run", env())) == []


def test_a_history_that_appears_is_a_warning_and_ends_no_run_and_earlier_weights_still_load():
    model = tiny("mbsac", Delayed(), learning_starts=290, model_train_freq=50)
    early, obs = deepcopy(model.get_parameters()), np.zeros(2, np.float32)
    before = model.predict(obs, deterministic=True)[0]
    with pytest.warns(UserWarning, match="takes a history"), pytest.warns(UserWarning, match="as if an episode began"):
        model.learn(300, lambda *_: model.predict(obs) is not None)
    fresh = tiny("mbsac", Delayed())
    fresh.set_parameters(model.get_parameters())
    assert fresh.policy.window == model.policy.window
    with pytest.raises(ValueError, match="history=0"):
        tiny("mbsac", Delayed(), history=0).set_parameters(model.get_parameters())
    model.set_parameters(early)
    assert model.predict(obs, None, True, deterministic=True)[0] == pytest.approx(before, abs=1e-6)
