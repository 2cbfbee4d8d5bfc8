"""The maths of value gradients, on worked examples."""

import math
from itertools import pairwise

import pytest
import torch as th
from torch.testing import assert_close

from sb3_ext.hmbsac import defaults, losses
from sb3_ext.hmbsac.actions import Levels
from sb3_ext.hmbsac.history import Window
from sb3_ext.hmbsac.imagine import Trajectory
from sb3_ext.hmbsac.learner import Setting, actor_objective, critic_targets
from sb3_ext.hmbsac.model import losses as model_losses
from sb3_ext.hmbsac.model.reward_code import code_error, fit_reward_code
from sb3_ext.hmbsac.policies import Agent
from sb3_ext.hmbsac.starts import Focus, start_weights
from sb3_ext.offpolicy.adam import AdamState, limit_spikes
from sb3_ext.offpolicy.update import Learner, Structure


def column(*values):
    return th.tensor(values, dtype=th.float32)[:, None]


def test_a_tenth_of_the_data_is_novel_and_a_precise_output_counts_as_much_as_a_rough_one():
    deviations = (0.3 * th.randn(2000, 2)).exp() * th.tensor([1e-3, 1.0])
    familiar = model_losses.familiar_deviations(deviations, 0.9)
    assert (model_losses.novelty(deviations, familiar) > 0).float().mean().item() == pytest.approx(0.1, abs=0.002)
    tenfold_in_one = familiar * (1 + 9 * th.eye(2))
    assert model_losses.novelty(tenfold_in_one, familiar).tolist() == pytest.approx([0.5 * math.log(101 / 2)] * 2)


@pytest.mark.parametrize(("given", "limited"), [([3, 4], [3, 4]), ([30, 40], [3.6, 4.8]), ([math.nan, 1], [0, 1])])
def test_only_a_spike_is_shortened(given, limited):
    usual_length_2 = AdamState([], [], [th.tensor([1.0, 3])], th.tensor(1e5))
    assert limit_spikes(usual_length_2, [th.tensor(given, dtype=th.float32)])[0].tolist() == pytest.approx(limited)


def test_novelty_and_the_error_against_no_change():
    assert model_losses.novelty(th.tensor([[0.1, 0.1], [2, 2]]), th.tensor(0.5)).tolist() == pytest.approx([0, math.log(4)])
    actual = th.tensor([[2.0, 1e6, 1, 0], [-2, 1e6, 1, 0]])
    predicted = th.tensor([[1.0, 1e6, 50, 3], [-1, 1e6, 50, 3]])
    assert model_losses.error_against_no_change(predicted, actual).item() == pytest.approx((0.25 + 0 + 1) / 3)


def test_returns_and_chances_stop_at_a_termination():
    assert losses.returns_to_go(column(1, 2, 4), column(0.5, 0, 0.5), th.tensor([10.0])).flatten().tolist() == [2, 2, 9, 10]
    assert losses.reach_chances(column(0.5, 0.5, 0)).flatten().tolist() == [1, 0.5, 0.25, 0]


def test_returns_equal_their_definition():
    rewards, discounts, last = th.randn(6, 9), th.rand(6, 9), th.randn(9)
    weighted = losses.reach_chances(discounts) * th.cat([rewards, last[None]])
    assert_close(losses.returns_to_go(rewards, discounts, last)[0], weighted.sum(0))


def worked_example(n_rows=1, **changes):
    """Two steps that pay 1 and 2, of which the second ends half the time. α is 0.5, γ 0.5, and values are 10 + 2 × output."""

    def constant(weights, inputs):
        return weights[0][:, None].expand(-1, len(inputs), -1)

    def state(weight):
        return AdamState([weight], [], [], th.zeros(()))

    # With no noise, this actor's log-density is 0.
    actor = th.tensor([[0, -0.5 * math.log(2 * math.pi)]])
    learner = Learner(state(actor), state(column(1, 3)), state(th.tensor(0.5).log()), [column(4, -1)])
    setting = Setting(2, th.tensor([10.0]), th.tensor([2.0]), *th.tensor([1, 0.5, 0, 0]), False)._replace(**changes)
    agent = Agent(constant, [actor], [], th.zeros(n_rows, 0), Levels(-th.ones(1), th.ones(1), None, None), Window(1, 1))
    fields = (
        th.zeros(3, 1, 1),
        th.zeros(2, 1, 1),
        column(-2, 4),
        column(0, 0),
        column(1, 2),
        column(1, 0.5),
        *th.zeros(2, 2, 1),
    )
    trajectory = Trajectory(*(field.repeat_interleave(n_rows, 1) for field in fields))
    return Structure(constant, constant, 0.01, -1, True), learner, setting, agent, trajectory, th.zeros(n_rows, 1)


def actor_loss(structure, learner, *rest):
    return actor_objective(structure, learner.critic.weights, learner.log_ent_coef.weights, *rest)[0]


@pytest.mark.parametrize(
    ("horizon", "soft_return"), [(2, (1 + 1) + 0.5 * (2 - 2) + 0.25 * 0.5 * 14), (1, 2 + 0.5 * 14), (0, 14)]
)
def test_the_actor_maximises_the_soft_return_with_the_critics_mean(horizon, soft_return):
    assert actor_loss(*worked_example(horizon=horizon)).item() == pytest.approx(-soft_return / 2, abs=1e-4)


def test_the_critics_target_ends_in_the_lowest_target_critic():
    second = 2 + 0.5 * 0.5 * (10 + 2 * -1)
    first = 1 + 0.5 * (second - 0.5 * 4)
    assert_close(critic_targets(*worked_example()), (column(first, second) - 10) / 2, atol=1e-4, rtol=0)


