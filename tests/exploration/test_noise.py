from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3 import DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

from sb3_ext.checkpoint import ResumableCallback, resume
from sb3_ext.exploration import LayerNormSACPolicy, LayerNormTD3Policy, LearningRatesCallback, NoiseCallback, losses
from sb3_ext.exploration.noise import perturbable_weights
from sb3_ext.exploration.noise_text import parse_noise
from tests.support import SignalAt, ToyEnv, differences, logged, sb3_ext, snapshot, zoo

SMALL = dict(learning_starts=10, batch_size=16, buffer_size=2000, seed=0)


def build(cls, env=None, **overrides):
    return cls(
        LayerNormSACPolicy if cls is SAC else LayerNormTD3Policy,
        env or ToyEnv(),
        policy_kwargs=dict(net_arch=[16]),
        **SMALL | overrides,
    )


def test_the_maths():
    assert losses.action_distance(th.tensor([[1.0, 0], [0, 0]]), th.tensor([[0.0, 0], [0, 0]])) == 0.5
    assert [losses.adapted_deviation(1.01, distance, 0.2) for distance in (0.3, 0.1)] == pytest.approx([1, 1.0201])


def test_noise_as_text():
    assert parse_noise(" Adaptive-Param_0.2 , ou_1e-1") == {"adaptive-param": 0.2, "ou": 0.1}
    assert parse_noise("none") == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gauss_0.1", "'gauss_0.1' is no kind of noise"),
        ("", "'' is no kind"),
        ("ou_0.1,", "'' is no kind"),
        ("ou_0,2", "'ou_0' needs a size above 0"),
        *((f"ou{size}", "needs a size above 0") for size in ("", "_", "_-1", "_nan", "_inf", "_0_2")),
        ("ou_0.1,normal_0.1", "two kinds of noise"),
        ("adaptive-param_0.1,adaptive-param_0.2", "two kinds of noise"),
        (0.2, "must be text"),
    ],
)
def test_bad_noise(text, message):
    with pytest.raises(ValueError, match=message):
        NoiseCallback(text)


@pytest.mark.parametrize(("cls", "target", "start"), [(DDPG, 0.3, 0.04), (TD3, 0.05, 0.1), (SAC, 0.1, 0.1)])
def test_the_distance_settles_at_its_target(cls, target, start):
    model = build(cls, learning_rate=0.0, train_freq=10, gradient_steps=10)
    model.parameter_noise_std = start
    callback = NoiseCallback(f"adaptive-param_{target}", adapt_freq=1)
    model.learn(260, callback)
    assert not 0.7 < model.parameter_noise_std / start < 1.4
    obs, extra = th.rand(100, 3) * 2 - 1, [True] * (cls is SAC)
    distances = [
        losses.action_distance(model.actor(obs, *extra), callback._act(callback._draw(), obs, *extra)) for _ in range(99)
    ]
    assert np.median(distances) == pytest.approx(target, rel=0.25)


def test_the_noise_holds_for_an_episode_differs_between_environments_and_spares_predict():
    class Still(ToyEnv):
        def reset(self, **kwargs):
            return 0 * super().reset(**kwargs)[0], {}

        def step(self, action):
            obs, *rest = super().step(action)
            return 0 * obs, *rest

    model = build(TD3, make_vec_env(lambda: Still(length=4), 2), learning_starts=0, gradient_steps=0)
    before, predicted = snapshot(model), []
    predict = ConvertCallback(lambda *_: predicted.append(model.predict(np.zeros((2, 3)))[0]) or True)
    model.learn(16, [NoiseCallback("adaptive-param_0.2"), predict])
    actions = model.replay_buffer.actions[:8, :, 0]
    assert (actions[:4] == actions[0]).all() and (actions[4:] == actions[4]).all() and len(np.unique(actions)) == 4
    assert len(np.unique(predicted, axis=0)) == 1 and differences(before, model) == []
    model.learn(4)
    np.testing.assert_allclose(model.replay_buffer.actions[8], predicted[0], atol=1e-6)


