"""A ``default`` entry starts on every space that its algorithm takes, and says what to do about any other."""

import argparse
import ast
import re
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium import spaces
from rl_zoo3.exp_manager import ExperimentManager

from sb3_ext._registry import ALGORITHMS
from sb3_ext.common.yaml_files import read_mapping
from sb3_ext.zoo.saved_runs import load_run
from tests.algorithms import CONTRACTS, inputs, tiny_flags
from tests.support import OBSERVATION_SPACES, ToyEnv, sb3_ext, vector

PICTURE = spaces.Box(0, 255, (7, 7, 3), "uint8")
OTHERS = {
    "mixed": spaces.Dict(a=vector(), b=spaces.Discrete(3)),
    "small_picture": PICTURE,
    "dict_with_small_picture": spaces.Dict(a=vector(), b=PICTURE),
    "tuple": spaces.Tuple([vector(), spaces.Discrete(2)]),
    "nested": spaces.Dict(a=spaces.Dict(b=vector())),
}


def task(obs="box", action="box", space=None):
    env = ToyEnv(obs, action)
    env.observation_space = OTHERS.get(space, env.observation_space)
    return env


gym.register("Tests/Toy-v0", task, max_episode_steps=10, disable_env_checker=True)


def build(algo, hyperparams=None, **env_kwargs):
    env_kwargs = {"action": CONTRACTS[algo].actions[0]} | env_kwargs
    given = {"n_envs": 1} | (inputs(algo, task(**env_kwargs)) if algo == "residual_sac" else {}) | (hyperparams or {})
    manager = ExperimentManager(argparse.Namespace(), algo, "Tests/Toy-v0", "logs", "", 1, -1, 1, -1, given, env_kwargs)
    return manager.setup_experiment()


@pytest.mark.parametrize(
    ("algo", "obs"), [(algo, obs) for algo, contract in CONTRACTS.items() for obs in contract.observations if obs != "box"]
)
def test_it_picks_the_policy_and_the_normalisation(algo, obs):
    model, saved = build(algo, obs=obs)
    assert saved["policy"] == ("MultiInputPolicy" if "dict" in obs else "CnnPolicy" if obs == "image" else "MlpPolicy")
    assert model.action_space.contains(model.predict(model.env.reset())[0][0])
    if algo in ("option_critic", "rainbow", "pnn"):
        # Past the end of an episode, and short of the first update.
        model.learn(12)
    normalizer = model.get_vec_normalize_env()
    is_asked = read_mapping(ALGORITHMS[algo].hyperparams)["default"].get("normalize", False)
    assert (normalizer is not None) == is_asked
    if normalizer is not None:
        assert normalizer.norm_reward and normalizer.norm_obs == (obs in ("matrix", "dict", "dict_with_image"))
        assert normalizer.observation_space == OBSERVATION_SPACES[obs]()


def test_what_was_picked_is_kept_for_playing_resuming_and_going_on():
    flags = [*tiny_flags("unreal"), "--env", "Tests/Toy-v0", "--env-kwargs", "space:'mixed'", "action:'discrete'", "-n", 10]
    sb3_ext("train", *flags)
    sb3_ext("resume", "logs/unreal/Tests-Toy-v0_1", "-n", 20)
    sb3_ext("train", *flags, "-i", "logs/unreal/Tests-Toy-v0_1/Tests-Toy-v0.zip")
    model, _ = load_run(Path("logs/unreal/Tests-Toy-v0_2"), 0)
    assert (model.num_timesteps, model.get_vec_normalize_env().norm_obs_keys) == (30, ["a"])


def test_what_the_user_names_is_not_changed():
    assert build("rainbow", {"policy": "MlpPolicy"}, obs="image")[1]["policy"] == "MlpPolicy"
    assert build("rainbow", space="small_picture")[1]["policy"] == "MlpPolicy"
    with pytest.raises(ValueError, match="VecNormalize only supports"):
        build("feudal", {"normalize": True}, obs="discrete")


@pytest.mark.parametrize(
    ("algo", "env_kwargs", "named"),
    [
        ("rainbow", dict(space="tuple"), "Tuple"),
        ("feudal", dict(space="tuple"), "Tuple"),
        ("feudal", dict(space="nested"), "Dict"),
        ("rainbow", dict(space="dict_with_small_picture"), "36 pixels"),
        ("rainbow", dict(obs="shifted_discrete"), "start=-1"),
        ("dac", dict(obs="discrete"), r"Discrete\(4\)"),
        ("metricrl", dict(obs="dict"), "Dict"),
        ("pnn", dict(action="box", obs="matrix"), r"Box\(-1.0, 1.0, \(2,\)"),
    ],
)
def test_a_refusal_names_the_space_and_a_wrapper_that_helps(algo, env_kwargs, named):
    with pytest.raises(ValueError, match=named) as caught:
        build(algo, **env_kwargs)
    assert not list(Path().glob("logs/*/*"))
    wrappers = ast.literal_eval(re.search(r'"env_wrapper:(.*)"', str(caught.value))[1])
    model, _ = build(algo, {"env_wrapper": wrappers}, **env_kwargs)
    model.env.step(model.predict(model.env.reset())[0])
