"""From logs to a controller: offline learning, forecasts, a changed plant and a safe start."""

import contextlib
import copy
import threading
import warnings
from functools import partial
from operator import attrgetter
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_ext import HMBSAC, MBSAC, ResidualSAC
from sb3_ext.checkpoint import ResumableCallback, resume
from sb3_ext.offpolicy.compiler import eagerly
from sb3_ext.plants.terms import Pessimism
from sb3_ext.world.losses import Moments
from tests.algorithms import CONTRACTS, tiny
from tests.plants import PI, AsController, Heater, drive, logs, mean_return
from tests.support import SignalAt, differences, logged, sb3_ext

pytestmark = pytest.mark.filterwarnings("ignore:The data may not support")

SPACES = Heater().observation_space, Heater().action_space
TINY = CONTRACTS["hmbsac"].tiny | dict(seed=0)


@pytest.fixture(scope="module")
def trained():
    return HMBSAC.from_spaces(*SPACES, seed=0, batch_size=64, buffer_size=5000).learn_offline(logs(50), 400)


def test_a_policy_from_logs_alone_beats_the_controller_that_made_them(trained):
    assert trained.num_timesteps == 0
    assert mean_return(AsController(trained)) > 0.8 * mean_return(PI())


def test_bands_cover_new_episodes_and_are_narrow(trained):
    new, inside, widths = logs(30, seed=1), [], []
    for first in range(0, 600, 20):
        result = trained.simulate(new["observations"][first], new["actions"][first : first + 15])
        low, high = np.quantile(result.observations[:, -1, 0], [0.025, 0.975])
        inside.append(low <= new["observations"][first + 15, 0] <= high)
        widths.append(high - low)
    assert (result.observations.shape, result.rewards.shape, result.alive.all()) == ((200, 15, 1), (200, 15), True)
    assert np.mean(inside) >= 0.8 and np.mean(widths) < 1


def test_bounds_hold_the_true_returns_and_rank_the_policies(trained):
    controllers, starts = [PI(1, 0.05), PI(0, 0), PI(-0.5, 0)], logs(30, seed=9)["observations"][::20]
    state = th.get_rng_state()
    estimates = [trained.estimate_return(controller, starts, 20) for controller in controllers]
    assert all(low <= mean_return(c) <= high for c, (low, _, high) in zip(controllers, estimates, strict=True))
    assert estimates[0].mean > estimates[1].mean > estimates[2].mean
    assert trained.estimate_return(trained, starts, 20).mean > estimates[1].mean
    plain = trained.estimate_return(controllers[1], starts, 20, beta=0)
    assert estimates[1].low < plain.low < plain.high < estimates[1].high
    assert th.equal(state, th.get_rng_state())


def test_questions_are_checked(trained):
    with pytest.raises(ValueError, match="other units"):
        trained.simulate([300], [[30.0]])
    with pytest.raises(ValueError, match=r"obs must have shape \(1,\)"):
        trained.simulate([300, 1], [[300.0]])
    with pytest.raises(ValueError, match="never been fitted"):
        HMBSAC.from_spaces(*SPACES, **TINY).simulate([300], [[300.0]])


@pytest.mark.parametrize("with_buffer", [False, True])
@pytest.mark.parametrize("offset", [0, -6])
def test_a_loaded_model_reports_and_follows_a_change_and_only_a_change(trained, with_buffer, offset):
    trained.save("model", with_steps=False)
    trained.save_replay_buffer("buffer")
    model = HMBSAC.load("model", Heater(offset=offset), gradient_steps=1, train_freq=10, model_train_freq=40)
    if with_buffer:
        model.load_replay_buffer("buffer")
    model.action_space.sample = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(130, log_interval=None)
    assert sum("drift" in str(warning.message) for warning in caught) == (offset != 0)
    assert "model/new_data_error" in model.logger.name_to_value
    assert model.simulate([308], [[314.0]]).observations.mean() == pytest.approx(308 + 0.3 * (6 + offset), abs=0.6)


