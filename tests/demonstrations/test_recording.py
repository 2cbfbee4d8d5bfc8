from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage

from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.common.spaces import concatenate, take
from sb3_ext.demonstrations import load_demonstrations, record_demonstrations
from tests.algorithms import tiny_flags
from tests.support import ToyEnv, sb3_ext, zoo


def frozen(env, **kwargs):
    env = VecNormalize(env, training=False, **kwargs)
    for statistics in env.obs_rms.values() if kwargs else [env.obs_rms]:
        statistics.mean += 0.5
        statistics.var *= 0.01
    return env


@pytest.mark.parametrize(
    ("obs", "wrap"),
    [
        ("box", lambda env: env),
        ("box", lambda env: VecFrameStack(frozen(env), 3)),
        ("box", lambda env: frozen(VecFrameStack(env, 3))),
        ("image", lambda env: VecTransposeImage(VecFrameStack(env, 3))),
        ("image", lambda env: VecFrameStack(VecTransposeImage(env), 3)),
        ("dict_with_image", lambda env: VecTransposeImage(VecFrameStack(frozen(env, norm_obs_keys=["a"]), 2))),
    ],
)
def test_raw_and_policy_observations_translate_both_ways(obs, wrap):
    env = wrap(make_vec_env(ToyEnv, env_kwargs=dict(obs=obs, length=4), seed=0))
    pipeline, seen, raw = ObservationPipeline(env), [], []

    def predict(observation, *_):
        seen.append(take(observation, [0]))
        raw.append(take(pipeline.to_raw(observation), [0]))
        return np.zeros((1, 2), np.float32), None

    data = record_demonstrations(SimpleNamespace(predict=predict), env, 2)
    twin = ToyEnv(obs)
    np.testing.assert_equal(take(data.observations, 0), twin.reset(seed=0)[0])
    np.testing.assert_equal(take(data.final_observations, 0), [twin.observation_space.sample() for _ in range(4)][-1])
    np.testing.assert_equal(data.observations, concatenate(raw))
    np.testing.assert_equal(pipeline.to_policy(data.observations, data.ages, np.arange(8)), concatenate(seen))


def test_an_endless_episode_is_cut_off():
    policy = SimpleNamespace(predict=lambda *_: (np.zeros((1, 2), np.float32), None))
    data = record_demonstrations(policy, make_vec_env(ToyEnv, env_kwargs=dict(length=np.inf)), 2, max_episode_steps=3)
    assert data.truncations.tolist() == [False, False, True] * 2


@pytest.mark.parametrize("algo", ["sac", "ppo_lstm", "mbsac"])
def test_record_writes_what_the_environment_would_replay(algo, monkeypatch):
    stock = ["--algo", algo, "--env", "Pendulum-v1", "--hyperparams", "normalize:True"]
    stock += ["policy:'MlpLstmPolicy'", "n_envs:1", "n_steps:8", "batch_size:8", "n_epochs:1", "frame_stack:2"] * (
        algo == "ppo_lstm"
    )
    zoo(monkeypatch, "train", *(tiny_flags(algo, normalize=True) if algo == "mbsac" else stock), "-n", 16)
    run, env = f"logs/{algo}/Pendulum-v1_1", gym.make("Pendulum-v1")
    sb3_ext("record", run, "--episodes", 2, "--out", "demos.npz", "--seed", 5)
    pytest.importorskip("minari")
    sb3_ext("record", f"{run}/Pendulum-v1.zip", "--episodes", 2, "--minari", "mine-v0", "--seed", 5)
    data = load_demonstrations("demos.npz", env)
    np.testing.assert_equal(load_demonstrations("mine-v0", env).fields(), data.fields())
    assert data.ends.tolist() == [200, 400] and not data.terminations.any()

    np.testing.assert_array_equal(data.observations[0], env.reset(seed=5)[0])
    steps = [env.step(action) for action in data.actions[:200]]
    np.testing.assert_array_equal([step[0] for step in steps], [*data.observations[1:200], data.final_observations[0]])
    np.testing.assert_allclose([step[1] for step in steps], data.rewards[:200], rtol=1e-6)
    with pytest.raises(FileExistsError, match="mine-v0 exists"):
        sb3_ext("record", run, "--minari", "mine-v0")


def test_record_loses_nothing_and_names_mistakes():
    Path("demos.npz").write_text("mine")
    for arguments, message in [
        (["demos.npz"], "--overwrite"),
        (["demos.txt"], r"end in \.npz"),
        (["new.npz"], "not a Zoo run"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            sb3_ext("record", ".", "--out", *arguments)
    assert Path("demos.npz").read_text() == "mine"
