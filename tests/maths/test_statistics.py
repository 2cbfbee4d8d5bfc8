import math

import numpy as np

from sb3_ext.experiments.statistics import bootstrap_interval, centre, steps_to_threshold


def test_centres():
    values = np.array([-100, 0, 1, 2, 3, 10, 50, 1000])
    assert [centre(values, statistic) for statistic in ("mean", "median", "iqm")] == [120.75, 2.5, 4]


def test_the_interval_covers_the_true_mean_about_95_percent_of_the_time():
    low, high = bootstrap_interval(np.random.default_rng(1).normal(7, 2, (100, 1000)), "mean")
    assert 0.92 < np.mean((low < 7) & (high > 7)) < 0.98


def test_steps_to_threshold():
    assert steps_to_threshold([10, 20, 30], [1, 5, 2], 5) == 20
    assert steps_to_threshold([10, 20, 30], [1, 5, 2], 6) == math.inf
