import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

import sb3_ext
from sb3_ext._registry import ALGORITHMS
from sb3_ext.common.guards import NonFiniteError
from tests.algorithms import CONTRACTS, STEPPING, WITH_POLICY, tiny
from tests.support import ACTION_SPACES, OBSERVATION_SPACES, ToyEnv, differences, snapshot


def assert_trains(model, steps=40):
    before = snapshot(model)
    after = snapshot(model.learn(steps))
    assert any("policy" in key for key in differences(before, after))
    assert not any(tensor.isnan().any() for tensor in after.values())


def test_is_exported(name):
    row = ALGORITHMS[name]
    assert row.class_name in sb3_ext.__all__
    assert getattr(sb3_ext, row.class_name) is row.cls


@pytest.mark.parametrize("obs", OBSERVATION_SPACES)
def test_observation_space_is_learned_or_refused(name, obs):
    env = ToyEnv(obs, CONTRACTS[name].actions[0])
    policy = "MultiInputPolicy" if obs.startswith("dict") else "CnnPolicy" if obs == "image" else "MlpPolicy"
    policy = policy if policy in ALGORITHMS[name].cls.policy_aliases else "MlpPolicy"
    if obs in CONTRACTS[name].observations:
        assert_trains(tiny(name, env, policy))
    else:
        with pytest.raises(ValueError, match=r"Supported observation spaces|only supports"):
            tiny(name, env, policy)


@pytest.mark.parametrize("action", ACTION_SPACES)
def test_action_space_is_learned_or_refused(name, action):
    env = ToyEnv(action=action)
    if action in CONTRACTS[name].actions:
        model = tiny(name, env)
        assert_trains(model)
        assert env.action_space.contains(model.predict(env.observation_space.sample())[0])
    else:
        with pytest.raises((AssertionError, ValueError), match="only supports"):
            tiny(name, env)


@pytest.mark.parametrize(
    ("vec_env_cls", "n_envs", "obs"), [(DummyVecEnv, 1, "box"), (DummyVecEnv, 3, "dict"), (SubprocVecEnv, 3, "box")]
)
def test_vectorised_and_normalised(name, vec_env_cls, n_envs, obs):
    obs = obs if obs in CONTRACTS[name].observations else "box"
    kwargs = dict(obs=obs, action=CONTRACTS[name].actions[0])
    env = make_vec_env(ToyEnv, n_envs, env_kwargs=kwargs, vec_env_cls=vec_env_cls, vec_env_kwargs={})
    try:
        assert_trains(tiny(name, VecNormalize(env), "MultiInputPolicy" if obs == "dict" else "MlpPolicy"), 60)
    finally:
        env.close()


@pytest.mark.parametrize(("terminates", "expected"), [(True, 1), (False, 2)])
@pytest.mark.parametrize("name", [name for name in STEPPING if name in WITH_POLICY])
def test_time_outs_bootstrap_and_terminations_do_not(name, terminates, expected, monkeypatch):
    env = ToyEnv(action=CONTRACTS[name].actions[0], length=1, terminates=terminates)
    model = tiny(name, env, gamma=0.5, **CONTRACTS[name].quick_values)
    if hasattr(model, "predict_reward"):
        monkeypatch.setattr(model, "predict_reward", lambda obs, action: np.ones(len(obs)))
    if name == "dac":
        monkeypatch.setattr(model, "_rewards", lambda steps: th.ones(len(steps.obs)))
    model.learn(200)
    obs = np.stack([env.observation_space.sample() for _ in range(50)])
    # Some critics count in typical returns, and GAIL's in mean rewards.
    unit = model._reward_totals.unit(0.5) if name in ("option_critic", "option_ppo", "feudal") else 1 + (name == "gail")
    assert unit * CONTRACTS[name].value(model, obs) == pytest.approx(expected, abs=0.3)


class Poison(gym.Wrapper):
    def __init__(self, env, what, at):
        super().__init__(env)
        self.what, self.steps_left, self.on_poison = what, at, None

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.steps_left -= 1
        if self.steps_left == 0:
            self.on_poison()
            obs, reward = (obs, np.nan) if self.what == "reward" else (obs * np.nan, reward)
        return obs, reward, *rest


@pytest.mark.parametrize(("what", "at"), [("reward", 25), ("observation", 25), ("final observation", 30)])
@pytest.mark.parametrize("name", STEPPING)
def test_nan_stops_training_before_any_weight_is_touched(name, what, at):
    env, before = Poison(ToyEnv(action=CONTRACTS[name].actions[0]), what, at), {}
    model = tiny(name, env)
    env.on_poison = lambda: before.update(snapshot(model))
    with pytest.raises(NonFiniteError, match=f"infinite {what} at step {at}"):
        model.learn(100)
    assert differences(before, model) == []
