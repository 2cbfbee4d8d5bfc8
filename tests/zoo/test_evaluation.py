"""Every run is evaluated, and its best model keeps the statistics that it was judged with."""

import argparse
import pickle
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
import pytest
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3 import PPO

from sb3_ext import BC
from sb3_ext.checkpoint import warm_start
from sb3_ext.zoo import evaluation
from sb3_ext.zoo.saved_runs import load_run
from tests.algorithms import tiny_flags
from tests.support import ToyEnv, sb3_ext, zoo

PLAYED = []


class Drifting(gym.Env):
    """Training sees ever larger numbers. With ``judged``, it sees 3, and each step is worse than the last."""

    observation_space, action_space = gym.spaces.Box(0, 1000, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, judged=False, render_mode=None):
        self.judged, self.steps = judged, 0

    def reset(self, *, seed=None, options=None):
        return np.float32([3 if self.judged else self.steps]), {}

    def step(self, action):
        self.steps += 1
        PLAYED.extend(action.tolist() * self.judged)
        return self.reset()[0], -self.steps, True, False, {}


class ScoredByAction(gym.Wrapper):
    """One step, whose reward is the action in one fixed state."""

    def reset(self, **kwargs):
        return self.env.reset(seed=0)

    def step(self, action):
        return self.env.step(action)[0], float(action[0]), True, False, {}


gym.register("Tests/Drifting-v0", Drifting, max_episode_steps=5)
gym.register("Tests/Endless-v0", ToyEnv, kwargs=dict(length=np.inf))


def test_the_best_model_and_early_ones_are_played_with_their_own_statistics(monkeypatch):
    env, run = ["--algo", "ppo", "--env", "Tests/Drifting-v0"], Path("logs/ppo/Tests-Drifting-v0_1")
    Path("own.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 32, n_steps: 8, batch_size: 8, normalize: true}")
    evaluations = ["--eval-freq", 8, "--eval-episodes", 1, "--eval-env-kwargs", "judged:True", "--save-freq", 16]
    PLAYED.clear()
    sb3_ext("train", *env, "-conf", "own.yml", "--seed", 0, *evaluations)
    judged = PLAYED.copy()
    enjoy = [*env, "-f", "logs", "--no-render", "-n", 1, "--env-kwargs", "judged:True"]
    for flags, expected in ((["--load-best"], judged[0]), (["--load-checkpoint", 16], judged[1])):
        zoo(monkeypatch, "enjoy", *enjoy, *flags)
        assert PLAYED[-1] == pytest.approx(expected, rel=1e-4)
    best = run / "best_model.zip"
    for model in (load_run(best, 0)[0], warm_start(PPO, best, "Tests/Drifting-v0")):
        seen = model.get_vec_normalize_env().normalize_obs(np.float32([3]))
        assert model.predict(seen, deterministic=True)[0].item() == pytest.approx(judged[0], rel=1e-4)
    assert pickle.loads((run / "Tests-Drifting-v0/vecnormalize.pkl").read_bytes()).obs_rms.count > 32

    # As version 0.2.0 left a run.
    (run / "best_model_vecnormalize.pkl").unlink()
    with pytest.warns(UserWarning, match="has no statistics of its own"):
        load_run(best, 0)


@pytest.mark.parametrize(
    ("algo", "n_timesteps", "typed", "expected"),
    [
        ("mbsac", 3000, [], 300),
        ("mbsac", 50, [], 100),
        ("mbsac", 10**6, [], 25_000),
        ("bc", 50_000, [], 500),
        ("mbsac", 3000, ["--eval-freq", "25000"], 25_000),
        ("mbsac", 3000, ["--eval-f=25000"], 25_000),
    ],
)
def test_the_rate_suits_the_run_unless_it_is_given(algo, n_timesteps, typed, expected, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train", "--env", "Pendulum-v1", "--eval-episodes", "1", *typed])
    manager = ExperimentManager(argparse.Namespace(), algo, "Pendulum-v1", "logs", "", n_timesteps, 25_000)
    manager.setup_experiment()
    assert manager.eval_freq == expected


@pytest.mark.parametrize("eval_freq", [1, 10_000])
def test_a_clones_last_evaluation_is_of_the_weights_that_it_keeps(eval_freq):
    flags = tiny_flags("bc", check_freq=2, patience=2, learning_rate=0.3, env_wrapper=f"{__name__}.ScoredByAction")
    sb3_ext("train", *flags, "--eval-freq", eval_freq)
    model, stored = BC.load("logs/bc/Pendulum-v1_1/Pendulum-v1"), np.load("logs/bc/Pendulum-v1_1/evaluations.npz")
    action = model.predict(gym.make("Pendulum-v1").reset(seed=0)[0], deterministic=True)[0].item()
    assert stored["timesteps"].tolist() == [*range(eval_freq, model.num_timesteps, eval_freq), model.num_timesteps]
    assert stored["results"][-1, 0] == pytest.approx(action, abs=1e-5)


def test_a_trial_that_ends_early_is_scored(monkeypatch):
    search = ["-optimize", "--n-trials", 1, "--no-optim-plots", "--storage", "sqlite:///study.db", "--study-name", "study"]
    zoo(monkeypatch, "train", *tiny_flags("bc", check_freq=1, patience=1), *search)
    assert -2000 < optuna.load_study(study_name="study", storage="sqlite:///study.db").best_value < 0


def test_an_episode_that_never_ends_is_cut(monkeypatch):
    monkeypatch.setattr(evaluation, "MIN_EPISODE_LIMIT", 15)
    with pytest.warns(UserWarning, match="cut after 15 steps"):
        sb3_ext("train", *tiny_flags("option_ppo"), "--env", "Tests/Endless-v0", "-n", 10)
    with pytest.warns(UserWarning, match="cut after 15 steps"):
        sb3_ext("resume", "logs/option_ppo/Tests-Endless-v0_1", "-n", 20)
    stored = np.load("logs/option_ppo/Tests-Endless-v0_1/evaluations.npz")
    assert (stored["timesteps"].tolist(), stored["ep_lengths"].tolist()) == ([10, 20], [[15], [15]])
