import numpy as np
import pytest
from gymnasium import spaces
from scipy.stats import chisquare

from sb3_ext.rainbow import PrioritizedReplayBuffer
from sb3_ext.rainbow.sum_tree import SumTree


def filled(n_rows, n_envs, size, ends=(), **kwargs):
    """Observations and rewards are 100 × environment + step. ``ends`` is {(step, environment): timed out}."""
    np.random.seed(0)
    buffer = PrioritizedReplayBuffer(size * n_envs, spaces.Box(0, 999, (1,)), spaces.Discrete(2), "cpu", n_envs, **kwargs)
    for step in range(n_rows):
        code, dones = 100.0 * np.arange(n_envs) + step, np.array([(step, env) in ends for env in range(n_envs)])
        infos = [{"TimeLimit.truncated": dict(ends).get((step, env), False)} for env in range(n_envs)]
        buffer.add(code[:, None], code[:, None] + 0.5, np.zeros(n_envs), code, dones, infos)
    return buffer


@pytest.mark.parametrize("size", [1, 32, 33, 1500])
def test_the_tree_agrees_with_a_cumulative_sum(size):
    generator, tree, weights = np.random.default_rng(size), SumTree(size), np.zeros(size)
    for _ in range(5):
        indices = np.unique(generator.integers(size, size=40))
        tree[indices] = weights[indices] = generator.exponential(size=len(indices))
        fractions = generator.random(200)
        np.testing.assert_array_equal(tree.find(fractions), np.searchsorted(weights.cumsum(), fractions * weights.sum()))
        assert weights[tree.find(np.array([0.0, 1.0]))].all()


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_frequencies_and_weights_match_priorities(alpha):
    buffer = filled(20, 3, 50, alpha=alpha)
    errors = np.random.uniform(0.2, 5, 60) * np.random.choice([-1, 1], 60)
    buffer.update_priorities(np.arange(60), errors)
    probs = np.abs(errors) ** alpha / (np.abs(errors) ** alpha).sum()
    drawn = np.concatenate([buffer.sample_weighted(7, 1)[2] for _ in range(2000)])
    assert chisquare(np.bincount(drawn), probs * len(drawn)).pvalue > 0.01

    samples, weights, indices = buffer.sample_weighted(64, 0.7)
    np.testing.assert_array_equal(samples.observations[:, 0], 100 * (indices % 3) + indices // 3)
    np.testing.assert_allclose(weights, (probs[indices] / probs[indices].min()) ** -0.7, rtol=1e-4)


def test_a_new_transition_gets_the_largest_priority():
    buffer = filled(2, 1, 2, alpha=1)
    buffer.update_priorities(np.arange(2), np.array([0.1, 5]))
    buffer.add(np.zeros(1), np.zeros(1), np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    assert buffer.tree[np.arange(2)] == pytest.approx([5, 5])


def test_n_step_returns_stop_at_endings_and_at_the_newest_step():
    samples = filled(8, 2, 6, {(3, 0): False, (4, 1): True}, n_steps=3, gamma=0.5).sample(120)
    columns = samples.observations, samples.rewards, samples.next_observations, samples.dones, samples.discounts
    found = {first: rest for first, *rest in np.hstack(columns).tolist()}
    assert len(found) == 12
    assert found[2] == [2 + 3 / 2, 3.5, 1, 0.25]
    assert found[4] == [4 + 5 / 2 + 6 / 4, 6.5, 0, 0.125]  # Around the end of the arrays.
    assert found[6] == [6 + 7 / 2, 7.5, 0, 0.25]
    assert found[102] == [102 + 103 / 2 + 104 / 4, 104.5, 0, 0.125]
    assert found[104] == [104, 104.5, 0, 0.5]


def test_bad_use():
    with pytest.raises(ValueError, match="empty"):
        filled(0, 1, 2).sample(1)
    with pytest.raises(ValueError, match="diverged"):
        filled(1, 1, 2).update_priorities(np.zeros(1, int), np.array([np.nan]))
