import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_ext import GAIL
from sb3_ext.checkpoint import ResumableCallback, resume
from sb3_ext.demonstrations import load_demonstrations
from sb3_ext.gail.discriminator import Steps
from tests.algorithms import random_demonstrations, tiny
from tests.support import SignalAt, ToyEnv, differences, snapshot


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "CartPole-v1"])
def test_the_environments_reward_leaves_no_trace_in_the_weights(env_id):
    def trained(noisy):
        noise = np.random.default_rng(0)

        def wrapper(env):
            return gym.wrappers.TransformReward(env, lambda reward: 100 * noise.normal() if noisy else reward)

        env = make_vec_env(env_id, 2, env_kwargs=dict(max_episode_steps=15), wrapper_class=wrapper)
        return tiny("gail", VecNormalize(env)).learn(200)

    plain, noisy = trained(False), trained(True)
    assert plain.env.ret_rms.var != noisy.env.ret_rms.var
    assert differences(plain, noisy) == []


@pytest.mark.parametrize(("terminates", "absorbing"), [(True, True), (True, False), (False, True)])
def test_what_ppo_is_paid_at_the_end_of_an_episode(terminates, absorbing):
    env = ToyEnv(length=4, terminates=terminates)
    model = tiny("gail", env, gamma=0.8, absorbing_states=absorbing, reward_form="positive", learning_rate=0.0)
    model.policy.value_net.weight.data.zero_()
    model.policy.value_net.bias.data.fill_(7)
    buffer = model.learn(10).rollout_buffer
    bonus = buffer.rewards.ravel() - 0.2 * model.predict_reward(buffer.observations, buffer.actions)
    flag_alone = th.tensor([[0.0, 0, 0, 0, 0, 10]])
    absorbing_reward = th.nn.functional.softplus(model.discriminator([flag_alone])).item()
    expected = 0.8 * absorbing_reward * absorbing if terminates else 0.8 * 7
    assert bonus == pytest.approx([0, 0, 0, expected] * 2 + [0, 0], abs=1e-5)
    assert buffer.returns[3] == pytest.approx(buffer.rewards[3], abs=1e-5)


def test_each_termination_is_one_absorbing_sample():
    np.random.seed(0)
    assert Steps(np.zeros((6, 1)), None, 2).sample(10_000)[2].mean() == pytest.approx(2 / 8, abs=0.02)


@pytest.mark.parametrize(("expert_terminates", "sign"), [(True, 1), (False, -1)])
def test_terminating_is_rewarded_only_if_the_expert_does_it(expert_terminates, sign):
    env = ToyEnv(length=3, terminates=not expert_terminates)
    data = random_demonstrations(env) | {"terminations": (np.arange(30) % 3 == 2) & expert_terminates}
    model = tiny("gail", env, demonstrations=data, discriminator_steps=100, discriminator_batch_size=64).learn(20)
    assert sign * model.logger.name_to_value["discriminator/absorbing_reward"] > 0.3


@pytest.mark.parametrize("obs", ["box", "dict_with_image"])
def test_the_reward_is_raw_and_works_in_a_model_loaded_alone(obs):
    env = VecFrameStack(
        VecNormalize(make_vec_env(ToyEnv, env_kwargs=dict(obs=obs)), norm_obs_keys=None if obs == "box" else ["a"]), 2
    )
    model, data = tiny("gail", env, "MlpPolicy" if obs == "box" else "MultiInputPolicy").learn(20), random_demonstrations(env)
    model.save("model")
    rewards = GAIL.load("model").predict_reward(data["observations"], data["actions"])
    np.testing.assert_array_equal(rewards, model.predict_reward(data["observations"], data["actions"]))
    assert rewards.shape == (30,) and rewards.std() > 0


def test_the_reward_of_one_step_and_of_an_action_out_of_bounds():
    model = tiny("gail").learn(10)
    assert (
        model.predict_reward([1, 0, 0], 50)
        == model.predict_reward([[1, 0, 0]], [[2]])[0]
        != model.predict_reward([1, 0, 0], 0)
    )
    with pytest.raises(ValueError, match=r"need actions of shape \(1, 1\)"):
        model.predict_reward([1, 0, 0])


def test_demonstrations_without_actions_need_state_only():
    states = {"observations": random_demonstrations("Pendulum-v1")["observations"]}
    with pytest.raises(ValueError, match=r"no actions.*state_only=True"):
        tiny("gail", demonstrations=states)
    with pytest.raises(ValueError, match="no actions to clone"):
        tiny("gail", demonstrations=states, state_only=True, cloning_steps=1)
    model = tiny("gail", demonstrations=states, state_only=True).learn(20)
    assert model.predict_reward([1, 0, 0]) == model.predict_reward([1, 0, 0], [2]) != model.predict_reward([0, 1, 0])


