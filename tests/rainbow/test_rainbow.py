import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN

from sb3_ext import Rainbow
from sb3_ext.checkpoint import warm_start
from tests.algorithms import tiny
from tests.support import differences, snapshot

OFF = dict(double=False, dueling=False, n_atoms=1, n_steps=1, prioritized=False, noisy=False)
ON = dict(double=True, dueling=True, n_atoms=9, n_steps=3, prioritized=True, noisy=True)


def test_with_everything_off_it_updates_as_dqn_does():
    shared = dict(learning_rate=0.01, batch_size=16, learning_starts=20, target_update_interval=30, seed=0)
    ours = Rainbow("MlpPolicy", "CartPole-v1", **OFF, **shared)
    stock = DQN("MlpPolicy", "CartPole-v1", **shared)
    stock.policy.load_state_dict(ours.policy.state_dict())
    first = snapshot(ours)
    for model in (ours, stock):
        model.set_random_seed(0)
        model.learn(120)
    assert differences(first, ours)
    th.testing.assert_close(ours.policy.state_dict(), stock.policy.state_dict())


@pytest.mark.parametrize("switch", ON)
def test_each_switch_works_alone_and_changes_what_is_learned(switch):
    def q_values(**settings):
        return tiny("rainbow", learning_rate=0.05, target_update_interval=40, **settings).learn(100).q_net(th.ones(1, 4))

    for others, changed in ((OFF, ON), (ON, OFF)):
        assert not th.equal(q_values(**others), q_values(**others | {switch: changed[switch]}))


def test_noise_explores_and_is_off_when_deterministic():
    model, obs = tiny("rainbow", noise_std=5.0), np.zeros((50, 4), np.float32)
    assert model.exploration_schedule(1) == 0
    assert [len(set(model.predict(obs, deterministic=flag)[0])) for flag in (False, True)] == [2, 1]


def test_training_sets_priorities_and_anneals_beta(monkeypatch):
    model, betas = tiny("rainbow"), []
    sample = model.replay_buffer.sample_weighted
    monkeypatch.setattr(
        model.replay_buffer, "sample_weighted", lambda n, beta, env: betas.append(beta) or sample(n, beta, env)
    )
    model.learn(60)
    assert len(set(model.replay_buffer.tree[np.arange(60)])) > 20
    assert betas[0] < 0.6 and betas[-1] == 1 and all(a < b for a, b in itertools.pairwise(betas))


@pytest.mark.parametrize(("v_max", "is_clipped"), [(1, True), (100, False)])
def test_a_support_too_narrow_shows(v_max, is_clipped):
    assert (tiny("rainbow", v_min=0, v_max=v_max).learn(40).logger.name_to_value["train/clipped_mass"] > 0.5) == is_clipped


class Prizes(gym.Env):
    """One action pays 20 times the unit, and the other 3 times."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def __init__(self, unit):
        self.unit, self.state = unit, 0

    def reset(self, *, seed=None, options=None):
        self.state = 1 - self.state
        return self.state, {}

    def step(self, action):
        return self.state, self.unit * (20 if action == self.state else 3), True, False, {}


@pytest.mark.parametrize("unit", [1e3, -1e-3])
def test_values_are_learned_in_any_unit_and_the_range_is_saved(unit):
    tiny("rainbow", Prizes(unit), learning_rate=0.03, exploration_final_eps=1.0, train_freq=1).learn(150).save("model")
    values = Rainbow.load("model").q_net(th.arange(2)) / unit
    th.testing.assert_close(values, th.tensor([[20.0, 3], [3, 20]]), atol=2, rtol=0)


def test_the_range_widens_with_the_rewards_and_the_predictions_stay():
    model = tiny("rainbow", env := Prizes(1), n_atoms=51, learning_rate=0.03, exploration_final_eps=1.0, train_freq=1).learn(
        150
    )
    before = model.q_net(th.arange(2))
    env.unit, model.learning_rate = -1, 0
    model.learn(100, reset_num_timesteps=False)
    assert model.q_net.atoms[[0, -1]].tolist() == model.q_net_target.atoms[[0, -1]].tolist() == [-20, 20]
    # Within two atoms. Had the atoms only been stretched, 3 would have become -14.
    th.testing.assert_close(model.q_net(th.arange(2)), before, atol=1.6, rtol=0)


@pytest.mark.parametrize(
    ("env", "given", "expected"),
    [("CartPole-v1", {}, [0, 100]), ("Acrobot-v1", {}, [-100, 0]), ("CartPole-v1", dict(v_min=-5), [-5, 100])],
)
def test_the_range_of_the_classic_tasks(env, given, expected):
    model = tiny("rainbow", env, learning_starts=100, **given).learn(104)
    assert model.q_net.atoms[[0, -1]].tolist() == pytest.approx(expected, abs=0.01)


def test_a_new_gamma_reaches_a_loaded_buffer():
    model = tiny("rainbow").learn(30)
    model.save("model")
    model.save_replay_buffer("replay_buffer")
    buffer = warm_start(Rainbow, "model.zip", "CartPole-v1", gamma=0.5).replay_buffer
    assert (buffer.size(), buffer.gamma) == (30, 0.5)


@pytest.mark.parametrize(
    "bad", [dict(v_max=-1, v_min=0), dict(v_min=np.nan), dict(n_atoms=0), dict(noisy="false"), dict(priority_beta=2)]
)
def test_bad_settings(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        tiny("rainbow", **bad)
