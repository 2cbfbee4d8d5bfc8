"""Errors, signals and odd folders, none of which may cost a user their steps."""

import json
import os
import shutil
import signal
import sys
import time
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_ext.checkpoint import ResumableCallback, resume
from sb3_ext.checkpoint.signals import ECHO_SECONDS
from sb3_ext.common.guards import NonFiniteError
from sb3_ext.experiments.results import read_results
from sb3_ext.zoo.saved_runs import load_run
from tests.algorithms import CONTRACTS, STEPPING, tiny
from tests.checkpoint.test_exact_resume import flags, signal_at
from tests.checkpoint.test_run_folder import RUN, small_sac, steps_kept
from tests.support import Fails, SignalAt, python, sb3_ext, zoo


@pytest.mark.parametrize("name", STEPPING)
def test_an_error_in_the_environment_writes_a_checkpoint(name):
    model = tiny(name, Fails(gym.make(CONTRACTS[name].env)))
    with pytest.raises(ConnectionError):
        model.learn(40, ResumableCallback(0, "run"))
    assert steps_kept("run") == [0, 25]
    assert "train" not in vars(model)
    Path("mended").touch()
    assert resume("run", Fails(gym.make(CONTRACTS[name].env))).num_timesteps >= 40


def test_a_dead_worker_loses_neither_the_buffer_nor_the_monitors_rows():
    def env():
        options = dict(env_kwargs=dict(max_episode_steps=10), wrapper_class=Fails, vec_env_cls=SubprocVecEnv)
        return make_vec_env("Pendulum-v1", 2, monitor_dir="run", monitor_kwargs=dict(override_existing=fresh), **options)

    fresh = True
    model = SAC("MlpPolicy", env(), learning_starts=1000, buffer_size=1000, policy_kwargs=dict(net_arch=[4]))
    with pytest.raises((EOFError, ConnectionError)):
        model.learn(80, ResumableCallback(0, "run"))
    Path("mended").touch()
    fresh = False
    resumed = resume("run", env())
    resumed.env.close()
    np.testing.assert_array_equal(resumed.replay_buffer.actions[:25], model.replay_buffer.actions[:25])
    assert np.flatnonzero(resumed.replay_buffer.dones[:, 0]).tolist() == [9, 19, 24, 34]
    assert len(load_results("run")) == 6


def test_statistics_that_nan_has_reached_do_not_displace_a_good_checkpoint():
    env = VecNormalize(make_vec_env("Pendulum-v1", wrapper_class=Fails, wrapper_kwargs=dict(with_nan=True)))
    with pytest.raises(NonFiniteError):
        tiny("residual_sac", env).learn(40, ResumableCallback(20, "run"))
    assert steps_kept("run") == [0, 20]


def test_the_zoo_keeps_a_run_that_failed_in_its_warm_up():
    with pytest.raises(ConnectionError):
        sb3_ext(*flags("dqn", learning_starts=1000, env_wrapper="tests.support.Fails"))
    assert steps_kept(RUN) == [0, 25]


def test_checkpoints_are_periodic_by_default():
    sb3_ext(*flags("dqn", "-n", 2000, "--eval-freq", -1, learning_starts=5000, train_freq=4))
    assert steps_kept(RUN) == [1600, 1800, 2000]


def test_checkpoints_by_the_clock(monkeypatch):
    model = small_sac()
    monkeypatch.setattr(time, "monotonic", lambda: float(model.num_timesteps))
    model.learn(25, ResumableCallback(0, "run", keep=5, save_seconds=10))
    assert steps_kept("run") == [0, 10, 20, 25]


class RefusesToStart(ConvertCallback):
    def __init__(self):
        super().__init__(None)

    def _on_training_start(self):
        assert not Path("refuse").exists(), "refused"


