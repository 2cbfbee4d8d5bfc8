"""Files that each release wrote still open whole. If one of these fails, write a migration: never a new file."""

import json
import pkgutil
import shutil
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_ext import HMBSAC, Feudal, MetricRL
from sb3_ext._registry import ALGORITHMS
from sb3_ext.demonstrations import load_demonstrations
from sb3_ext.experiments.results import read_results
from sb3_ext.feudal import FeudalPolicy
from sb3_ext.hmbsac.policies import HMBSACPolicy
from tests.algorithms import CONTRACTS, inputs, tiny
from tests.stored.make import FOLDER, FOLDER_2, FOLDER_3, observations
from tests.stored.names import arguments_of
from tests.support import differences, sb3_ext, snapshot

RELEASED = [name for name in ALGORITHMS if name not in ("dac", "bc", "mpc")]


def assert_acts_as(model, file):
    actions = model.predict(observations(model), deterministic=True)[0]
    np.testing.assert_allclose(actions, np.load(FOLDER / f"{file}.npy"), atol=1e-5)


def with_start_input(name, saved):
    """Feudal's LSTMs have gained an input, to which a stored model gives no weight."""
    return th.nn.functional.pad(saved, (0, 1)) if name.endswith("weight_ih_l0") and saved.ndim == 2 else saved


@pytest.mark.parametrize(
    "file",
    [
        *RELEASED,
        "hmbsac_schedules",
        "hmbsac_gp",
        *(f"../v2/{name}" for name in [*RELEASED, "dac", "bc"]),
        "../v3/hmbsac",
        "../v3/mbsac",
        "../v4/mpc",
    ],
)
def test_a_model_acts_as_it_did_and_trains_on(file):
    name = Path(file).name if Path(file).name in ALGORITHMS else "hmbsac"
    env = gym.make(CONTRACTS[name].env)
    model = ALGORITHMS[name].cls.load(FOLDER / file, env, "cpu", **inputs(name, env))
    saved, loaded = load_from_zip_file(FOLDER / file, device="cpu")[1]["policy"], model.policy.state_dict()
    if name == "feudal":
        saved, loaded = ({key: weights[key] for key in weights if "critic" not in key} for weights in (saved, loaded))
        saved = {key: with_start_input(key, weight) for key, weight in saved.items()}
    if name not in ("hmbsac", "mbsac"):
        th.testing.assert_close(loaded, saved)
    assert_acts_as(model, file)
    before = snapshot(model)
    assert differences(before, model.learn(40, reset_num_timesteps=False))
    assert model.num_timesteps == 80


@pytest.mark.parametrize("name", ["feudal", "option_ppo"])
def test_a_hierarchical_agent_gets_todays_values_for_the_settings_it_lacks(name):
    old, new = ALGORITHMS[name].cls.load(FOLDER / name), tiny(name)
    for setting in {"target_kl", "settling_threshold", "manager_gae_lambda", "goal_change_coef"} & vars(new).keys():
        assert getattr(old, setting) == getattr(new, setting)


@pytest.mark.parametrize("file", ["feudal", "../v2/feudal_recurrent"])
def test_feudals_recurrent_critics_start_afresh_and_all_else_is_kept(file):
    Feudal.load(FOLDER / file).save("again")
    model, saved = Feudal.load("again", gym.make("Pendulum-v1")), load_from_zip_file(FOLDER / file, device="cpu")[1]
    assert_acts_as(model, file)
    names = [name for name, _ in model.policy.named_parameters() if name in saved["policy"]]
    for name, moments in zip(names, saved["policy.optimizer"]["state"].values(), strict=True):
        now = model.policy.optimizer.state.get(model.policy.get_parameter(name), {})
        th.testing.assert_close(
            now, {} if "critic" in name else {key: with_start_input(name, moments[key]) for key in moments}
        )
    assert not model.policy.worker_critic[-1].weight.any() and model.learn(10).policy.worker_critic[-1].weight.any()


def test_feudals_critics_without_memory_are_kept():
    model = Feudal.load(FOLDER_2 / "feudal_plain")
    assert_acts_as(model, "../v2/feudal_plain")
    saved = load_from_zip_file(FOLDER_2 / "feudal_plain", device="cpu")[1]["policy"]
    th.testing.assert_close(model.policy.state_dict(), {key: with_start_input(key, saved[key]) for key in saved})


