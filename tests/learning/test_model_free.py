"""Each test trains a shipped entry for a fixed number of steps, and scores the final policy on other episodes.

Another CPU rounds differently, which turns a seed into another. ``--seeds 0 1 2 3 4`` checks that the tests allow for it.
MetricRL's test is in ``test_units.py``.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext._registry import ALGORITHMS
from sb3_ext.demonstrations import record_demonstrations
from sb3_ext.envs.wrappers import ReverseAction, ReverseObservation
from sb3_ext.feudal.views import play_with_goals
from sb3_ext.option_critic.usage import OptionUsage
from sb3_ext.robotics import Controller
from sb3_ext.viewing import play_episode
from sb3_ext.zoo.saved_runs import load_run
from tests.learning.test_hmbsac import score, train
from tests.support import constant

REWARD_ALONE = "pretrain_steps:0", "cloning_coef:0"


@pytest.fixture
def trained(learning_seed):
    def final_policy(algo, env, n_steps, *hyperparams):
        flags = ["--hyperparams", *hyperparams] if hyperparams else []
        return load_run(train(algo, env, "-n", n_steps, "--eval-freq", -1, *flags, seed=learning_seed), seed=100)

    return final_policy


def mean_return(model, env, n_episodes):
    print(f"Return: {(result := evaluate_policy(model, env, n_episodes)[0]):.4g}")
    return result


def test_gail_learns_from_the_learned_reward_alone(trained):
    expert = Controller(lambda obs: (-obs).clip(-0.1, 0.1), shape=(2,))
    record_demonstrations(expert, make_vec_env("SB3Ext/Point-v0", seed=0), 10).save("point.npz")
    # Standing still scores -100, and the expert about -2.4.
    assert mean_return(*trained("gail", "SB3Ext/Point-v0", 30_000, *REWARD_ALONE, "demonstrations:'point.npz'"), 10) > -30


def test_dac_learns_pendulum_from_the_learned_reward_alone(trained):
    # A random policy scores about -1,200, and the expert -157.
    assert mean_return(*trained("dac", "Pendulum-v1", 4000, *REWARD_ALONE), 10) > -600


def test_bc_clones_pendulum(trained):
    assert mean_return(*trained("bc", "Pendulum-v1", 2000), 10) > -600


@pytest.mark.parametrize("algo", ["option_critic", "option_ppo"])
def test_options_cross_the_four_rooms(algo, trained):
    model, env = trained(algo, "SB3Ext/FourRooms-v0", 64_000)
    usage = OptionUsage(model.n_options)
    for _ in range(50):
        usage.add(play_episode(model.policy, env))
    print(usage.steps.sum() / 50, usage.shares, usage.durations)
    assert usage.steps.sum() / 50 <= 30
    assert ((usage.shares >= 0.1) & (usage.durations >= 3)).sum() >= 2


def test_feudal_carries_the_cue_in_its_goals(trained):
    model, _ = trained("feudal", "SB3Ext/TMaze-v0", 40_000)
    own, shuffled, zeros = (np.mean([e["reward"].sum() for e in played]) for played in play_with_goals(model, 40).values())
    print(own, shuffled, zeros)
    assert own >= 0.9 and max(shuffled, zeros) <= 0.75


def test_rainbow_learns_cartpole(trained):
    # A random policy scores about 22.
    assert mean_return(*trained("rainbow", "CartPole-v1", 8000), 5) > 100


def test_pnn_learns_a_second_task_and_keeps_the_first(trained):
    _, first = trained("pnn", "CartPole-v1", 6000)
    model = ALGORITHMS["pnn"].cls.load("logs/pnn/CartPole-v1_1/CartPole-v1.zip")
    model.add_task(
        make_vec_env("CartPole-v1", 4, model.seed, wrapper_class=lambda env: ReverseAction(ReverseObservation(env)))
    )
    assert mean_return(model.learn(6000), model.env, 8) > 70
    assert mean_return(SimpleNamespace(predict=partial(model.predict, task=0)), first, 5) > 70


def test_unreal_learns_cartpole(trained):
    assert mean_return(*trained("unreal", "CartPole-v1", 16_000), 5) > 80


def test_residual_sac_repairs_its_controller(trained):
    model, env = trained("residual_sac", "SB3Ext/ArmReach-v0", 3000)
    assert mean_return(model, env, 20) > mean_return(model.actor.base, env, 20) + 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "env", "flags", "level"),
    [
        ("gail", "Pendulum-v1", ["--hyperparams", *REWARD_ALONE], -500),
        ("metricrl", "Pendulum-v1", [], -600),
        ("sac", "SB3Ext/PixelReach-v0", ["-conf", "shipped:pixel_her"], -12),
        ("ddpg", "SB3Ext/ArmReach-v0", ["-conf", "shipped:arm_her", "--n-workers", 2], -10),
        ("ddpg", "MountainCarContinuous-v0", ["-conf", "shipped:parameter_noise"], 80),
    ],
)
def test_a_whole_entry_learns(algo, env, flags, level):
    assert mean_return(*load_run(train(algo, env, "--eval-freq", -1, *flags), seed=100), 20) > level


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "env", "n_steps", "level"),
    [
        ("gail", "Pendulum-v1", 40_000, -600),
        ("option_critic", "CartPole-v1", 40_000, 150),
        ("option_ppo", "CartPole-v1", 20_000, 150),
        ("feudal", "CartPole-v1", 20_000, 150),
        ("metricrl", "Pendulum-v1", 200_000, -700),
        ("rainbow", "CartPole-v1", 15_000, 100),
        ("pnn", "CartPole-v1", 20_000, 100),
        ("unreal", "CartPole-v1", 15_000, 150),
        ("residual_sac", "Pendulum-v1", 6000, -700),
    ],
)
def test_the_class_defaults_learn(algo, env, n_steps, level):
    inputs = {"gail": dict(demonstrations="shipped:Pendulum-v1"), "residual_sac": dict(base_policy=constant)}.get(algo, {})
    model = ALGORITHMS[algo].cls("MlpPolicy", env, seed=0, **inputs).learn(n_steps)
    print(f"{algo}: {(result := score(model, env)):.0f}")
    assert result >= level