def test_offline_learning_logs_shows_progress_and_refuses_bad_data(capsys):
    model, data = HMBSAC.from_spaces(*SPACES, **TINY, tensorboard_log="tb"), logs(2)
    for bad, message in [({"actions": data["actions"] - 273}, "other units"), ({"rewards": None}, "no rewards")]:
        with pytest.raises(ValueError, match=message):
            model.learn_offline(data | bad, 5)
    assert model.replay_buffer.size() == 0
    model.learn_offline(data, 5, progress_bar=True)
    assert {"model/holdout_error", "train/critic_loss", "model/disagreement"} <= logged("tb/HMBSAC_offline_1").keys()
    assert "5/5" in capsys.readouterr().err
    np.savez("held_out.npz", **logs(1, seed=1))
    model.save("model")
    sb3_ext("inspect", "model.zip", "--demonstrations", "held_out.npz", "--out", "views")
    assert Path("views/trajectories.png").is_file()


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_offline_learning_takes_callbacks_and_keeps_what_it_has_learned_when_it_is_stopped(is_interrupted):
    def stop(*_):
        if is_interrupted and evaluation.n_calls == 6:
            raise KeyboardInterrupt
        return evaluation.n_calls < 6

    model, evaluation = MBSAC.from_spaces(*SPACES, **TINY), EvalCallback(make_vec_env(Heater), n_eval_episodes=1, eval_freq=4)
    with pytest.raises(KeyboardInterrupt) if is_interrupted else contextlib.nullcontext():
        model.learn_offline(logs(2), 99, callback=[evaluation, ConvertCallback(stop)])
    assert evaluation.best_mean_reward > -np.inf and model.env is None
    assert differences(model, MBSAC.from_spaces(*SPACES, **TINY).learn_offline(logs(2), 6, callback=lambda *_: True)) == []


def test_after_logs_act_adds_as_much_noise_as_they_had(trained):
    model, actions = copy.deepcopy(trained), []
    for _ in range(300):
        actions.append(model.act([310]))
        model.skip_step()
    assert np.std(actions) == pytest.approx(2, rel=0.2)


def test_each_environment_warms_up_under_its_own_copy_of_the_controller():
    model = tiny("hmbsac", VecNormalize(make_vec_env(Heater, 2)), warmup_policy=PI(), learning_starts=60).learn(60)
    buffer = model.replay_buffer
    for column in range(2):
        controller = PI()
        for row in range(30):
            controller.total = 0.0 if row % 20 == 0 else controller.total
            applied = model.policy.unscale_action(buffer.actions[row, column])
            assert applied == pytest.approx(controller(buffer.observations[row, column]), abs=1e-3)


def test_the_policy_takes_over_as_the_controllers_clone_and_a_resume_is_exact():
    def model():
        return tiny("hmbsac", Heater(), warmup_policy="tests.plants.PI", learning_starts=200)

    unbroken = model().learn(204)
    assert mean_return(AsController(unbroken)) > 1.5 * mean_return(PI())
    with pytest.raises(SystemExit):
        model().learn(204, [SignalAt(27), ResumableCallback(0, "run")])
    assert differences(unbroken, resume("run", Heater())) == []


def test_pessimism_costs_something_only_away_from_the_data(trained):
    state, inputs = copy.deepcopy(trained)._step_arguments(64, False)
    steps = ([th.full((64, 1), temperature), th.full((64, 1), 0.2)] for temperature in (309.0, 370.0))
    near, far = (
        -inputs.terms[0](eagerly, inputs.frame, state.trainer.predictor, each).mean() / inputs.terms[0].cost for each in steps
    )
    assert near < 0.05 and far > 0.5


@pytest.mark.parametrize(("deviation", "cost"), [(0.005, 0), (0.01 * np.e, 1)])
def test_a_tiny_disagreement_costs_nothing_however_exact_the_model_is_on_its_data(trained, deviation, cost):
    def predictor(inputs):
        return Moments(0, th.full((len(inputs), 1), deviation), 0)

    term = Pessimism(trusted=th.full((1,), 1e-4), cost=th.ones(()))
    assert -term(eagerly, trained._task().frame(), predictor, [th.ones(1, 1), th.zeros(1, 1)]).item() == pytest.approx(cost)


