import io
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_ext.checkpoint import ResumableCallback, resume
from sb3_ext.common import base
from tests.algorithms import CONTRACTS, OFF_POLICY, STEPPING, WITH_POLICY, inputs, tiny
from tests.support import SignalAt, ToyEnv, differences, snapshot


def test_the_seed_decides_the_weights_and_evaluation_does_not(name):
    plain = snapshot(tiny(name).learn(50))
    evaluation = EvalCallback(make_vec_env(CONTRACTS[name].env), n_eval_episodes=1, eval_freq=20, verbose=0)
    assert differences(plain, tiny(name).learn(50, evaluation)) == []
    assert evaluation.best_mean_reward > -np.inf
    assert differences(plain, tiny(name, seed=1).learn(50))


@pytest.mark.parametrize("with_env", [True, False])
@pytest.mark.parametrize("name", STEPPING)
def test_load_gives_everything_back_and_every_network_trains_on(name, with_env):
    def env():
        return ToyEnv(action=CONTRACTS[name].actions[0], terminates=True)

    # Both runs would end with GAIL's deviation on the same limit, wherever training had taken it.
    model = tiny(name, env(), **({"noise_limit": None} if name == "gail" else {})).learn(50)
    model.save("model")
    loaded = type(model).load("model", env() if with_env else None, **inputs(name, env()))
    assert differences(model, loaded) == []

    if not with_env:
        loaded.set_env(env())
    attributes = [value for owner in (loaded, *loaded.policy.modules()) for value in vars(owner).values()]
    optimizers = [value for value in attributes if isinstance(value, th.optim.Optimizer)]
    networks = [value for value in attributes if isinstance(value, th.nn.Module)]
    trainable = {p for network in networks for p in network.parameters() if p.requires_grad}
    trainable |= {value for value in attributes if isinstance(value, th.Tensor) and value.requires_grad and value.is_leaf}
    assert trainable == {p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    before = {p: p.detach().clone() for p in trainable}
    loaded.learn(200)
    assert not any(th.equal(p, old) for p, old in before.items())


@pytest.mark.parametrize("name", OFF_POLICY)
def test_loading_to_act_allocates_no_big_buffer(name):
    model = tiny(name, buffer_size=100_000)
    model.save(file := io.BytesIO())
    loaded = type(model).load(file)
    assert (loaded.replay_buffer.buffer_size, loaded.buffer_size) == (1, 100_000)
    loaded.set_env(gym.make(CONTRACTS[name].env))
    assert loaded.replay_buffer.buffer_size == 100_000


@pytest.mark.parametrize("source", ["file", "dict"])
def test_learn_goes_on_after_set_parameters_as_after_load(name, source):
    def go_on(model):
        model.set_random_seed(2)
        return model.learn(30)

    env = CONTRACTS[name].env
    (trained := tiny(name).learn(40)).save("model")
    fresh = tiny(name, seed=1)
    th.save(trained.get_parameters(), "parameters.pt")
    fresh.set_parameters("model" if source == "file" else th.load("parameters.pt"))
    assert differences(trained, fresh) == [] and fresh._n_updates > 0
    # These also keep statistics of the data that they have seen, which are no parameters.
    if name not in ("metricrl", "mbsac", "hmbsac", "mpc"):
        assert differences(go_on(type(trained).load("model", gym.make(env), **inputs(name, env))), go_on(fresh)) == []


@pytest.mark.parametrize("name", ["gail", "metricrl"])
def test_a_policys_weights_alone_count_as_trained(name):
    trained, fresh = tiny(name).learn(40), tiny(name, seed=1)
    fresh.set_parameters({"policy": trained.policy.state_dict()}, exact_match=False)
    fresh.learn(0)
    assert fresh._n_updates > 0 and differences(trained.policy.state_dict(), fresh.policy.state_dict()) == []


@pytest.mark.parametrize("name", WITH_POLICY)
def test_policy_saves_alone(name):
    model = tiny(name).learn(40)
    model.policy.save("policy.pt")
    obs = np.stack([model.observation_space.sample() for _ in range(5)])
    actions, _ = type(model.policy).load("policy.pt").predict(obs, deterministic=True)
    np.testing.assert_array_equal(actions, model.predict(obs, deterministic=True)[0])


def test_a_failed_save_leaves_the_previous_file(name):
    model = tiny(name)
    model.save("model")
    good = Path("model.zip").read_bytes()
    model.unpicklable = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        model.save("model")
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("model.zip", good)]


def test_overrides_at_load_take_effect_or_are_refused(name):
    model = tiny(name).learn(40)
    model.save("model")
    cls, env = type(model), gym.make(CONTRACTS[name].env)
    loaded = cls.load(
        "model", env, learning_rate="const_0.25", policy_kwargs=CONTRACTS[name].tiny["policy_kwargs"], **inputs(name, env)
    ).learn(40, log_interval=None)
    assert loaded.logger.name_to_value["train/learning_rate"] == 0.25
    with pytest.raises(ValueError, match=r"'lerning_rate'\. Did you mean 'learning_rate'"):
        cls.load("model", lerning_rate=0.1)
    with pytest.raises(ValueError, match="policy_kwargs cannot change"):
        cls.load("model", policy_kwargs=dict(net_arch=[5]))


def test_a_policy_that_learned_on_normalised_observations_warns_of_raw_ones(name, recwarn):
    env = CONTRACTS[name].env
    model = tiny(name, VecNormalize(make_vec_env(env))).learn(10)
    model.save("model")
    type(model).load("model").save("model")
    type(model).load("model", model.env)
    assert not [warning for warning in recwarn if "raw ones" in str(warning.message)]
    with pytest.warns(UserWarning, match="gives raw ones"):
        type(model).load("model", gym.make(env))
    with pytest.warns(UserWarning, match="gives raw ones"):
        type(model).load("model").set_env(gym.make(env))


def test_foreign_and_newer_models_are_refused(name, monkeypatch):
    model = tiny(name)
    SAC("MlpPolicy", "Pendulum-v1", buffer_size=1).save("stock")
    with pytest.raises(ValueError, match="not saved by sb3-ext"):
        type(model).load("stock")
    with monkeypatch.context() as patch:
        patch.setattr(base, "MODEL_FORMAT", base.MODEL_FORMAT + 1)
        model.save("newer")
    with pytest.raises(ValueError, match="upgrade sb3-ext"):
        type(model).load("newer")


@pytest.mark.parametrize(
    ("stop_at", "subprocesses"), [(4, False), (33, False), pytest.param(45, True, marks=pytest.mark.slow)]
)
def test_a_resumed_run_equals_an_unbroken_one(name, stop_at, subprocesses):
    envs = []

    def env():
        vec_env_cls = SubprocVecEnv if subprocesses else None
        envs.append(make_vec_env(CONTRACTS[name].env, 2, env_kwargs=dict(max_episode_steps=15), vec_env_cls=vec_env_cls))
        return VecNormalize(envs[-1])

    unbroken = snapshot(tiny(name, env(), learning_rate="lin_0.01").learn(100))
    with pytest.raises(SystemExit):
        tiny(name, env(), learning_rate="lin_0.01").learn(100, [SignalAt(stop_at), ResumableCallback(0, "run")])
    assert differences(unbroken, resume("run", env())) == []
    for made in envs:
        made.close()
