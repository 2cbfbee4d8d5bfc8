import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.common.spaces import parts
from sb3_ext.export import export_onnx
from tests.algorithms import CONTRACTS, WITH_POLICY, tiny
from tests.support import ToyEnv


def assert_file_acts_as_predict(model, path="policy.onnx", n_steps=12):
    """Along real episodes, with the file on the raw observations and ``predict`` on those that the wrappers give."""
    session, env, normalizer = onnxruntime.InferenceSession(path), model.env, model.get_vec_normalize_env()
    shapes = {node.name: node.shape for node in session.get_inputs()}
    carried = {"state": np.ones((env.num_envs, shapes["state"][1]), np.float32)} if "state" in shapes else {}
    obs, state, starts = env.reset(), None, np.ones(env.num_envs, bool)
    for _ in range(n_steps):
        raw = parts(obs if normalizer is None else normalizer.get_original_obs())
        given = {
            f"obs.{key}".removesuffix("."): part.astype(np.float32) if part.dtype.kind == "f" else part
            for key, part in raw.items()
        }
        actions, *following = session.run(None, given | carried | ({"episode_start": starts} if carried else {}))
        expected, state = model.predict(obs, state, starts, deterministic=True)
        np.testing.assert_allclose(actions, expected, atol=2e-3)
        carried = dict(zip(carried, following, strict=True))
        obs, _, starts, _ = env.step(expected)


class InKelvin(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gym.spaces.Box(250, 350, (3,))

    def observation(self, obs):
        return 300 + 20 * obs


@pytest.mark.parametrize("kind", ["dict", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("box", "kelvin"))])
@pytest.mark.parametrize("name", WITH_POLICY)
def test_the_exported_file_acts_as_predict_does(name, kind):
    contract = CONTRACTS[name]
    obs = "dict" if kind == "dict" and "dict" in contract.observations else "box"
    action = "asymmetric" if kind != "box" and "asymmetric" in contract.actions else contract.actions[-1]
    options = dict(env_kwargs=dict(obs=obs, action=action, length=5), wrapper_class=None if kind == "dict" else InKelvin)
    env = make_vec_env(ToyEnv, 3, **options)
    env = env if kind == "kelvin" else VecNormalize(env)
    policy = "MultiInputPolicy" if obs == "dict" else "MlpPolicy"
    given = {"base_policy": tiny("mbsac", env, policy).learn(30)} if name == "residual_sac" else {}
    model = tiny(name, env, policy, learning_rate=0.01, **given).learn(60)
    env.training = False
    export_onnx(model, "policy.onnx")
    assert_file_acts_as_predict(model)