@pytest.mark.filterwarnings("ignore:The task")
@pytest.mark.parametrize("fault", [dict(offset=-6), dict(gain=0)], ids=["offset", "frozen"])
def test_when_the_plant_is_as_it_was_its_steps_count_again_and_the_faulty_ones_do_not(trained, fault):
    trained.save("model", with_steps=True)
    model = HMBSAC.load("model", gradient_steps=1, train_freq=20, model_train_freq=20, model_gradient_steps=50)
    drive(model, Heater(**fault), 60)
    assert len(model._replay()) == 60
    model.save("model")
    drive(model := HMBSAC.load("model"), Heater(), 40)
    assert 1020 <= len(model._replay()) <= 1040
    assert model.simulate([308], [[314.0]]).observations.mean() == pytest.approx(308 + 0.3 * 6, abs=0.2)


def test_a_new_price_outdates_the_rewards_and_no_step(trained):
    trained.save("model", with_steps=True)
    model = HMBSAC.load("model", gradient_steps=1, train_freq=20, model_train_freq=20, model_gradient_steps=100)
    with pytest.warns(UserWarning, match="error for the reward has jumped"):
        drive(model, gym.wrappers.TransformReward(Heater(), lambda reward: reward - 30), 80)
    assert len(model._replay()) == 1080
    assert model.simulate([310], [[310.0]]).rewards.mean() == pytest.approx(-30, abs=6)


def test_one_bad_reading_is_reported_and_moves_no_scale(trained):
    trained.save("model", with_steps=True)
    model, counter = (
        HMBSAC.load("model", gradient_steps=1, train_freq=10, model_train_freq=10, model_gradient_steps=5),
        iter(range(99)),
    )
    env = gym.wrappers.TransformObservation(Heater(), lambda obs: 0 * obs + 9999 if next(counter) == 4 else obs, None)
    with pytest.warns(UserWarning, match="reading of 9999 for observation 0") as caught:
        drive(model, env, 20)
    assert sum("reading" in str(warning.message) for warning in caught) == 1
    assert len(model._replay().read()[0].rows) == 1018 and model._steps.table[:1018].max() < 400
    for scaler in ("policy.obs_scaler", "world_model.input_scaler", "world_model.target_scaler"):
        th.testing.assert_close(*(attrgetter(scaler)(each).std for each in (model, trained)), rtol=0.1, atol=0)


def test_logs_need_no_rewards_and_a_new_reward_retrains_on_the_steps_that_are_held():
    def aim(target):
        return lambda obs, action, next_obs: -(next_obs[:, 0] - target).square()

    settings = dict(
        reward_fn=aim(307), model_gradient_steps=100, model_learning_rate=0.02, learning_rate=0.02, gamma=0.5, history=0
    )
    model = MBSAC.from_spaces(*SPACES, **TINY | settings).learn_offline(logs(10, noise=6) | {"rewards": None}, 60)
    cool = model.predict([310], deterministic=True)[0]
    model.reward_fn = aim(313)
    assert cool < 308 and model.learn_offline(gradient_steps=100).predict([310], deterministic=True)[0] > 312
    assert model.replay_buffer.size() == 200
    with pytest.raises(ValueError, match="holds no steps"):
        MBSAC.from_spaces(*SPACES, **TINY).learn_offline()


def test_logs_that_overlap_are_stored_once_and_their_newer_rewards_count():
    data, model = logs(4), MBSAC.from_spaces(*SPACES, **TINY).learn_offline(logs(2), 0)
    model.learn_offline(data | {"rewards": data["rewards"] - 1}, 0).learn_offline(data | {"rewards": data["rewards"] - 1}, 0)
    stored = model._replay().read()[0]
    np.testing.assert_allclose(stored.steps.reward, data["rewards"] - 1, rtol=1e-6)
    assert stored.ages.tolist() == list(range(20)) * 4 and model._ledger.n_seen == 80


