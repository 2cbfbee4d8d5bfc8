"""Differentiable rollouts, the two modes, and the settings that follow a rule."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from torch.testing import assert_close

from sb3_ext import HMBSAC, MBSAC
from sb3_ext.hmbsac import rules
from sb3_ext.hmbsac.model.losses import Moments
from sb3_ext.hmbsac.model.reward_code import RewardCode
from sb3_ext.hmbsac.simulator import Simulator
from tests.algorithms import tiny
from tests.support import differences, snapshot


def moves_by_its_action(inputs):
    mean = th.cat([inputs[:, 2:], inputs[:, :1]], dim=1)
    return Moments(mean, th.full_like(mean, 0.5), th.full_like(mean, 3.0))


def simulator(name, batch_size=8, aleatoric_noise=False, **kwargs):
    """On Point, with s' = s + a and r = s[0], an epistemic deviation of 0.5 and noise of 3."""
    model = tiny(name, "SB3Ext/Point-v0", auto_scale=False, torch_compile=False, aleatoric_noise=aleatoric_noise, **kwargs)
    model.world_model.dynamics.predictors = lambda: (moves_by_its_action, [moves_by_its_action])
    model._familiar = [0.5 / np.e]
    model._setup_learn(0)
    return model._simulator(batch_size), [weight.detach().requires_grad_() for weight in model.actor.parameters()]


def test_only_the_optimistic_rows_get_eta_and_the_bonus():
    world, weights = simulator("hmbsac", beta=2, novelty_coef=7)
    rollout, obs, *_ = world.roll_out(weights, th.zeros(8, 2), 1, 1)
    action, eta = rollout.action[0].chunk(2, dim=1)
    assert (eta[:2] != 0).all() and (eta[2:] == 0).all()
    assert_close(obs[1], action + 2 * 0.5 * eta)
    assert_close(rollout.reward[0], th.tensor([2 * 0.5 + 7] * 2 + [0] * 6))
    assert rollout.features[0, :, -1].tolist() == [1] * 2 + [0] * 6


def test_noise_moves_the_state_and_not_the_reward():
    world, weights = simulator("mbsac", 4000, aleatoric_noise=True)
    rollout, obs, *_ = world.roll_out(weights, th.zeros(4000, 2), 1, 1)
    assert (obs[1] - rollout.action[0]).std().item() == pytest.approx(3, rel=0.05)
    assert (rollout.reward == 0).all()


def test_real_errors_take_the_place_of_gaussian_noise():
    world, weights = simulator("mbsac", 64, aleatoric_noise=True)
    world.z_scores = th.tensor([[2.0, -4.0]])
    rollout, obs, *_ = world.roll_out(weights, th.zeros(64, 2), 1, 1)
    assert (obs[1] - rollout.action[0]).round(decimals=3).unique(dim=0).tolist() == [[-6, 12], [6, -12]]


def test_a_larger_task_keeps_its_latest_errors_and_a_small_one_does_not():
    assert tiny("mbsac").learn(20)._imagination().z_scores is None
    model = tiny("mbsac", "Reacher-v5").learn(20)
    model._fit_model(real := model._real_data())
    steps = real.latest(20)
    with th.no_grad():
        mean, _, noise = model.world_model.predict(steps.obs, steps.action)
    model.save("model")
    z_scores = MBSAC.load("model")._imagination().z_scores
    # The target of Reacher never moves within an episode, so its noise is 0.
    assert (noise[:, 4:6] == 0).all() and (z_scores[:, 4:6] == 0).all()
    # So short a fit leaves errors too large to be widened.
    assert_close(steps.obs + mean[:, :-1] + z_scores * noise[:, :-1], steps.next_obs)


def first_coordinate(obs, action, next_obs):
    return obs[:, 0]


