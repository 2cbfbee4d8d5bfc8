"""The maths of value gradients, on worked examples."""

import math

import pytest
import torch as th
from torch.testing import assert_close

from sb3_ext.hmbsac import rules
from sb3_ext.hmbsac.model import losses as model_losses
from sb3_ext.hmbsac.model.reward_code import fit_reward_code
from sb3_ext.hmbsac.start_states import episode_ages, rewarding_rows
from sb3_ext.offpolicy import losses
from sb3_ext.offpolicy.adam import AdamState, limit_spikes
from sb3_ext.offpolicy.transitions import Transitions
from sb3_ext.offpolicy.update import Learner, Structure
from sb3_ext.offpolicy.value_gradients import Rollout, Setting, actor_objective, critic_targets


def column(*values):
    return th.tensor(values, dtype=th.float32)[:, None]


def test_returns_and_chances_stop_at_a_termination():
    assert losses.returns_to_go(column(1, 2, 4), column(0.5, 0, 0.5), th.tensor([10.0])).flatten().tolist() == [2, 2, 9]
    assert losses.reach_chances(column(0.5, 0.5, 0, 1)).flatten().tolist() == [1, 0.5, 0.25, 0]


def test_resampled_errors_are_whole_rows_with_a_random_sign():
    z_scores, rows = th.tensor([[1.0, -2.0], [40.0, 4.0]]), th.tensor([[0, 1, 0]])
    noise = model_losses.resample_errors(z_scores, rows, th.tensor([[0.3, 2.0, -0.1]]))
    assert noise.tolist() == [[[1, -2], [40, 4], [-1, 2]]]


@pytest.mark.parametrize(("variance", "factor"), [(1e-6, 1.75), (0.07 / 1.5**2, 1.5), (0.5, 1)])
def test_errors_are_cut_and_the_smaller_they_are_the_more_they_are_widened(variance, factor):
    # Once cut, the z-scores 5, 10, 0 and 0 have a mean square of 31.25.
    deviations = math.sqrt(variance / 31.25) * th.tensor([1.0, 1, 1, 0])
    errors = th.tensor([[-5.0, 40, 0, 0]]) * deviations + th.tensor([0, 0, 0, 1])
    assert model_losses.widened_z_scores(errors, deviations)[0].tolist() == pytest.approx([-5 * factor, 10 * factor, 0, 0])


def test_rewarding_rows_are_mostly_the_best_of_three():
    shares = rewarding_rows(th.tensor([-5.0, 7]), 30_000).bincount() / 30_000
    assert shares[0].item() == pytest.approx(1 / 3 * 1 / 2 + 2 / 3 * 1 / 8, abs=0.01)


def test_an_episode_begins_where_a_step_does_not_follow_from_the_one_before():
    obs, next_obs, unused = column(0, 1, 2, 0, 1, 7), column(1, 2, 3, 1, 5, 0), th.zeros(6)
    assert episode_ages(Transitions(obs, unused, unused, next_obs, unused)).tolist() == [0, 1, 2, 0, 1, 0]


@pytest.mark.parametrize(
    ("reward", "n_transitions", "expected"),
    [(8, 1100, (8, 1100)), (6.5, 1100, (7, 1100)), (6.4, 1100, (7, 1000)), (0, 1500, (7, 1000)), (0, 1501, (0, 1501))],
)
def test_a_record_stands_through_a_slump_until_the_data_has_grown_by_half(reward, n_transitions, expected):
    assert rules.next_record(7, 1000, reward, 2, n_transitions) == expected


def test_returns_equal_their_definition():
    rewards, discounts, last = th.randn(6, 9), th.rand(6, 9), th.randn(9)
    weights = losses.reach_chances(th.cat([discounts, discounts[:1]]))
    assert_close(losses.returns_to_go(rewards, discounts, last)[0], (weights * th.cat([rewards, last[None]])).sum(0))


