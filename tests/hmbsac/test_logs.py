"""From logs to a controller: offline learning, forecasts, drift, a safe start and the user's own loop."""

import copy
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import HMBSAC
from sb3_ext.checkpoint import ResumableCallback, resume
from sb3_ext.hmbsac import drift
from sb3_ext.hmbsac.model.disturbances import Disturbances
from tests.algorithms import CONTRACTS, tiny
from tests.plants import PI, AsController, Heater, logs, mean_return
from tests.support import SignalAt, differences, logged, sb3_ext, snapshot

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


def test_a_held_column_stays_or_lands_where_a_real_one_did():
    errors, jumps = th.tensor([[0.5, 9, 0.25], [0, 9, 0]]), th.tensor([[th.nan, th.nan], [th.nan, 14]])
    noise = Disturbances(errors, th.tensor([False, True]), jumps)
    next_obs, reward = noise.apply(th.tensor([[1.0, 8], [1, 8]]), th.ones(2, 3), th.arange(2))
    assert (next_obs.tolist(), reward.tolist()) == ([[2.5, 8], [2, 14]], [1.25, 1])


def test_surprise_counts_only_the_steps_that_the_model_was_sure_of():
    usual, errors = drift.Usual(th.tensor([0.1, 0.5]), th.ones(2)), th.tensor([-0.3, 0.25]).expand(40, 2)
    assert drift.surprise(errors, th.ones(40, 2), usual).tolist() == pytest.approx([3, 0.5])
    assert drift.surprise(errors, 5 * th.ones(40, 2), usual).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("env", "surprises", "first_warning"),
    [
        ("Pendulum-v1", [1.0, 1.1], 1),
        ("Hopper-v5", [5, 0, 0, 0, 5, 5, 0.5], None),
        ("Hopper-v5", [5, 5, 0.5, 5], 3),
        ("Hopper-v5", [12], 0),
    ],
)
def test_on_a_larger_task_only_a_great_or_lasting_surprise_is_drift(monkeypatch, env, surprises, first_warning):
    model, warned = tiny("mbsac", env).learn(30), []
    model._is_continued, model._steps_since_fit = True, 25
    model._usual = [np.ones(model.policy.layout.size + 1, np.float32)] * 2
    for surprise in surprises:
        monkeypatch.setattr(drift, "surprise", lambda *_, surprise=surprise: th.tensor([surprise]))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model._watch_for_drift()
        warned.append(any("drift" in str(warning.message) for warning in caught))
    assert warned == [index == first_warning for index in range(len(surprises))]


def test_the_trend_of_errors_is_followed_where_the_steps_show_it_and_a_jump_is_not():
    inputs = th.stack([th.randn(2000), th.ones(2000)], 1)
    errors = th.stack([0.2 + 0.5 * inputs[:, 0], 100.0 * (th.arange(2000) % 50 == 0)], 1)
    trend = drift.error_trend(inputs, errors, th.tensor([[0.0, 1], [1, 9]]))
    th.testing.assert_close(trend, th.tensor([[0.2, 0], [0.7, 0]]), atol=0.1, rtol=0)


@pytest.mark.parametrize("with_buffer", [False, True])
@pytest.mark.parametrize("offset", [0, -6])
def test_a_loaded_model_reports_and_follows_a_change_and_only_a_change(trained, with_buffer, offset):
    trained.save("model")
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


def test_distrust_costs_something_only_away_from_the_data(trained):
    model = copy.deepcopy(trained)
    weights = [weight.detach() for weight in model.actor.parameters()]

    def penalty(temperature):
        course = model._simulator(64).roll_out(weights, th.full((64, 1), temperature), 1, 0)
        return course.novelty.mean().item()

    assert penalty(309.0) < 0.05 and penalty(370.0) > 0.5


def test_offline_learning_logs_shows_progress_and_refuses_bad_data(capsys):
    model, data = HMBSAC.from_spaces(*SPACES, **TINY, tensorboard_log="tb"), logs(2)
    for bad, message in [({"actions": data["actions"] - 273}, "other units"), ({"rewards": None}, "no rewards")]:
        with pytest.raises(ValueError, match=message):
            model.learn_offline(data | bad, 5)
    assert model.replay_buffer.size() == 0
    model.learn_offline(data, 5, progress_bar=True)
    assert {"model/holdout_error", "train/critic_loss", "imagined/novelty"} <= logged("tb/HMBSAC_offline_1").keys()
    assert "5/5" in capsys.readouterr().err
    np.savez("held_out.npz", **logs(1, seed=1))
    model.save("model")
    sb3_ext("inspect", "model.zip", "--demonstrations", "held_out.npz", "--out", "views")
    assert Path("views/trajectories.png").is_file()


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


def drive(model, env, n_steps, obs=None):
    obs = env.reset(seed=0)[0] if obs is None else obs
    for _ in range(n_steps):
        action = model.act(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        model.observe(obs, action, reward, next_obs, terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs
    return obs


@pytest.mark.parametrize("name", ["hmbsac", "mbsac"])
def test_the_users_own_loop_trains_as_learn_does_and_logs(name):
    expected = snapshot(tiny(name, Heater()).learn(44))
    model = type(tiny(name)).from_spaces(*SPACES, **TINY, tensorboard_log="tb")
    drive(model, Heater(), 44)
    assert model.env is None
    th.testing.assert_close(snapshot(model), expected, atol=1e-3, rtol=1e-3)
    assert [step for step, _ in logged(next(Path("tb").iterdir()))["rollout/ep_rew_mean"]] == [20, 40]


def test_the_loop_goes_on_after_a_load_in_the_middle_of_a_step():
    model, env = HMBSAC.from_spaces(*SPACES, **TINY), Heater()
    obs = drive(model, env, 30)
    action = model.act(obs)
    model.save("model")
    loaded = HMBSAC.load("model")
    next_obs, *outcome, _ = env.step(action)
    loaded.observe(obs, action, outcome[0], next_obs, *outcome[1:])
    drive(loaded, env, 40, next_obs)
    assert (loaded.num_timesteps, loaded.replay_buffer.size()) == (71, 41) and loaded._n_updates > model._n_updates


def test_mistakes_in_the_loop_are_named_and_store_nothing():
    model = HMBSAC.from_spaces(*SPACES, **TINY)
    good = dict(obs=[300], action=[310], reward=-1.0, next_obs=[301], terminated=False, truncated=False)
    with pytest.raises(ValueError, match="without an act"):
        model.observe(**good)
    with pytest.raises(ValueError, match="obs holds NaN"):
        model.act([np.nan])
    model.act([300])
    with pytest.raises(ValueError, match="twice in a row"):
        model.act([300])
    for name, bad in dict(obs=[301], action=[37], reward=np.nan, next_obs=[1, 2], terminated="no", truncated=2).items():
        with pytest.raises(ValueError, match=f"^{name} "):
            model.observe(**good | {name: bad})
    assert (model.num_timesteps, model.replay_buffer.size()) == (0, 0)
    model.observe(**good)
    assert model.replay_buffer.size() == 1
    with pytest.raises(ValueError, match="learn needs an environment"):
        model.learn(1)
