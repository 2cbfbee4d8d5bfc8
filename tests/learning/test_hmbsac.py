"""Seeded learning tests, on the shipped configs."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import HMBSAC
from sb3_ext._registry import ALGORITHMS
from sb3_ext.common.yaml_files import read_mapping
from tests.support import sb3_ext


def train(algo, env, *flags, seed=0):
    sb3_ext("train", "--algo", algo, "--env", env, "--seed", seed, "--verbose", 0, "--eval-freq", -1, *flags)
    return max(Path("logs", algo).iterdir())


def score(model, env):
    return evaluate_policy(model, make_vec_env(env, 20, seed=100), 20)[0]


@pytest.mark.parametrize("algo", ["hmbsac", "mbsac"])
def test_point_is_learned_from_imagined_data_alone(algo, learning_seed):
    # The random episodes must start from all round the circle, as the scored ones do.
    run = train(algo, "SB3Ext/Point-v0", "-n", 900, "--hyperparams", "learning_starts:800", seed=learning_seed)
    # Standing still scores -100, and the best policy about -2.4.
    assert score(ALGORITHMS[algo].cls.load(run / "SB3Ext-Point-v0.zip"), "SB3Ext/Point-v0") > -10


def test_the_entries_only_describe_their_tasks():
    plain = read_mapping(ALGORITHMS["mbsac"].hyperparams)
    assert plain["default"].keys() == {"policy", "n_timesteps"}
    assert set().union(*plain.values()) <= {"policy", "n_timesteps", "gamma", "env_wrapper", "env_kwargs"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_pendulum_is_learned_and_survives_a_warm_start(seed):
    run = train("hmbsac", "Pendulum-v1", "--save-replay-buffer", seed=seed)
    before = score(HMBSAC.load(run / "Pendulum-v1.zip"), "Pendulum-v1")
    print(f"seed {seed}, before: {before:.0f}")
    assert before >= -250
    for with_buffer in (True, False):
        model = HMBSAC.load(run / "Pendulum-v1.zip", gym.make("Pendulum-v1"), seed=seed + 10, torch_compile=True)
        if with_buffer:
            model.load_replay_buffer(run / "replay_buffer.pkl")
        updates = model._n_updates
        result = score(model.learn(400), "Pendulum-v1")
        print(f"seed {seed}, buffer {with_buffer}: {result:.0f} after {model._n_updates - updates} more updates")
        assert model._n_updates > updates and result >= -250


@pytest.mark.slow
def test_optimism_is_what_solves_the_sparse_pendulum():
    runs = [train(algo, "SB3Ext/SparsePendulum-v0", "--eval-freq", 4000, "--eval-episodes", 1) for algo in ("hmbsac", "mbsac")]
    optimistic, plain = (np.load(run / "evaluations.npz")["results"][-1].mean() for run in runs)
    assert optimistic >= 150 and optimistic - plain >= 100
