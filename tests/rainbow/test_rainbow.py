import itertools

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
    assert (tiny("rainbow", v_max=v_max).learn(40).logger.name_to_value["train/clipped_mass"] > 0.5) == is_clipped


def test_a_new_gamma_reaches_a_loaded_buffer():
    model = tiny("rainbow").learn(30)
    model.save("model")
    model.save_replay_buffer("replay_buffer")
    buffer = warm_start(Rainbow, "model.zip", "CartPole-v1", gamma=0.5).replay_buffer
    assert (buffer.size(), buffer.gamma) == (30, 0.5)


@pytest.mark.parametrize("bad", [dict(v_max=-1), dict(n_atoms=0), dict(noisy="false"), dict(priority_beta=2)])
def test_bad_settings(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        tiny("rainbow", **bad)
