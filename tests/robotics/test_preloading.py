import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_ext.demonstrations import load_demonstrations
from sb3_ext.robotics import preload_demonstrations
from tests.algorithms import tiny


def episodes(finals=True, **changes):
    """Three steps and a termination, then four and a time-out. Every number tells its step."""
    codes = np.array([0, 1, 2, 9, 3, 4, 5, 6, 7] if finals else range(7)) / 10
    steps = np.arange(7)
    fields = dict(observations=codes[:, None].repeat(3, 1), actions=steps / 5, rewards=steps, terminations=steps == 2)
    return fields | changes


def sac(env="Pendulum-v1", policy="MlpPolicy", **kwargs):
    return SAC(policy, env, policy_kwargs=dict(net_arch=[8]), **{"buffer_size": 2000} | kwargs)


def stored(buffer):
    """Each environment's (observation, next observation, action, reward, done, timed out), in tenths where they are codes."""
    codes = [10 * array[..., -1] for array in (buffer.observations, buffer.next_observations, buffer.actions)]
    return np.stack([*codes, buffer.rewards, buffer.dones, buffer.timeouts], 2)[: buffer.pos].swapaxes(0, 1).round(3).tolist()


def test_steps_are_raw_scaled_and_shared_among_the_environments():
    model = sac(VecNormalize(make_vec_env("Pendulum-v1", 2)))
    model.env.obs_rms.mean += 5
    assert preload_demonstrations(model, episodes()) == 7
    assert stored(model.replay_buffer) == [
        [[0, 1, 0, 0, 0, 0], [1, 2, 1, 1, 0, 0], [2, 9, 2, 2, 1, 0], [3, 4, 3, 3, 1, 1]],
        [[4, 5, 4, 4, 0, 0], [5, 6, 5, 5, 0, 0], [6, 7, 6, 6, 1, 1], [0, 1, 0, 0, 1, 1]],
    ]


def test_without_final_observations_a_cut_episode_loses_its_last_step():
    model = sac()
    assert preload_demonstrations(model, episodes(finals=False)) == 6
    [rows] = stored(model.replay_buffer)
    assert (rows[2][4:], rows[-1]) == ([1, 0], [5, 6, 5, 5, 1, 1])


@pytest.mark.parametrize("logged", [None, np.ones(7)])
def test_reward_fn_sees_real_steps_in_the_environments_units(logged):
    def reward_fn(obs, action, next_obs):
        assert len(obs) == 6
        return 1000 * obs[:, 0] + 100 * next_obs[:, 0] + 5 * action[:, 0]

    preload_demonstrations(model := sac(), episodes(finals=False, rewards=logged), reward_fn=reward_fn)
    np.testing.assert_allclose(model.replay_buffer.rewards[:6, 0], [10, 121, 232, 343, 454, 565], rtol=1e-6)
    for wrong, message in ((lambda obs, *_: obs, r"shape \(7, 3\)"), (lambda *_: np.full(7, np.nan), "nan at step 0")):
        with pytest.raises(ValueError, match=f"reward_fn .*{message}"):
            preload_demonstrations(model, episodes(), reward_fn=wrong)
    assert model.replay_buffer.size() == 6


def test_frames_are_stacked():
    preload_demonstrations(model := sac(VecFrameStack(make_vec_env("Pendulum-v1"), 2)), episodes())
    np.testing.assert_allclose(model.replay_buffer.observations[3:5, 0, ::3], [[0, 0.3], [0.3, 0.4]])


def test_her_relabels_them_and_missing_rewards_are_computed():
    env = gym.make("SB3Ext/ArmReach-v0", fixed_goal=True)
    data = load_demonstrations("shipped:SB3Ext-ArmReach-v0", env)
    model = sac(env, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer)
    preload_demonstrations(model, data.fields() | {"rewards": None})
    np.testing.assert_array_equal(model.replay_buffer.rewards[: len(data), 0], data.rewards)
    assert set(model.replay_buffer.ep_length[: len(data), 0]) == {50}
    assert len(model.replay_buffer.sample(100).observations["desired_goal"].unique(dim=0)) > 20


@pytest.mark.parametrize("make", [lambda: DQN("MlpPolicy", "CartPole-v1", buffer_size=50, n_steps=3), lambda: tiny("rainbow")])
def test_n_step_and_prioritised_buffers(make):
    data = dict(observations=np.zeros((4, 4)), actions=[1, 1, 1], rewards=[1, 1, 1], terminations=[0, 0, 1])
    preload_demonstrations(model := make(), data)
    assert model.replay_buffer.sample(60).rewards.unique().tolist() == pytest.approx([1, 1.99, 2.9701])


@pytest.mark.parametrize(
    ("make", "data", "message"),
    [
        (sac, episodes(rewards=None), "no rewards"),
        (sac, episodes(actions=None), "lacks the actions"),
        (lambda: sac(buffer_size=5), episodes(), "buffer_size=5"),
        (lambda: PPO("MlpPolicy", "Pendulum-v1"), episodes(), "off-policy"),
    ],
)
def test_refusals(make, data, message):
    with pytest.raises(ValueError, match=message):
        preload_demonstrations(make(), data)
