import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO, TD3, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import ResidualSAC
from sb3_ext.checkpoint import ResumableCallback, resume
from sb3_ext.envs.arm_kinematics import reach
from sb3_ext.residual_sac.views import figures
from sb3_ext.robotics import Controller
from sb3_ext.viewing import ViewOptions
from tests.algorithms import tiny
from tests.plants import PI, AsController, Heater, mean_return
from tests.support import SignalAt, ToyEnv, differences, python, snapshot

OBS = np.random.default_rng(0).uniform(-1, 1, (20, 3)).astype(np.float32)


def damp(obs):
    return -0.5 * obs[:, 2]


def test_it_starts_as_the_base_controller():
    model = tiny("residual_sac", base_policy=damp, learning_starts=30).learn(30)
    buffer = model.replay_buffer
    np.testing.assert_allclose(2 * buffer.actions[:30, 0, 0], damp(buffer.observations[:30, 0]).clip(-2, 2), atol=1e-6)
    returns = [evaluate_policy(actor, make_vec_env("Pendulum-v1", seed=1), 2)[0] for actor in (model, Controller(damp, (1,)))]
    assert returns[0] == pytest.approx(returns[1], rel=1e-4)


def test_corrections_are_learned_and_bounded():
    model = tiny("residual_sac", base_policy=damp, residual_scale=0.1, learning_rate=0.05).learn(100)
    assert 0.01 < np.abs(model.predict(OBS, deterministic=True)[0][:, 0] - damp(OBS)).max() <= 0.2 + 1e-6


def test_the_base_sees_raw_observations_even_when_loaded_alone():
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    tiny("residual_sac", env, base_policy=damp, learning_starts=100).learn(50).save("model")
    actions, _ = ResidualSAC.load("model").predict(env.normalize_obs(OBS), deterministic=True)
    np.testing.assert_allclose(actions[:, 0], damp(OBS), atol=1e-5)


@pytest.mark.parametrize(("algorithm", "as_file"), [(PPO, True), (TD3, True), (PPO, False)])
def test_a_trained_base_is_saved_inside_with_its_statistics(algorithm, as_file):
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    env.obs_rms.mean += 3
    base = algorithm("MlpPolicy", env, policy_kwargs=dict(net_arch=[8]))
    Path("base").mkdir()
    base.save("base/model")
    env.save("base/vecnormalize.pkl")
    tiny("residual_sac", base_policy="base/model.zip" if as_file else base).save("model")
    Path("base").rename("gone")
    expected = base.predict(env.normalize_obs(OBS), deterministic=True)[0]
    np.testing.assert_allclose(ResidualSAC.load("model").predict(OBS, deterministic=True)[0], expected, atol=1e-6)


def test_a_lambda_works_in_another_process():
    tiny("residual_sac", base_policy=lambda obs: obs[:, :1] / 2).save("model")
    script = "import numpy, sb3_ext; print(sb3_ext.ResidualSAC.load('model').predict(numpy.ones(3), deterministic=True)[0])"
    assert python("-c", script).stdout.strip() == "[0.5]"


def test_with_her():
    settings = dict(base_policy=reach, replay_buffer_class=HerReplayBuffer, learning_starts=50)
    tiny("residual_sac", "SB3Ext/ArmReach-v0", "MultiInputPolicy", **settings).learn(60).save("model")
    loaded = ResidualSAC.load("model")
    loaded.set_env(gym.make("SB3Ext/ArmReach-v0"))
    assert loaded.learn(60)._n_updates == 10
    assert isinstance(loaded.replay_buffer, HerReplayBuffer)


@pytest.mark.parametrize(
    ("base_policy", "message"),
    [
        (None, "needs a base_policy"),
        ("no.such", "cannot be imported"),
        ("no_such.zip", "does not exist"),
        (lambda obs: -obs[2], r"shape \(13, 1\), but gave \(3,\)"),
        (lambda obs: obs["x"], "failed on a batch"),
        (lambda obs: obs[:, 0] * np.nan, "NaN"),
    ],
)
def test_a_bad_base_is_refused_at_once(base_policy, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        tiny("residual_sac", base_policy=base_policy)


def test_a_base_with_a_state_is_asked_once_a_step_and_its_actions_are_trained_with():
    model = tiny("residual_sac", VecNormalize(make_vec_env(Heater, 2)), base_policy=PI(), learning_starts=30).learn(60)
    buffer, controller = model.replay_buffer, PI()
    for row in range(30):
        controller.total = 0.0 if row % 20 == 0 else controller.total
        _, base, next_base = model.policy.unscale_action(buffer.actions[row, 1])
        assert base == pytest.approx(controller(buffer.observations[row, 1])[0], abs=1e-2)
        assert next_base == pytest.approx(copy.copy(controller)(buffer.next_observations[row, 1])[0], abs=1e-2)
    assert model._n_updates > 0
    lines = figures(tiny("residual_sac", Heater(), base_policy=PI()), ViewOptions(Path()))["corrections"].axes[0].lines
    np.testing.assert_allclose(*(line.get_ydata() for line in lines), atol=1e-6)


def test_predict_carries_the_bases_state_and_a_resume_keeps_it():
    def model():
        return tiny("residual_sac", Heater(), base_policy="tests.plants.PI")

    model().save("untrained")
    untrained = type(model()).load("untrained")
    assert mean_return(AsController(untrained), 3) == pytest.approx(mean_return(PI(), 3), rel=1e-3)
    unbroken = snapshot(model().learn(40))
    with pytest.raises(SystemExit):
        model().learn(40, [SignalAt(27), ResumableCallback(0, "run")])
    assert differences(unbroken, resume("run", Heater())) == []


def test_an_action_of_no_axis():
    env = ToyEnv()
    env.action_space = gym.spaces.Box(-1, 1, ())
    model = tiny("residual_sac", env, base_policy=lambda obs: np.full(len(obs), 0.5)).learn(20)
    assert model._n_updates > 0
    assert model.predict(np.zeros((4, 3)), deterministic=True)[0] == pytest.approx(np.full(4, 0.5), abs=0.05)
