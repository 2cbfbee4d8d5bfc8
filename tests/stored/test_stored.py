"""Files that the first release wrote still open whole. If one of these fails, write a migration: never a new file."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_ext import HMBSAC, MetricRL
from sb3_ext._registry import ALGORITHMS
from sb3_ext.demonstrations import load_demonstrations
from sb3_ext.experiments.results import read_results
from tests.algorithms import CONTRACTS, inputs, tiny
from tests.stored.make import FOLDER, observations
from tests.support import differences, sb3_ext, snapshot


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_model_acts_as_it_did_and_trains_on(name):
    env = gym.make(CONTRACTS[name].env)
    model = ALGORITHMS[name].cls.load(FOLDER / name, env, "cpu", **inputs(name, env))
    th.testing.assert_close(model.policy.state_dict(), load_from_zip_file(FOLDER / name, device="cpu")[1]["policy"])
    np.testing.assert_allclose(
        model.predict(observations(model), deterministic=True)[0], np.load(FOLDER / f"{name}.npy"), atol=1e-5
    )
    before = snapshot(model)
    assert differences(before, model.learn(40, reset_num_timesteps=False))
    assert model.num_timesteps == 80


def test_a_checkpoint_resumes():
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/Pendulum-v1").mkdir()
    [checkpoint] = FOLDER.glob("*.ckpt")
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
