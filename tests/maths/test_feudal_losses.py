import pytest
import torch as th

from sb3_ext.feudal import losses


def sequence(*rows):
    """Of one environment."""
    return th.tensor(rows, dtype=th.float32)[:, None]


def test_pooling_stays_within_the_episode():
    history, values = sequence([999], [1], [2]), sequence([10], [20], [300], [400], [500], [600])
    sums = losses.pooled(history, values, th.tensor([7, 8, 0, 1, 2, 3])[:, None])
    assert sums.flatten().tolist() == [13, 32, 300, 700, 1200, 1500]


def test_intrinsic_reward_pairs_each_past_goal_with_the_way_travelled_since():
    latents, next_latents = sequence([1, 0], [1, 1], [5, 5]), sequence([1, 1], [4, 4], [5, 4])
    goals, ages = sequence([0, 1], [-1, 0], [0, 1]), th.tensor([[4], [5], [0]])
    rewards = losses.intrinsic_rewards(
        sequence([9, 9], [-2, -3]), latents, next_latents, sequence([9, 9], [1, 0]), goals, ages
    )
    assert rewards.flatten().tolist() == pytest.approx([(0.6 + 1) / 2, (0.8 - 0.5**0.5) / 2, -1 / 2])


def test_a_goal_is_judged_by_the_steps_after_it():
    latents = sequence([0], [1], [3], [100], [110], [130]).requires_grad_()
    next_latents, dones = sequence([1], [3], [7], [110], [130], [170]), th.arange(6)[:, None] == 2
    direction, is_known = losses.transitions(latents, next_latents, dones, horizon=2)
    assert is_known.flatten().tolist() == [True] * 5 + [False]
    assert direction[is_known].flatten().tolist() == [3, 6, 4, 30, 60]
    assert not direction.requires_grad


def test_standing_still_has_no_direction():
    assert losses.cosine(th.tensor([1e-9, 0]), th.tensor([1.0, 0])).item() == pytest.approx(0, abs=1e-4)


def test_shuffled_cosine_is_the_mean_over_all_pairs():
    directions, goals = th.randn(2, 9, 4) + 0.5
    th.testing.assert_close(losses.shuffled_cosine(directions, goals), losses.cosine(directions[:, None], goals).mean())


def test_the_intrinsic_weight_follows_the_unit_of_the_reward():
    task, following = th.tensor([-30.0, 30]), th.tensor([1.0, 5])
    assert losses.intrinsic_weight(task, following) == pytest.approx(1.5)
    assert losses.intrinsic_weight(0 * task, following) == losses.intrinsic_weight(task, 0 * following) == 0
