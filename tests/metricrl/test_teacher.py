import re
import shutil
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext import MetricRL
from sb3_ext.metricrl import fitting
from sb3_ext.metricrl.teaching import verdict
from tests.algorithms import tiny, tiny_flags
from tests.support import sb3_ext


class Follow(gym.Env):
    """The best action is 20 + 5 · the first observation. An episode has four steps."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Box(10, 30, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._observe(), {}

    def _observe(self):
        self.obs = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.obs

    def step(self, action):
        reward, self.age = -abs(action.item() - expert(self.obs).item()), self.age + 1
        return self._observe(), reward, False, self.age == 4, {}


def expert(obs):
    assert obs.shape == (2,)
    return 20 + 5 * obs[:1]


PROBES = np.random.default_rng(0).uniform(-0.9, 0.9, (50, 2)).astype(np.float32)


def student(teacher=expert, env=None, **settings):
    settings = dict(n_experts=4, n_steps=30, critic_epochs=1, gamma=0, seed=0) | settings
    return MetricRL("MlpPolicy", env or make_vec_env(Follow, 4), teacher=teacher, **settings)


def error(model, normalize=lambda obs: obs):
    return np.abs(model.predict(normalize(PROBES), deterministic=True)[0] - (20 + 5 * PROBES[:, :1])).mean()


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    monkeypatch.setattr(fitting, "N_EXCHANGES", 4)
    monkeypatch.setattr(fitting, "N_STEPS", 2)


@pytest.mark.parametrize("scale", ["auto", [2, 3]])
def test_the_rules_take_after_a_controller_in_raw_units(scale):
    env = VecNormalize(make_vec_env(Follow, 4))
    model = student(env=env, distance_scale=scale).learn(600, log_interval=None)
    assert error(model, env.normalize_obs) < 0.1 and 0 < model.logger.name_to_value["teacher/distance"] < 0.2
    assert scale == "auto" or model.policy.distance_scale.tolist() == scale


def test_the_reward_improves_on_a_poor_teacher():
    model = student(lambda obs: expert(obs) + 2)
    assert error(model.learn(400)) == pytest.approx(2, abs=0.1)
    assert error(student(model.teacher).learn(6000)) < 1


def test_the_teacher_takes_half_of_the_practice_and_no_step_of_a_trial():
    class Watch(BaseCallback):
        def _on_step(self):
            self.model.policy(th.zeros(3, 2))  # A callback's own question is no step.
            if self.model._course.imitates:
                steps[self.model.policy.is_on_trial].extend(
                    self.training_env.get_attr("applied") != self.locals["clipped_actions"]
                )
            return True

    class Recorded(Follow):
        def step(self, action):
            self.applied = action
            return super().step(action)

    steps = {False: [], True: []}
    assert error(student(env=make_vec_env(Recorded, 4)).learn(1500, Watch())) < 0.1
    assert np.mean(steps[False]) == pytest.approx(0.5, abs=0.1) and steps[True] and not np.any(steps[True])


class Sabotage(BaseCallback):
    """Ruins the rules from step 1,000 on."""

    def __init__(self, raises):
        super().__init__()
        self.raises = raises

    def _on_step(self):
        if self.num_timesteps > 1000:
            self.model.policy.actions.data[:] = 9
        if self.raises and self.num_timesteps > 1500:
            raise KeyboardInterrupt
        return True

    def _on_training_end(self):
        self.final_error = error(self.model)


def test_learn_ends_with_the_best_rules_however_it_ends():
    callback = Sabotage(raises=False)
    assert error(student().learn(2000, callback)) == callback.final_error < 0.1
    model = student()
    with pytest.raises(KeyboardInterrupt):
        model.learn(2000, Sabotage(raises=True))
    assert error(model) < 0.1


def test_a_trained_model_does_not_lose_by_a_bad_teacher():
    student().learn(600).save("model")
    model = MetricRL.load("model", make_vec_env(Follow, 4), teacher=lambda obs: 40 - expert(obs))
    assert error(model.learn(1000)) < 0.1


def test_a_trial_counts_whole_episodes_and_as_many_of_each_environment():
    trial = np.stack([np.ones((200, 2)), np.stack([np.arange(1, 201) % length == 0 for length in (2, 10)], 1)])
    assert verdict(trial[:, :49], 9) is None and verdict(trial[:, :50], 9) == 6
    # Rules that lead must play on.
    assert verdict(trial[:, :159], 5) is None and verdict(trial[:, :160], 5) == 6
    endless = np.stack([np.ones((1000, 10)), np.zeros((1000, 10))])
    assert verdict(endless[:, :999], 0) is None and verdict(endless, 0) == 1000


def test_a_controller_with_a_state_follows_each_episode():
    class Clock:
        def reset(self):
            self.now = 10

        def __call__(self, obs):
            self.now += 1
            return self.now

    # The rollouts end in mid-episode, and the trials reset.
    actions, counts = np.unique(student(Clock()).learn(1000)._course.lessons[:, -1], return_counts=True)
    assert actions.tolist() == [11, 12, 13, 14] and counts.min() > 150


def test_every_form_of_a_model_teaches_the_same_with_its_own_statistics():
    flags = ["--algo", "ppo", "--env", "Pendulum-v1", "-n", 64, "--eval-freq", -1]
    sb3_ext("train", *flags, "--hyperparams", "n_envs:1", "n_steps:64", "n_epochs:1", "normalize:True")
    run = Path("logs/ppo/Pendulum-v1_1")
    env = VecNormalize.load(run / "Pendulum-v1/vecnormalize.pkl", make_vec_env("Pendulum-v1"))
    teacher = PPO.load(run / "Pendulum-v1.zip", env)
    for form in (teacher, run, str(run), run / "Pendulum-v1.zip", f"{run}/Pendulum-v1"):
        states, actions = np.hsplit(tiny("metricrl", teacher=form).learn(10)._course.lessons, [3])
        np.testing.assert_allclose(actions, teacher.predict(env.normalize_obs(states), deterministic=True)[0], atol=1e-6)
    with pytest.raises(ValueError, match="teacher failed on a batch"):
        student(teacher).learn(10)


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        ("missing.zip", "teacher: the model .* does not exist"),
        (".", "is not a Zoo run's folder"),
        (3, "teacher must be a function"),
        (lambda obs: obs, r"teacher must turn one observation into shape \(1,\)"),
        (lambda obs: np.nan, "teacher gave a NaN"),
    ],
)
def test_bad_teachers(teacher, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        student(teacher).learn(10)


def test_a_model_is_saved_without_its_teacher():
    lock = threading.Lock()
    model = student(lambda obs: lock and expert(obs), Follow(), n_steps=120).learn(240)
    model.save("model")
    loaded = MetricRL.load("model", Follow())
    assert error(loaded) == error(model)
    with pytest.warns(UserWarning, match="teacher was not saved"):
        assert error(loaded.learn(600)) < 0.1


@pytest.mark.parametrize("stop", [480, 1200])
def test_a_run_that_is_stopped_goes_on_as_if_it_had_not_been(stop):
    class Stop(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_start(self):
            if self.model.num_timesteps == stop:
                raise KeyboardInterrupt

    whole, model = student().learn(1800).policy.rules(), student()
    with pytest.raises(KeyboardInterrupt):
        model.learn(1800, Stop())
    th.testing.assert_close(model.learn(1800 - stop, reset_num_timesteps=False).policy.rules(), whole, rtol=0, atol=0)


def test_inspect_draws_fewer_rules_when_the_teacher_is_gone(capsys):
    tiny("metricrl").save("teachers/old.zip")
    sb3_ext("train", *tiny_flags("metricrl", teacher="teachers/old.zip", n_experts=5), "-n", 20)
    shutil.rmtree("teachers")
    capsys.readouterr()
    sb3_ext("inspect", "logs/metricrl/Pendulum-v1_1", "--out", "views", "--episodes", 1)
    rows = re.findall(r"(\d+)\W+?(-[\d.]+)", capsys.readouterr().out.split("Mean return")[1])
    returns = {size: float(value) for size, value in rows}
    assert list(returns) == ["3", "4", "5"] and max(returns.values()) < 0 and Path("views/fewer_rules.png").is_file()
