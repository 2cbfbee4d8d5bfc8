"""Goal environments."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_ext import MBSAC
from sb3_ext.plants import views
from sb3_ext.viewing import ViewOptions
from tests.algorithms import tiny

pytestmark = pytest.mark.filterwarnings("ignore:The data may not support")


class Slider(gym.Env):
    """It starts at 0, and random actions never bring it to its goal."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict({key: spaces.Box(-9, 9, (1,)) for key in ("achieved_goal", "desired_goal", "observation")})

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.abs(achieved_goal - desired_goal)[..., 0] < 0.1) - 1.0

    def observe(self):
        return {key: np.float32([self.goal if key == "desired_goal" else self.place]) for key in self.observation_space}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.age = 0.0, self.np_random.uniform(3, 4), 0
        return self.observe(), {}

    def step(self, action):
        self.place, self.age = self.place + 0.2 * action[0], self.age + 1
        obs = self.observe()
        return (
            obs,
            float(Slider.compute_reward(self, obs["achieved_goal"], obs["desired_goal"], {})),
            False,
            self.age == 10,
            {},
        )


class EndsThere(Slider):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.1)


class NeedsInfo(Slider):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.array([each["penalty"] for each in info])


def agent(env):
    return tiny("mbsac", env, "MultiInputPolicy", learning_starts=38, history=0).learn(40)


def on_goal(model):
    return model.simulate({key: [0.2] for key in Slider.observation_space}, [[0.0]], 20)


@pytest.mark.parametrize("vec_env_cls", [None, SubprocVecEnv])
def test_its_reward_is_used_through_wrappers_in_subprocesses_and_after_a_load(vec_env_cls):
    env = VecNormalize(make_vec_env(Slider, 2, wrapper_class=gym.wrappers.OrderEnforcing, vec_env_cls=vec_env_cls))
    agent(env).save("model")
    assert MBSAC.load("model", env)._task().rules.reward_fn.name == "compute_reward"
    assert on_goal(MBSAC.load("model", env)).rewards.mean() > -0.5
    env.close()


def test_the_goal_is_outside_the_dynamics_and_half_the_rows_have_one_that_was_reached_later():
    model = agent(Slider())
    world, steps = model.world_model, model._steps.take(model.policy.window, slice(int(model._steps.count)))[0]
    assert world.is_exogenous.tolist() == [False, True, False] == (~world.is_cause).tolist()
    assert (steps.obs[:40, 1] >= 3).all() and (steps.reward[:40] == -1).all() and 0 in steps.reward[40:]
    assert all(steps.obs[40 + row, 1] in steps.next_obs[row : row // 10 * 10 + 10, 0] for row in range(40))
    assert th.equal(steps.reward, ((steps.next_obs[:, 0] - steps.obs[:, 1]).abs() < 0.1).float() - 1)


def test_an_ending_that_takes_no_batch_is_asked_row_by_row():
    assert on_goal(agent(EndsThere())).alive.mean() < 0.5 and on_goal(agent(Slider())).alive.all()


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (NeedsInfo, "without their info"),
        (lambda: gym.wrappers.TransformReward(Slider(), lambda reward: 4 * reward), "disagrees"),
    ],
)
def test_a_reward_that_cannot_be_used_is_learned_and_the_user_is_told(env, reason):
    with pytest.warns(UserWarning, match=f"compute_reward .*{reason}.* learned instead"):
        model = agent(env())
    assert model._task().rules.reward_fn is None and on_goal(model).rewards.max() <= -1 and model._steps.count == 40


def test_inspect_shows_the_reward_names_panels_by_their_keys_and_says_what_it_leaves_out(tmp_path):
    figures = views.figures(agent(Slider()), ViewOptions(tmp_path, n_episodes=1))
    assert figures["reward"].axes[0].get_ylabel() == "From compute_reward"
    assert [axes.get_title() for axes in figures["step_responses"].axes] == ["achieved_goal", "observation"]
    assert figures["step_responses"].get_supxlabel() == "Not shown: desired_goal"


def test_a_run_says_what_it_has_chosen_and_prints_little(capsys):
    tiny("hmbsac", Slider(), "MultiInputPolicy", verbose=1, train_freq=50).learn(400)
    said = capsys.readouterr().out
    assert "reward is from compute_reward" in said and "after 12 steps" in said and "from outside: desired_goal" in said
    assert said.count("total_timesteps") == 5
