"""The dynamics, the reward and the endings, and their training."""

import math

import gymnasium as gym
import pytest
import torch as th

from sb3_ext.offpolicy.compiler import eagerly
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.world import imagine, training
from sb3_ext.world.actions import Levels
from sb3_ext.world.coverage import Coverage
from sb3_ext.world.ensemble import Ensemble
from sb3_ext.world.history import Window
from sb3_ext.world.losses import linear_fits
from sb3_ext.world.model import MODEL_TYPES, WorldModel
from sb3_ext.world.steps import Steps
from tests.algorithms import tiny
from tests.support import differences

WINDOW = Window(1, 1)


def transitions(n, noise=0.0):
    obs, action = 2 * th.rand(2, n, 1) - 1
    next_obs = obs + th.sin(2 * obs) + action + noise * th.randn(n, 1)
    return Transitions(obs, action, 100 * obs[:, 0] ** 2, next_obs, (next_obs[:, 0] > 1.7).float())


def endless(n, noise=0.0):
    return transitions(n, noise)._replace(terminated=th.zeros(n))


def fitted(model_type, steps, n_steps=250, **kwargs):
    size = dict(n_inducing=16) if model_type == "gp" else dict(net_arch=[32, 32], n_members=4, n_elites=4)
    world, rows = WorldModel(WINDOW, model_type, **size | kwargs), th.arange(len(steps.obs))
    world.rescale(steps, has_all_data=True)
    table, units = Steps.empty(WINDOW, len(rows), "cpu"), world.units()
    table.fill(WINDOW, steps, th.ones(len(rows), 2), 0 * rows, rows)
    world.dynamics.before_fit(units.scale(steps.obs, steps.action), units.scale_changes(steps.obs, steps.next_obs))
    trainer = training.make_trainer(world, training.make_optimizer(world), table, 64, False)
    for step in range(n_steps):
        rates = th.tensor([0.05 if model_type == "gp" else 0.02, 0.01]) * (1 - step / n_steps)
        training.train_step(trainer, units, rates, training.draw_batches(trainer))
    return world


def next_obs_of(world, obs, action):
    units = world.units()
    return obs + units.change_mean + units.change_std * world.predict(obs, action).mean


def judged(world, steps):
    frame = imagine.Frame(WINDOW, Levels(-th.ones(1), th.ones(1), None, None), world.units(), None, None)
    return imagine.judge(
        eagerly, frame, world.outcomes(), imagine.Rules(None, None), [steps.obs, steps.action, steps.next_obs]
    )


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
        return fitted("homoscedastic", endless(99), 30, weight_decay=weight_decay).dynamics.members.weights[0].norm()

    assert norm(10.0) < 0.7 * norm(0.0)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_model_predicts_knows_its_noise_and_doubts_what_it_has_not_seen(model_type):
    world, test = fitted(model_type, endless(800, 0.05)), endless(200)
    near, far = world.predict(test.obs, test.action), world.predict(test.obs + 6, test.action)
    assert (next_obs_of(world, test.obs, test.action) - test.next_obs).abs().mean() < 0.06
    assert (judged(world, test)[0] - test.reward).abs().mean() < 3
    assert far.epistemic_std.mean() > 4 * near.epistemic_std.mean()
    if model_type.endswith("scedastic"):
        assert (near.aleatoric_std * world.units().change_std).mean().item() == pytest.approx(0.05, abs=0.03)


def test_only_a_heteroscedastic_model_knows_where_the_noise_is():
    steps = endless(1500)
    steps = steps._replace(next_obs=steps.next_obs + 0.3 * (steps.obs > 0) * th.randn(1500, 1))
    places = th.tensor([[-0.6], [0.6]])
    quiet, loud = fitted("heteroscedastic", steps).predict(places, 0 * places).aleatoric_std
    assert loud > 5 * quiet and fitted("homoscedastic", steps, 9).predict(places, 0 * places).aleatoric_std.std() == 0


def test_the_learned_reward_is_the_mean_also_of_a_rare_large_cost():
    steps = endless(3000)._replace(reward=-th.rand(3000) - 5.0 * (th.arange(3000) % 10 == 0))
    assert judged(fitted("homoscedastic", steps, net_arch=[]), steps)[0].mean().item() == pytest.approx(-1, abs=0.1)


def test_one_huge_reward_sets_no_scale_unless_no_other_varies():
    steps, world = endless(500), WorldModel(WINDOW, "deterministic", n_members=1, n_elites=1, net_arch=[])
    for others, expected in ((-th.linspace(0, 1, 499), 12**-0.5), (th.zeros(499), 9999 / 500**0.5)):
        world.rescale(steps._replace(reward=th.cat([others, th.tensor([9999.0])])), has_all_data=True)
        assert world.units().reward_std.item() == pytest.approx(expected, rel=0.02)


