import numpy as np
import pytest
import torch as th
from stable_baselines3 import DDPG, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext.demonstrations import record_demonstrations
from sb3_ext.envs.pixel_reach import PUCK, go_to_goal
from sb3_ext.robotics import Controller, HerReplayBuffer, PixelGoalExtractor, preload_demonstrations
from sb3_ext.robotics.her import keypoints
from tests.support import sb3_ext

TASK = "SB3Ext/PixelReach-v0"


def build(strategy):
    policy_kwargs = dict(features_extractor_class=PixelGoalExtractor, net_arch=[8])
    her = dict(replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=dict(goal_selection_strategy=strategy))
    return DDPG(
        "MultiInputPolicy", make_vec_env(TASK, 2), buffer_size=400, batch_size=8, seed=0, policy_kwargs=policy_kwargs, **her
    )


def rows(array):
    return {tuple(row) for row in np.reshape(array, (-1, 2)).tolist()}


@pytest.mark.parametrize("strategy", ["random", "future"])
def test_where_goals_come_from(strategy):
    # Each environment has one finished episode of 25 steps, and the start of another.
    buffer = build(strategy).learn(70).replay_buffer
    goals, achieved = rows(buffer._sample_goals(*np.zeros((2, 2000), int))), buffer.next_observations["achieved_goal"]
    assert goals == rows(achieved[:25] if strategy == "random" else achieved[:25, 0])


def test_a_misspelt_strategy():
    with pytest.raises(ValueError, match="Did you mean 'random'"):
        build("randm")


@pytest.mark.parametrize("strategy", ["random", "future"])
def test_demonstrations_with_images_are_relabelled(strategy):
    model = build(strategy)
    data = record_demonstrations(Controller(go_to_goal, shape=(2,)), make_vec_env(TASK, seed=0), 4)
    assert preload_demonstrations(model, data) == 100
    batch = model.replay_buffer.sample(200)
    seen = {key: part.numpy() for key, part in batch.next_observations.items()}
    expected = model.env.env_method("compute_reward", seen["achieved_goal"], seen["desired_goal"], {}, indices=0)[0]
    assert batch.rewards[:, 0].tolist() == expected.tolist() and set(expected) == {0, -1}
    assert len(rows(seen["desired_goal"])) > 4
    # Each image still shows the puck where that step's achieved goal says.
    down, across = keypoints(batch.next_observations["observation"][:, :1].float()).T * 1.16
    np.testing.assert_allclose(np.stack([across, -down], 1), seen["achieved_goal"], atol=0.05)
    assert seen["observation"].dtype == np.uint8 and seen["observation"].max() == PUCK.max()
    assert model.learn(110)._n_updates > 0


def test_keypoints():
    maps = th.zeros(1, 2, 3, 5)
    maps[0, 0, 0, 3] = 50
    th.testing.assert_close(keypoints(maps), th.tensor([[-1, 0, 0.5, 0]]))


def test_the_policy_cannot_see_the_achieved_goal():
    model = build("future")
    obs = model.env.reset()
    changed = [(model.predict(obs | {key: 0 * obs[key]})[0] != model.predict(obs)[0]).any() for key in sorted(obs)]
    assert changed == [False, True, True]


def test_the_controller_solves_it():
    assert evaluate_policy(Controller(go_to_goal, shape=(2,)), make_vec_env(TASK, seed=0), 10)[0] > -9


def test_the_zoo_takes_the_random_strategy():
    strategy = "replay_buffer_kwargs:dict(goal_selection_strategy='random')"
    sb3_ext(
        "train",
        "--algo",
        "sac",
        "--env",
        TASK,
        "-conf",
        "shipped:pixel_her",
        "-n",
        410,
        "--eval-freq",
        -1,
        "-params",
        strategy,
    )
    model = SAC.load("logs/sac/SB3Ext-PixelReach-v0_1/SB3Ext-PixelReach-v0.zip", make_vec_env(TASK))
    assert model.replay_buffer.random_goals and model._n_updates > 0