@pytest.mark.parametrize("reward_fn", [None, first_coordinate, lambda obs, action, next_obs: obs.numpy()[:, 0]])
def test_a_later_rewards_gradient_reaches_the_actor_through_the_model(reward_fn):
    world, weights = simulator("mbsac", reward_fn=reward_fn)
    rollout = world.for_update(weights, th.zeros(8, 2), 4, 3)
    wanted = th.autograd.grad(rollout.action[:2, :, 0].sum(), weights, retain_graph=True)
    assert all(gradient.any() for gradient in wanted)
    assert_close(th.autograd.grad(rollout.reward[2].sum(), weights), wanted)


@pytest.mark.filterwarnings("ignore:termination_fn disagrees")
@pytest.mark.parametrize(("env", "borrows"), [("InvertedPendulum-v5", True), ("Hopper-v5", False)])
def test_on_a_small_task_a_termination_fn_keeps_its_answers_and_borrows_a_gradient(env, borrows):
    model = tiny("mbsac", env, learning_starts=79, termination_fn=lambda obs, action, next_obs: next_obs[:, 1] > 0).learn(90)
    weights = [weight.detach().requires_grad_() for weight in model.actor.parameters()]
    rollout, obs, *_ = model._simulator(16).roll_out(weights, model._real_data().sample(16).obs, 2, 2)
    assert th.equal(rollout.survival, (obs[1:, :, 1] <= 0).float())
    assert rollout.survival.requires_grad is borrows
    assert not borrows or th.autograd.grad(rollout.survival.sum(), weights)[0].any()
    assert model._imagination().z_scores is None, "where episodes end, the noise is Gaussian"


def test_a_survey_ends_each_rollout_where_it_terminates():
    world, _ = simulator("mbsac", 2, termination_fn=lambda obs, action, next_obs: next_obs[:, 0] > 0)
    imagined, figures = world.survey(th.tensor([[50.0, 0], [-50, 0]]), 2, 3, 0.9)
    assert (imagined.terminated.sum(), len(imagined.obs), figures["mean_length"]) == (1, 4, 2)


def test_the_modes_take_turns_to_gather_data_and_predict_is_neutral(monkeypatch):
    monkeypatch.setattr(rules, "TURN", 10)
    model, flags = tiny("hmbsac"), []
    model.actor.register_forward_hook(lambda _, inputs, output: flags.append(inputs[0][0, -1].item()))
    model.learn(40)
    assert flags == [0] * 2 + [1] * 6 + [0] * 10 + [1] * 10
    model.predict(np.zeros(3))
    assert flags[-1] == 0


def test_the_modes_are_compared_without_eta_or_the_bonus():
    world, _ = simulator("hmbsac", beta=2, novelty_coef=7, policy_kwargs=dict(net_arch=[]))
    matrix, bias = (weight.data.zero_() for weight in world.policy.actor.weights)
    # With no noise, the neutral mode stands still, and the flag sends the first coordinate and its η up at full speed.
    bias[..., 4:] = -20
    matrix[0, [0, 2], -1] = 20
    gains = world.compare_modes(th.zeros(8, 2), 3, 0.5)
    assert gains.tolist() == pytest.approx([0 + 0.5 * 1 + 0.25 * 2] * 4, abs=1e-3)


@pytest.mark.parametrize("net_arch", [[], [8], [8, 8]])
def test_an_adoption_makes_the_neutral_mode_act_and_value_as_the_optimistic_one_did(net_arch):
    policy = tiny("hmbsac", policy_kwargs=dict(net_arch=net_arch)).learn(30).policy
    obs, action = th.randn(5, 3), th.rand(5, 4)

    def outputs(mode):
        features = th.cat([obs, th.full((5, 1), mode)], dim=1)
        values = policy.value_shift[mode] + policy.value_scale[mode] * policy.critic(th.cat([features, action], dim=1))
        return policy.actor(features), policy.average_actor(features), values, policy.log_ent_coefs[mode].clone()

    neutral, optimistic = outputs(0), outputs(1)
    assert not th.allclose(neutral[0], optimistic[0])
    policy.adopt_optimistic_mode()
    assert_close(outputs(0), optimistic)
    assert_close(outputs(1), optimistic)


