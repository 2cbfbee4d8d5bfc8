"""Imagined rollouts, the explorer and the user's functions."""

import math
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.testing import assert_close

from sb3_ext.hmbsac import explorer, learner
from sb3_ext.offpolicy import update
from sb3_ext.offpolicy.compiler import eagerly
from sb3_ext.offpolicy.observations import Normalizer
from tests.algorithms import tiny
from tests.plants import Delayed, record
from tests.support import ToyEnv, differences, logged, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:(reward|termination)_fn disagrees")


def one_step(model, as_explorer=False, **changes):
    """The imagined and the real rollouts that the critics learn from in one more step, and the actor's gradients."""
    state, inputs = model._step_arguments(model.batch_size, trains_model=False)
    state, inputs = model._as_explorer(state, inputs) if as_explorer else (state, inputs)
    th.manual_seed(0)
    with patch.object(update, "apply_update", return_value=th.zeros(3)) as applied, patch.object(learner, "_finish"):
        learner.learn_step((eagerly, False, state), inputs._replace(**changes))
    return *applied.call_args.args[4], applied.call_args.args[6]()[0]


def test_eta_moves_the_explorers_steps_by_at_most_beta_deviations_and_learns():
    model = tiny("hmbsac", beta=2, gradient_horizon=1).learn(14)
    before, world = model.policy.explorer.eta.weights[0].clone(), model.world_model
    moved, plain = one_step(model, True)[0], one_step(model, True, beta=th.zeros(()))[0]
    deviations = world.predict(plain.states[0], plain.action[0]).epistemic_std * world.units().change_std
    assert 0 < ((moved.states[1] - plain.states[1]).abs() / deviations).max() <= 2.001
    assert not th.equal(before, model.policy.explorer.eta.weights[0])


def test_eta_moves_no_state_where_there_are_limits():
    model = tiny("hmbsac", beta=2, observation_limits={2: (None, 9)}).learn(14)
    assert model._as_explorer(*model._step_arguments(16, False))[0].eta is None


@pytest.mark.parametrize(("coefficient", "mean"), [("auto", explorer.MEAN_PAY), (7, 7 * explorer.MOST_NOVELTY / 2)])
def test_only_states_far_from_the_real_ones_get_the_bonus(coefficient, mean):
    model = tiny("hmbsac", novelty_coef=coefficient).learn(14)
    inputs, known = model._as_explorer(*model._step_arguments(16, False))[1], model.world_model.visited[:4]
    bonus = inputs.terms[-1](eagerly, inputs.frame, None, [None, None, th.cat([known, known + 99])])
    assert bonus[:4].tolist() == [0] * 4 and (bonus.mean() / inputs.frame.units.reward_std).item() == pytest.approx(mean)


def test_a_gap_among_the_common_values_counts_for_more_than_one_as_wide_beyond_them():
    units = tiny("hmbsac").learn(14).world_model.units()
    states = units.inputs.mean[:3] + units.inputs.std[:3] * th.tensor([[0.0], [0.5], [3], [3.5]])
    inner, _, outer = explorer.features(units, states)[:, 0].diff()
    assert inner.item() == pytest.approx(math.asinh(1), abs=1e-4) and 0 < outer < inner / 5


@pytest.mark.parametrize("rising", [0, 1])
def test_a_rise_of_the_newest_or_of_the_best_rewards_keeps_the_explorer_away(rising):
    turns = explorer.Turns()
    assert not any(turns.review(np.eye(2)[rising] * n, 1.0, 2**n) for n in range(8))


def test_the_explorer_is_called_once_the_rewards_stall_and_then_takes_every_other_episode():
    turns = explorer.Turns()
    called = [turns.review([0, best], 1.0, n) for best, n in ((0, 100), (1, 200), (1.05, 250), (1.05, 310), (1, 350))]
    assert called == [False, False, False, True, False]
    seen = [turns.count(np.array([done, False])) or turns.is_explorers.tolist() for done in (False, True, False, True, True)]
    assert seen == [[False, False], [True, False], [True, False], [False, False], [True, False]]
    assert not turns.review([0, 2], 1.0, 400) and not turns.is_stalled


def test_the_explorer_leaves_the_agent_alone_and_its_episodes_are_logged_apart():
    model = tiny("hmbsac", ToyEnv(), tensorboard_log="tb").learn(70)
    curves, before = logged("tb/HMBSAC_1"), snapshot(model)
    assert [step for step, _ in curves["explorer/ep_rew_mean"]] == [50, 70] and len(curves["policy/ep_rew_mean"]) == 5
    model._run_steps("explorer", *model._as_explorer(*model._step_arguments(16, False)), [True])
    assert (changed := differences(before, model)) and all("explorer" in name for name in changed)


def test_pessimism_leaves_no_explorer():
    model = tiny("hmbsac", ToyEnv(), pessimism=1.0).learn(60)
    assert not model.explorer_optimizer.state and not model._turns.is_explorers.any()


@pytest.mark.parametrize(
    ("settings", "is_noisy"), [({}, True), (dict(aleatoric_noise=False), False), (dict(model_type="deterministic"), False)]
)
def test_imagined_steps_get_noise_unless_it_is_off(settings, is_noisy):
    model = tiny("mbsac", **settings).learn(14)
    assert th.equal(one_step(model)[0].states, one_step(model, has_noise=th.zeros(()))[0].states) != is_noisy


@pytest.mark.parametrize("through", [th.as_tensor, lambda x: x.numpy()], ids=["torch", "numpy"])
def test_a_reward_fn_pays_every_row_and_its_gradient_reaches_the_actor_through_the_model(through):
    model = tiny("mbsac", reward_fn=lambda obs, action, next_obs: through(next_obs)[:, 2], ent_coef=0.0).learn(14)
    th._foreach_zero_(model.critic.detached())
    imagined, real, gradients = one_step(model)
    assert all(th.equal(each.reward, each.states[1:, :, 2]) for each in (imagined, real)) and all(map(th.any, gradients))
    assert model._task().rules.reward_fn.has_gradient == (through is th.as_tensor)