@pytest.mark.parametrize("more", [["--device", "gpu"], []])
def test_a_failed_resume_leaves_every_file_as_it_was(more):
    sb3_ext(*flags("dqn", "--eval-freq", 50, "--eval-episodes", 1, "--save-freq", 40, callback=f"{__name__}.RefusesToStart"))
    (RUN / "checkpoints/step_111.ckpt").write_bytes(b"damaged")
    Path("refuse").touch()

    def files():
        return {path: path.read_bytes() for path in RUN.rglob("*") if path.is_file() and path.name != ".lock"}

    before = files()
    with pytest.warns(UserWarning, match="damaged"), pytest.raises((RuntimeError, AssertionError), match=r"gpu|refused"):
        sb3_ext("resume", RUN, "-n", 200, *more)
    assert files() == before


def test_a_new_total_survives_a_kill_on_the_first_step(monkeypatch):
    sb3_ext(*flags("dqn", learning_rate=0.01))
    step = CartPoleEnv.step

    def leaves_a_copy(self, action):
        if not Path("killed").exists():
            shutil.copytree(RUN, "killed")
        return step(self, action)

    monkeypatch.setattr(CartPoleEnv, "step", leaves_a_copy)
    sb3_ext("resume", RUN, "-n", 150)
    sb3_ext("resume", "killed")
    assert json.loads(Path("killed/summary.json").read_bytes())["num_timesteps"] == 150


@pytest.mark.parametrize(("name", "ending"), [("SIGTERM", SystemExit), ("SIGINT", KeyboardInterrupt)])
def test_a_signal_in_the_last_rollout_still_stops_the_program(name, ending):
    model = PPO("MlpPolicy", "Pendulum-v1", n_steps=16, batch_size=16, n_epochs=1)
    with pytest.raises(ending):
        model.learn(16, [SignalAt(5, name), ResumableCallback(0, "run")])
    assert steps_kept("run") == [0, 16]


@pytest.mark.parametrize(("pause", "kept"), [(0.0, [0, 1]), (2 * ECHO_SECONDS, [0])])
def test_a_second_sigterm_ends_a_stuck_run_but_an_echo_does_not(pause, kept, monkeypatch, request):
    before, clock = signal.signal(signal.SIGTERM, lambda *_: None), [0.0]
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before))
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def twice(*_):
        signal.raise_signal(signal.SIGTERM)
        clock[0] += pause
        signal.raise_signal(signal.SIGTERM)
        return True

    with pytest.raises(SystemExit):
        small_sac().learn(10, [ConvertCallback(twice), ResumableCallback(0, "run")])
    assert steps_kept("run") == kept


def test_numpy_numbers_in_a_stock_models_optimiser_and_total():
    kwargs = dict(net_arch=[4], optimizer_kwargs=dict(eps=np.float64(1e-7)))
    SAC("MlpPolicy", "Pendulum-v1", policy_kwargs=kwargs).learn(np.int64(3), ResumableCallback(0, "run"))
    assert resume("run", "Pendulum-v1", total_timesteps=5).num_timesteps == 5


def test_brackets_in_folder_names(monkeypatch, capsys):
    for _ in range(2):
        sb3_ext(*flags("dqn", "-f", "logs [old]", "-tb", "tb [old]", "-n", 4))
    assert sorted(os.listdir("logs [old]/dqn")) == ["CartPole-v1_1", "CartPole-v1_2"]
    assert sorted(os.listdir("tb [old]/CartPole-v1")) == ["DQN_1", "DQN_2"]
    zoo(monkeypatch, "enjoy", "--algo", "dqn", "--env", "CartPole-v1", "-f", "logs [old]", "--no-render", "-n", 1)
    assert "id=2" in capsys.readouterr().out


