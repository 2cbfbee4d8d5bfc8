from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.checkpoint import ResumableCallback, warm_start
from sb3_ext.robotics import Controller
from sb3_ext.zoo.saved_runs import saved_settings
from tests.algorithms import tiny
from tests.checkpoint.test_exact_resume import final, flags, settings
from tests.contract.test_export import InKelvin
from tests.support import ToyEnv, differences, sb3_ext, snapshot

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
    # A model-based policy keeps a copy of the normaliser's statistics, which move with every step.
    assert bool(set(differences(first, model.learn(10))) - {"['policy']['outer']"}) == with_buffer
    assert differences(first, model.learn(30))
    cut = first.num_timesteps - 1 if with_buffer else 9
    assert model.replay_buffer.dones[cut] == model.replay_buffer.timeouts[cut] == 1


def test_a_fitted_model_is_refitted_soon_and_rollouts_start_from_remembered_states():
    first = tiny("hmbsac", gradient_steps=1, train_freq=50).learn(300)
    first.save("model")
    model = type(first).load("model", gym.make("Pendulum-v1"), seed=1, train_freq=10).learn(30)
    assert model.world_model.n_fits == first.world_model.n_fits + 1
    old_states = {tuple(row) for row in first.replay_buffer.observations[:300, 0].tolist()}
    # The fit came after 20 new steps, and the remembered states stand in for the other 280.
    remembered = np.mean([tuple(row) in old_states for row in model.world_model.visited.tolist()])
    assert remembered == pytest.approx(280 / 300, abs=0.001)
    assert model.learn(260).world_model.n_fitted_on == 300 < model.learn(30).world_model.n_fitted_on


def test_epsilon_is_held_and_the_clip_range_narrowed():
    DQN("MlpPolicy", "CartPole-v1", exploration_final_eps=0.07, **settings(buffer_size=500)).learn(40).save("dqn")
    model, rates = warm_start(DQN, "dqn.zip", "CartPole-v1"), set()
    model.learn(40, lambda *_: rates.add(model.exploration_rate) or True)
    assert rates == {0.07}
    PPO("MlpPolicy", "CartPole-v1", n_steps=64).save("ppo")
    assert warm_start(PPO, "ppo.zip", "CartPole-v1", clip_range=0.05).learn(1).logger.name_to_value["train/clip_range"] == 0.05


def load(algorithm, env, **overrides):
    return algorithm.load("model", env, **overrides)


def warm(algorithm, env, **overrides):
    return warm_start(algorithm, "model.zip", env, **overrides)


@pytest.mark.parametrize(("path", "reset"), [(load, True), (warm, True), (warm, False)])
@pytest.mark.parametrize("name", ["pnn", "rainbow", "option_critic"])
def test_epsilon_is_held_on_every_path_unless_a_new_start_is_asked_for(name, path, reset):
    first = tiny(name, exploration_initial_eps=1.0, exploration_final_eps=0.1, exploration_fraction=0.5).learn(20)
    first.save("model")

    def rates(**overrides):
        model, seen = path(type(first), gym.make("CartPole-v1"), **overrides), []
        model.learn(20, lambda *_: seen.append(model.exploration_rate) or True, reset_num_timesteps=reset)
        return seen

    assert rates() == pytest.approx([0.1] * 20)
    assert rates(exploration_initial_eps=0.6)[::5] == pytest.approx([0.6, 0.35, 0.1, 0.1])


@pytest.mark.parametrize("algorithm", [SAC, "residual_sac", "mbsac"])
@pytest.mark.parametrize(
    ("before", "after", "start", "learns"),
    [("auto_0.1", 0.05, 0.05, False), (0.2, 0.05, 0.05, False), (0.2, "auto", 0.2, True), ("auto_0.1", "auto_0.7", 0.7, True)],
)
def test_a_trained_models_entropy_coefficient_changes(algorithm, before, after, start, learns):
    given = dict(ent_coef=before, learning_rate=1e-4)
    first = SAC("MlpPolicy", "Pendulum-v1", **settings(**given)) if algorithm is SAC else tiny(algorithm, **given)
    first.learn(24).save("model")
    model = warm(type(first), "Pendulum-v1", ent_coef=after).learn(24)
    assert model.logger.name_to_value["train/ent_coef"] == pytest.approx(start, rel=0.02)
    assert ("train/ent_coef_loss" in model.logger.name_to_value) == learns
    model.save("model")
    assert differences(model, type(first).load("model")) == []


@pytest.mark.parametrize("name", ["pnn", "rainbow", "residual_sac"])
def test_gamma_reaches_a_buffer_of_n_step_returns_that_is_loaded_later(name):
    first = tiny(name, n_steps=3).learn(20)
    first.save("model")
    first.save_replay_buffer("buffer.pkl")
    model = load(type(first), first.env, gamma=0.5)
    model.load_replay_buffer("buffer.pkl")
    assert set(model.replay_buffer.sample(500).discounts.flatten().tolist()) == {0.5, 0.25, 0.125}


@pytest.mark.parametrize("n_envs", [1, 3])
def test_action_noise_follows_the_number_of_environments(n_envs):
    noise = NormalActionNoise(np.zeros(1), np.ones(1))
    TD3("MlpPolicy", make_vec_env("Pendulum-v1", 2), action_noise=noise, **settings()).learn(4).save("model")
    assert np.size(warm(TD3, make_vec_env("Pendulum-v1", n_envs)).learn(6).action_noise()) == n_envs


