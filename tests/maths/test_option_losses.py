import math

import pytest
import torch as th
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from sb3_ext.common.spaces import count_actions
from sb3_ext.option_critic import losses

Q_VALUES, OPTION = th.tensor([[10.0, 2, -99], [10, 2, -99]]), th.tensor([1, 0])


def test_arrival_value():
    assert losses.arrival_value(th.tensor([0.25, 0.25]), Q_VALUES, OPTION).tolist() == [0.75 * 2 + 0.25 * 10, 10]


@pytest.mark.parametrize(("margin", "gradients"), [(0.5, [-7.5, 0.5]), (0, [-8, 0])])
def test_only_the_margin_ever_lengthens_an_option(margin, gradients):
    stop_prob, q_values = th.full((2,), 0.3, requires_grad=True), Q_VALUES.clone().requires_grad_()
    losses.termination_loss(stop_prob, q_values, OPTION, margin).sum().backward()
    assert stop_prob.grad.tolist() == gradients
    assert q_values.grad is None


def test_high_policy_and_its_value():
    stop, choice = th.tensor([[0.9, 0.2]] * 2).logit(), th.tensor([[0.75, 0.25]] * 2).log()
    previous = th.tensor([1, losses.NO_OPTION])
    log_probs = losses.high_log_probs(stop, choice, previous)
    th.testing.assert_close(log_probs.exp(), th.tensor([[0.15, 0.85], [0.75, 0.25]]))
    values = losses.high_value(log_probs, th.tensor([[4.0, 8]] * 2), previous, deliberation_cost=1)
    assert values.tolist() == pytest.approx([0.15 * 3 + 0.85 * 8, 0.75 * 4 + 0.25 * 8])


def test_high_policy_is_a_distribution_with_live_gradients_however_saturated():
    stop, choice = (60 * th.randn(2, 500, 4)).unbind()
    previous = th.randint(-1, 4, (500,))
    th.testing.assert_close(losses.high_log_probs(stop, choice, previous).logsumexp(1), th.zeros(500))
    stop = th.full((1, 2), -60.0, requires_grad=True)
    losses.high_log_probs(stop, th.zeros(1, 2), th.tensor([0]))[0, 1].backward()
    assert stop.grad.tolist() == [[1, 0]]


@pytest.mark.parametrize("stop_prob", [0.9, 0.3, 0.01])
def test_a_deterministic_option_lasts_its_median_duration(stop_prob):
    stops, hazard, steps = False, th.zeros(1), 0
    while not stops:
        (stops, hazard), steps = losses.median_stop(th.tensor([stop_prob]).logit(), hazard), steps + 1
    assert (steps, hazard.item()) == (math.ceil(math.log(0.5) / math.log(1 - stop_prob)), 0)


def test_diversity():
    assert losses.diversity(th.tensor([[0.9, 0.1]]).log(), th.tensor([0])).item() == pytest.approx(math.log(0.9 / 0.5))
    assert losses.diversity(th.randn(5, 1).expand(5, 3), th.randint(3, (5,))).tolist() == pytest.approx([0] * 5, abs=1e-6)


@pytest.mark.parametrize(("favourites", "entropy"), [([0, 1], math.log(2)), ([1, 1], 0)])
def test_usage_entropy_lets_each_state_be_sure(favourites, entropy):
    log_probs = (50 * th.eye(2)[favourites]).log_softmax(1)
    assert losses.usage_entropy(log_probs).item() == pytest.approx(entropy, abs=1e-6)


def test_usage_shortfall():
    assert losses.usage_shortfall(th.tensor([0, 0, 0, 2]), 4).tolist() == [-0.5, 0.25, 0, 0.25]


def test_diversity_is_wanted_only_below_its_target():
    assert [float(losses.is_wanted(th.tensor([0.0, 0.4]), target)) for target in (0.3, 0.1, None)] == [1, 0, 1]


@pytest.mark.parametrize(
    ("space", "expected"),
    [(Discrete(2), 1 / 4), (Discrete(20), 1), (MultiDiscrete([2, 4]), 3 / 4), (MultiBinary(2), 1 / 2), (Box(0, 1), 1)],
)
def test_few_actions_leave_options_less_room_to_differ(space, expected):
    assert losses.room_to_differ(count_actions(space), 16) == pytest.approx(expected)