def test_normalisation_and_the_deviation_of_sac_are_spared():
    actor = build(SAC, ToyEnv("dict_with_image")).actor
    assert any(isinstance(module, th.nn.LayerNorm) for module in actor.modules())
    assert sorted(perturbable_weights(actor)) == ["latent_pi.0.bias", "latent_pi.0.weight", "mu.bias", "mu.weight"]


@pytest.mark.parametrize("cls", [TD3, SAC])
def test_resume_is_exact_and_the_stock_class_loads_the_model(cls):
    def callbacks():
        return [NoiseCallback("adaptive-param_0.2,ou_0.2"), LearningRatesCallback(actor="lin_0.01"), SignalAt(34)]

    def env():
        return make_vec_env("Pendulum-v1", 2, env_kwargs=dict(max_episode_steps=7))

    with pytest.raises(SystemExit):
        build(cls, env()).learn(80, [ResumableCallback(20, "run"), *callbacks()])
    resumed, unbroken = resume("run", env(), callbacks()), build(cls, env()).learn(80, callbacks())
    assert differences(resumed, unbroken) == []
    assert isinstance(unbroken.action_noise.base_noise, OrnsteinUhlenbeckActionNoise)
    assert not {"_sample_action", "_excluded_save_params"} & (vars(resumed).keys() | vars(unbroken).keys())
    unbroken.save("model")
    assert cls.load("model").parameter_noise_std == resumed.parameter_noise_std != 0.2


@pytest.mark.parametrize("still", ["actor", "critic"])
def test_separate_learning_rates(still):
    model = build(SAC)
    before = snapshot(model)
    model.learn(20, LearningRatesCallback(**{still: 0.0}))
    moved = {name.split("'")[3].split(".")[0] for name in differences(before, model) if name.startswith("['policy']")}
    assert moved & {"actor", "critic"} == {"actor", "critic"} - {still}


def test_other_algorithms_are_refused():
    for model in (PPO("MlpPolicy", "Pendulum-v1"), DQN("MlpPolicy", "CartPole-v1", buffer_size=10)):
        for callback in (NoiseCallback("adaptive-param_0.2"), LearningRatesCallback(actor=0.1)):
            with pytest.raises(ValueError, match=f"not {type(model).__name__}"):
                model.learn(10, callback)


def test_from_the_zoo(monkeypatch):
    common = [
        "--algo",
        "ddpg",
        "--env",
        "Pendulum-v1",
        "-n",
        201,
        "--log-interval",
        1,
        "--eval-freq",
        -1,
        "--hyperparams",
        "learning_starts:190",
    ]
    common += ["policy_kwargs:dict(net_arch=[8])", "buffer_size:500"]
    sb3_ext("train", *common, "noise_type:'adaptive-param_0.2,ou_0.2'", "critic_learning_rate:0.004", "-tb", "ours")
    callbacks = [{"sb3_ext.exploration.NoiseCallback": {"noise": "adaptive-param_0.2"}}]
    zoo(monkeypatch, "train", *common, f"callback:{callbacks}", "-tb", "stock")
    ours, stock = (logged(next(Path(folder).glob("*/*"))) for folder in ("ours", "stock"))
    assert {"noise/action_distance", "noise/parameter_std"} <= ours.keys() & stock.keys()
    assert ours["train/critic_learning_rate"][0][1] == pytest.approx(0.004)
    with pytest.raises(ValueError, match="its trials would ignore"):
        sb3_ext("train", *common, "critic_learning_rate:0.004", "-optimize", "--n-trials", 1)
    with pytest.raises(ValueError, match="'pink_1' is no kind of noise"):
        sb3_ext("train", *common, "noise_type:'pink_1'")
    assert len(list(Path("logs/ddpg").iterdir())) == 2
