from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.checkpoint import warm_start
from sb3_ext.zoo.saved_runs import saved_settings
from tests.algorithms import tiny
from tests.checkpoint.test_exact_resume import final, flags, settings
from tests.support import differences, sb3_ext, snapshot

RUN = Path("logs/sac/Pendulum-v1_1")


def never_called():
    raise AssertionError("the random warm-up was repeated")


@pytest.mark.parametrize("with_buffer", [False, True])
@pytest.mark.parametrize("algorithm", [SAC, TD3, "hmbsac"])
def test_no_second_warm_up_and_no_training_without_data(algorithm, with_buffer):
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    first = (
        tiny(algorithm, env) if algorithm == "hmbsac" else algorithm("MlpPolicy", env, **settings(buffer_size=500))
    ).learn(45)
    first.save("model")
    first.save_replay_buffer("buffer.pkl")
    env.save("statistics.pkl")

    model = warm_start(type(first), "model.zip", "Pendulum-v1", with_buffer and "buffer.pkl", "statistics.pkl")
    np.testing.assert_array_equal(model.get_vec_normalize_env().obs_rms.mean, env.obs_rms.mean)
    model.action_space.sample = never_called
    assert differences(first, model) == []
    assert bool(differences(first, model.learn(10))) == with_buffer
    assert differences(first, model.learn(30))
    cut = first.num_timesteps - 1 if with_buffer else 9
    assert model.replay_buffer.dones[cut] == model.replay_buffer.timeouts[cut] == 1


def test_a_fitted_model_waits_for_enough_new_data_and_rollouts_start_from_remembered_states():
    first = tiny("hmbsac", gradient_steps=1, train_freq=50).learn(300)
    first.save("model")
    model = type(first).load("model", gym.make("Pendulum-v1"), seed=1, train_freq=10, rollout_length=1).learn(30)
    changed = differences(first, model)
    assert changed and not [name for name in changed if "world_model" in name]
    old_states = {tuple(row) for row in first.replay_buffer.observations[:300, 0].tolist()}
    assert sum(tuple(row) in old_states for row in model._imagined.obs.tolist()) == round(0.9 * model.n_rollouts)
    assert model.learn(270).world_model.n_fits == first.world_model.n_fits + 1


def test_epsilon_is_held_and_the_clip_range_narrowed():
    DQN("MlpPolicy", "CartPole-v1", exploration_final_eps=0.07, **settings(buffer_size=500)).learn(40).save("dqn")
    model, rates = warm_start(DQN, "dqn.zip", "CartPole-v1"), set()
    model.learn(40, lambda *_: rates.add(model.exploration_rate) or True)
    assert rates == {0.07}
    PPO("MlpPolicy", "CartPole-v1", n_steps=64).save("ppo")
    assert warm_start(PPO, "ppo.zip", "CartPole-v1", clip_range=0.05).learn(1).logger.name_to_value["train/clip_range"] == 0.05


def test_what_a_warm_started_stock_model_saves_loads_with_the_stock_class():
    SAC("MlpPolicy", "Pendulum-v1", **settings(buffer_size=500)).learn(30).save("first")
    model = warm_start(SAC, "first.zip", "Pendulum-v1", ent_coef=0.1).learn(30)
    model.save("second")
    assert model.logger.name_to_value["train/ent_coef"] == pytest.approx(0.1)
    assert differences(snapshot(model), SAC.load("second")) == []


def continue_with(*more, model="Pendulum-v1.zip"):
    sb3_ext("train", "--algo", "sac", "--env", "Pendulum-v1", "-i", RUN / model, "-n", 30, *more)


def test_i_keeps_the_first_runs_settings_and_counter():
    sb3_ext(*flags("sac", "--env-kwargs", "g:3.0", "--save-replay-buffer", learning_rate="lin_0.01_0.002"))
    continue_with("--hyperparams", "gamma:0.5")
    continued, folder = final("sac", 2), RUN.with_name("Pendulum-v1_2") / "Pendulum-v1"
    assert (continued.num_timesteps, continued.batch_size, continued.gamma) == (140, 8, 0.5)
    assert continued._n_updates == final("sac", 1)._n_updates + 15
    assert continued.actor.optimizer.param_groups[0]["lr"] == pytest.approx(0.002)
    assert load_from_pkl(folder / "vecnormalize.pkl").gamma == 0.5
    assert saved_settings(folder)[1] == {"g": 3.0}


@pytest.mark.parametrize(
    "override", ["policy_kwargs:dict(net_arch=[9])", "buffer_size:999", "n_steps:3", "normalize:False", "n_envs:1", "gama:0.5"]
)
def test_i_refuses_by_name_what_cannot_take_effect(override):
    sb3_ext(*flags("sac", "--save-replay-buffer", "-n", 4))
    with pytest.raises(ValueError, match=override.partition(":")[0]):
        continue_with("--hyperparams", override)
    assert list(RUN.parent.iterdir()) == [RUN]


def test_an_early_model_gets_its_own_statistics_and_not_the_final_buffer():
    sb3_ext(*flags("sac", "--save-freq", 40, "--save-replay-buffer"))
    model = warm_start(SAC, RUN / "rl_model_40_steps.zip", make_vec_env("Pendulum-v1", 2))
    assert model.get_vec_normalize_env().obs_rms.count == pytest.approx(42, abs=0.01)
    assert model.replay_buffer.size() == 0
