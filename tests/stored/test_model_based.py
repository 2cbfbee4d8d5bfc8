"""HMBSAC and MBSAC of formats 1 and 2 act and forecast as they did, keep their counters, and train on by today's method."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_ext import HMBSAC, MBSAC
from sb3_ext.hmbsac import HMBSACPolicy
from tests.plants import Heater
from tests.stored.make import FOLDER, FOLDER_2
from tests.stored.test_stored import assert_acts_as
from tests.support import differences, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:The data may not support")

KINDS = {
    "hmbsac_trials": "Hopper-v5",
    "mbsac_errors": "Reacher-v5",
    "hmbsac_horizon_0": "Pendulum-v1",
    "hmbsac_unscaled": "Pendulum-v1",
    "hmbsac_logs": Heater,
}
FORECASTS = np.load(FOLDER_2 / "forecasts.npz")


def load(file, env=None):
    return (HMBSAC if "hmbsac" in file else MBSAC).load(FOLDER / file, env, "cpu")


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_acts_as_it_did_through_another_save_and_trains_on(name):
    model = load(f"../v2/{name}")
    model.save("again")
    model = type(model).load("again", gym.make(KINDS[name]) if isinstance(KINDS[name], str) else KINDS[name]())
    assert_acts_as(model, f"../v2/{name}")
    before, n_updates = snapshot(model), model._n_updates
    assert n_updates == load_from_zip_file(FOLDER_2 / name)[0]["_n_updates"] > 0
    assert differences(before, model.learn(40, reset_num_timesteps=False)) and model._n_updates > n_updates
    assert model.predict(model.observation_space.sample())[1] is None
    assert not {"auto_scale", "model_patience", "_z_scores"} & vars(model).keys()


@pytest.mark.parametrize("key", [key.removesuffix("_start") for key in FORECASTS if key.endswith("_start")])
def test_it_forecasts_as_it_did(key):
    """The stored figures are the mean and the deviation of one step's particles."""
    model = load("../" + key.replace("_", "/", 1))
    space = model.action_space
    result = model.simulate(FORECASTS[f"{key}_start"], [space.low + 0.8 * (space.high - space.low)], 6000)
    mean, std = FORECASTS[f"{key}_next"]
    assert (abs(result.observations[:, 0].mean(0) - mean) <= 0.3 * std + 1e-3).all()
    if FORECASTS[f"{key}_alive"].min() == 1:
        mean, std = FORECASTS[f"{key}_reward"]
        assert abs(result.rewards[result.alive].mean() - mean) <= 0.3 * std + 1e-3


def test_what_an_ending_pays_is_kept():
    result = load("../v2/hmbsac_logs").simulate([319], [[320.0]], 500)
    assert np.median(result.rewards[~result.alive]) == pytest.approx(-1000, abs=100)


def test_the_buffer_the_record_and_the_policy_alone_are_kept():
    trials = load_from_zip_file(FOLDER_2 / "hmbsac_trials")[0]["_real_trials"]
    trials.record = record = 250.0
    model = HMBSAC.load(FOLDER_2 / "hmbsac_trials", gym.make("Hopper-v5"), custom_objects={"_real_trials": trials})
    n_seen = model._ledger.n_seen
    model.load_replay_buffer(FOLDER_2 / "hmbsac_trials_buffer.pkl")
    assert len(model._real_data()) == model._ledger.n_seen == n_seen == 80
    assert model._selector.record == record and not model._selector.follows_average
    assert_acts_as(HMBSACPolicy.load(FOLDER_2 / "hmbsac_trials_policy.pth", "cpu"), "../v2/hmbsac_trials")


def test_the_first_releases_critics_keep_their_values_and_its_actor_survives_its_first_scales():
    model, saved = load("hmbsac"), load_from_zip_file(FOLDER / "hmbsac", device="cpu")[1]["policy"]
    policy, obs, action = model.policy, th.randn(9, 3), th.rand(9, 4)
    old = policy.critic.function([saved[f"critic.weights.{i}"] for i in range(4)], th.cat([obs, action], 1))
    new = policy.value_shift[0] + policy.value_scale[0] * policy.critic(th.cat([obs, th.zeros(9, 1), action], 1))
    th.testing.assert_close(new, old)
    before = policy.decide(obs, policy.chosen)
    policy.rescale(5 * th.randn(50, 3) + 2, absorbed=1.0)
    policy.choose_average()
    th.testing.assert_close(policy.decide(obs, policy.chosen), before)


def test_the_first_releases_settings_stay_and_those_it_lacked_are_todays():
    model = load("hmbsac_defaults")
    assert (model.gradient_horizon, model.gradient_steps, model.sampling, model.real_trials) == (None, 10, "ds", True)
    assert_acts_as(model, "hmbsac_defaults")