def test_a_slope_that_is_not_finite_spoils_no_other():
    model = tiny("mbsac", reward_fn=lambda obs, action, next_obs: (0 * next_obs[:, 0]).sqrt() + action[:, 0]).learn(14)
    assert all(part.isfinite().all() and part.any() for part in one_step(model)[2])


def test_a_termination_fn_keeps_its_answers():
    model = tiny("mbsac", "Hopper-v5", learning_starts=79, termination_fn=lambda _, __, obs: obs[:, 1] > 0).learn(80)
    imagined = one_step(model)[0]
    assert th.equal(imagined.survival, (imagined.states[1:, :, 1] <= 0).float())


def test_limits_and_moves_cost_the_real_rows_too():
    model = tiny("mbsac", history=(0, 1)).learn(14)
    free = one_step(model)[1]
    model.move_cost = 3.0
    moves = 2 * (free.action[0, :, 0] - free.states[0, :, 3]) * (free.states[0, :, 4] > 0)
    assert_close(one_step(model)[1].reward[0], free.reward[0] - 3 * moves.square())
    model.move_cost, model.observation_limits = None, {2: (None, float(free.states[1, :, 2].median()))}
    cost = (free.reward - one_step(model)[1].reward)[0]
    assert cost[free.states[1, :, 2].argmax()] > model.world_model.units().reward_std > cost[free.states[1, :, 2].argmin()]


@pytest.mark.parametrize(("length", "share"), [(2, 0), (8, 0.75)])
def test_rollouts_go_on_from_the_last_ones_ends_for_their_mean_length(length, share):
    model = tiny("mbsac", rollout_length=length, batch_size=400, n_rollouts=400).learn(14)
    ends = model._chains["agent"].states.clone()
    assert (one_step(model)[0].states[0] == ends).all(1).float().mean().item() == pytest.approx(share, abs=0.06)


def test_exogenous_columns_move_as_they_really_did():
    data = record(Delayed(), lambda obs, rng: rng.uniform(-1, 1, 1), 50)
    data["observations"][:, 1], data["next_observations"][:, 1] = np.arange(50) / 50, np.arange(1, 51) / 50
    model = tiny("mbsac", Delayed(), exogenous=[1], history=0, gradient_horizon=4, batch_size=64, rollout_length=12)
    clock = one_step(model.learn_offline(data, 3))[0].states[..., 1]
    assert_close(clock, (clock[0] + th.arange(5)[:, None] / 50).clamp(max=1))


def test_functions_get_the_environments_own_units_and_shapes():
    calls = []

    def reward_fn(obs, action, next_obs):
        calls.append((obs, action, next_obs))
        return action[:, 1]

    def start_state_fn(n):
        return {"a": np.zeros((n, 3)), "b": np.full((n, 1), 4.5)}

    env = VecNormalize(make_vec_env(lambda: ToyEnv("dict", "asymmetric")))
    tiny("hmbsac", env, "MultiInputPolicy", reward_fn=reward_fn, start_state_fn=start_state_fn, batch_size=200).learn(14)
    assert any(abs((obs["b"][:200, 0] == 4.5).sum() - 100) < 25 for obs, _, _ in calls)
    for obs, action, next_obs in calls:
        assert all(0 <= b <= 5 for b in th.cat([obs["b"], next_obs["b"]]))
        assert all(env.action_space.contains(row) for row in action.detach().numpy())


@pytest.mark.parametrize("keys", [None, ["b"]])
def test_normalizer_equals_vec_normalize(keys):
    env = VecNormalize(make_vec_env(lambda: ToyEnv("dict")), clip_obs=1.2, clip_reward=2, norm_obs_keys=keys)
    model = tiny("mbsac", env, "MultiInputPolicy").learn(12)
    obs, layout = {"a": np.random.randn(9, 3), "b": 5 * np.random.rand(9, 1)}, model.policy.layout
    model.policy.follow(Normalizer(env, layout, th.device("cpu")))
    assert_close(model.policy.outer_scale()(layout.flatten(obs)), layout.flatten(env.normalize_obs(obs)))


def test_schedules_are_followed():
    model = tiny("hmbsac", beta="lin_2", rollout_length="lin_2_14", real_ratio="lin_0.8_0.2", model_learning_rate="lin_0.1")
    model.learn(40, lambda *_: model.num_timesteps < 20)
    inputs = model._as_explorer(*model._step_arguments(16, False))[1]
    found = inputs.beta, inputs.going_on[0], inputs.setting.real_ratio, inputs.model_rates[0]
    assert th.stack(found).tolist() == pytest.approx([1, 1 - 2 / 8, 0.5, 0.05])


class Prize(gym.Wrapper):
    def step(self, action):
        obs, _, _, truncated, info = self.env.step(action)
        return obs, 100.0 * (obs[0] > 0.5), bool(obs[0] > 0.5), truncated, info


def test_a_prize_for_ending_is_imagined_on_the_last_step_and_not_near_it():
    settings = dict(learning_starts=299, buffer_size=300, model_gradient_steps=200, model_learning_rate=0.01, batch_size=200)
    env = Prize(gym.make("SB3Ext/Point-v0", max_episode_steps=5))
    imagined = one_step(tiny("mbsac", env, termination_fn=lambda _, __, obs: obs[:, 0] > 0.5, **settings).learn(300))[0]
    assert 0 < imagined.survival.mean() < 1
    assert_close(imagined.reward, 100 * (1 - imagined.survival), atol=3, rtol=0)
