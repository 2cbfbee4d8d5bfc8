"""Imagined rollouts, the two modes and the user's functions."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.testing import assert_close

from sb3_ext.hmbsac import caution, defaults, learner, starts, training
from sb3_ext.hmbsac.imagine import Trajectory
from sb3_ext.hmbsac.model.losses import Moments
from sb3_ext.hmbsac.terms import MOST_NOVELTY
from sb3_ext.offpolicy.compiler import eagerly
from sb3_ext.offpolicy.observations import Normalizer
from tests.algorithms import tiny
from tests.support import ToyEnv


class MovesByItsAction:
    """On Point, s' = s + a and the reward's code is s[0], with an epistemic deviation of 0.5 and noise of 3."""

    def mean(self, inputs):
        return th.cat([inputs[:, 2:], inputs[:, :1]], dim=1)

    def epistemic_std(self, inputs):
        return th.full((len(inputs), 3), 0.5)

    def __call__(self, inputs):
        return Moments(self.mean(inputs), self.epistemic_std(inputs), th.full((len(inputs), 3), 3.0))


def rollouts(name, batch_size=8, errors=None, **kwargs):
    model = tiny(name, "SB3Ext/Point-v0", torch_compile=False, **kwargs)
    world = model.world_model
    world.dynamics.whole, world.dynamics.alternatives = lambda *_: MovesByItsAction(), lambda *_: [MovesByItsAction()]
    world.reward_code.copy_(th.tensor([0, 1, -1e9, 1e9]))
    world.visited = th.tensor([[9.0, 0], [9, 1]])
    world.trusted.fill_(0.5 / math.e**2)
    if errors is not None:
        world.errors, world.jumps = th.tensor(errors), th.full((len(errors), 2), th.nan)
    model._setup_learn(0)
    return model._rollouts(batch_size), model


def test_only_the_optimistic_rows_get_eta_and_the_bonus():
    trajectory = rollouts("hmbsac", beta=2, novelty_coef=7)[0](th.zeros(8, 2), 1)
    action, eta = trajectory.action[0].chunk(2, dim=1)
    assert (eta[:2] != 0).all() and (eta[2:] == 0).all()
    assert_close(trajectory.states[1], action + 2 * 0.5 * eta)
    assert_close(trajectory.reward[0], th.tensor([math.sinh(2 * 0.5) + 7 * MOST_NOVELTY] * 2 + [0] * 6))


def test_a_state_among_the_real_ones_gets_no_bonus_however_much_the_members_disagree():
    trajectory = rollouts("hmbsac", beta=0, novelty_coef=7)[0](th.tensor([[9.0, 0.5]]).expand(8, 2), 1)
    assert_close(trajectory.reward[0], th.full((8,), math.sinh(9)))


def test_pessimism_costs_every_row_and_leaves_no_optimism():
    trajectory = rollouts("hmbsac", beta=2, pessimism=3)[0](th.zeros(8, 2), 1)
    assert_close(trajectory.reward[0], th.full((8,), -3.0 * 2))
    assert_close(trajectory.states[1], trajectory.action[0, :, :2])


def test_eta_moves_no_state_where_there_are_limits():
    trajectory = rollouts("hmbsac", beta=2, observation_limits={0: (None, 5)})[0](th.zeros(8, 2), 1)
    assert_close(trajectory.states[1], trajectory.action[0, :, :2])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [[1, 10], [10, 1]]),
        (dict(model_type="heteroscedastic"), [[3, 30], [30, 3]]),
        (dict(aleatoric_noise=False), [[0, 0]]),
        (dict(model_type="deterministic"), [[0, 0]]),
    ],
)
def test_the_noise_is_real_errors_in_their_order_cut_at_ten_deviations_and_spares_the_reward(settings, expected):
    trajectory = rollouts("mbsac", 64, [[1.0, 0, 9], [500, 0, 9]], **settings)[0](th.zeros(64, 2), 2)
    noise = (trajectory.states.diff(dim=0) - trajectory.action)[..., 0].T
    assert noise.round(decimals=3).unique(dim=0).tolist() == expected and (trajectory.reward[0] == 0).all()


@pytest.mark.parametrize(
    "reward_fn", [None, lambda obs, action, next_obs: obs[:, 0].sinh(), lambda obs, action, next_obs: obs.numpy()[:, 0]]
)
def test_a_later_rewards_gradient_reaches_the_actor_through_the_horizon_and_no_further(reward_fn):
    roll_out = rollouts("mbsac", reward_fn=reward_fn)[0]
    trajectory, weights = roll_out(th.zeros(8, 2), 5, 3), roll_out.agent.weights

    def gradient(output):
        return th.autograd.grad(output.sum(), weights, retain_graph=True)

    assert all(part.any() for part in gradient(trajectory.reward[2]))
    assert_close(gradient(trajectory.reward[2]), gradient(trajectory.action[:2, :, 0].sum(0).sinh()))
    assert not any(part.any() for part in gradient(trajectory.reward[4]))


@pytest.mark.filterwarnings("ignore:termination_fn disagrees")
@pytest.mark.parametrize("env", ["InvertedPendulum-v5", "Hopper-v5"])
def test_a_termination_fn_keeps_its_answers_and_borrows_a_gradient(env):
    model = tiny("mbsac", env, learning_starts=79, termination_fn=lambda obs, action, next_obs: next_obs[:, 1] > 0).learn(80)
    roll_out = model._rollouts(16)
    trajectory = roll_out(model._real_data().sample(16).obs, 2, 2)
    assert th.equal(trajectory.survival, (trajectory.states[1:, :, 1] <= 0).float())
    assert th.autograd.grad(trajectory.survival.sum(), roll_out.agent.weights)[0].any()


def test_a_survey_ends_each_rollout_where_it_terminates():
    roll_out, model = rollouts("mbsac", 2, termination_fn=lambda obs, action, next_obs: next_obs[:, 0] > 0)
    found = training.survey(roll_out, model.policy, th.tensor([[9.0, 0], [-9, 0]]), 3, starts.Focus(0, 0.9))
    assert (len(found.states[0]), found.figures["mean_length"]) == (4, 2)


def test_each_mode_starts_from_the_states_that_it_reached_itself():
    roll_out, model = rollouts("hmbsac")
    found = training.survey(roll_out, model.policy, th.zeros(8, 2), 3, starts.Focus(1, 0.9))
    assert [len(states) for states in found.states] == [6 * 3, 2 * 3]
    trajectory, _ = roll_out.for_update([th.zeros(5, 2), th.ones(5, 2)], 1, 1)
    assert th.equal(trajectory.states[0, :, :1], roll_out.agent.flags)


class Drifts(MovesByItsAction):
    def mean(self, inputs):
        return super().mean(inputs) + th.tensor([0.01, 0, 0])


def costs_of_caution(monkeypatch, members, weight=1.0, with_actor=True):
    """What the critics' rewards lack in one update of two steps, where the reward is 3 times the first coordinate."""
    roll_out, model = rollouts("hmbsac", errors=[[0.05, 0, 0], [-0.05, 0, 0]], reward_fn=lambda _, __, obs: 3 * obs[:, 0])
    trajectory, doubt = roll_out._replace(members=members, caution=weight).for_update([th.zeros(1, 2)] * 2, 2, 2)
    structure, weights = model._learner()
    th._foreach_zero_(weights.critic.weights)
    seen = []
    monkeypatch.setattr(learner, "apply_update", lambda *parts: seen.append(parts[4].reward) or th.zeros(2))
    setting = learner.Setting(2, th.zeros(2), th.full((2,), 7.0), *th.tensor([0, 0.5, 0, 0]), False)
    learner.update(eagerly, structure, weights, setting, roll_out.agent, trajectory, None, with_actor, doubt)
    return trajectory.reward.detach() - seen[0]


