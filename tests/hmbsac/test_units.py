"""Observations and rewards in any units, and the warnings about a wrong model or function."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TransformObservation, TransformReward

from sb3_ext.envs.point import PointEnv
from sb3_ext.hmbsac import termination_fns
from tests.algorithms import tiny


def point(scale=1.0, offset=0.0, reward_scale=1.0):
    space = gym.spaces.Box(-np.inf, np.inf, (2,))
    env = TransformObservation(gym.make("SB3Ext/Point-v0"), lambda obs: np.float32(obs * scale + offset), space)
    return TransformReward(env, lambda reward: reward * reward_scale)


@pytest.mark.parametrize("horizon", [0, 2])
@pytest.mark.parametrize(("scale", "offset", "reward_scale"), [([1e-7, 1e5], 0, 1e6), (5, [350, -80], 1e-7)])
def test_units_do_not_change_what_is_learned(horizon, scale, offset, reward_scale):
    obs, settings = np.random.default_rng(0).uniform(-1, 1, (20, 2)), dict(gradient_horizon=horizon, learning_rate=0.003)
    untrained, plain = tiny("hmbsac", point(), **settings), tiny("hmbsac", point(), **settings).learn(40)
    tiny("hmbsac", point(np.array(scale), np.array(offset), reward_scale), **settings).learn(40).save("model")
    expected = plain.predict(obs, deterministic=True)[0]
    assert abs(expected - untrained.predict(obs, deterministic=True)[0]).max() > 0.01
    np.testing.assert_allclose(
        type(plain).load("model").predict(obs * scale + offset, deterministic=True)[0], expected, atol=3e-4
    )


def complaints(env, steps=220, **kwargs):
    settings = dict(learning_starts=200, model_gradient_steps=60, model_learning_rate=0.02, model_batch_size=64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tiny("mbsac", env, **settings | kwargs).learn(steps)
    return [str(warning.message) for warning in caught if "sb3_ext" in warning.filename]


@pytest.mark.parametrize(
    ("env_kwargs", "n_expected"),
    [({}, 0), ({"exclude_current_positions_from_observation": False}, 1), ({"terminate_when_unhealthy": False}, 1)],
)
def test_a_termination_rule_that_contradicts_the_data_is_reported_once(env_kwargs, n_expected):
    said = complaints(gym.make("Hopper-v5", **env_kwargs), termination_fn=termination_fns.hopper)
    assert [message.split()[0] for message in said] == ["termination_fn"] * n_expected


@pytest.mark.parametrize(("sign", "n_expected"), [(-1, 0), (1, 1)])
def test_a_reward_function_that_contradicts_the_data_is_reported(sign, n_expected):
    said = complaints("SB3Ext/Point-v0", reward_fn=lambda obs, action, next_obs: sign * next_obs.square().sum(1))
    assert [message.split()[0] for message in said] == ["reward_fn"] * n_expected


class RandomWalk(PointEnv):
    def __init__(self):
        super().__init__()
        # The environment's own generator has the seed of the random actions, and would repeat them.
        self.generator = np.random.default_rng(7)

    def step(self, action):
        return super().step(self.generator.uniform(-0.1, 0.1, 2))


def test_a_model_that_cannot_predict_is_reported():
    [message] = complaints(RandomWalk(), 402, learning_starts=400)
    assert 'no better than "nothing changes"' in message
