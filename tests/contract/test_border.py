"""Environments that reuse their arrays, reset themselves or leave entries blank."""

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_ext.common.border import STANDS_IN, Border
from sb3_ext.common.replay import has_outcome
from sb3_ext.common.spaces import take
from tests.algorithms import CONTRACTS, OFF_POLICY, STEPPING, tiny
from tests.support import ToyEnv, differences, snapshot


def toys(name, **options):
    return make_vec_env(lambda: ToyEnv(action=CONTRACTS[name].actions[0], length=4, **options), 2)


class Thrifty(VecEnvWrapper):
    """It writes into the actions, returns the same arrays and dicts every time, and gives None for what does not apply."""

    def reset(self):
        self.kept = self.venv.reset(), np.zeros(2, np.float32), np.zeros(2, bool), [{}, {}]
        return self.kept[0]

    def step_async(self, actions):
        super().step_async(actions.copy())
        actions[:] = 0

    def step_wait(self):
        *arrays, infos = self.venv.step_wait()
        for kept, array in zip(self.kept, arrays, strict=False):
            kept[:] = array
        for kept, info in zip(self.kept[3], infos, strict=True):
            kept |= dict.fromkeys(["episode", "terminal_observation", "TimeLimit.truncated"])
            kept |= {key: value for key, value in info.items() if value is not False}
        return self.kept


@pytest.mark.parametrize("name", STEPPING)
def test_reused_arrays_and_blank_infos_change_nothing(name):
    plain = snapshot(tiny(name, toys(name)).learn(40))
    assert differences(plain, tiny(name, Thrifty(toys(name))).learn(40)) == []


class Careless(ToyEnv):
    """It writes every observation into one array, but gives a list at a termination."""

    array = np.zeros(3, np.float32)

    def reset(self, **options):
        self.array[:], info = 0, super().reset(**options)[1]
        return self.array, info

    def step(self, action):
        _, reward, terminated, truncated, info = super().step(action)
        self.array[:] = self.age / 2
        return [self.array.tolist()] * terminated or self.array, reward, terminated, truncated, info


def final_info(env):
    env = Border(env)
    env.reset()
    before, _, _, _ = env.step(np.zeros((1, 2), np.float32))
    return take(before, 0), env.step(np.zeros((1, 2), np.float32))[3][0]


@pytest.mark.parametrize("terminates", [False, True])
def test_final_observations_are_copied_and_shaped(terminates):
    env = DummyVecEnv([lambda: Careless(length=2, terminates=terminates)])
    assert final_info(env)[1]["terminal_observation"].tolist() == [1, 1, 1]
    assert type(env.envs[0]) is Careless and "step_wait" not in vars(env)


class ResetsItself(VecEnvWrapper):
    def __init__(self, venv, reports):
        super().__init__(venv)
        self.reports = reports

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        obs, rewards, dones, infos = self.venv.step_wait()
        for index in np.flatnonzero(dones):
            del infos[index]["terminal_observation"]
            if self.reports:
                infos[index]["terminal_observation"] = take(obs, index)
        return obs, rewards, dones, infos


@pytest.mark.parametrize(
    ("obs", "wrap"),
    [
        ("dict", VecNormalize),
        ("box", lambda env: VecNormalize(VecFrameStack(env, 3))),
        ("image", lambda env: VecTransposeImage(VecFrameStack(env, 2))),
    ],
)
def test_a_reset_is_told_from_a_final_observation_through_wrappers(obs, wrap):
    class Honest(DummyVecEnv):
        pass

    assert STANDS_IN not in final_info(wrap(Honest([lambda: ToyEnv(obs, length=2)])))[1]
    before, info = final_info(wrap(ResetsItself(DummyVecEnv([lambda: ToyEnv(obs, length=2)]), True)))
    np.testing.assert_equal(info["terminal_observation"], before)


def test_an_episode_of_a_plain_environment_may_end_where_the_next_begins():
    env = ToyEnv(length=2)
    env.observation_space.sample = lambda: np.zeros(3, np.float32)
    assert STANDS_IN not in final_info(DummyVecEnv([lambda: env]))[1]


@pytest.mark.parametrize("name", STEPPING)
def test_no_reset_is_learned_from(name):
    missing, reset = (tiny(name, VecNormalize(ResetsItself(toys(name), reports))).learn(40) for reports in (False, True))
    assert differences(missing, reset) == [] and reset._n_updates > 0
    if name in OFF_POLICY:
        buffer, rows = reset.replay_buffer, np.arange(20)
        assert has_outcome(buffer, rows, rows % 2).tolist() == [True, True, True, False] * 5
        assert buffer.timeouts[3:20:4].all()