@pytest.mark.parametrize("name", ["feudal", "option_ppo", "option_critic", "metricrl"])
def test_critics_that_learned_from_rewards_as_they_came_keep_that_unit(name):
    model = ALGORITHMS[name].cls.load(FOLDER_2 / name)
    assert model._reward_totals.n_steps == model.num_timesteps and model._reward_totals.unit(model.gamma) == pytest.approx(1)


def test_feudals_policy_saved_alone_and_its_managers_lambda():
    assert_acts_as(FeudalPolicy.load(FOLDER_2 / "feudal_recurrent.pth", "cpu"), "../v2/feudal_recurrent")
    assert Feudal.load(FOLDER_2 / "feudal_recurrent")._manager_lambda() == 0.8


def test_a_progressive_network_that_was_warm_started_explores_only_on_a_new_task():
    as_it_left_them = {"exploration_initial_eps": 0.05, "_new_task_eps": 0.9}
    with zipfile.ZipFile(FOLDER / "pnn.zip") as old, zipfile.ZipFile("warm.zip", "w") as warm:
        for name in old.namelist():
            warm.writestr(name, json.dumps(json.loads(old.read(name)) | as_it_left_them) if name == "data" else old.read(name))
    model = ALGORITHMS["pnn"].cls.load("warm", gym.make(CONTRACTS["pnn"].env))
    assert model.exploration_schedule(1.0) == model.exploration_final_eps
    model.add_task(CONTRACTS["pnn"].env)
    assert model.learn(0).exploration_schedule(1.0) == 0.9


def test_a_policy_saved_alone_acts_as_it_did():
    assert_acts_as(HMBSACPolicy.load(FOLDER / "hmbsac_policy.pth", "cpu"), "hmbsac")


@pytest.mark.parametrize("name", ["rainbow", "option_critic"])
def test_a_replay_buffer_is_learned_from(name):
    model = tiny(name, buffer_size=50)
    model.load_replay_buffer(FOLDER / f"{name}_buffer.pkl")
    assert model.replay_buffer.size() >= 38 and model.learn(20)._n_updates > 0


def test_every_name_in_the_released_manual_takes_its_released_arguments():
    for path, released in json.loads(FOLDER.with_name("names.json").read_bytes()).items():
        now = arguments_of(pkgutil.resolve_name(path))
        assert now["positional"][: len(released["positional"])] == released["positional"], path
        assert set(released["named"]) <= set(now["named"]), path
        assert set(now["required"]) <= set(released["required"]), path


@pytest.mark.parametrize("folder", [FOLDER, FOLDER_2, FOLDER_3], ids=["v1", "v2", "v3"])
def test_a_checkpoint_resumes(folder):
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/Pendulum-v1").mkdir()
    [checkpoint] = folder.glob("*.ckpt")
    shutil.copy(checkpoint, "run/checkpoints")
    Path("signalled_31").touch()
    sb3_ext("resume", "run")
    model = HMBSAC.load("run/Pendulum-v1.zip")
    assert (model.num_timesteps, model._n_updates) == (60, 48)


def test_demonstrations_are_learned_from():
    data = load_demonstrations(FOLDER / "demonstrations.npz", gym.make("Pendulum-v1"))
    assert (data.ends.tolist(), data.final_observations.shape, data.env_id) == ([10, 20], (2, 3), "Pendulum-v1")
    assert tiny("gail", demonstrations=FOLDER / "demonstrations.npz").learn(10)._n_updates > 0


def test_exported_rules_keep_their_layout():
    MetricRL.load(FOLDER / "metricrl").export("rules.json")
    stored, written = (json.loads(path.read_bytes()) for path in (FOLDER / "rules.json", Path("rules.json")))
    assert stored.pop("feature_names") == written.pop("feature_names")
    th.testing.assert_close(stored, written)


def test_a_sweep_counts_as_finished_and_gives_its_stored_results(capsys):
    shutil.copytree(FOLDER / "swept", "swept")
    sb3_ext("sweep", FOLDER / "sweep.yml", "-f", "swept")
    assert "1 runs, of which 1 are finished" in capsys.readouterr().out
    [result] = read_results(FOLDER / "results.json")
    assert [result] == read_results(Path("swept"))
    assert result.timesteps == [40, 80]