@pytest.mark.parametrize("with_actor", [True, False])
def test_the_neutral_mode_pays_for_a_gap_between_members_what_it_means_for_the_return(monkeypatch, with_actor):
    costs = costs_of_caution(monkeypatch, [MovesByItsAction(), Drifts()], 2.0, with_actor)
    assert costs[:, :2].abs().max() == 0
    assert costs[1, 2:].tolist() == pytest.approx([2 * 0.01 * 0.5 * 3] * 6, rel=1e-3)
    # The first step's gap also moves the second step's reward, directly and through the actor.
    assert costs[0, 2:].tolist() == pytest.approx([2 * 0.01 * (3 + 0.5 * 3)] * 6, rel=0.15)


def test_noise_that_the_members_agree_on_costs_nothing(monkeypatch):
    assert costs_of_caution(monkeypatch, [Drifts(), Drifts()]).abs().max() == 0
    assert costs_of_caution(monkeypatch, [MovesByItsAction(), Drifts()], 0.0).abs().max() == 0


@pytest.mark.parametrize(("n_steps", "expected"), [(200, 0.03), (1000, 0.75), (2000, 3), (10**6, 3)])
def test_caution_sets_in_as_the_data_grows(n_steps, expected):
    model = rollouts("mbsac", caution=3.0)[1]
    model._ledger.n_seen = n_steps
    assert model._rollouts(8).caution == pytest.approx(expected)


