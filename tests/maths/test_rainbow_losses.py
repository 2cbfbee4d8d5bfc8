import numpy as np
import pytest
import torch as th

from sb3_ext.common.losses import at_greedy_action, dueling
from sb3_ext.rainbow import losses, ranges

ATOMS = th.tensor([-1.0, 0, 1, 2])


@pytest.mark.parametrize(
    ("reward", "discount", "expected", "clipped"),
    [
        (0, 1, [0.1, 0.2, 0.3, 0.4], 0),  # Every target lands exactly on an atom.
        (1, 1, [0, 0.1, 0.2, 0.7], 0.4),
        (0, 0.5, [0.05, 0.4, 0.55, 0], 0),
        (0.25, 0, [0, 0.75, 0.25, 0], 0),  # A termination.
        (2, 0, [0, 0, 0, 1], 0),
        (-9, 0, [1, 0, 0, 0], 1),
    ],
)
def test_projection(reward, discount, expected, clipped):
    target, lost = losses.categorical_target(
        th.tensor([[0.1, 0.2, 0.3, 0.4]]), th.tensor([reward]), th.tensor([discount]), ATOMS
    )
    assert target[0].tolist() == pytest.approx(expected, abs=1e-6)
    assert lost.item() == pytest.approx(clipped)


@pytest.mark.parametrize("n_atoms", [2, 21, 51])
def test_projection_conserves_mass_and_the_clipped_mean(n_atoms):
    atoms, probs = th.linspace(-10, 10, n_atoms), th.randn(600, n_atoms).softmax(1)
    rewards = th.cat([8 * th.randn(300), th.randint(-12, 13, (300,))])
    discounts = th.tensor([0, 0.9, 1])[th.randint(3, (600,))]
    target, _ = losses.categorical_target(probs, rewards, discounts, atoms)
    assert target.min() >= 0
    th.testing.assert_close(target.sum(1), th.ones(600))
    means = (probs * (rewards[:, None] + discounts[:, None] * atoms).clamp(-10, 10)).sum(1)
    th.testing.assert_close(target @ atoms, means, atol=1e-4, rtol=0)


def test_kl():
    target = th.tensor([[0.5, 0.5], [1, 0]])
    assert losses.categorical_kl(th.zeros(2, 2), target).tolist() == pytest.approx([0, 0.693147], abs=1e-6)


def test_dueling():
    assert dueling(th.tensor([[10.0, 1, 2, 6]])).tolist() == [[8, 9, 13]]


def test_double_q_chooses_with_one_network_and_values_with_the_other():
    assert at_greedy_action(th.tensor([[9.0, 1], [2, 9]]), th.tensor([[0.0, 5], [5, 0]])).tolist() == [1, 2]


def test_factorised_noise():
    assert losses.factorised_noise(th.tensor([-4.0, 0, 9])).tolist() == [-2, 0, 3]


def test_returns_stop_at_each_end_and_take_its_tail():
    rewards, ends = np.array([[1.0, 2, 4, 8]]).T, np.array([[0, 1, 0, 1]], bool).T
    returns = ranges.discounted_returns(rewards, ends, np.array([[99.0, 0, 99, 16]]).T, 0.5)
    assert returns[:, 0].tolist() == [2, 2, 12, 16]


def test_a_rare_reward_is_not_taken_to_come_at_every_step():
    rewards, ends = np.zeros((100, 1)), np.zeros((100, 1), bool)
    rewards[50], ends[-1] = 10, True
    assert ranges.covering_range(None, rewards, ends, ends & False, 0.99) == pytest.approx((0, 14))
    assert ranges.covering_range(ranges.Range(0, 12), rewards, ends, ends & False, 0.99) is None
    assert ranges.covering_range(ranges.Range(-3, 11), rewards, ends, ends & False, 0.99) == pytest.approx((-3, 14))
    assert ranges.covering_range(None, 0 * rewards, ends, ends & False, 0.99) is None


def test_a_reward_that_is_held_at_a_time_out_goes_on():
    rewards, ends = np.zeros((100, 1)), np.zeros((100, 1), bool)
    rewards[47:50], ends[49] = 1, True
    assert ranges.covering_range(None, rewards, ends & False, ends, 0.99) == pytest.approx((0, 100))


def test_logits_are_resampled_onto_wider_atoms():
    matrix, offset = losses.resampling(th.tensor([0.0, 1, 2]), th.tensor([0.0, 2, 4]), outside=-10)
    assert (matrix @ th.tensor([3.0, 6, 9]) + offset).tolist() == pytest.approx([4, 8, -2])
