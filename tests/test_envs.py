import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium.utils.env_checker import check_env

from sb3_ext.envs import sparse_pendulum


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric)")
@pytest.mark.parametrize("env_id", [env_id for env_id in gym.registry if env_id.startswith("SB3Ext/")])
def test_passes_gymnasiums_checker(env_id):
    env = gym.make(env_id, render_mode="rgb_array").unwrapped
    check_env(env)
    assert env.render().min() < 255


def test_point():
    env = gym.make("SB3Ext/Point-v0")
    start, _ = env.reset(seed=0)
    obs, reward, *_ = env.step(np.float32([5, -0.05]))
    assert np.linalg.norm(start) == pytest.approx(1)
    assert obs - start == pytest.approx([0.1, -0.05], abs=1e-6)
    assert reward == pytest.approx(-obs @ obs)


def test_sparse_pendulum_reward():
    next_obs = th.tensor([[1.0, 0, 0.5], [0.85, 0, 0], [1, 0, -1], [-1, 0, 0], [1, 0, 0]])
    action = th.tensor([[0.1], [0], [0], [1], [-0.2]])
    assert sparse_pendulum.reward(None, action, next_obs).tolist() == pytest.approx(
        [1, 0.1, 0.1, -0.2, 1 - 0.2 * 0.9], abs=1e-5
    )


def test_sparse_pendulum_pays_nothing_at_rest_and_cannot_be_lifted_in_one_swing():
    env = gym.make("SB3Ext/SparsePendulum-v0")
    for torque, total in ((0, 0), (1, -80)):
        env.reset()
        steps = [env.step(np.float32([torque])) for _ in range(400)]
        assert sum(step[1] for step in steps) == pytest.approx(total, abs=1e-3)
        assert max(step[0][0] for step in steps) < 0.5
        assert steps[-1][3] and not steps[-2][3]


def test_sparse_pendulum_step():
    env = gym.make("SB3Ext/SparsePendulum-v0").unwrapped
    env.angle, env.speed = math.pi / 2, 2.0
    assert env.step(np.float32([0.5]))[0][2] == pytest.approx(2 + (9.81 / 0.5 + (0.5 - 0.01) / 0.075) / 80)