@pytest.mark.parametrize(
    ("env", "gains", "adopts"),
    [
        ("Pendulum-v1", [0, 0, 0, 1e9], True),
        ("Pendulum-v1", [0.0] * 4, False),
        ("InvertedPendulum-v5", [0, 0, 0, 1e9], False),
        ("InvertedPendulum-v5", [0, 1e9, 1e9, 1e9], True),
    ],
)
def test_the_modes_are_compared_after_each_fit_but_the_first(monkeypatch, env, gains, adopts):
    monkeypatch.setattr(Simulator, "compare_modes", lambda *_: th.tensor(gains))
    model = tiny("hmbsac", env).learn(50)
    assert model.world_model.n_fits > 2 and model._n_adoptions == adopts * (model.world_model.n_fits - 1)


def test_a_given_number_of_updates_is_made_after_every_step():
    model = MBSAC("MlpPolicy", "Pendulum-v1", gradient_steps=2, learning_starts=10, real_ratio=1).learn(17)
    assert model._n_updates == 14


def test_deterministic_actions_come_from_a_trailing_average_of_the_actor():
    model, obs = tiny("mbsac", learning_rate=0.01).learn(60), np.random.randn(5, 3)
    first, last = snapshot(tiny("mbsac")), snapshot(model)
    start, actor, average = (
        part[f"['policy']['{name}.weights.0']"] for part, name in ((first, "actor"), (last, "actor"), (last, "average_actor"))
    )
    assert 0 < (average - actor).norm() < 0.5 * (start - actor).norm()
    before = model.predict(obs, deterministic=True)[0]
    model.actor.weights[0].data.zero_()
    assert (model.predict(obs, deterministic=True)[0] == before).all()


def test_weights_without_a_chosen_actor_act_by_their_average():
    trained, fresh, obs = tiny("hmbsac").learn(30), tiny("hmbsac"), np.random.randn(5, 3)
    saved = trained.policy.state_dict()
    fresh.policy.load_state_dict({name: saved[name] for name in saved if not name.startswith(("tried", "chosen"))})
    assert (fresh.predict(obs, deterministic=True)[0] == trained.predict(obs, deterministic=True)[0]).all()


def test_two_actors_are_tried_with_equal_luck_and_without_noise_eta_or_the_bonus():
    world, _ = simulator("hmbsac", aleatoric_noise=True, beta=2, novelty_coef=7, policy_kwargs=dict(net_arch=[]))
    for actor in (world.policy.average_actor, world.policy.chosen_actor):
        _, bias = (weight.zero_() for weight in actor.weights)
    # The chosen actor moves along the first coordinate at half speed, and the average stands still.
    bias[..., [0, 2]] = np.arctanh(0.5)
    gains = world.compare_actors(th.zeros(8, 2), 3, 0.5)
    assert gains.tolist() == pytest.approx([-(0 + 0.5 * 0.5 + 0.25 * 1)] * 8, abs=1e-4)


@pytest.mark.parametrize(
    ("env", "settings", "gain", "is_tried", "is_chosen"),
    [
        ("Pendulum-v1", {}, -1.0, True, False),
        ("Pendulum-v1", {}, 0.0, True, True),
        ("Pendulum-v1", dict(pessimism=1), -1.0, False, True),
        ("Pendulum-v1", dict(real_ratio=1), -1.0, False, True),
        ("Reacher-v5", {}, -1.0, False, True),
    ],
)
def test_on_a_small_task_the_average_must_not_lose_its_trial(monkeypatch, env, settings, gain, is_tried, is_chosen):
    model, trials = tiny("mbsac", env, learning_starts=10, gradient_steps=1, train_freq=1, **settings), []
    monkeypatch.setattr(rules, "TRIAL_FREQ", 3)
    monkeypatch.setattr(Simulator, "compare_actors", lambda *_: trials.append(model._n_updates) or th.tensor([gain]))
    obs = model.observation_space.sample()
    before = model.learn(21).predict(obs, deterministic=True)[0]
    model.learn(7, reset_num_timesteps=False)
    assert trials == [12, 15, 18] * is_tried
    assert th.equal(model.policy.chosen_actor.weights[0], model.policy.average_actor.weights[0]) is is_chosen
    assert np.allclose(model.predict(obs, deterministic=True)[0], before, rtol=0, atol=1e-7) is not is_chosen


