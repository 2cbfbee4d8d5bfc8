"""A model that starts as a clone acts as that until it has done better in real episodes."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import A2C, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback

from sb3_ext import BC, DAC, GAIL
from sb3_ext.checkpoint import ResumableCallback, resume, warm_start
from sb3_ext.common.clone_evidence import LEAST_RADIUS, beats, next_radius
from sb3_ext.gail import cloning
from tests.support import SignalAt, differences

STATES = np.linspace(-1, 1, 50, dtype=np.float32)[:, None]
ON_POLICY, OFF_POLICY = dict(n_steps=10), dict(learning_starts=8, batch_size=8, train_freq=5, buffer_size=1000)
SETTINGS = {PPO: ON_POLICY | dict(batch_size=10, n_epochs=2), A2C: ON_POLICY, SAC: OFF_POLICY, TD3: OFF_POLICY}


class Aim(gym.Env):
    """One step. The best action is half the state, plus an offset."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, offset=0.0, pay=1.0):
        self.offset, self.pay = offset, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.state, {}

    def step(self, action):
        return self.state, -self.pay * float(abs(action - self.state / 2 - self.offset)[0]), True, False, {}

    def get_checkpoint_state(self):
        return self.state

    def set_checkpoint_state(self, state):
        self.state = state


@pytest.fixture(autouse=True)
def quick_start(monkeypatch):
    monkeypatch.setattr(cloning, "START_STEPS", 60)


@pytest.fixture(scope="module")
def clone():
    data = dict(observations=STATES, actions=STATES / 2)
    return BC("MlpPolicy", Aim(), data, learning_rate=0.02, policy_kwargs=dict(net_arch=[]), seed=0).learn(100)


def start(clone, algorithm, env, **settings):
    return clone.start(algorithm, env, seed=0, policy_kwargs=dict(net_arch=[16]), **SETTINGS[algorithm] | settings)


def acts(model):
    return model.predict(STATES, deterministic=True)[0]


class Watches(BaseCallback):
    """Notes what an evaluation would see at each step, and how far the learner is from that, in the expert's deviations."""

    def _on_training_start(self):
        self.seen, self.distances = [], []

    def _on_step(self):
        self.seen.append(acts(self.model))
        self.distances.append(np.sqrt(np.mean((acts(self.model.policy) - self.seen[-1]) ** 2)) / (STATES / 2).std())
        return True


NOISY = np.array([-1.0, 1] * 5)


@pytest.mark.parametrize(
    ("gap", "reached", "expected"),
    [(0, 0.4, 0.8), (-0.4, 0.4, 0.8), (1, 0.1, 0.4), (-0.5, 0.3, 0.15), (-9, 0.1, LEAST_RADIUS)],
)
def test_the_radius_doubles_unless_the_returns_fall_short(gap, reached, expected):
    # The standard error of the gap is 0.47.
    assert next_radius(0.4, reached, NOISY + gap, NOISY) == pytest.approx(expected)


def test_a_winner_leads_the_clone_beyond_doubt_and_matches_the_chosen_actor():
    assert [beats(NOISY + gap, NOISY, NOISY, 2) for gap in (0.9, 1.0)] == [False, True]
    assert not beats(NOISY + 5, NOISY, NOISY + 5.1, 2) and not beats(NOISY[:9] + 5, NOISY, NOISY, 2)
    # Rewards that say nothing do not stand in the way.
    assert beats(0 * NOISY, 0 * NOISY, 0 * NOISY, 2)


@pytest.mark.parametrize("algorithm", SETTINGS)
def test_ruinous_updates_reach_no_evaluation_and_no_file(clone, algorithm):
    guarded, free = (start(clone, algorithm, Aim(), learning_rate=0.3, guarded=flag) for flag in (True, False))
    first, watcher = acts(guarded), Watches()
    guarded.learn(60, [watcher, CheckpointCallback(50, ".")])
    for seen in (*watcher.seen, acts(guarded), acts(guarded.policy), acts(algorithm.load("rl_model_50_steps"))):
        np.testing.assert_array_equal(seen, first)
    assert max(watcher.distances[:10]) == 0 < max(watcher.distances) < 1 < np.abs(acts(free.learn(60)) - first).max() / 0.3


def test_the_chosen_actor_is_back_after_an_error(clone):
    def fails(locals_, globals_):
        assert locals_["self"].num_timesteps < 35
        return True

    first = acts(model := start(clone, A2C, Aim(), learning_rate=0.3))
    with pytest.raises(AssertionError):
        model.learn(60, fails)
    assert (acts(model.policy) == first).all() and "predict" not in vars(model)


def test_a_poor_clone_is_improved_on(clone):
    model = start(clone, PPO, Aim(offset=0.4), learning_rate=0.01).learn(600)
    assert np.mean(acts(model) - STATES / 2) == pytest.approx(0.4, abs=0.1)


def test_discrete_actions_are_held_too():
    data = dict(observations=np.random.default_rng(0).normal(0, 0.1, (50, 4)), actions=np.zeros(50, int))
    clone = BC("MlpPolicy", "CartPole-v1", data, policy_kwargs=dict(net_arch=[]), seed=0).learn(1)
    state = start(clone, PPO, "CartPole-v1", learning_rate=0.1).learn(400)._clone_guard
    assert 0 < state["reached"] <= state["radius"] * 1.001


def test_it_resumes_exactly_and_a_warm_start_measures_anew(clone):
    whole = start(clone, SAC, Aim(offset=0.4), learning_rate=0.01).learn(60)
    with pytest.raises(SystemExit):
        start(clone, SAC, Aim(offset=0.4), learning_rate=0.01).learn(60, [SignalAt(33), ResumableCallback(0, "run")])
    assert differences(whole, resume("run", Aim(offset=0.4))) == []
    whole.save("model")
    assert max(warm_start(SAC, "model.zip", Aim(offset=-0.4, pay=100)).learn(15)._clone_guard["clones"]) < -1


@pytest.mark.parametrize(("algorithm", "name"), [(GAIL, "cloning_steps"), (DAC, "cloning_coef")])
def test_an_imitator_is_held_by_the_expert(clone, algorithm, name):
    held, own = (clone.start(algorithm, Aim(), pretrain_steps=1, **given) for given in ({}, {name: 3}))
    assert (held._clone_guard, getattr(held, name), getattr(own, name)) == ({"unit": None}, 100, 3)
