"""HMBSAC and MBSAC of formats 1 to 3 act and forecast as they did, keep their counters, and train on by today's method."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_ext import HMBSAC, MBSAC
from sb3_ext.hmbsac import HMBSACPolicy
from tests.plants import Heater, drive
from tests.stored.make import FOLDER, FOLDER_2, FOLDER_3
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
BEHAVIOUR = np.load(FOLDER_3 / "behaviour.npz")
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


def test_the_buffer_and_the_policy_alone_are_kept():
    model = HMBSAC.load(FOLDER_2 / "hmbsac_trials", gym.make("Hopper-v5"))
    n_seen = model._ledger.n_seen
    model.load_replay_buffer(FOLDER_2 / "hmbsac_trials_buffer.pkl")
    assert len(model._replay()) == model._ledger.n_seen == n_seen == 80
    assert_acts_as(HMBSACPolicy.load(FOLDER_2 / "hmbsac_trials_policy.pth", "cpu"), "../v2/hmbsac_trials")


def test_the_first_releases_critics_keep_their_values_and_its_actor_survives_its_first_scales():
    model, saved = load("hmbsac"), load_from_zip_file(FOLDER / "hmbsac", device="cpu")[1]["policy"]
    policy, inputs = model.policy, th.randn(9, 4)
    old = policy.critic.function([saved[f"critic.weights.{i}"] for i in range(4)], th.nn.functional.pad(inputs, (0, 3)))
    th.testing.assert_close(policy.values[0] + policy.values[1] * policy.critic(inputs), old)
    before = policy.decide(inputs[:, :3], deterministic=True)
    policy.rescale(5 * th.randn(50, 3) + 2, is_trained=True)
    th.testing.assert_close(policy.decide(inputs[:, :3], deterministic=True), before)


def test_the_first_releases_settings_stay_and_those_it_lacked_are_todays():
    model = load("hmbsac_defaults")
    assert (model.gradient_horizon, model.gradient_steps, model.sampling, model.move_cost) == (None, 10, "ds", None)
    assert_acts_as(model, "hmbsac_defaults")


def assert_behaves_as(policy, name):
    state = None
    for obs, expected in zip(BEHAVIOUR[f"{name}_obs"], BEHAVIOUR[f"{name}_actions"], strict=True):
        action, state = policy.predict(obs, state, state is None, deterministic=True)
        assert action == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("name", ["hmbsac_plant", "mbsac_setpoint", "hmbsac_choices"])
def test_format_3_acts_and_forecasts_as_it_did(name):
    load(f"../v3/{name}").save("again")
    model, obs, actions = (
        (HMBSAC if "hmbsac" in name else MBSAC).load("again"),
        *(BEHAVIOUR[f"{name}_{x}"] for x in ("obs", "actions")),
    )
    assert_behaves_as(model.policy, name)
    result = model.simulate(obs[-1], actions[-1:].repeat(3, 0), 4000, past=(obs[:-1], actions[:-1]))
    (mean, std), (reward, spread) = BEHAVIOUR[f"{name}_next"][:, 0], BEHAVIOUR[f"{name}_reward"][:, 0]
    assert (abs(result.observations[:, 0].mean(0) - mean) <= 0.3 * std + 1e-3).all()
    assert result.observations[:, 0].std(0) == pytest.approx(std, rel=0.5)
    assert abs(result.rewards[:, 0].mean() - reward) <= spread + 0.01


@pytest.mark.filterwarnings("ignore:The task seems")
def test_a_plant_of_format_3_keeps_its_steps_its_limits_its_backup_and_the_regime_that_it_had_left():
    assert_behaves_as(HMBSACPolicy.load(FOLDER_3 / "hmbsac_plant_policy.pth", "cpu"), "hmbsac_plant")
    model = load("../v3/hmbsac_plant")
    assert (model.replay_buffer.size(), len(model._replay()), model._gate.backup.bank.controllers[0].total != 0) == (
        1070,
        70,
        True,
    )
    with pytest.warns(UserWarning, match="as it was before its change"):
        drive(model, Heater(), 50)
    applied = model.policy.unscale_action(model.replay_buffer.actions[1069:1089, 0])
    assert len(model._replay()) > 1000 and model._gate.n_guarded == 120 and abs(np.diff(applied, axis=0)).max() <= 15
