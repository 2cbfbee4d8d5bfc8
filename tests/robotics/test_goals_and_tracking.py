import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DDPG
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_ext.robotics import ClosestGoalCallback, ExpertTracking, ExplorationGoal


def arm(fixed_goal=True, wrapper=ExplorationGoal):
    return make_vec_env("SB3Ext/ArmReach-v0", 2, 0, env_kwargs=dict(fixed_goal=fixed_goal), wrapper_class=wrapper)


def explore(env, callbacks, n_steps=400):
    settings = dict(buffer_size=1000, learning_starts=1000, policy_kwargs=dict(net_arch=[8]), seed=0)
    return DDPG("MultiInputPolicy", env, **settings).learn(n_steps, callbacks).replay_buffer


@pytest.mark.parametrize("steps", ["all", "final"])
def test_training_chases_the_closest_goal_and_evaluation_the_true_one(steps):
    evaluation = EvalCallback(arm(), n_eval_episodes=2, eval_freq=100, verbose=0)
    buffer = explore(env := arm(), [ClosestGoalCallback(steps), evaluation])
    true_goal, achieved, desired = (
        env.get_attr("unwrapped")[0].goal,
        *(buffer.next_observations[f"{kind}_goal"] for kind in ("achieved", "desired")),
    )
    assert (desired[:50] == true_goal).all()
    # An episode's goal is set as the one before ends, and so before that one's last step is seen.
    candidates = achieved[:149][slice(None) if steps == "all" else slice(49, None, 50)].reshape(-1, 3)
    assert (desired[150:200] == candidates[np.linalg.norm(candidates - true_goal, axis=1).argmin()]).all()
    np.testing.assert_array_equal(buffer.rewards[:200], env.envs[0].compute_reward(achieved[:200], desired[:200], None))
    assert evaluation.last_mean_reward == -50
    assert (evaluation.eval_env.reset()["desired_goal"] == true_goal).all()


def test_success_is_the_true_goals():
    env = ExplorationGoal(gym.make("SB3Ext/ArmReach-v0", fixed_goal=True))
    env.set_exploration_goal(env.reset(seed=0)[0]["achieved_goal"])
    env.reset(seed=0)
    _, reward, _, _, info = env.step(np.zeros(4, np.float32))
    assert (reward, info["is_success"]) == (0, False)


def test_once_it_is_reached_the_true_goal_comes_back():
    env = make_vec_env(lambda: ExplorationGoal(BitFlippingEnv(3, continuous=True)))
    explore(env, callback := ClosestGoalCallback(), 200)
    assert (callback.distance, env.get_attr("next_goal")) == (0, [None])


def test_goal_generation_says_what_it_needs():
    with pytest.raises(ValueError, match="needs a fixed goal"):
        explore(arm(fixed_goal=False), ClosestGoalCallback())
    with pytest.raises(ValueError, match="wrapped in"):
        explore(arm(wrapper=None), ClosestGoalCallback())


def tracking(**noises):
    experts = [{"tests.support.constant": {"action": action}} for action in ([1, 0, 0], [0, 0, -0.5])]
    return ExpertTracking(gym.make("SB3Ext/ArmReach-v0"), experts, **{"sensor_noise": 0, "action_noise": 0} | noises)


def test_targets_come_from_the_episodes_expert():
    env, found = tracking(), {}
    for seed in range(8):
        obs, _ = env.reset(seed=seed)
        _, reward, _, _, info = env.step(np.zeros(4, np.float32))
        found[info["task"]] = [*obs[-3:], reward, info["tracking_error"]]
    assert found["expert_0"] == pytest.approx([0.05, 0, 0, -1, 0.05], abs=1e-4)
    assert found["expert_1"] == pytest.approx([0, 0, -0.025, -0.5, 0.025], abs=1e-4)


def test_sensor_noise_changes_only_what_is_seen_and_action_noise_moves_the_arm():
    def play(**noises):
        env = tracking(**noises)
        env.reset(seed=0)
        obs, rewards, *_ = zip(*(env.step(np.zeros(4, np.float32)) for _ in range(40)), strict=True)
        return np.array(obs), np.array(rewards)

    clean, sensed, pushed = play(), play(sensor_noise=0.1), play(action_noise=0.1)
    assert (sensed[0] - clean[0]).std() == pytest.approx(0.1, rel=0.1)
    np.testing.assert_array_equal(sensed[1], clean[1])
    assert np.abs(pushed[1] - clean[1]).mean() > 0.02
