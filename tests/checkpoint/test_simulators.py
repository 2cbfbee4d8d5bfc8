"""Tasks whose state lies in a simulator of another package."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext.checkpoint import ResumableCallback, resume
from sb3_ext.checkpoint.environments import capture_env, restore_env
from tests.support import SignalAt, differences, snapshot

PACKAGES = {"LunarLander": "Box2D", "BipedalWalker": "Box2D", "dm_control": "shimmy.dm_control_compatibility"}
QUICK_ROAD = dict(config=dict(vehicles_count=4, duration=7))


def build(env_id, **kwargs):
    pytest.importorskip(next((package for start, package in PACKAGES.items() if env_id.startswith(start)), "highway_env"))
    return make_vec_env(lambda: gym.make(env_id, **kwargs))


def play(env, n_steps):
    env.action_space.seed(0)
    return [env.step(np.array([env.action_space.sample()]))[:3] for _ in range(n_steps)]


def copied(first, second):
    return restore_env(second, pickle.loads(pickle.dumps(capture_env(first))))


@pytest.mark.parametrize(
    ("env_id", "kwargs", "n_steps"),
    [
        ("LunarLander-v3", dict(enable_wind=True), 150),
        ("LunarLanderContinuous-v3", dict(render_mode="rgb_array"), 150),
        ("dm_control/reacher-hard-v0", dict(max_episode_steps=7), 10),
        ("dm_control/cartpole-swingup-v0", dict(task_kwargs=dict(time_limit=0.07)), 10),
        ("dm_control/hopper-stand-v0", dict(max_episode_steps=40), 70),
        ("highway-fast-v0", QUICK_ROAD, 10),
        ("parking-v0", dict(config=dict(duration=1.5)), 10),
    ],
)
def test_it_goes_on_as_it_would_have_through_later_episodes(env_id, kwargs, n_steps):
    first, second, third = (build(env_id, **kwargs) for _ in range(3))
    first.reset()
    # As at a run's first checkpoint, and then at a later one.
    for other in (second, third):
        assert copied(first, other) == []
        expected = play(first, n_steps)
        np.testing.assert_equal(play(other, n_steps), expected)
        assert any(dones[0] for *_, dones in expected)


def test_a_lander_resumes_exactly_twice():
    def model():
        return A2C("MlpPolicy", build("LunarLander-v3"), seed=0, n_steps=20, policy_kwargs=dict(net_arch=[4]))

    with pytest.raises(SystemExit):
        model().learn(200, [SignalAt(30), SignalAt(50), ResumableCallback(0, "run")])
    with pytest.raises(SystemExit):
        resume("run", build("LunarLander-v3"), [SignalAt(30), SignalAt(50)])
    assert differences(snapshot(model().learn(200)), resume("run", build("LunarLander-v3"))) == []


def test_a_lander_whose_episode_cannot_be_played_again_is_named():
    unwatched, changed = build("LunarLander-v3"), build("LunarLander-v3", enable_wind=True)
    for env in (unwatched, changed):
        env.reset()
    capture_env(changed)
    for env in (unwatched, changed):
        play(env, 5)
        env.envs[0].unwrapped.wind_power = 1.0
        assert copied(env, build("LunarLander-v3")) == ["LunarLander"]


@pytest.mark.parametrize(
    ("env_id", "observation", "name"),
    [
        ("BipedalWalker-v3", None, "BipedalWalker"),
        (
            "highway-fast-v0",
            dict(type="GrayscaleObservation", observation_shape=(8, 8), stack_size=1, weights=[1, 0, 0]),
            "HighwayEnvFast",
        ),
    ],
)
def test_what_cannot_be_captured_is_named(env_id, observation, name, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    first, second = (build(env_id, **dict(config=dict(observation=observation)) if observation else {}) for _ in range(2))
    first.reset()
    assert copied(first, second) == [name]
