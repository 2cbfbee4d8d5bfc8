import numpy as np
import pytest

from sb3_ext.parallel.statistics import Moments, news, pooled


def moments(rows):
    return Moments(len(rows), rows.mean(0), rows.var(0))


def test_a_worked_example():
    shared = np.array([0.0, 2])
    first, second = moments(np.append(shared, 4)), moments(np.append(shared, [6, 8]))
    assert news(moments(shared), first) == pytest.approx([1, 3, 9])
    assert pooled(moments(shared), news(moments(shared), first) + news(moments(shared), second)) == pytest.approx((5, 4, 8))


@pytest.mark.parametrize("seed", range(5))
def test_pooling_equals_seeing_everything_even_far_from_zero(seed):
    rng = np.random.default_rng(seed)
    shared, *own = (rng.normal(1e6, 0.1, (size, 2, 3)) for size in (rng.integers(2, 20), 0, *rng.integers(1, 20, 2)))
    total = sum(news(moments(shared), moments(np.concatenate([shared, rows]))) for rows in own)
    for found, expected in zip(pooled(moments(shared), total), moments(np.concatenate([shared, *own])), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_no_news_changes_no_bit():
    shared = Moments(3.0001, np.array([0.1]), np.array([0.7]))
    assert pooled(shared, news(shared, shared)) is shared