def test_randomised_priors_make_the_members_disagree_away_from_the_data():
    def doubt(prior_scale):
        steps = endless(300)
        return fitted("deterministic", steps, 100, prior_scale=prior_scale).predict(steps.obs + 4, steps.action).epistemic_std

    assert doubt(2.0).mean() > 4 * doubt(0.0).mean()


def test_only_elites_predict_and_each_row_meets_them_in_turn():
    ensemble, inputs = Ensemble(1, 1, "homoscedastic", 4, 2, []), th.zeros(3, 1)
    ensemble.members.weights[1].data.copy_(th.tensor([1000.0, 1, -1000, 3]).view(4, 1, 1))
    ensemble.after_fit(inputs, th.zeros(3, 1))
    elites = ensemble.predictor().trusted()
    assert [elites.sample(inputs, ensemble.deal(3, turn, None))[0].flatten().tolist() for turn in (0, 1)] == [
        [1, 3, 1],
        [3, 1, 3],
    ]
    assert (elites.sample(inputs, None)[0] == 2).all() and (elites(inputs).epistemic_std == 1).all()


@pytest.mark.parametrize(("n_rows", "n_batches"), [(8, 1), (7, 1), (5, 3), (1, 2)])
def test_dealt_rows_get_their_own_members_answers(n_rows, n_batches):
    ensemble, inputs = Ensemble(2, 3, "heteroscedastic", 4, 4, [5]), th.randn(n_rows * n_batches, 2)
    members, rows = ensemble.predictor(), th.arange(len(inputs))
    expected = members.outputs(members.weights, inputs)[0][(rows % n_rows - 1) % 4, rows]
    th.testing.assert_close(members.sample(inputs, ensemble.deal(n_rows, 1, None))[0], expected)


def test_rare_terminations_are_learned_at_their_true_odds_and_so_is_a_rare_success_among_them():
    steps, test = transitions(4000), transitions(2000)
    is_success = steps.next_obs[:, 0] < steps.next_obs[:, 0].kthvalue(10).values
    ended = th.maximum(steps.terminated, is_success)
    steps = steps._replace(reward=ended * (200 * is_success - 100.0), terminated=ended)
    world = fitted("deterministic", steps, 600, net_arch=[], n_members=1, n_elites=1)
    predicted, true = judged(world, test)[1] > 0.5, test.terminated > 0
    assert (predicted & true).sum() / (predicted | true).sum() > 0.85
    assert judged(world, steps)[1].mean().item() == pytest.approx(ended.mean().item(), rel=0.15)
    pay = world.endings[1].lerp(world.endings[2], world.outcomes().ending(world.units(), steps.next_obs)[1].sigmoid())
    assert pay[is_success].min() > 80 and pay[steps.terminated > 0].median() < -90


def test_linear_fits_agree_where_the_data_decides_and_differ_where_it_does_not():
    varied = th.randn(400, 2)
    inputs = th.cat([varied, varied[:, 1:] + 0.1 * th.randn(400, 1)], 1)
    fits = linear_fits(inputs, 2 * inputs[:, :1] + inputs[:, 1:2] + 0.5 * th.randn(400, 1), 25)[..., 0]
    assert th.stack([fits[:, 0], fits[:, 1:].sum(1)], 1).sub(th.tensor([2, 1])).abs().max() < 0.1
    assert fits[:, 2].std() > 3 * fits[:, 0].std()


def test_the_linear_part_carries_a_plant_on_beyond_its_data():
    def error(linear_part):
        steps = endless(400)
        world = fitted("homoscedastic", steps._replace(next_obs=0.5 * steps.obs + steps.action), 100, linear_part=linear_part)
        return (next_obs_of(world, steps.obs + 5, steps.action) - (0.5 * (steps.obs + 5) + steps.action)).abs().mean()

    assert error(True) < 0.2 * error(False)


def test_novelty_is_the_distance_from_the_real_states_in_their_own_spacings():
    line = th.cat([th.arange(10.0), th.arange(20.0, 30)]).repeat(3)[:, None] / 2
    coverage = Coverage.of(th.cat([line, th.zeros_like(line)], dim=1))
    assert coverage.spacing.item() == pytest.approx(0.5)
    novelty = coverage.novelty(th.tensor([[1.0, 0], [1.2, 0.3], [6.5, 0], [1, -5]]))
    assert novelty.tolist() == pytest.approx([0, 0, math.log(4), math.log(10)], abs=1e-4)


def test_a_single_state_has_a_spacing_of_one():
    assert Coverage.of(th.ones(5, 2)).novelty(th.tensor([[1.0, 4]])).item() == pytest.approx(math.log(3))
