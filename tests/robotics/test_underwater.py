import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext.envs.underwater import head_for_goal
from sb3_ext.robotics import Controller, DepthHistoryExtractor

ENV = "SB3Ext/UnderwaterNav-v0"


def test_the_history_moves_along():
    env = gym.make(ENV)
    env.reset(seed=0)
    first, second = (env.step(np.float32(action))[0] for action in ([0.5, 0], [0, -1]))
    assert second["action"].tolist() == [[0, 0], [0, 0], [0.5, 0], [0, -1]]
    assert all(np.array_equal(first[key][1:], second[key][:-1]) for key in first)
    assert second["goal"][-1, 2] - first["goal"][-1, 2] == pytest.approx(math.pi / 6, abs=0.05)


def test_a_pillar_on_the_left_is_seen_on_the_left():
    env = gym.make(ENV).unwrapped
    env.reset(seed=0)
    env.place, env.yaw, env.pillars = np.array([0, 0, 2.0]), 0.0, np.array([[2, 1, 0.5, 6], [3.8, 0, 0.5, 6]])
    obs = env.step(np.zeros(2))[0]
    assert obs["depth"][-1, 4].argmin() < 6
    assert obs["sonar"][-1, 0] == pytest.approx(3)


def test_visibility_modes():
    env = gym.make(ENV, visibility="random", observe_visibility=True).unwrapped
    seen, true = np.array(
        [(env.reset(seed=seed)[0]["visibility"][-1, 0], math.log(env.episode_visibility)) for seed in range(200)]
    ).T
    assert math.log(3) <= true.min() < true.max() <= math.log(39)
    assert (true.mean(), (seen - true).std()) == pytest.approx((math.log(10.8), 0.1), rel=0.15)
    assert "visibility" not in gym.make(ENV).observation_space.spaces
    with pytest.raises(ValueError, match="visibility"):
        gym.make(ENV, visibility="low")


@pytest.mark.parametrize(("n_pillars", "low", "high"), [(0, 1, 1), (6, 0.05, 0.5)])
def test_heading_for_the_goal_works_only_in_open_water(n_pillars, low, high):
    env = make_vec_env(ENV, 4, 0, env_kwargs=dict(n_pillars=n_pillars))
    returns, _ = evaluate_policy(Controller(head_for_goal, (2,)), env, 40, return_episode_rewards=True)
    assert low <= (np.array(returns) > 0).mean() <= high


@pytest.mark.parametrize("image_size", [(8, 16), (128, 160)])
def test_the_extractor_reads_every_entry(image_size):
    obs = (env := gym.make(ENV, image_size=image_size, observe_visibility=True)).reset(seed=0)[0]
    tensors = {key: th.tensor(part[None], requires_grad=True) for key, part in obs.items()}
    features = DepthHistoryExtractor(env.observation_space)(tensors)
    features.sum().backward()
    assert features.shape == (1, 512)
    assert all(tensor.grad.abs().sum() > 0 for tensor in tensors.values())
