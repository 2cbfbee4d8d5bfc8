"""The maths of value gradients, on worked examples."""

import math

import pytest
import torch as th
from torch.testing import assert_close

from sb3_ext.hmbsac import defaults
from sb3_ext.offpolicy import losses
from sb3_ext.offpolicy.adam import AdamState, limit_spikes
from sb3_ext.offpolicy.update import GaussianAgent, Learner, Rollout, Setting, Structure, actor_objective, critic_rows
from sb3_ext.world import losses as model_losses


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


def worked_example(horizon=2, targets=(0.5, -1)):
    """Two steps that pay 1 and 2, of which the second ends half the time. α is 0.5, γ 0.5, and values are 10 + 2 × output."""

    def constant(weights, inputs):
        return weights[0][:, None].expand(-1, len(inputs), -1)

    def state(weight):
        return AdamState([weight], [], [], th.zeros(()))

    # With no noise, this actor's log-density is 0.
    actor = th.tensor([[0, -0.5 * math.log(2 * math.pi)]])
    learner = Learner(
        state(actor), state(column(1, 3)), state(th.tensor(0.5).log()), [column(*targets)], th.tensor([10.0, 2, 0])
    )
    rollout = Rollout(th.zeros(3, 1, 1), th.zeros(2, 1, 1), column(-2, 4), column(1, 2), column(1, 0.5))
    setting = Setting(*th.tensor([0, 0, 0.5, 1, 0.25]))
    return (Structure(constant, 0.01, -1, True, horizon), learner, setting, GaussianAgent(constant)), rollout


@pytest.mark.parametrize(
    ("horizon", "soft_return"), [(2, (1 + 1) + 0.5 * (2 - 2) + 0.25 * 0.5 * 14), (1, 2 + 0.5 * 14), (0, 12)]
)
def test_the_actor_maximises_the_soft_return_with_the_critics_mean_or_as_in_sac_their_least(horizon, soft_return):
    parts, rollout = worked_example(horizon)
    assert actor_objective(*parts, parts[1].actor.weights, rollout, th.zeros(1, 1))[0].item() == pytest.approx(-soft_return)


@pytest.mark.parametrize("lowest", [-1, -50])
def test_the_critics_targets_end_in_the_lowest_target_critic_within_the_range_and_real_rows_get_their_share(lowest):
    parts, imagined = worked_example(targets=(0.5, lowest))
    real = Rollout.of(th.zeros(1, 1), th.zeros(1, 1), th.tensor([7.0]), th.zeros(1, 1), th.ones(1))
    *_, targets, weights = critic_rows(*parts, [imagined, real], th.zeros(2, 1, 1))
    second = 2 + 0.5 * 0.5 * (10 + 2 * -1)
    assert (10 + 2 * targets).tolist() == pytest.approx([1 + 0.5 * (second - 0.5 * 4), second, 7], abs=1e-4)
    assert weights.tolist() == [0.75 / 2, 0.75 / 2, 0.25]


@pytest.mark.parametrize(
    ("rewards", "pays", "expected"),
    [([1, 3], [th.inf, -th.inf], (20, 10.5)), ([1, 3], [-50, -50], (-10, 40.5)), ([0] * 99 + [100], [0, 0], (129.4, 129.9))],
)
def test_the_range_of_values_holds_the_usual_rewards_for_good_and_any_ending(rewards, pays, expected):
    found = losses.value_range(th.tensor(rewards).float(), th.tensor(0.9), th.tensor(pays).float(), th.tensor(1.0))
    assert found[:2].tolist() == pytest.approx(expected, abs=0.1)


def test_what_an_ending_pays_is_not_earned_for_good():
    found = losses.value_range(th.tensor([-1.0, -500]), th.tensor([0.9, 0]), th.tensor([-500.0, -500]), th.tensor(0.0))
    assert found[:2].tolist() == pytest.approx([-255, 245])


def test_the_scale_of_values_is_finest_at_the_top_where_most_rewards_lie_there():
    rewards, no_endings = th.tensor([0.0, -1, -1, -1, -100]), th.tensor([th.inf, -th.inf])
    values, q = losses.value_range(rewards, th.tensor(0.9), no_endings, th.tensor(0.0)), th.linspace(-1, 1, 9)
    assert values.tolist() == pytest.approx([-500, 500, math.asinh(100)])
    found = losses.to_value(q, values)
    assert found[[0, 4, 8]].tolist() == pytest.approx([-1000, -10 * math.sinh(math.asinh(100) / 2), 0], abs=1e-2)
    th.testing.assert_close(losses.from_value(found, values), q, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("n_known", "n_steps"), [(0, 50), (500, 3000), (90_000, 10)])
def test_the_updates_ahead_are_those_that_the_default_will_make(n_known, n_steps):
    made = sum(defaults.updates_per_step(n_known + i) for i in range(n_steps))
    assert defaults.updates_ahead(n_known, n_steps) == pytest.approx(made)
