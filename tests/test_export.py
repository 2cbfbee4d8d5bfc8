from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch as th
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_ext.export import export_onnx
from sb3_ext.zoo.saved_runs import load_run
from tests.algorithms import tiny, tiny_flags
from tests.contract.test_export import assert_file_acts_as_predict
from tests.support import ToyEnv, sb3_ext


@pytest.mark.parametrize(
    ("algorithm", "policy", "env"),
    [
        (PPO, "MlpPolicy", "Pendulum-v1"),
        (SAC, "MlpPolicy", "Pendulum-v1"),
        (DQN, "MlpPolicy", "FrozenLake-v1"),
        (RecurrentPPO, "MlpLstmPolicy", "Pendulum-v1"),
    ],
)
def test_stock_algorithms(algorithm, policy, env):
    model = algorithm(policy, make_vec_env(env, 2, env_kwargs=dict(max_episode_steps=5)), seed=0)
    export_onnx(model, "policy.onnx")
    assert_file_acts_as_predict(model)


def test_pictures_go_in_as_the_environment_gives_them():
    model = tiny("option_ppo", ToyEnv("image"), "CnnPolicy").learn(10)
    export_onnx(model, "policy.onnx")
    pictures = np.stack([ToyEnv("image").observation_space.sample() for _ in range(3)])
    given = {"obs": pictures, "state": np.zeros((3, 2), np.float32), "episode_start": np.ones(3, bool)}
    actions = onnxruntime.InferenceSession("policy.onnx").run(["action"], given)[0]
    np.testing.assert_allclose(actions, model.predict(pictures, deterministic=True)[0], atol=1e-5)


def test_stacked_frames_are_each_normalised():
    model = tiny("metricrl", VecNormalize(VecFrameStack(make_vec_env("Pendulum-v1"), 2))).learn(30)
    model.env.training = False
    export_onnx(model, "policy.onnx")
    assert_file_acts_as_predict(model)


class ThroughNumPy(FlattenExtractor):
    def forward(self, observations):
        return th.as_tensor(np.tanh(observations.numpy()))


def test_what_a_graph_cannot_hold_is_refused_and_nothing_is_written():
    with pytest.raises(ValueError, match="base_policy is a Python function"):
        export_onnx(tiny("residual_sac"), "policy.onnx")
    with pytest.raises(ValueError, match="cannot be exported"):
        export_onnx(tiny("gail", policy_kwargs=dict(features_extractor_class=ThroughNumPy)), "policy.onnx")
    assert not list(Path().iterdir())


def test_the_command_finds_the_statistics_or_refuses():
    sb3_ext("train", *tiny_flags("mbsac", normalize=True), "-n", 30, "--eval-freq", -1)
    run = Path("logs/mbsac/Pendulum-v1_1")
    sb3_ext("export", run, "--out", "policy.onnx")
    assert_file_acts_as_predict(model := load_run(run, 0)[0])
    model.save("alone")
    with pytest.raises(ValueError, match="Pass their statistics"):
        sb3_ext("export", "alone.zip", "--out", "other.onnx")
    sb3_ext("export", "alone.zip", "--out", "other.onnx", "--vec-normalize", run / "Pendulum-v1/vecnormalize.pkl")
    assert_file_acts_as_predict(model, "other.onnx")