def test_links_to_runs_and_models():
    sb3_ext(*flags("dqn", "--eval-freq", 50, "--eval-episodes", 1, normalize=True))
    Path("chosen").mkdir()
    for name in ("latest", "again"):
        Path("chosen", name).symlink_to(RUN.absolute())
    assert read_results(Path("chosen")) == read_results(Path("logs"))
    Path("model.zip").symlink_to(RUN / "CartPole-v1.zip")
    assert isinstance(load_run(Path("model.zip"), 0)[1], VecNormalize)
    tiny("pnn").save("model.zip")
    assert Path("model.zip").is_symlink() and type(tiny("pnn")).load(RUN / "CartPole-v1.zip").num_timesteps == 0


def test_a_normalised_run_is_never_played_raw():
    sb3_ext(*flags("dqn", "--save-freq", 60, normalize=True))
    (RUN / "rl_model_vecnormalize_60_steps.pkl").unlink()
    with pytest.warns(UserWarning, match="no statistics of its own"):
        assert isinstance(load_run(RUN / "rl_model_60_steps.zip", 0)[1], VecNormalize)
    (RUN / "CartPole-v1/vecnormalize.pkl").unlink()
    with pytest.raises(FileNotFoundError, match="statistics are missing"):
        load_run(RUN, 0)


def test_a_run_with_local_modules_resumes_from_any_folder():
    Path("project").mkdir()
    Path("project/mine.py").write_text("import gymnasium\ngymnasium.register('Mine-v0', 'tests.support:ToyEnv')")
    script = Path(sys.executable).with_name("sb3-ext")
    python(script, "train", "--algo", "mbsac", "--env", "Mine-v0", "--gym-packages", "mine", "-n", 5, cwd="project")
    assert "at step 5 of 10" in python(script, "resume", "project/logs/mbsac/Mine-v0_1", "-n", 10).stdout


def test_a_tracked_run_goes_on_in_the_same_run(monkeypatch):
    calls, run = [], SimpleNamespace(id="abc", config=SimpleNamespace(setdefaults=lambda _: None))
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(run=run, init=lambda **given: calls.append(given) or run))
    with pytest.raises(SystemExit):
        sb3_ext(*flags("dqn", "--track", "--wandb-project-name", "mine", callback=[signal_at(9)]))
    sb3_ext("resume", RUN)
    first, second = calls
    assert (second["id"], second["resume"]) == ("abc", "allow")
    assert all(first[key] == second[key] for key in ("name", "project", "entity", "sync_tensorboard"))


def test_a_resume_holds_the_replay_buffer_once():
    model = small_sac(buffer_size=1_000_000)
    model.replay_buffer.full = True
    model.replay_buffer.rewards[:, 0] = np.arange(1_000_000)
    size = sum(getattr(value, "nbytes", 0) for value in vars(model.replay_buffer).values())
    model.learn(2, ResumableCallback(0, "run"))
    tracemalloc.start()
    try:
        resumed = resume("run", "Pendulum-v1", total_timesteps=4)
        assert tracemalloc.get_traced_memory()[1] < 1.3 * size
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(resumed.replay_buffer.rewards[4:], model.replay_buffer.rewards[4:])


def test_a_loaded_buffer_of_another_size_is_resumed():
    small_sac(buffer_size=50).learn(30).save_replay_buffer("buffer.pkl")
    model = small_sac(buffer_size=10)
    model.load_replay_buffer("buffer.pkl")
    model.learn(2, ResumableCallback(0, "run"))
    np.testing.assert_array_equal(resume("run", "Pendulum-v1").replay_buffer.actions, model.replay_buffer.actions)


def test_a_save_of_the_buffer_that_fails_leaves_the_earlier_file():
    model = tiny("rainbow").learn(5)
    model.save_replay_buffer("steps")
    model.learn(5).replay_buffer.unsaveable = (step for step in range(1))
    with pytest.raises(TypeError, match="pickle"):
        model.save_replay_buffer("steps")
    n_steps = model.replay_buffer.size()
    model.load_replay_buffer("steps")
    assert (2 * model.replay_buffer.size(), os.listdir()) == (n_steps, ["steps.pkl"])
