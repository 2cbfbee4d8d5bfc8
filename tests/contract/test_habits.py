"""What SB3's documentation shows for a model or a policy, and the mistakes that its users make."""

import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from tests.algorithms import CONTRACTS, OFF_POLICY, WITH_POLICY, inputs, tiny
from tests.support import ToyEnv, differences, snapshot

STATEFUL_PPO = ["option_ppo", "feudal", "unreal"]


def toy(name, cls=ToyEnv, **options):
    return cls(action=CONTRACTS[name].actions[0], **options)


@pytest.mark.parametrize("name", WITH_POLICY)
def test_calling_the_policy_gives_its_actions(name):
    model, obs = tiny(name, toy(name)).learn(20), np.full((2, 3), 0.3, np.float32)
    with th.no_grad():
        output = model.policy(th.as_tensor(obs), deterministic=True)
    actions = (output[0] if isinstance(output, tuple) else output).numpy()
    np.testing.assert_allclose(actions, model.predict(obs, deterministic=True)[0], atol=1e-6)


def test_a_deep_copy_trains_on_by_itself(name):
    model = tiny(name, verbose=1).learn(30)
    twin, before = copy.deepcopy(model), snapshot(model)
    assert differences(before, twin) == []
    assert differences(before, twin.learn(30)) and differences(before, model) == []
    copy.deepcopy(model.policy)


def test_a_custom_logger_evaluate_policy_and_a_second_environment(name):
    model = tiny(name, toy(name))
    model.set_logger(configure("log", ["csv"]))
    model.learn(30, log_interval=1).set_env(toy(name, length=4))
    assert "train/learning_rate" in Path("log/progress.csv").read_text()
    assert evaluate_policy(model.learn(10), model.get_env(), 2) == (4, 0)


def test_a_model_beside_a_folder_of_its_name_loads(name):
    Path("run").mkdir()
    (model := tiny(name)).save("run")
    assert differences(model, type(model).load("run")) == []


@pytest.mark.parametrize("name", WITH_POLICY)
def test_mistakes_in_the_policy_and_its_arguments_are_named(name):
    shared = copy.deepcopy(CONTRACTS[name].tiny["policy_kwargs"])
    model = tiny(name, policy_kwargs=shared)
    assert shared == CONTRACTS[name].tiny["policy_kwargs"]
    with pytest.raises(ValueError, match=r"'net_arhc'\. Did you mean 'net_arch'"):
        tiny(name, policy_kwargs=dict(net_arhc=[8]))
    with pytest.raises(ValueError, match="policy_kwargs must be a dict"):
        tiny(name, policy_kwargs="dict(net_arch=[8])")
    with pytest.raises(ValueError, match="a name or a class"):
        type(model)(model.policy, CONTRACTS[name].env, **inputs(name, CONTRACTS[name].env))


class Edits(BaseCallback):
    def __init__(self, edit):
        super().__init__()
        self.edit = edit

    def _on_step(self):
        assert self.locals["values"].shape == (1, 1) and self.locals["log_probs"].shape == (1,)
        return True

    def _on_rollout_end(self):
        self.edit(self.model.rollout_buffer, self.locals)


def add_to(field, recompute=False):
    def edit(buffer, local):
        getattr(buffer, field)[::2] += 8
        if recompute:
            buffer.compute_returns_and_advantage(local["values"], local["dones"])

    return Edits(edit)


@pytest.mark.parametrize("name", STATEFUL_PPO)
def test_a_callback_can_edit_the_rollout_buffer_as_in_ppo(name):
    plain = snapshot(tiny(name).learn(10))
    assert differences(plain, tiny(name).learn(10, Edits(lambda *_: None))) == []
    for field in ("advantages", "returns", "rewards"):
        assert differences(plain, tiny(name).learn(10, add_to(field)))
    recomputed = tiny(name).learn(10, add_to("rewards", recompute=True))
    # The bonus counts once: through the advantages, and not again through the rewards.
    assert recomputed._rollout.advantage_bonus.min() >= 0 and recomputed._rollout.advantage_bonus.max() >= 8
    assert recomputed._rollout.rewards.max() <= 1


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, ()), spaces.MultiDiscrete([[2, 3], [3, 2]])], ids=["scalar", "grid"])
def test_odd_observation_spaces_train_or_are_refused_at_once(name, space):
    env = toy(name)
    env.observation_space = space
    try:
        model = tiny(name, env)
    except ValueError as error:
        assert str(space) in str(error)
    else:
        assert model.learn(30)._n_updates > 0


@pytest.mark.parametrize("name", [name for name in OFF_POLICY if "box" in CONTRACTS[name].actions])
@pytest.mark.parametrize(("low", "high"), [(0, 0), (-3e38, 3e38)])
def test_bounds_that_cannot_be_scaled_are_refused(name, low, high):
    env = ToyEnv()
    env.action_space = spaces.Box(np.float32([-1, low]), np.float32([1, high]))
    with pytest.raises(ValueError, match="bounds differ"):
        tiny(name, env)


@pytest.mark.parametrize("name", OFF_POLICY)
def test_normalisation_beneath_frame_stacking_is_refused(name):
    with pytest.raises(ValueError, match=r"VecNormalize .* frame stacking"):
        tiny(name, VecFrameStack(VecNormalize(make_vec_env(CONTRACTS[name].env)), 2))


class BatchNormExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.layer = th.nn.BatchNorm1d(4)

    def forward(self, observations):
        return self.layer(observations)


@pytest.mark.parametrize("name", ["option_critic", "rainbow", "pnn"])
def test_batch_normalisation_with_an_update_after_every_step(name):
    options = dict(train_freq=1, policy_kwargs=dict(net_arch=[8], features_extractor_class=BatchNormExtractor))
    assert tiny(name, gym.make("CartPole-v1"), **options).learn(20)._n_updates > 0


def test_a_device_without_foreach_kernels(name, monkeypatch):
    for check in ("_device_has_foreach_support", "_has_foreach_support"):
        monkeypatch.setattr(th.nn.utils.clip_grad, check, lambda *_: False)
    assert tiny(name).learn(20)._n_updates > 0