def test_no_slope_makes_a_step_cost_more_than_the_spread_of_values():
    slopes = th.tensor([[[1.0, -2]], [[1e30, 0]], [[th.nan, 0]]])
    doubt = caution.Doubt(None, th.ones(3, 1, 2), th.tensor(100.0))
    assert caution.costs(slopes, doubt, th.tensor(5.0)).flatten().tolist() == [1, 5, 0]


@pytest.mark.parametrize(("rewards", "expected"), [([-1.0, 3], [0.5, 1.5]), ([-1.0, -1], [0, 0])])
def test_doubts_take_no_more_than_half_of_what_is_earned_above_the_lowest_reward(rewards, expected):
    doubt = caution.Doubt(None, th.ones(2, 1, 1), caution.budget(th.tensor(rewards), th.tensor(-1.0)))
    assert caution.costs(th.tensor([[[10.0]], [[30.0]]]), doubt, th.tensor(99.0)).flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("strength", "share"), [(0, 0.1), (1, 10 / 19)])
def test_well_rewarded_states_are_drawn_more_often(strength, share):
    rewards = (th.arange(5000) % 10 == 0).float()
    assert starts.resample(rewards, rewards, starts.Focus(strength, 0.9)).mean() == pytest.approx(share, abs=0.02)


def test_novelty_pays_more_while_too_little_is_found_within_bounds():
    gains = [defaults.next_novelty_gain(gain, novelty) for gain, novelty in [(2, 0), (2, 0.2), (2, 0.7), (5, 0), (1, 0.7)]]
    assert gains == pytest.approx([2 * math.exp(0.3), 2, 2 * math.exp(-0.3), 5, 1])


class Prize(gym.Wrapper):
    """Passing x = 0.5 ends the episode and pays 100. Nothing else pays."""

    def reset(self, **kwargs):
        self.env.reset(**kwargs)
        self.unwrapped.position = np.array([0.45, 0])
        return np.float32([0.45, 0]), {}

    def step(self, action):
        obs, _, _, truncated, info = self.env.step(action)
        return obs, 100.0 * (obs[0] > 0.5), bool(obs[0] > 0.5), truncated, info


