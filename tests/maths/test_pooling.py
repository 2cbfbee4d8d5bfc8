import numpy as np
import pytest
from stable_baselines3.common.running_mean_std import RunningMeanStd

from sb3_ext.parallel.statistics import add_news, news


def moments(rows):
    found = RunningMeanStd()
    found.count, found.mean, found.var = len(rows), rows.mean(0), rows.var(0)
    return found


def test_a_worked_example():
    shared = moments(rows := np.array([0.0, 2]))
    first, second = moments(np.append(rows, 4)), moments(np.append(rows, [6, 8]))
    assert news(shared, first) == pytest.approx([1, 3, 9])
    add_news(shared, news(shared, first) + news(shared, second))
    assert vars(shared) == pytest.approx(dict(count=5, mean=4, var=8))


@pytest.mark.parametrize("seed", range(5))
def test_pooling_equals_seeing_everything_even_far_from_zero(seed):
    rng = np.random.default_rng(seed)
    rows, *own = (rng.normal(1e6, 0.1, (size, 2, 3)) for size in (rng.integers(2, 20), 0, *rng.integers(1, 20, 2)))
    add_news(shared := moments(rows), sum(news(moments(rows), moments(np.concatenate([rows, more]))) for more in own))
    for name, expected in vars(moments(np.concatenate([rows, *own]))).items():
        np.testing.assert_allclose(getattr(shared, name), expected, rtol=1e-6)


def test_no_news_changes_no_bit():
    before = vars(shared := moments(np.array([0.1, 0.7, 0.3]))).copy()
    add_news(shared, news(shared, shared))
    assert vars(shared) == before
