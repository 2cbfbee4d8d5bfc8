import numpy as np
import pytest

from sb3_ext.common.reward_unit import RewardTotals


def unit(rewards, endings, gamma):
    return RewardTotals().plus(np.array(rewards), np.isin(np.arange(len(rewards)), endings)).unit(gamma)


@pytest.mark.parametrize(
    ("rewards", "endings", "gamma", "expected"),
    [
        ([-2] * 50, [], 0.9, 20),
        ([2] * 10, [4, 9], 0.9, 20 / 3),
        # One success in ten episodes counts as one unit, also beside a small cost for each step.
        ([0] * 49 + [3], range(4, 50, 5), 0.9, 3),
        ([-0.01] * 50 + [3], [50], 0.9, 9.005 / 3.5),
        ([1] * 10, [], 1, 1000),
        ([0] * 10, [9], 0.9, 1),
    ],
)
def test_the_unit_is_about_a_return(rewards, endings, gamma, expected):
    assert unit(rewards, endings, gamma) == pytest.approx(expected)


def test_a_huge_reward_counts_in_full_only_at_an_ending():
    rewards = [1] * 99 + [1e9]
    assert unit(rewards, [], 0) == pytest.approx((99 + 100**2) / (99 + 100)) and unit(rewards, [99], 0) > 1e6


def test_the_unit_scales_with_the_rewards():
    rewards = np.random.default_rng(0).normal(size=100)
    assert unit(1e-6 * rewards, [30], 0.95) == pytest.approx(1e-6 * unit(rewards, [30], 0.95))
