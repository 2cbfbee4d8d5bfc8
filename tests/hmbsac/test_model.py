"""The dynamics models, the endings, and their fitting."""

import math

import gymnasium as gym
import pytest
import torch as th

from sb3_ext.hmbsac.fitting import FitSettings, fit_world
from sb3_ext.hmbsac.history import Window
from sb3_ext.hmbsac.model.coverage import Coverage
from sb3_ext.hmbsac.model.dynamics import Dataset
from sb3_ext.hmbsac.model.ensemble import Ensemble
from sb3_ext.hmbsac.model.losses import linear_fits
from sb3_ext.hmbsac.model.world_model import MODEL_TYPES, WorldModel
from sb3_ext.hmbsac.replay import Sequences, held_out
from sb3_ext.offpolicy.compiler import eagerly
from sb3_ext.offpolicy.transitions import Transitions
from tests.algorithms import tiny
from tests.support import differences


def transitions(n, noise=0.0):
    obs, action = 2 * th.rand(2, n, 1) - 1
    next_obs = obs + th.sin(2 * obs) + action + noise * th.randn(n, 1)
    return Transitions(obs, action, 100 * obs[:, 0] ** 2, next_obs, (next_obs[:, 0] > 1.7).float())


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_model_trains_the_agent_and_survives_a_save(model_type):
    kwargs = dict(model_kwargs=dict(n_inducing=5)) if model_type == "gp" else {}
    model = tiny("hmbsac", model_type=model_type, **kwargs).learn(30)
    model.save("model")
    loaded = type(model).load("model", gym.make("Pendulum-v1"))
    inputs = th.randn(5, 3), th.rand(5, 1)
    th.testing.assert_close(loaded.world_model.predict(*inputs), model.world_model.predict(*inputs))
    assert differences(model, loaded.learn(20))


def test_the_weight_prior_shrinks_the_weights():
    def norm(weight_decay):
        model = tiny("mbsac", model_kwargs=dict(net_arch=[8], weight_decay=weight_decay), model_learning_rate=0.02).learn(60)
        return model.world_model.dynamics.members.weights[0].norm()

    assert norm(10.0) < 0.7 * norm(0.0)


def fitted(model_type, steps, n_steps=300, **kwargs):
    size = dict(n_inducing=16) if model_type == "gp" else dict(net_arch=[32, 32], n_members=4, n_elites=3)
    world, rows = WorldModel(Window(1, 1), model_type, **size | kwargs), th.arange(len(steps.obs))
    optimizers = th.optim.Adam(world.dynamics.parameters()), th.optim.Adam(world.endings.parameters(), 3e-3)
    settings = FitSettings(n_steps, 64, 0.05 if model_type == "gp" else 0.02, 0.3, True, eagerly, False)
    return world, fit_world(world, optimizers, Sequences(steps, 0 * rows, rows, rows >= 0), None, 0, settings)[0]


def endless(n, noise=0.0):
    return transitions(n, noise)._replace(terminated=th.zeros(n))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_model_predicts_is_calibrated_and_doubts_what_it_has_not_seen(model_type):
    (world, figures), test = fitted(model_type, endless(800, 0.05)), transitions(200)
    near, far, units = world.predict(test.obs, test.action), world.predict(test.obs + 6, test.action), world.units()
    assert (test.obs + (units.target_mean + units.target_std * near.mean)[:, :1] - test.next_obs).abs().mean() < 0.06
    assert (units.reward(near.mean) - test.reward).abs().mean() < 3
    assert figures["calibration"] < 0.1
    assert far.epistemic_std.mean() > 4 * near.epistemic_std.mean()
    assert (near.aleatoric_std == 0).all() == (model_type == "deterministic")


def test_the_learned_reward_is_the_mean_also_of_a_rare_large_cost():
    steps = endless(3000)
    steps = steps._replace(reward=-th.rand(3000) - 5.0 * (th.arange(3000) % 10 == 0))
    world = fitted("homoscedastic", steps, net_arch=[4])[0]
    assert world.units().reward(world.predict(steps.obs, steps.action).mean).mean().item() == pytest.approx(-1, abs=0.1)


def test_randomised_priors_make_the_members_disagree_away_from_the_data():
    def doubt(prior_scale):
        steps = endless(300)
        world = fitted("deterministic", steps, 100, prior_scale=prior_scale)[0]
        return world.predict(steps.obs + 4, steps.action).epistemic_std.mean()

    assert doubt(2.0) > 4 * doubt(0.0)