def worked_example():
    """Two steps that pay 1 and 2, of which the second ends half the time. α is 0.5, γ 0.5, and values are 10 + 2 × output."""

    def constant(weights, inputs):
        return weights[0][:, None].expand(-1, len(inputs), -1)

    def state(weight):
        return AdamState([weight], [], [], th.zeros(()))

    # With no noise, this actor's log-density is 0.
    actor = th.tensor([[0, -0.5 * math.log(2 * math.pi)]])
    learner = Learner(state(actor), state(column(1, 3)), state(th.tensor(0.5).log()), [column(4, -1)])
    one = th.ones(1, 1)
    setting = Setting(2, one, one, th.tensor([10.0]), th.tensor([2.0]), *th.tensor([1, 0.5, 0, 0]))
    rollout = Rollout(th.zeros(3, 1, 1), th.zeros(2, 1, 1), column(-2, 4), column(0, 0), column(1, 2), column(1, 0.5))
    return Structure(constant, constant, 1, 0.01, -1, True), learner, setting, rollout


def test_the_actor_maximises_the_soft_return_with_the_critics_mean():
    structure, learner, setting, rollout = worked_example()
    soft_return = (1 + 1) + 0.5 * (2 - 2) + 0.25 * 0.5 * (10 + 2 * 2)
    loss = actor_objective(structure, learner, setting, rollout, learner.actor.weights, th.zeros(1, 1))
    assert loss.item() == pytest.approx(-soft_return / 2, abs=1e-4)


def test_the_critics_target_ends_in_the_lowest_target_critic():
    second = 2 + 0.5 * 0.5 * (10 + 2 * -1)
    first = 1 + 0.5 * (second - 0.5 * 4)
    assert_close(critic_targets(*worked_example(), th.zeros(1, 1)), (column(first, second) - 10) / 2, atol=1e-4, rtol=0)


def test_an_outlier_counts_as_three_median_deviations_at_most():
    deviations = th.tensor([0.0, -1, 1, 4, -3e6])
    weights = losses.outlier_weights(deviations)
    assert weights.tolist() == pytest.approx([1, 3 / 10**0.5, 3 / 10**0.5, 0.6, 1e-6])
    assert_close(losses.outlier_weights(1e-6 * deviations), weights)
    assert losses.outlier_weights(th.tensor([0.0, 0, 5])).tolist() == [1, 1, 1]


@pytest.mark.parametrize(("expectile", "value"), [(0.5, -1), (0.1, -5), (0.9, -10 / 82)])
def test_one_fall_in_ten_weighs_more_in_a_low_expectile(expectile, value):
    returns, q = th.tensor([0.0] * 9 + [-10]), th.full((1, 1), float(value), requires_grad=True)
    weights = losses.expectile_weights(returns - q.detach(), expectile)
    assert weights[0, [0, -1]].tolist() == pytest.approx([2 * expectile, 2 - 2 * expectile])
    assert th.autograd.grad(losses.critic_loss(q, returns, weights), q)[0].item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("has_cliff", [False, True])
def test_beside_a_cliff_one_row_cannot_drown_the_actors_gradient(has_cliff):
    structure, learner, setting, rollout = worked_example()
    rollout = Rollout(*(field.repeat_interleave(5, dim=1) for field in rollout))
    rewards = th.tensor([[0.0, -1, 1, 4, -3e6], [0] * 5], requires_grad=True)
    setting = setting._replace(modes=th.ones(5, 1), mask=th.ones(5, 1), has_cliff=has_cliff)
    actor_objective(
        structure, learner, setting, rollout._replace(reward=rewards), learner.actor.weights, th.zeros(5, 1)
    ).backward()
    assert (rewards.grad[0, -1] / rewards.grad[0, 0]).item() == pytest.approx(1e-6 if has_cliff else 1, rel=0.01)


@pytest.mark.parametrize(("final", "is_cliff"), [(-1000, True), (-20, False), (1000, False)])
def test_only_a_huge_cost_of_terminating_is_a_cliff(final, is_cliff):
    states, rewards = th.zeros(4, 1), th.tensor([0.0, -1, -2, final])
    assert fit_reward_code(Transitions(states, states, rewards, states, th.tensor([0.0, 0, 0, 1]))).has_cliff() is is_cliff