@pytest.mark.parametrize("unit", [1, 1e-6])
def test_only_a_loss_far_beyond_a_typical_value_loses_weight(unit):
    shift, scale = th.tensor([400.0, 300]) * unit
    lost = th.tensor([-1e6, 0, 100, 1.5e6]) * unit / scale
    assert losses.cliff_weights(lost, shift, scale).tolist() == pytest.approx([1, 1, 1, 500 / 1e6], rel=1e-3)


@pytest.mark.parametrize("weighs_cliffs", [False, True])
def test_beside_a_cliff_one_row_cannot_drown_the_actors_gradient(weighs_cliffs):
    *parts, trajectory, noise = worked_example(2, weighs_cliffs=weighs_cliffs)
    rewards = th.tensor([[20.0, -3e6], [0, 0]], requires_grad=True)
    actor_loss(*parts, trajectory._replace(reward=rewards), noise).backward()
    bound = losses.CLIFF * math.hypot(10, 2) / 3e6
    assert (rewards.grad[0, 1] / rewards.grad[0, 0]).item() == pytest.approx(bound if weighs_cliffs else 1, rel=0.01)


def test_the_range_of_values_follows_the_rewards_unit_and_sums_only_what_lasts():
    rewards, survival, unit = th.randn(4, 999), th.ones(4, 999), th.tensor(1.0)
    plain = th.stack(losses.value_range(rewards, survival, 0.99, unit))
    assert_close(th.stack(losses.value_range(1e4 * rewards, survival, 0.99, 1e4 * unit)), 1e4 * plain)
    assert losses.value_range(column(-50, 1), column(1, 1), 0.5, unit) == pytest.approx((-50 + 0.5 + 0.25 * 2, 0.3))


def test_a_rare_costly_ending_hardly_coarsens_the_values():
    rewards, survival = th.linspace(-1, 1, 1001)[None], th.ones(1, 1001)
    rewards[0, 0], survival[0, 0] = -1e4, 0
    assert losses.value_range(rewards, survival, 0.99, th.tensor(0.0)) == pytest.approx((0, 50), abs=0.5)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e6, -3e6), (1e-6, 0)])
def test_the_reward_code_has_no_unit_and_stays_in_the_range_seen(scale, offset):
    plain = -th.rand(101).square()
    code, rewards = fit_reward_code(scale * plain + offset), scale * plain + offset
    assert_close(code.encode(rewards), fit_reward_code(plain).encode(plain), atol=1e-3, rtol=1e-3)
    assert_close(code.decode(code.encode(rewards)), rewards, atol=1e-4 * scale, rtol=1e-4)
    assert_close(code.decode(th.tensor([-99.0, 99])), th.stack(rewards.aminmax()), atol=1e-4 * scale, rtol=0)


def test_one_huge_reward_is_kept_and_sets_no_scale():
    rewards = -th.linspace(0, 1, 500)
    plain, code = fit_reward_code(rewards), fit_reward_code(th.cat([rewards, th.tensor([9999.0])]))
    assert code.width.item() == pytest.approx(plain.width.item(), rel=0.02)
    assert code.decode(code.encode(th.tensor(9999.0))).item() == pytest.approx(9999, rel=1e-4)


def test_the_rewards_error_vanishes_at_the_mean_reward_and_not_at_the_mean_code():
    rewards = th.tensor([0.0] * 9 + [-20])
    codes = rewards.asinh()
    assert code_error(rewards.mean().asinh(), codes).mean().item() == pytest.approx(0, abs=1e-5)
    assert code_error(codes.mean(), codes).mean() < -1


def test_starts_favour_good_rewards_and_the_beginning_of_an_episode():
    rewards, ages = th.tensor([-1.0, 1]).repeat(50), th.tensor([10_000] * 98 + [0, 1])
    assert start_weights(rewards, ages, Focus(1, 0.5))[-4:].tolist() == pytest.approx([1, 2, 6, 4.5])
    assert start_weights(1e6 * rewards - 5e6, ages, Focus(0, 0.5)).unique().tolist() == [1]
    lone_prize = start_weights(th.eye(1000)[0], th.full((1000,), 10_000), Focus(1, 0.5))
    assert (lone_prize[0] / lone_prize.sum()).item() == pytest.approx(1 / 6, abs=0.01)


@pytest.mark.parametrize(("n_known", "n_steps"), [(0, 50), (500, 3000), (90_000, 10)])
@pytest.mark.parametrize("size", [4, 14])
def test_the_updates_ahead_are_those_that_the_default_will_make(size, n_known, n_steps):
    made = sum(defaults.updates_per_step(size, n_known + i) for i in range(n_steps))
    assert defaults.updates_ahead(size, n_known, n_steps) == pytest.approx(made)


@pytest.mark.parametrize(
    "setting",
    [
        lambda size: defaults.policy_kwargs(size)["net_arch"][0],
        lambda size: defaults.ensemble_kwargs(size, {})["net_arch"][0],
        lambda size: defaults.updates_per_step(size, 5000),
        lambda size: defaults.learning_rate(size, 0),
        lambda size: defaults.steps_between_fits(size, 5000),
    ],
)
def test_one_more_sensor_changes_no_default_by_much(setting):
    assert all(0.75 <= a / b <= 1.34 for a, b in pairwise(map(setting, range(2, 400))))


def test_novelty_pays_little_while_the_reward_shows_a_way_up():
    assert [defaults.novelty_coef(headroom) for headroom in (-1, 0, 1 / 3, 1)] == pytest.approx([2, 2, 1, 2 / 82])