def test_only_elites_predict():
    ensemble, inputs = Ensemble(1, 2, "homoscedastic", 4, 2, []), th.zeros(3, 1)
    ensemble.members.weights[0].data.zero_()
    ensemble.members.weights[1].data.copy_(th.tensor([1000.0, 1, -1000, 3]).view(4, 1, 1))
    ensemble.after_fit(Dataset(inputs, th.zeros(3, 2), th.ones(2, dtype=th.bool), th.zeros(()), th.ones(())))
    assert [member.mean(inputs)[0, 0] for member in ensemble.alternatives()] == [1, 3]
    assert ensemble.particles(3, None).mean(inputs)[:, 0].tolist() == [1, 3, 1]
    assert (ensemble.whole().mean(inputs) == 2).all() and (ensemble.whole().epistemic_std(inputs) == 1).all()


def test_rare_terminations_are_learned_and_so_is_a_rare_success_among_them():
    steps, test = transitions(4000), transitions(2000)
    is_success = steps.next_obs[:, 0] < steps.next_obs[:, 0].kthvalue(5).values
    ended = th.maximum(steps.terminated, is_success)
    steps = steps._replace(reward=ended * (200 * is_success - 100.0), terminated=ended)
    world = fitted("deterministic", steps, 600, net_arch=[], n_members=1, n_elites=1)[0]
    chance, _ = world.endings(world.units().scale(test.next_obs, test.action))
    predicted, true = chance > 0.5, test.terminated > 0
    assert (predicted & true).sum() / (predicted | true).sum() > 0.85
    pay = world.endings(world.units().scale(steps.next_obs, steps.action))[1]
    assert steps.terminated.sum() > 200 and pay[is_success].min() > 80 and pay[steps.terminated > 0].median() < -90


def test_linear_fits_agree_where_the_data_decides_and_differ_where_it_does_not():
    varied = th.randn(400, 2)
    inputs = th.cat([varied, varied[:, 1:] + 0.1 * th.randn(400, 1)], 1)
    fits = linear_fits(inputs, 2 * inputs[:, :1] + inputs[:, 1:2] + 0.5 * th.randn(400, 1), 25)[..., 0]
    assert th.stack([fits[:, 0], fits[:, 1:].sum(1)], 1).sub(th.tensor([2, 1])).abs().max() < 0.1
    assert fits[:, 2].std() > 3 * fits[:, 0].std()


def test_the_linear_part_carries_a_plant_on_beyond_its_data():
    def error(linear_part):
        steps = endless(400)
        world = fitted("homoscedastic", steps._replace(next_obs=0.5 * steps.obs + steps.action), 100, linear_part=linear_part)[
            0
        ]
        units, far = world.units(), steps.obs + 5
        change = (units.target_mean + units.target_std * world.predict(far, steps.action).mean)[:, :1]
        return (change - (steps.action - 0.5 * far)).abs().mean()

    assert error(True) < 0.2 * error(False)


@pytest.mark.parametrize("prize", [5.0, -5.0])
def test_a_rare_reward_is_learned_even_if_all_its_steps_are_held_out(prize):
    steps = endless(600)
    is_rare = held_out(th.arange(600), 0.3) & (steps.obs[:, 0] > 0.8)
    obs = th.where(is_rare[:, None], 1.5, steps.obs)
    world = fitted("homoscedastic", steps._replace(obs=obs, next_obs=obs, reward=prize * is_rare))[0]
    rewards = world.units().reward(world.predict(obs, steps.action).mean)
    assert 0 < is_rare.sum() < 30 and rewards[is_rare].mean().item() == pytest.approx(prize, abs=1)


def test_novelty_is_the_distance_from_the_real_states_in_their_own_spacings():
    line = th.cat([th.arange(10.0), th.arange(20.0, 30)]).repeat(3)[:, None] / 2
    coverage = Coverage.of(th.cat([line, th.zeros_like(line)], dim=1))
    assert coverage.spacing.item() == pytest.approx(0.5)
    novelty = coverage.novelty(th.tensor([[1.0, 0], [1.2, 0.3], [6.5, 0], [1, -5]]))
    assert novelty.tolist() == pytest.approx([0, 0, math.log(4), math.log(10)], abs=1e-4)


def test_a_single_state_has_a_spacing_of_one():
    assert Coverage.of(th.ones(5, 2)).novelty(th.tensor([[1.0, 4]])).item() == pytest.approx(math.log(3))