def test_the_range_of_values_follows_the_rewards_unit_and_sees_a_rare_penalty():
    rewards, terminated, late, unit = th.randn(1000), th.zeros(1000), th.arange(1000) >= 500, th.tensor(1.0)
    plain = th.stack(losses.value_range(rewards, terminated, late, 0.99, unit))
    assert_close(th.stack(losses.value_range(1e4 * rewards, terminated, late, 0.99, 1e4 * unit)), 1e4 * plain)
    rewards[0], terminated[0] = -1e5, 1
    assert losses.value_range(rewards, terminated, late, 0.99, unit)[1] == pytest.approx(1000, rel=0.01)


def test_only_the_rewards_that_last_are_summed_over_the_horizon():
    rewards, late = th.tensor([-1.0, -1, 1, 1]), th.tensor([False, False, True, True])
    assert losses.value_range(rewards, th.zeros(4), late, 0.99, th.tensor(0.0)) == pytest.approx((100, 2))
    assert losses.value_range(th.ones(4), th.zeros(4), late, 1.0, th.tensor(3.0)) == pytest.approx((1000, 3))


@pytest.mark.parametrize(
    ("gains", "spread", "is_clear"), [([2, 4], 2, True), ([2, 4], 4, False), ([-9, 15], 2, False), ([-4, -2], 0, False)]
)
def test_a_gain_is_clear_if_it_stands_out_from_its_noise_and_from_the_spread_of_values(gains, spread, is_clear):
    assert rules.is_clear_gain(th.tensor(gains, dtype=th.float32), th.tensor(float(spread))) is is_clear


def test_a_tenth_of_the_data_is_novel_and_a_precise_output_counts_as_much_as_a_rough_one():
    deviations = (0.3 * th.randn(2000, 2)).exp() * th.tensor([1e-3, 1.0])
    familiar = model_losses.familiar_deviations(deviations)
    assert (model_losses.novelty(deviations, familiar) > 0).float().mean().item() == pytest.approx(0.1, abs=0.002)
    tenfold_in_one = familiar * (1 + 9 * th.eye(2))
    assert model_losses.novelty(tenfold_in_one, familiar).tolist() == pytest.approx([0.5 * math.log(101 / 2)] * 2)


@pytest.mark.parametrize(("given", "limited"), [([3, 4], [3, 4]), ([30, 40], [3.6, 4.8]), ([math.nan, 1], [0, 1])])
def test_only_a_spike_is_shortened(given, limited):
    usual_length_2 = AdamState([], [], [th.tensor([1.0, 3])], th.tensor(1e5))
    assert limit_spikes(usual_length_2, [th.tensor(given, dtype=th.float32)])[0].tolist() == pytest.approx(limited)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e6, -3e6), (1e-6, 0)])
def test_the_reward_code_has_no_unit_and_keeps_each_endings_pay_apart(scale, offset):
    states, plain = th.linspace(-1, 1, 101)[:, None], -th.rand(101).square()
    plain[0], plain[-1] = -1000, 50
    terminated = (states[:, 0].abs() == 1).float()
    code, reference = (
        fit_reward_code(Transitions(states, states, r, states, terminated)) for r in (scale * plain + offset, plain)
    )
    rewards = scale * plain + offset
    assert_close(code.encode(rewards), reference.encode(plain), atol=1e-3, rtol=1e-3)
    paid = code.decode(code.encode(rewards)) + terminated * code.ending_reward(0.9 * states, th.ones(1))
    assert_close(paid, rewards, atol=1e-4 * scale, rtol=1e-4)
    assert_close(code.decode(th.tensor([-99.0, 99])), th.stack(rewards[1:-1].aminmax()), atol=1e-4 * scale, rtol=0)


