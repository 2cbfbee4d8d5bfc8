from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DDPG, HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ext.envs.arm_kinematics import forward_kinematics, reach
from sb3_ext.envs.wrappers import PadAction, PadObservation
from sb3_ext.robotics import SuccessLogCallback
from tests.support import ToyEnv


def play(env, controller, seed):
    obs, _ = env.reset(seed=seed)
    steps = []
    for _ in range(50):
        obs, reward, terminated, truncated, info = env.step(controller({key: part[None] for key, part in obs.items()})[0])
        steps.append((obs, reward, info))
    assert truncated and not terminated
    return steps


@pytest.mark.parametrize("lengths", [[0.2] * 4, [0.1, 0.3, 0.2, 0.1, 0.15], [0.22, 0.2, 0.1, 0.16, 0.16, 0.08]])
def test_mujoco_agrees_with_the_kinematics_and_goals_can_be_reached(lengths):
    env = gym.make("SB3Ext/ArmReach-v0", link_lengths=lengths)
    for seed in range(3):
        steps = play(env, reach, seed)
        seen = np.stack([obs["observation"] for obs, _, _ in steps])
        np.testing.assert_allclose(forward_kinematics(seen[:, 3::3], seen[:, 5::3])[0][:, -1], seen[:, :3], atol=1e-5)
        assert steps[-1][1] == 0 and steps[-1][2]["is_success"]


def test_jacobian():
    angles, lengths = np.random.default_rng(0).uniform(0.1, 1, (2, 1, 6))
    points, jacobian = forward_kinematics(angles, lengths)
    moved = forward_kinematics(angles + 1e-6 * np.eye(6), lengths.repeat(6, 0))[0]
    np.testing.assert_allclose((moved[:, -1] - points[:, -1]).T / 1e-6, jacobian[0], atol=1e-4)


def test_goals_and_the_sparse_reward():
    for fixed_goal, n_goals in ((True, 1), (False, 3)):
        env = gym.make("SB3Ext/ArmReach-v0", fixed_goal=fixed_goal).unwrapped
        assert len({tuple(env.reset(seed=seed)[0]["desired_goal"]) for seed in range(3)}) == n_goals
    assert env.compute_reward(np.array([[0.049, 0, 0], [0, 0.04, 0.04]]), np.zeros(3), None).tolist() == [0, -1]


@pytest.mark.parametrize(
    "bad", [dict(n_joints=3), dict(n_joints=5, link_lengths=[0.2] * 4), dict(link_lengths=[0.2, 0.2, 0.2, -1])]
)
def test_bad_arms(bad):
    with pytest.raises(ValueError, match=r"joints|link_lengths"):
        gym.make("SB3Ext/ArmReach-v0", **bad)


def test_padding():
    env = PadAction(PadObservation(ToyEnv(action="asymmetric"), 5), 3)
    obs = env.reset()[0]
    assert obs[:3].all() and obs[3:].tolist() == [0, 0]
    assert env.action(np.array([-1, 0.5, 1])).tolist() == [0, -15]
    for wrapper in (PadObservation, PadAction):
        with pytest.raises(ValueError, match="Padding to 1"):
            wrapper(ToyEnv(), 1)


def test_padded_arms_share_a_vec_env():
    def padded(n_joints):
        return PadAction(PadObservation(gym.make("SB3Ext/ArmReach-v0", n_joints=n_joints), 21), 6)

    env = DummyVecEnv([partial(padded, n_joints) for n_joints in (4, 5, 6)])
    settings = dict(
        replay_buffer_class=HerReplayBuffer, buffer_size=300, learning_starts=150, policy_kwargs=dict(net_arch=[8])
    )
    model = DDPG("MultiInputPolicy", env, **settings).learn(165)
    assert model._n_updates == 5
    assert np.count_nonzero(model.replay_buffer.observations["observation"][0, :, 5::3], axis=1).tolist() == [4, 5, 6]


def test_the_arms_take_turns_and_success_is_logged_for_each():
    class OnlyShortArms(gym.Wrapper):
        def step(self, action):
            *rest, info = self.env.step(action)
            return *rest, info | {"is_success": info["task"].endswith("4_joints")}

    env = OnlyShortArms(gym.make("SB3Ext/MultiArmReach-v0", arms=[[0.2] * 4, [0.1] * 6]))
    model, callback = DDPG("MultiInputPolicy", env, buffer_size=300, learning_starts=300), SuccessLogCallback()
    logged = model.learn(200, callback, log_interval=None).logger.name_to_value
    assert logged == {"success_rate/arm_0_4_joints": 1, "success_rate/arm_1_6_joints": 0, "rollout/steps_per_success": 50}
    assert [len(outcomes) for outcomes in callback.recent.values()] == [2, 2, 2]