def test_a_prize_for_ending_is_imagined_on_the_last_step_and_not_near_it():
    settings = dict(learning_starts=299, buffer_size=300, model_gradient_steps=200, model_learning_rate=0.01, seed=0)
    env = Prize(gym.make("SB3Ext/Point-v0", max_episode_steps=5))
    model = tiny("mbsac", env, termination_fn=lambda obs, action, next_obs: next_obs[:, 0] > 0.5, **settings).learn(300)
    trajectory = model._rollouts(200)(th.tensor([0.45, 0]).expand(200, 2), 1)
    assert 0 < trajectory.survival.sum() < 200
    assert_close(trajectory.reward, 100 * (1 - trajectory.survival), atol=1, rtol=0)


@pytest.mark.filterwarnings("ignore:reward_fn disagrees")
def test_functions_get_the_environments_own_units_and_shapes():
    calls = []

    def reward_fn(obs, action, next_obs):
        calls.append((obs, action, next_obs))
        return action[:, 1]

    def start_state_fn(n):
        return {"a": np.zeros((n, 3)), "b": np.full((n, 1), 4.5)}

    env = VecNormalize(make_vec_env(lambda: ToyEnv("dict", "asymmetric")))
    settings = dict(n_rollouts=10, batch_size=10, novelty_coef=0)
    tiny("hmbsac", env, "MultiInputPolicy", reward_fn=reward_fn, start_state_fn=start_state_fn, **settings).learn(14)
    assert 5 in [(obs["b"][:10, 0] == 4.5).sum() for obs, _, _ in calls]
    for obs, action, next_obs in calls:
        assert all(0 <= b <= 5 for b in th.cat([obs["b"], next_obs["b"]]))
        assert all(env.action_space.contains(row) for row in action.detach().numpy())


@pytest.mark.parametrize("keys", [None, ["b"]])
def test_normalizer_equals_vec_normalize(keys):
    env = VecNormalize(make_vec_env(lambda: ToyEnv("dict")), clip_obs=1.2, clip_reward=2, norm_obs_keys=keys)
    model = tiny("mbsac", env, "MultiInputPolicy").learn(12)
    obs, layout = {"a": np.random.randn(9, 3), "b": 5 * np.random.rand(9, 1)}, model.policy.layout
    normalize = Normalizer(env, layout, th.device("cpu"))
    assert_close(normalize.obs(layout.flatten(obs)), layout.flatten(env.normalize_obs(obs)))


def test_real_transitions_enter_with_eta_0():
    steps = tiny("hmbsac").learn(10)._real_data().sample(8)
    assert_close(Trajectory.of(steps, 4).action[0], th.cat([steps.action, th.zeros(8, 3)], 1))


def test_schedules_are_followed_and_imagined_states_never_outlive_their_model():
    schedules = dict(beta="lin_2", rollout_length="lin_1_9", real_ratio="piecewise_0.3:1_0.4:0")
    model, seen = tiny("hmbsac", rollout_freq=1000, batch_size=11, **schedules), {}

    def record(*_):
        if model._starts is not None:
            seen.setdefault(
                int(model.world_model.n_fits), (sum(map(len, model._starts)), model.logger.name_to_value["imagined/beta"])
            )
        return True

    model.learn(100, record)
    fits_at = [32, 48, 64, 80, 96]
    assert [size for size, _ in seen.values()] == [11 * round(1 + 8 * step / 100) for step in fits_at]
    assert [beta for _, beta in seen.values()] == pytest.approx([2 * (1 - step / 100) for step in fits_at])


def test_the_optimistic_values_spread_by_at_least_what_a_few_novel_steps_pay():
    roll_out, model = rollouts("hmbsac", beta=0, novelty_coef=1000)
    trajectory = roll_out(th.zeros(8, 2), 2)
    alike = trajectory._replace(reward=th.zeros(2, 8))
    training.track_values(model.policy, alike, th.arange(8) < 2, 0.9, roll_out.term)
    assert model.policy.value_scale.tolist() == pytest.approx([0.3, 5 * 0.7 * 1000])