def test_the_robust_loss_is_gaussian_near_the_mean_and_linear_far_from_it():
    zeros = th.zeros(1, 1)
    near, far, farther = (model_losses.robust_loss(zeros, zeros, zeros + error).item() for error in (0.1, 1000, 1001))
    assert near == pytest.approx(0.5 * 0.1**2, rel=1e-3)
    assert farther - far == pytest.approx(model_losses.OUTLIER, rel=1e-3)


def test_the_robust_loss_pulls_equally_on_outputs_of_any_precision():
    std, mean = th.tensor([[1e-3, 1.0]]), th.zeros(1, 2, requires_grad=True)
    model_losses.robust_loss(mean, 2 * std.log(), 1.5 * std).backward()
    assert mean.grad[0, 0].item() == pytest.approx(mean.grad[0, 1].item(), rel=1e-4) != 0


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e5, -1e6)])
def test_only_rare_large_rewards_are_repeated(scale, offset):
    rewards = th.zeros(10_001)
    assert len(model_losses.prize_rows(scale * rewards + offset)) == 0
    rewards[7] = 1
    # One of the eight prizes that would share a quarter of the sample.
    assert model_losses.prize_rows(scale * rewards + offset).tolist() == [7] * round(10_001 / 4 / 8)
    assert len(model_losses.prize_rows(-scale * rewards + offset)) == 0
    assert len(model_losses.prize_rows(scale * th.randn(10_000, generator=th.Generator().manual_seed(0)) + offset)) == 0


def test_the_costs_of_actions_do_not_hide_a_small_prize():
    rewards = th.tensor([-0.8, 0.0]).repeat(1000)
    rewards[:16] = 0.4
    assert model_losses.prize_rows(rewards).bincount().tolist() == [round(2000 / 4 / 16)] * 16


def test_novelty_and_the_error_against_no_change():
    assert model_losses.novelty(th.tensor([[0.1, 0.1], [2, 2]]), th.tensor(0.5)).tolist() == pytest.approx([0, math.log(4)])
    actual = th.tensor([[2.0, 1e6, 1, 0], [-2, 1e6, 1, 0]])
    predicted = th.tensor([[1.0, 1e6, 50, 3], [-1, 1e6, 50, 3]])
    assert model_losses.error_against_no_change(predicted, actual).item() == pytest.approx((0.25 + 0 + 1) / 3)


@pytest.mark.parametrize(("n_known", "n_steps"), [(0, 50), (500, 3000), (5000, 9000), (90_000, 10)])
@pytest.mark.parametrize("size", [4, 14])
def test_the_updates_ahead_are_those_that_the_rule_will_make(size, n_known, n_steps):
    made = sum(rules.updates_per_step(size, n_known + i) for i in range(n_steps))
    assert rules.updates_ahead(size, n_known, n_steps) == made


def test_a_small_task_is_fitted_and_updated_more_often():
    amounts = 100, 600, 30_000
    assert [[rules.updates_per_step(size, n) for n in amounts] for size in (8, 9)] == [[10, 5, 3], [10, 5, 1]]
    assert [[rules.steps_between_fits(size, n) for n in amounts] for size in (8, 9)] == [[25, 50, 50], [25, 60, 250]]


def test_the_novelty_coefficient_moves_against_the_novelty_that_it_brings():
    low, settled, high = (rules.next_novelty_coef(1.0, share * rules.TARGET_NOVELTY, 10) for share in (50, 1, 0))
    assert 0.5 < low < settled == 1 < high < 2


def test_novelty_pays_little_while_the_reward_shows_a_way_up():
    assert [rules.novelty_ceiling(headroom) for headroom in (-1, 0, 0.5)] == pytest.approx([10, 10, 1])
    assert [rules.novelty_floor(*case) for case in ((4, 10), (4, 0.5), (14, 10))] == [2, 0.5, 0.01]
    assert rules.next_novelty_coef(2.1, 50, 10, floor=2) == 2
    assert rules.next_novelty_coef(3.0, 0.0, rules.novelty_ceiling(0.5)) == pytest.approx(1)