def test_a_buffer_in_use_is_not_resized():
    model = tiny("option_ppo")
    with pytest.raises(ValueError, match="n_steps cannot change while"):
        model.learn(10, lambda *_: setattr(model, "n_steps", 20))
    model = tiny("pnn").learn(4)
    with pytest.raises(ValueError, match="buffer_size cannot change once"):
        model.buffer_size = 5
    assert (model.buffer_size, model.replay_buffer.size()) == (1000, 4)


def test_i_gives_stock_ppo_its_linear_rate_and_clip_range_again(monkeypatch):
    train = ["train", "--algo", "ppo", "--env", "CartPole-v1", "-n", 1024, "--eval-freq", -1, "--verbose", 0]
    seen = []
    monkeypatch.setattr(PPO, "train", lambda self: seen.append(self.clip_range(self._current_progress_remaining)))
    sb3_ext(*train)
    Path("latest.zip").symlink_to("logs/ppo/CartPole-v1_1/CartPole-v1.zip")
    sb3_ext(*train, "-i", "latest.zip")
    assert seen == pytest.approx([0.15, 0.1, 0.05, 0] * 2)


def test_what_a_warm_started_stock_model_saves_loads_with_the_stock_class():
    SAC("MlpPolicy", "Pendulum-v1", **settings(buffer_size=500)).learn(30).save("first")
    model = warm_start(SAC, "first.zip", "Pendulum-v1", ent_coef=0.1).learn(30)
    model.save("second")
    assert model.logger.name_to_value["train/ent_coef"] == pytest.approx(0.1)
    assert differences(snapshot(model), SAC.load("second")) == []


def continue_with(*more, model="Pendulum-v1.zip"):
    sb3_ext("train", "--algo", "sac", "--env", "Pendulum-v1", "-i", RUN / model, "-n", 30, "--eval-freq", -1, *more)


def test_i_keeps_the_first_runs_settings_and_counter_and_runs_the_schedule_over_the_new_steps():
    sb3_ext(*flags("sac", "--env-kwargs", "g:3.0", "--save-replay-buffer", learning_rate="lin_0.01_0.002"))
    continue_with("--hyperparams", "gamma:0.5")
    continued, folder = final("sac", 2), RUN.with_name("Pendulum-v1_2") / "Pendulum-v1"
    assert (continued.num_timesteps, continued.batch_size, continued.gamma) == (140, 8, 0.5)
    assert continued._n_updates == final("sac", 1)._n_updates + 15
    assert continued.actor.optimizer.param_groups[0]["lr"] == pytest.approx(0.002)
    assert (continued._schedule_start, continued._schedule_horizon) == (110, 140)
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


@pytest.mark.filterwarnings("error:.*ormali")
@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_a_stock_model_needs_its_statistics_which_may_have_the_hubs_name(algorithm):
    own = dict(n_steps=8, batch_size=8, n_epochs=1) if algorithm is PPO else dict(buffer_size=10)
    env = VecNormalize(make_vec_env(lambda: InKelvin(ToyEnv())))
    first = algorithm("MlpPolicy", env, **own, policy_kwargs=dict(net_arch=[8])).learn(8)
    first.save("model")
    shape, raw = env.action_space.shape, env.get_original_obs()
    for use in (
        lambda: warm_start(algorithm, "model.zip", env.venv),
        lambda: warm_start(algorithm, "model.zip", VecNormalize(env.venv)),
        lambda: Controller("model.zip", shape),
        lambda: Controller(algorithm.load("model"), shape),
    ):
        with pytest.raises(ValueError, match=r"statistics are missing|is a new one"):
            use()
    assert warm_start(algorithm, "model.zip", env.venv, vec_normalize=False).get_vec_normalize_env() is None
    warm_start(algorithm, "model.zip", env)

    env.save("vec_normalize.pkl")
    found = warm_start(algorithm, "model.zip", env.venv).get_vec_normalize_env()
    np.testing.assert_array_equal(found.obs_rms.mean, env.obs_rms.mean)
    np.testing.assert_allclose(
        Controller("model.zip", shape)(raw), first.predict(env.normalize_obs(raw), deterministic=True)[0]
    )
    PPO("MlpPolicy", env.venv, n_steps=8, batch_size=8, n_epochs=1).learn(8).save("raw")
    assert warm_start(PPO, "raw.zip", env.venv).get_vec_normalize_env() is None


@pytest.mark.parametrize("name", ["mbsac", "rainbow"])
def test_the_steps_in_a_runs_checkpoint(name):
    first = tiny(name).learn(30, callback=ResumableCallback(100, "run"))
    first.save("run/model")
    assert warm_start(type(first), "run/model.zip", first.env).replay_buffer.size() == (30 if name == "mbsac" else 0)
    assert warm_start(type(first), "run/model.zip", first.env, replay_buffer=False).replay_buffer.size() == 0
    model = warm_start(type(first), "run/model.zip", first.env, replay_buffer="run/checkpoints/step_30.ckpt")
    np.testing.assert_array_equal(model.replay_buffer.observations[:30], first.replay_buffer.observations[:30])
    assert model.learn(10).replay_buffer.size() == 40