@pytest.mark.parametrize("net_arch", [[], [8, 8]])
@pytest.mark.parametrize("algo", ["mbsac", "hmbsac"])
def test_new_scales_do_not_change_how_the_chosen_actor_acts(algo, net_arch):
    model = tiny(algo, policy_kwargs=dict(net_arch=net_arch)).learn(30)
    data, scaler = model._real_data().latest(30), model.policy.obs_scaler
    # Now that they are in the scales, none of these observations is clipped.
    model.policy.observe(data, model._normalizer())
    before, std = model.predict(data.obs.numpy(), deterministic=True)[0], scaler.std
    model.policy.observe(data._replace(obs=3 * data.obs + 1), model._normalizer())
    assert (scaler.std > 1.5 * std).all()
    assert model.predict(data.obs.numpy(), deterministic=True)[0] == pytest.approx(before, abs=1e-5)


@pytest.mark.parametrize(
    ("env", "plenty", "is_corrected"), [("Reacher-v5", 10, True), ("Reacher-v5", 20, False), ("Pendulum-v1", 10, False)]
)
def test_on_a_larger_task_that_never_ends_new_scales_later_change_no_network(monkeypatch, env, plenty, is_corrected):
    model = tiny("hmbsac", env).learn(30)
    real, policy = model._real_data(), model.policy
    data = real.latest(30)
    policy.observe(data, model._normalizer())

    def outputs():
        features = policy.view(model._normalizer()).obs(data.obs[:1])
        pairs = th.cat([features, th.ones(1, policy.output_dim)], 1)
        return [policy.actor(features), policy.average_actor(features), policy.critic(pairs), policy.critic_target(pairs)]

    before = outputs()
    monkeypatch.setattr(rules, "PLENTY", plenty)
    model.replay_buffer.observations *= 3
    model._steps_since_scaling = 30
    model._update_scales(real)
    assert [th.allclose(old, new, atol=1e-4) for old, new in zip(before, outputs(), strict=True)] == [is_corrected] * 4


@pytest.mark.parametrize(
    ("settings", "change", "is_kept"), [({}, -50, True), ({}, 50, False), (dict(pessimism=1), -50, False)]
)
def test_on_a_larger_task_that_never_ends_the_chosen_actor_stays_through_a_slump(monkeypatch, settings, change, is_kept):
    monkeypatch.setattr(rules, "PLENTY", 20)
    monkeypatch.setattr(rules, "TRIAL_FREQ", 1)
    offset = [0]
    env = gym.wrappers.TransformReward(gym.make("Reacher-v5"), lambda reward: reward / 100 + offset[0])
    model = tiny("mbsac", env, gradient_steps=1, train_freq=1, **settings).learn(40)
    offset[0] = change
    model.learn(6, reset_num_timesteps=False)
    obs = model.replay_buffer.observations[20, 0]
    before = model.predict(obs, deterministic=True)[0]
    model.learn(4, reset_num_timesteps=False)
    assert np.allclose(model.predict(obs, deterministic=True)[0], before, rtol=0, atol=1e-6) is is_kept


def test_there_is_no_trial_beside_a_cliff(monkeypatch):
    monkeypatch.setattr(rules, "TRIAL_FREQ", 1)
    monkeypatch.setattr(RewardCode, "has_cliff", lambda _: True)
    monkeypatch.setattr(Simulator, "compare_actors", lambda *_: pytest.fail("There was a trial."))
    assert tiny("mbsac").learn(30)._n_updates > 4