def test_a_model_acts_without_demonstrations_and_says_that_training_needs_them():
    tiny("gail").learn(10).save("model")
    model = GAIL.load("model", gym.make("Pendulum-v1"))
    assert model.predict(np.zeros(3))[0].shape == (1,)
    with pytest.raises(ValueError, match="no demonstrations"):
        model.learn(10)
    model.demonstrations = "shipped:Pendulum-v1"
    assert model.learn(10).num_timesteps == 10


def test_a_path_is_remembered_and_a_run_resumes_without_the_file(monkeypatch):
    Path("data").mkdir()
    np.savez("data/demos.npz", **random_demonstrations("Pendulum-v1"))
    unbroken = tiny("gail", demonstrations=Path("data/demos.npz")).learn(40)
    weights = snapshot(unbroken)
    unbroken.save("model")
    with pytest.raises(SystemExit):
        tiny("gail", demonstrations="data/demos.npz").learn(40, [SignalAt(15), ResumableCallback(0, "run")])
    with monkeypatch.context() as patch:
        patch.chdir("run")
        GAIL.load("../model", gym.make("Pendulum-v1")).learn(10)
    shutil.rmtree("data")
    assert differences(weights, resume("run", "Pendulum-v1")) == []
    with pytest.raises(FileNotFoundError, match=r"demos\.npz"):
        GAIL.load("model", gym.make("Pendulum-v1")).learn(10)


def test_cloning_happens_once_and_holds_under_normalisation():
    obs = np.random.default_rng(0).uniform(0.6, 1, (200, 3))
    data = {"observations": obs, "actions": 2 * (obs[:, :2] - 0.8)}
    env = VecNormalize(make_vec_env(ToyEnv))
    model = tiny("gail", env, demonstrations=data, pretrain_steps=500, learning_rate=0.0, n_steps=500, noise_limit=None)
    # The agent's observations are nothing like the expert's, and must not drag the statistics away.
    model.learn(1000)
    actions = model.predict(env.normalize_obs(obs), deterministic=True)[0]
    assert np.abs(actions - data["actions"]).mean() < 0.06
    assert model.policy.log_std.exp().tolist() == pytest.approx([0.4, 0.4])
    before = snapshot(model)
    assert not any("action_net" in name for name in differences(before, model.learn(10)))


def test_either_kind_of_cloning_holds_the_policy_to_the_expert_while_ppo_trains():
    obs = np.random.default_rng(0).uniform(0.6, 1, (200, 3))
    data = {"observations": obs, "actions": 2 * (obs[:, :2] - 0.8)}

    def error(steps, coef):
        settings = dict(pretrain_steps=0, cloning_steps=steps, cloning_coef=coef, learning_rate=0.01, n_epochs=20)
        networks = dict(net_arch=[64, 64], activation_fn=th.nn.Tanh)
        model = tiny("gail", ToyEnv(), demonstrations=data, policy_kwargs=networks, **settings)
        return np.abs(model.learn(50).predict(obs, deterministic=True)[0] - data["actions"]).mean()

    assert max(error(100, 0), error(0, 100)) < 0.06 < error(0, 0)


def test_after_cloning_the_critic_learns_alone_from_two_rollouts():
    model = tiny("gail", pretrain_steps=1).learn(0)
    changes = [differences(snapshot(model), model.learn(10, reset_num_timesteps=False)) for _ in range(3)]
    assert [any("action_net" in name for name in names) for names in changes] == [False, False, True]
    assert all(any("value_net" in name for name in names) for names in changes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(reward_form="postive"), "Did you mean 'positive'"),
        (dict(gamma=1), "absorbing_states needs gamma below 1"),
        (dict(cloning_coef=-1), "cloning_coef must be"),
        (dict(gradient_penalty=-1), "gradient_penalty must be"),
        (dict(discriminator_kwargs=dict(net_arc=[8])), "Did you mean 'net_arch'"),
        (dict(discriminator_learning_rate="fast"), "discriminator_learning_rate='fast'"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        tiny("gail", **settings)


def test_a_list_of_files_is_saved_by_name_and_data_is_not():
    name = "shipped:Pendulum-v1"
    for given, saved in (([name] * 2, [name] * 2), ([name, load_demonstrations(name, gym.make("Pendulum-v1"))], None)):
        GAIL("MlpPolicy", "Pendulum-v1", given).save("model")
        assert GAIL.load("model").demonstrations == saved


@pytest.mark.parametrize(("limit", "deviation"), [("lin_0.4_0.1", 0.2), (None, 1.0), ("lin_0.4", 0.002)])
def test_the_noise_ends_within_its_limit(limit, deviation):
    model = tiny("gail", "Pendulum-v1", noise_limit=limit, pretrain_steps=0, learning_rate=0.0)
    model.learn(2 * model.n_steps)
    assert model.policy.log_std.exp().item() == pytest.approx(deviation, rel=1e-4)
