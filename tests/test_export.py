from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_ext import OptionPPO
from sb3_ext.common.spaces import stack
from sb3_ext.export import export_onnx, graph
from sb3_ext.export.inputs import Inputs
from sb3_ext.export.wrappers import check_wrappers, find_statistics
from sb3_ext.zoo.saved_runs import load_run
from tests.algorithms import tiny, tiny_flags
from tests.contract.test_export import InKelvin, assert_file_acts_as_predict
from tests.stored.make import FOLDER_2, observations
from tests.support import ROOT, ToyEnv, sb3_ext


@pytest.mark.parametrize(
    ("algorithm", "policy", "env"),
    [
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


@pytest.mark.slow
def test_stacked_frames_are_each_normalised():
    model = tiny("metricrl", VecNormalize(VecFrameStack(make_vec_env("Pendulum-v1"), 2))).learn(30)
    model.env.training = False
    export_onnx(model, "policy.onnx")
    assert_file_acts_as_predict(model)


def run_file(**given):
    return onnxruntime.InferenceSession("policy.onnx").run(["action"], given)[0]


def test_frames_that_are_stacked_after_normalisation_from_an_episodes_start():
    def stacked(wrap):
        env = make_vec_env(ToyEnv, 2, seed=0, env_kwargs=dict(obs="dict", action="asymmetric", length=4))
        return VecFrameStack(wrap(env), 3)

    env, raw_env = stacked(lambda env: VecNormalize(env, training=False)), stacked(lambda env: env)
    env.venv.obs_rms["a"].mean += 0.7
    env.venv.obs_rms["b"].mean += 2
    model = SAC("MultiInputPolicy", env, buffer_size=1, seed=0, policy_kwargs=dict(net_arch=[8]))
    with pytest.warns(UserWarning, match="exactly 0"):
        export_onnx(model, "policy.onnx")
    obs, raw = env.reset(), raw_env.reset()
    for _ in range(6):
        expected = model.predict(obs, deterministic=True)[0]
        np.testing.assert_allclose(run_file(**{f"obs.{key}": part for key, part in raw.items()}), expected, atol=1e-4)
        obs, raw = env.step(expected)[0], raw_env.step(expected)[0]


class Attention(BaseFeaturesExtractor):
    """It reads one entry alone."""

    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = th.nn.TransformerEncoderLayer(2, 2, 4, batch_first=True)

    def forward(self, obs):
        return self.layer(obs["place"]).flatten(1)


def test_float64_far_from_zero_with_attention_and_an_entry_that_is_not_read():
    toy = ToyEnv()
    place, near = spaces.Box(5e6, 5e6 + 2, (2, 2), np.float64), spaces.Box(-1, 1, (1,), np.float64)
    toy.observation_space, toy.action_space = spaces.Dict(place=place, near=near), spaces.Box(7e6, 7e6 + 1, (1,), np.float64)
    env = VecNormalize(DummyVecEnv([lambda: toy]), training=False)
    env.obs_rms["place"].mean += 5e6 + 1
    model = SAC("MultiInputPolicy", env, buffer_size=1, policy_kwargs=dict(net_arch=[8], features_extractor_class=Attention))
    export_onnx(model, "policy.onnx")
    raw = stack([toy.observation_space.sample() for _ in range(20)])
    actions = run_file(**{"obs.place": raw["place"], "obs.near": raw["near"].astype(np.float32)})
    np.testing.assert_allclose(actions, model.predict(env.normalize_obs(raw), deterministic=True)[0], atol=1e-4, rtol=0)
    assert th.backends.mha.get_fastpath_enabled() and str(ROOT).encode() not in Path("policy.onnx").read_bytes()


def test_action_masks_are_an_input():
    export_onnx(MaskablePPO("MlpPolicy", ToyEnv(action="multi_discrete"), policy_kwargs=dict(net_arch=[8])), "policy.onnx")
    masks = np.bool_([[1, 0, 0, 0, 1], [0, 1, 0, 1, 0]])
    assert run_file(obs=np.zeros((2, 3), np.float32), action_masks=masks).tolist() == [[0, 2], [1, 1]]
    onnx.checker.check_model(file := onnx.load("policy.onnx"))
    assert file.ir_version == onnx.helper.find_min_ir_version_for(file.opset_import)


@pytest.mark.parametrize("name", ["mbsac", "option_ppo", "stock"])
def test_the_check_tries_observations_like_those_that_the_policy_has_seen(name):
    space = spaces.Dict(a=spaces.Box(-np.inf, np.inf, (2,)), b=spaces.Box(0, 1e4, (1,)))
    env = TransformObservation(ToyEnv(), lambda obs: dict(a=obs[:2] - 300, b=obs[2:] + 7000), space)
    if name == "stock":
        model = SAC("MultiInputPolicy", env, buffer_size=9, policy_kwargs=dict(net_arch=[8])).learn(5)
    else:
        model = tiny(name, env, "MultiInputPolicy").learn(30)
        model._last_obs = None
    raw = Inputs(model, find_statistics(model, None)).sample(200, np.random.default_rng(0))[0]
    is_near = (np.abs(raw["a"] + 300) < 5).all(1) & (np.abs(raw["b"][:, 0] - 7000) < 5)
    assert 0.6 < is_near.mean() < 0.9 and raw["a"][is_near].std(0).min() > 0.1


class Smoothed(VecEnvWrapper):
    """It keeps the space and each first observation."""

    def __init__(self, venv, weight):
        super().__init__(venv)
        self.weight = weight

    def reset(self):
        self.last = self.venv.reset()
        return self.last

    def step_wait(self):
        obs, rewards, *rest = self.venv.step_wait()
        self.last = obs + self.weight * (self.last - obs)
        return self.last, 2 * rewards, *rest


class Squashing(VecNormalize):
    def normalize_obs(self, obs):
        return np.tanh(super().normalize_obs(obs))


@pytest.mark.filterwarnings("error")
def test_wrappers_that_change_observations_are_noticed_and_the_environment_is_left_alone():
    def check(env):
        check_wrappers(PPO("MlpPolicy", env, policy_kwargs=dict(net_arch=[8]), device="cpu"))

    plain = make_vec_env("Pendulum-v1", 2)
    check(Smoothed(VecNormalize(plain), 0))
    for env, name in [(Smoothed(VecNormalize(plain), 0.1), "Smoothed"), (Squashing(plain), "Squashing")]:
        with pytest.raises(ValueError, match=f"the wrapper {name} seems to change"):
            check(env)
    for env in (VecNormalize(Smoothed(plain, 0.1)), InKelvin(ToyEnv())):
        with pytest.warns(UserWarning, match="The file does not hold"):
            check(env)
    assert plain.get_attr("has_reset") == [False, False]


def test_wide_bounds_hide_no_error_from_the_check(monkeypatch):
    env = ToyEnv()
    env.action_space = spaces.Box(-1e6, 1e6, (30,))
    monkeypatch.setattr(graph, "env_actions", lambda policy, actions: actions + 1e-3 * (th.arange(30) == 0))
    with pytest.raises(ValueError, match="does not give the actions"):
        export_onnx(PPO("MlpPolicy", env, policy_kwargs=dict(net_arch=[8])), "policy.onnx")


def reloaded(algorithm, env):
    own = dict(n_steps=8, batch_size=8, n_epochs=1) if algorithm is PPO else dict(buffer_size=10)
    algorithm("MlpPolicy", env, seed=0, **own, policy_kwargs=dict(net_arch=[8])).learn(8).save("stock")
    return algorithm.load("stock")


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_a_stock_model_that_lacks_its_statistics(algorithm):
    env = VecNormalize(make_vec_env(lambda: InKelvin(ToyEnv())))
    with pytest.raises(ValueError, match="Pass their statistics"):
        export_onnx(model := reloaded(algorithm, env), "policy.onnx")
    assert find_statistics(model, env).source is env and find_statistics(model, False).source is None
    with pytest.raises(ValueError, match="is a new one"):
        export_onnx(algorithm.load("stock", VecNormalize(env.venv)), "policy.onnx")
    with pytest.warns(UserWarning, match="does not say") if algorithm is SAC else nullcontext():
        assert find_statistics(reloaded(algorithm, env.venv), None).source is None


def test_a_file_from_the_second_release_has_the_interface_that_todays_has():
    stored = onnxruntime.InferenceSession(FOLDER_2 / "option_ppo.onnx")
    export_onnx(model := OptionPPO.load(FOLDER_2 / "option_ppo"), "policy.onnx")
    given = dict(obs=np.float32(observations(model)))
    given |= dict(state=np.zeros((len(given["obs"]), 2), np.float32), episode_start=np.ones(len(given["obs"]), bool))
    np.testing.assert_allclose(run_file(**given), stored.run(["action"], given)[0], atol=1e-6)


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
