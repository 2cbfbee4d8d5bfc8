"""The dynamics models and their fitting."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ext.hmbsac.model import dynamics
from sb3_ext.hmbsac.model.ensemble import Ensemble
from sb3_ext.hmbsac.model.world_model import MODEL_TYPES, WorldModel
from sb3_ext.offpolicy.observations import ObservationLayout
from sb3_ext.offpolicy.transitions import RealData, Transitions
from tests.algorithms import tiny
from tests.support import differences, vector


def transitions(n, noise=0.0):
    obs, action = 2 * th.rand(2, n, 1) - 1
    next_obs = obs + th.sin(2 * obs) + action + noise * th.randn(n, 1)
    return Transitions(obs, action, 100 * obs[:, 0] ** 2, next_obs, (next_obs[:, 0] > 1.7).float())


def fitted(model_type, noise=0.0, steps=300, **kwargs):
    size = dict(n_inducing=16) if model_type == "gp" else dict(net_arch=[32, 32], n_members=4, n_elites=3)
    world, train = WorldModel(1, 1, model_type, **size | kwargs), transitions(500, noise)
    optimizer = th.optim.Adam(
        world.dynamics.parameters(), 0.03 if model_type == "gp" else 0.01, weight_decay=world.dynamics.weight_decay
    )
    world.observe(train)
    settings = dict(max_steps=steps, batch_size=64, patience=9, learn_reward=True, calibrate=True)
    return world, world.fit(optimizer, train, transitions(300, noise), **settings)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@th.no_grad()
def test_each_model_predicts_is_calibrated_and_doubts_what_it_has_not_seen(model_type):
    with th.enable_grad():
        world, figures = fitted(model_type, noise=0.05)
    test = transitions(200)
    near, far = world.predict(test.obs, test.action), world.predict(test.obs + 6, test.action)
    assert (test.obs + near.mean[:, :1] - test.next_obs).abs().mean() < 0.06
    assert (near.mean[:, 1] - test.reward).abs().mean() < 3
    assert figures["calibration"] < 0.1
    assert far.epistemic_std.mean() > 4 * near.epistemic_std.mean()
    assert (near.aleatoric_std == 0).all() == (model_type == "deterministic")


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_model_trains_the_agent_and_survives_a_save(model_type):
    kwargs = dict(model_kwargs=dict(n_inducing=5)) if model_type == "gp" else {}
    model = tiny("hmbsac", model_type=model_type, aleatoric_noise=model_type != "deterministic", **kwargs).learn(50)
    model.save("model")
    loaded = type(model).load("model", gym.make("Pendulum-v1"))
    inputs = th.randn(5, 3), th.rand(5, 1)
    th.testing.assert_close(loaded.world_model.predict(*inputs), model.world_model.predict(*inputs))
    assert differences(model, loaded.learn(40))


def test_randomised_priors_make_the_members_disagree_away_from_the_data():
    def ratio(prior_scale):
        ensemble = Ensemble(2, 1, "deterministic", 5, 5, [32, 32], prior_scale=prior_scale)
        near = 0.1 * th.randn(300, 2)
        data = dynamics.Dataset(near, near[:, :1])
        dynamics.fit(ensemble, th.optim.Adam(ensemble.members.parameters(), 0.01), data, data, 300, 64, 9)
        return ensemble.predict(near + 1.5).epistemic_std.mean()

    assert ratio(1.0) > 4 * ratio(0.0)


def test_the_weight_prior_shrinks_the_weights():
    def norm(weight_decay):
        model = tiny("mbsac", model_kwargs=dict(net_arch=[8], weight_decay=weight_decay), model_learning_rate=0.02).learn(60)
        return model.world_model.dynamics.members.weights[0].norm()

    assert norm(10.0) < 0.7 * norm(0.0)


def test_a_fit_that_only_does_harm_stops_early_and_restores_the_weights():
    ensemble, inputs = Ensemble(2, 1, "deterministic", 3, 2, [8]), th.randn(50, 2)
    before = [p.clone() for p in ensemble.parameters()]
    train, holdout = (dynamics.Dataset(inputs, th.full((50, 1), value)) for value in (20.0, -20.0))
    _, n_steps = dynamics.fit(ensemble, th.optim.Adam(ensemble.members.parameters(), 0.01), train, holdout, 10_000, 8, 2)
    assert n_steps == 2 * dynamics.CHECK_INTERVAL
    assert all(map(th.equal, before, ensemble.parameters()))


def test_a_fit_is_capped():
    assert fitted("heteroscedastic", steps=70)[1]["gradient_steps"] == 70


@pytest.mark.parametrize("random_member", [False, True])
def test_only_elites_predict(random_member):
    ensemble = Ensemble(1, 1, "homoscedastic", 4, 2, [], prior_scale=0)
    ensemble.members.weights[0].data.zero_()
    ensemble.members.weights[1].data.copy_(th.tensor([1000.0, 1, -1000, 3]).view(4, 1, 1))
    ensemble.after_fit(ensemble.unit_errors(dynamics.Dataset(th.zeros(3, 1), th.zeros(3, 1))))
    prediction = ensemble.predict(th.zeros(101, 1), random_member)
    assert set(prediction.mean.flatten().tolist()) == ({1, 3} if random_member else {2})
    assert (prediction.epistemic_std == 1).all()


def test_termination_is_learned_although_it_is_rare():
    world, data, test = WorldModel(1, 1, "deterministic"), transitions(2000), transitions(2000)
    assert not world.terminates(test.action, test.next_obs).any()
    world.observe(data)
    world.fit_termination(th.optim.Adam(world.termination.parameters(), 3e-3), data, 600, 64)
    predicted, true = world.terminates(test.action, test.next_obs), test.terminated > 0
    assert (predicted & true).sum() / (predicted | true).sum() > 0.85


def test_the_holdout_never_trains_however_the_buffer_grows_and_wraps():
    buffer = ReplayBuffer(120, vector(), vector(), n_envs=2)
    real, trained, held = RealData(buffer, ObservationLayout(vector()), th.device("cpu")), set(), set()
    for step in range(150):
        buffer.add(*np.zeros((3, 2, 3)), np.array([2 * step, 2 * step + 1]), np.zeros(2), [{}, {}])
        train, holdout = real.split(0.2, limit=70)
        assert len(train.obs) + len(holdout.obs) == min(len(real), 70)
        assert real.latest(2).reward.tolist() == [2 * step, 2 * step + 1]
        trained |= set(train.reward.tolist())
        held |= set(holdout.reward.tolist())
    assert not trained & held
    assert len(held) / len(held | trained) == pytest.approx(0.2, abs=0.02)
