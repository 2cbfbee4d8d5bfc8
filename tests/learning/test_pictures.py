"""A CNN that runs may still be blind: a saturated or dead encoder gives every picture the same action."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext._registry import ALGORITHMS

ON_POLICY = dict(n_steps=32, batch_size=128, n_epochs=4)
OFF_POLICY = dict(buffer_size=8000, train_freq=1, batch_size=32)


class WhichSide(gym.Env):
    """Ten times, a bright square shows on a grey ground. Naming its side pays 1, so guessing earns 5."""

    observation_space = spaces.Box(0, 255, (36, 36, 1), np.uint8)
    action_space = spaces.Discrete(2)

    def show(self):
        self.side, row = self.np_random.integers(2), self.np_random.integers(4, 24)
        picture, column = np.full((36, 36, 1), 150, np.uint8), 6 + 18 * self.side
        picture[row : row + 6, column : column + 6] = 255
        return picture

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.show(), {}

    def step(self, action):
        reward, self.age = float(action == self.side), self.age + 1
        return self.show(), reward, self.age >= 10, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "n_steps", "settings"),
    [
        ("option_critic", 12_000, OFF_POLICY),
        ("option_ppo", 12_000, ON_POLICY),
        ("feudal", 40_000, ON_POLICY | dict(manager_gamma=0.5)),
        ("rainbow", 12_000, OFF_POLICY),
        ("pnn", 12_000, OFF_POLICY),
        ("unreal", 12_000, ON_POLICY),
    ],
)
def test_it_learns_from_pictures(algo, n_steps, settings):
    model = ALGORITHMS[algo].cls("CnnPolicy", make_vec_env(WhichSide, 8), gamma=0.5, seed=0, **settings).learn(n_steps)
    assert evaluate_policy(model, model.env, 16)[0] >= 9
