"""Seeded learning tests, on the shipped configs. Where an agent has a mechanism of its own, they check that it is used."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext._registry import ALGORITHMS
from sb3_ext.envs.wrappers import ReverseAction, ReverseObservation
from sb3_ext.feudal.views import play_with_goals
from sb3_ext.option_critic.usage import OptionUsage
from sb3_ext.viewing import play_episode
from sb3_ext.zoo.saved_runs import load_run
from tests.learning.stopping import StopAtReturn, stop_at
from tests.learning.test_hmbsac import score, train
from tests.support import constant


def trained(algo, env, n_steps, *hyperparams):
    flags = ["--hyperparams", *hyperparams] if hyperparams else []
    return load_run(train(algo, env, "-n", n_steps, "--eval-freq", -1, *flags), seed=100)


def test_gail_learns_pendulum_from_the_learned_reward_alone():
    # A random policy scores about -1,200, and the expert -157.
    assert evaluate_policy(*trained("gail", "Pendulum-v1", 200_000, "pretrain_steps:0", stop_at(-350, 32)), 20)[0] > -500


def test_dac_learns_pendulum_from_the_learned_reward_alone():
    assert evaluate_policy(*trained("dac", "Pendulum-v1", 4000, "pretrain_steps:0", "cloning_coef:0"), 20)[0] > -500


def test_bc_clones_pendulum():
    assert evaluate_policy(*trained("bc", "Pendulum-v1", 2000), 20)[0] > -500


@pytest.mark.parametrize("algo", ["option_critic", "option_ppo"])
def test_options_cross_the_four_rooms(algo):
    model, env = trained(algo, "SB3Ext/FourRooms-v0", 50_000)
    usage = OptionUsage(model.n_options)
    for _ in range(50):
        usage.add(play_episode(model.policy, env))
    assert usage.steps.sum() / 50 <= 30
    assert ((usage.shares >= 0.1) & (usage.durations >= 3)).sum() >= 2


def test_feudal_carries_the_cue_in_its_goals():
    model, _ = trained("feudal", "SB3Ext/TMaze-v0", 40_000)
    own, shuffled, zeros = (np.mean([e["reward"].sum() for e in played]) for played in play_with_goals(model, 40).values())
    assert own >= 0.9 and max(shuffled, zeros) <= 0.75


def test_metricrl_learns_pendulum():
    assert evaluate_policy(*trained("metricrl", "Pendulum-v1", 480_000, stop_at(-420, 32)), 20)[0] > -600


def test_rainbow_learns_cartpole():
    assert evaluate_policy(*trained("rainbow", "CartPole-v1", 50_000, stop_at(250, 4)), 10)[0] > 150


def test_pnn_learns_a_second_task_and_keeps_the_first():
    _, first = trained("pnn", "CartPole-v1", 20_000, stop_at(150, 4))
    model = ALGORITHMS["pnn"].cls.load("logs/pnn/CartPole-v1_1/CartPole-v1.zip")
    model.add_task(make_vec_env("CartPole-v1", 4, wrapper_class=lambda env: ReverseAction(ReverseObservation(env))))
    assert evaluate_policy(model.learn(20_000, StopAtReturn(150, 4)), model.env, 8)[0] > 100
    assert evaluate_policy(SimpleNamespace(predict=partial(model.predict, task=0)), first, 8)[0] > 100


def test_unreal_learns_cartpole():
    assert evaluate_policy(*trained("unreal", "CartPole-v1", 60_000, stop_at(200, 10)), 10)[0] > 150


def test_residual_sac_repairs_its_controller():
    model, env = trained("residual_sac", "SB3Ext/ArmReach-v0", 3000)
    assert evaluate_policy(model, env, 20)[0] > max(evaluate_policy(model.actor.base, env, 20)[0] + 20, -15)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "env", "n_steps", "level"),
    [
        ("gail", "Pendulum-v1", 40_000, -600),
        ("option_critic", "CartPole-v1", 40_000, 150),
        ("option_ppo", "CartPole-v1", 20_000, 150),
        ("feudal", "CartPole-v1", 20_000, 150),
        pytest.param("metricrl", "Pendulum-v1", 80_000, -700, marks=pytest.mark.xfail(reason="It has only reached -872.")),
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