def test_the_rules_set_what_the_user_leaves_out(monkeypatch):
    monkeypatch.setattr(rules, "PLENTY", 60)
    model = tiny("mbsac", gradient_steps=None, model_train_freq=None, learning_starts=19, train_freq=1).learn(72)
    assert model._n_updates == sum(max(round(60 / n), 3) for n in range(20, 73))
    assert model.world_model.n_fits == 3
    assert [tiny("mbsac", env, learning_starts=None).learning_starts for env in ("Pendulum-v1", "Hopper-v5")] == [128, 1568]


@pytest.mark.parametrize(
    "settings", [dict(real_ratio=0.5), dict(rollout_n_steps=4), dict(gradient_horizon=3), dict(sampling="ds")]
)
def test_each_setting_changes_what_is_learned(settings):
    assert any("critic" in name for name in differences(tiny("hmbsac").learn(20), tiny("hmbsac", **settings).learn(20)))


def test_a_cliff_in_the_data_changes_how_the_critics_learn(monkeypatch):
    def trained():
        return tiny("mbsac", "SB3Ext/QuadTank-v0", learning_starts=59, gradient_steps=1, train_freq=1).learn(60)

    careful = trained()
    monkeypatch.setattr(RewardCode, "has_cliff", lambda _: False)
    assert any("critic" in name for name in differences(careful, trained()))


@pytest.mark.parametrize(
    ("env", "plenty", "expectile"),
    [("Reacher-v5", 20, 0.15), ("Hopper-v5", 20, 0.5), ("Hopper-v5", 10, 0.3), ("Pendulum-v1", 10, 0.5)],
)
def test_setbacks_count_more_on_a_larger_task_and_only_later_if_it_terminates(monkeypatch, env, plenty, expectile):
    monkeypatch.setattr(rules, "PLENTY", plenty)

    def trained():
        return tiny("mbsac", env, learning_starts=60).learn(68)

    by_rule = trained()
    for fixed in (expectile, 0.4):
        monkeypatch.setattr(rules, "expectile", lambda *_, fixed=fixed: fixed)
        assert any("critic" in name for name in differences(by_rule, trained())) is (fixed != expectile)


@pytest.mark.parametrize(
    ("episode_length", "settings", "early_share"), [(1000, {}, 0.8), (2000, {}, 0), (1000, dict(pessimism=1), 0)]
)
def test_a_larger_task_that_never_ends_is_first_learned_from_the_starts_of_its_episodes(episode_length, settings, early_share):
    env = gym.make("Reacher-v5", max_episode_steps=episode_length)
    model = tiny("mbsac", env, learning_starts=1998, buffer_size=2000, **settings).learn(2000)
    real, model.n_rollouts = model._real_data(), 2000
    # With equal rewards, the other starts are drawn evenly.
    model.replay_buffer.rewards.fill(0)
    steps = th.cdist(model._start_states(real), real.latest(2000).obs, p=1).argmin(1)
    expected = early_share * (1 - np.exp(-1)) + (1 - early_share) * 0.1
    assert (steps % 1000 < 100).float().mean().item() == pytest.approx(expected, abs=0.05)


def test_the_horizon_can_change_at_load_but_not_to_or_from_0():
    for saved, given in ((0, 2), (2, 0)):
        tiny("hmbsac", gradient_horizon=saved).save("model")
        with pytest.raises(ValueError, match=f"gradient_horizon cannot become {given}"):
            HMBSAC.load("model", gradient_horizon=given)
    assert differences(*(HMBSAC.load("model", gym.make("Pendulum-v1"), gradient_horizon=h).learn(20) for h in (2, 3)))


def test_hmbsac_spells_out_mbsacs_arguments_with_the_same_defaults():
    plain, optimistic = (
        [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()] for cls in (MBSAC, HMBSAC)
    )
    assert optimistic[:-2] == plain
