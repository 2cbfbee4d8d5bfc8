import argparse
import importlib
from pathlib import Path

import ale_py
import gymnasium as gym
import minigrid  # noqa: F401
import numpy as np
import optuna
import pytest
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER

from sb3_ext._registry import ALGORITHMS
from sb3_ext.common.arguments import constructor_parameters
from sb3_ext.common.schedules import make_schedule
from sb3_ext.common.yaml_files import read_mapping
from tests.algorithms import CONTRACTS, IDLE, tiny_flags
from tests.support import differences, sb3_ext, zoo


def test_train_enjoy_continue_and_inspect(name, monkeypatch, capsys):
    env, cls = CONTRACTS[name].env, ALGORITHMS[name].cls
    zoo(monkeypatch, "train", *tiny_flags(name, normalize=True), "-n", 40, "-tb", "runs", "-P")
    zoo(monkeypatch, "enjoy", "--algo", name, "--env", env, "-f", "logs", "--no-render", "-n", 400)
    assert "Mean reward" in capsys.readouterr().out

    first = f"logs/{name}/{env}_1/{env}.zip"
    zoo(monkeypatch, "train", "--algo", name, "--env", env, "-i", first, "-n", 40, "--eval-episodes", 1)
    continued = cls.load(f"logs/{name}/{env}_2/{env}.zip")
    assert (continued.num_timesteps, continued.batch_size) == (80, CONTRACTS[name].tiny["batch_size"])
    assert differences(cls.load(first), continued)

    assert np.load(f"logs/{name}/{env}_2/evaluations.npz")["timesteps"].tolist() == [80]

    sb3_ext("inspect", Path(first).parent, "--out", "views", "--episodes", 1)
    assert list(Path("views").glob("*.png"))


def test_a_plain_zoo_run_resumes(name, monkeypatch):
    env, cls = CONTRACTS[name].env, ALGORITHMS[name].cls
    flags = tiny_flags(name, learning_rate="lin_0.01", callback=[{"tests.support.SignalAt": {"step": 31}}])
    flags += ["--eval-freq", -1]
    with pytest.raises(SystemExit):
        zoo(monkeypatch, "train", *flags, "-n", 60)
    sb3_ext("resume", f"logs/{name}/{env}_1")
    zoo(monkeypatch, "train", *flags, "-n", 60)
    assert differences(*(cls.load(f"logs/{name}/{env}_{run}/{env}.zip") for run in (1, 2))) == []


def test_optimize_completes_its_trials(name, monkeypatch):
    search = ["-optimize", "--n-trials", 2, "--no-optim-plots", "--eval-episodes", 1, "--storage", "sqlite:///study.db"]
    zoo(monkeypatch, "train", *tiny_flags(name), "-n", 40, *search, "--study-name", "study")
    trials = optuna.load_study(study_name="study", storage="sqlite:///study.db").trials
    assert [trial.state for trial in trials] == [optuna.trial.TrialState.COMPLETE] * 2
    assert not [path for path in Path("logs", name).iterdir() if path.is_dir()]

    zoo(
        monkeypatch,
        "train",
        *tiny_flags(name),
        "-n",
        2,
        "--eval-freq",
        -1,
        *search[-2:],
        "--study-name",
        "study",
        "--trial-id",
        0,
    )
    [path] = Path("logs", name).glob("*_1/*.zip")
    assert ALGORITHMS[name].cls.load(path).learning_rate == trials[0].params["learning_rate"]


def test_the_search_space_holds_the_defaults(name):
    trial, row = optuna.create_study().ask(), ALGORITHMS[name]
    HYPERPARAMS_SAMPLER[name](trial, 1, 1, {})
    entry, parameters = read_mapping(row.hyperparams)["default"], constructor_parameters(row.cls)
    for key, searched in trial.distributions.items():
        for value in (parameters[key].default, entry.get(key, parameters[key].default)):
            if hasattr(searched, "choices"):
                assert value in searched.choices, key
            else:
                # A schedule is judged by its first value. A default such as None or "auto" needs a list of choices.
                assert searched.low <= make_schedule(value, key)(1) <= searched.high, key


@pytest.mark.parametrize(
    ("algo", "entry"), [(name, entry) for name in ALGORITHMS for entry in read_mapping(ALGORITHMS[name].hyperparams)]
)
def test_every_yaml_entry_builds_its_model(algo, entry, monkeypatch):
    continuous = "box" in CONTRACTS[algo].actions
    env = entry if entry != "default" else "InvertedDoublePendulum-v5" if continuous else "MountainCar-v0"
    given = {"base_policy": IDLE} if (algo, entry) == ("residual_sac", "default") else {}
    if entry == "atari":
        gym.register_envs(ale_py)
        env, given = "PongNoFrameskip-v4", {"buffer_size": 100}
    if entry.startswith("dm_control"):
        monkeypatch.setenv("MUJOCO_GL", "disable")
        importlib.import_module("shimmy")
    manager = ExperimentManager(argparse.Namespace(), algo, env, "logs", eval_freq=-1, hyperparams=given)
    model, _ = manager.setup_experiment()
    assert isinstance(model, ALGORITHMS[algo].cls)
    assert model.action_space.contains(model.predict(model.env.reset())[0][0])
