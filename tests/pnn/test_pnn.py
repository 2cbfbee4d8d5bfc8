import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext import ProgressiveDQN
from sb3_ext.checkpoint import ResumableCallback, resume
from sb3_ext.envs.wrappers import ReverseAction, ReverseObservation
from tests.algorithms import tiny, tiny_flags
from tests.support import SignalAt, differences, zoo

OBS = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)


def two_tasks():
    model = tiny("pnn", policy_kwargs=dict(net_arch=[8, 6])).learn(40)
    model.add_task(ReverseAction(gym.make("CartPole-v1")))
    return model


def test_earlier_tasks_stay_bit_identical_while_every_new_weight_trains():
    model = two_tasks().learn(40)
    kept = [model.q_values(OBS, task) for task in (0, 1)]
    model.add_task(make_vec_env("CartPole-v1", 2))
    before = {name: p.detach().clone() for name, p in model.q_net.columns[2].named_parameters()}
    model.learn(80).save("model")
    assert any("scales" in name for name in before)
    assert [name for name, p in model.q_net.columns[2].named_parameters() if th.equal(p, before[name])] == []
    loaded = ProgressiveDQN.load("model")
    assert differences(model, loaded) == []
    for task, q_values in enumerate(kept):
        np.testing.assert_array_equal(loaded.q_values(OBS, task), q_values)
        np.testing.assert_array_equal(loaded.predict(OBS, task=task)[0], q_values.argmax(1))
    assert loaded.predict(OBS[0], task=0)[0].shape == ()


def test_a_new_task_starts_afresh_but_reads_the_old_column():
    model = two_tasks()
    assert (model.replay_buffer.size(), model.num_timesteps, model.exploration_rate) == (0, 0, 1)
    th.testing.assert_close(model.q_net_target.state_dict(), model.q_net.state_dict())
    before = model.q_values(OBS)
    model.q_net.columns[0].layers[0].bias.data += 1
    assert not np.array_equal(before, model.q_values(OBS))


def test_q_values_can_be_negative():
    model = two_tasks()
    model.q_net.columns[1].layers[-1].bias.data -= 100
    assert model.q_values(OBS).max() < 0


def test_a_later_task_resumes_exactly():
    unbroken = two_tasks().learn(60)
    with pytest.raises(SystemExit):
        two_tasks().learn(60, [SignalAt(31), ResumableCallback(0, "run")])
    assert differences(unbroken, resume("run", ReverseAction(gym.make("CartPole-v1")))) == []


def test_the_zoo_adds_a_task_and_keeps_the_columns(monkeypatch):
    def path(run):
        return f"logs/pnn/CartPole-v1_{run}/CartPole-v1.zip"

    flags = ["--algo", "pnn", "--env", "CartPole-v1", "-n", 40]
    zoo(monkeypatch, "train", *tiny_flags("pnn"), "-n", 40, "--save-replay-buffer")
    wrapper = "env_wrapper:'sb3_ext.envs.wrappers.ReverseObservation'"
    zoo(monkeypatch, "train", *flags, "-i", path(1), "--hyperparams", "n_tasks:2", wrapper)
    zoo(monkeypatch, "train", *flags, "-i", path(2))
    first, second, third = (ProgressiveDQN.load(path(run)) for run in (1, 2, 3))
    assert [(model.n_tasks, model.num_timesteps) for model in (second, third)] == [(2, 40), (2, 80)]
    np.testing.assert_array_equal(third.q_values(OBS, 0), first.q_values(OBS))
    assert not np.array_equal(third.q_values(OBS), second.q_values(OBS))


def test_bad_tasks_change_nothing():
    model = two_tasks()
    with pytest.raises(ValueError, match="spaces do not match"):
        model.add_task("Acrobot-v1")
    with pytest.raises(ValueError, match="task must be from 0 to 1"):
        model.predict(OBS, task=2)
    model.save("model")
    with pytest.raises(ValueError, match="has learned 2 tasks"):
        ProgressiveDQN.load("model", n_tasks=4)


def test_reversal_wrappers():
    plain, both = gym.make("CartPole-v1"), ReverseAction(ReverseObservation(gym.make("CartPole-v1")))
    np.testing.assert_array_equal(plain.reset(seed=0)[0][::-1], both.reset(seed=0)[0])
    np.testing.assert_array_equal(plain.step(0)[0][::-1], both.step(1)[0])
    assert ReverseObservation(plain, reverse=False).observation_space == both.observation_space


def test_set_parameters_brings_the_columns_along():
    trained, fresh = tiny("pnn").learn(20), tiny("pnn", seed=1)
    trained.add_task("CartPole-v1")
    fresh.set_parameters(trained.learn(20).get_parameters())
    assert differences(trained, fresh) == [] and (fresh.n_tasks, fresh._n_updates) == (2, trained._n_updates)