@pytest.mark.parametrize(("data", "doubt"), [(logs(2), "learned from 40 steps"), (logs(4, PI(0.5, 0), 0), "hardly varies")])
def test_a_forecast_that_the_logs_cannot_support_says_why(data, doubt):
    model = MBSAC.from_spaces(*SPACES, **TINY).learn_offline(data, 0)
    for ask in (lambda: model.simulate([310], [[310.0]]), lambda: model.estimate_return(PI(), [310], 2, 4)):
        with pytest.warns(UserWarning, match=doubt):
            assert doubt in " ".join(ask().doubts)


def test_a_controller_far_from_the_logs_gets_wide_bounds_and_a_reason(trained):
    near, far = (trained.estimate_return(controller, [310], 20, 20) for controller in (PI(), lambda obs: [330.0]))
    assert not near.doubts and "unlike those in the data" in repr(far)
    assert far.low < sum(-((20 - 20 * 0.7**step) ** 2) for step in range(1, 21)) < far.high
    with pytest.warns(UserWarning, match="other units"):
        trained.estimate_return(lambda obs: [37.0], [310], 2, 2)


LIVE = PI()


def adapted(obs):
    return LIVE(obs)


def test_a_controller_behind_a_function_is_copied_and_never_stepped(trained):
    live = PI()
    for each in (live, LIVE):
        each.reset()
    expected = trained.estimate_return(PI(), [305], 10, 8)
    for function in (lambda obs: live(obs), lambda obs, pi=live: pi(obs), live.__call__, partial(PI.__call__, live), adapted):
        assert trained.estimate_return(function, [305], 10, 8) == expected
    assert live.total == LIVE.total == 0
    lock = threading.Lock()
    with pytest.raises(ValueError, match="policy cannot be copied"):
        trained.estimate_return(lambda obs: lock and [310.0], [305], 1)


class Solver(PI):
    """It can be copied and cannot be pickled, like an MPC on a compiled solver."""

    def __deepcopy__(self, memo):
        vars(twin := Solver()).update(vars(self))
        return twin

    def __reduce_ex__(self, protocol):
        raise RuntimeError("a solver cannot be pickled")


def test_a_controller_that_cannot_be_pickled_costs_no_result():
    tiny("mbsac", Heater(), warmup_policy=Solver()).learn(5).save("warming")
    assert MBSAC.load("warming").num_timesteps == 6
    with pytest.warns(UserWarning, match="Give warmup_policy to load"):
        tiny("mbsac", Heater(), warmup_policy=Solver(), observation_limits={0: (None, 330)}).learn(14).save("limited")
    with pytest.raises(ValueError, match="Give warmup_policy again"):
        MBSAC.load("limited").act([310])
    assert MBSAC.load("limited", warmup_policy=Solver()).act([310]).shape == (1,)
    model = tiny("residual_sac", Heater(), base_policy=Solver()).learn(14)
    with pytest.warns(UserWarning, match="Give base_policy to load"):
        model.save("residual")
    with pytest.raises(ValueError, match="Give base_policy to load"):
        ResidualSAC.load("residual")
    loaded, obs = ResidualSAC.load("residual", base_policy=Solver()), np.float32([305])
    assert loaded.predict(obs, deterministic=True)[0] == model.predict(obs, deterministic=True)[0]


def test_the_warm_up_controller_gets_the_newest_of_stacked_frames():
    seen = []
    model = tiny(
        "mbsac", VecFrameStack(DummyVecEnv([Heater]), 3), warmup_policy=lambda obs: seen.append(obs) or [310.0]
    ).learn(4)
    np.testing.assert_array_equal(seen, model.replay_buffer.observations[:4, 0, -1:])


@pytest.mark.parametrize("limits", [None, {0: (None, 330)}])
def test_the_warm_up_controller_is_saved_only_while_it_is_needed(limits):
    tiny("mbsac", Heater(), warmup_policy=PI(), observation_limits=limits).learn(14).save("model")
    assert isinstance(MBSAC.load("model").warmup_policy, PI) == (limits is not None)
