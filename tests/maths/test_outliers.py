import numpy as np
import pytest

from sb3_ext.common.outliers import find_spikes, usual_limits, without_spikes

WAVE = np.resize([9.0, 10, 11, 10], 200)


def flagged(column):
    return np.flatnonzero(find_spikes(np.asarray(column)[:, None])).tolist()


def changed(column, rows, values):
    column = np.array(column)
    column[rows] = values
    return column


def test_the_limits_lie_five_widths_beyond_the_usual_readings():
    rows = np.c_[changed(WAVE, 7, 9999), changed(WAVE, [7, 90], [19, 60])]
    # The second column's 19 is within reach of [9, 11], and 60 is then within reach of [9, 19].
    np.testing.assert_array_equal(usual_limits(rows), [[-1, 9 - 255], [21, 60 + 255]])


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-6, 0), (1e6, 0), (-1, 5000)])
def test_spikes_are_found_in_any_unit_and_at_either_end(unit, offset):
    rows = [0, 50, 51, 52, 120, 199]
    assert flagged(offset + unit * changed(WAVE, rows, [9999, -9999, -9999, -9999, 40, 1e30])) == rows


def test_a_move_is_a_spike_until_it_has_lasted():
    assert flagged(np.r_[WAVE, [500] * 4]) == [200, 201, 202, 203]
    assert flagged(np.r_[WAVE, [500] * 5]) == []


def test_lasting_is_judged_in_each_environment_apart():
    rows = np.tile(WAVE[:, None, None], (1, 6, 1))
    assert find_spikes(changed(rows, 7, 500)).sum() == 6
    assert not find_spikes(changed(rows, (slice(7, 12), 2), 500)).any()


@pytest.mark.parametrize(
    "column",
    [
        np.random.default_rng(0).permutation(np.r_[1000 * 0.5 ** np.arange(10), WAVE - 10]),
        np.random.default_rng(0).lognormal(0, 2, 5000),
        changed(np.zeros(200), [3, 80], [1, 300]),
        [1, 9999],
        [],
    ],
    ids=["a transient, shuffled", "a long tail", "rare contacts", "too few to judge", "none"],
)
def test_what_is_real_is_kept(column):
    assert flagged(column) == []


@pytest.mark.parametrize("level", [0.0, 10.0])
def test_a_spike_in_a_column_that_stands_still(level):
    assert flagged(changed(np.full(50, level), 3, 9999)) == [3]


def test_a_spike_is_reported_and_leaves_the_statistics_alone():
    rows = np.float32(np.c_[WAVE, WAVE])
    with pytest.warns(UserWarning, match="9999 in column 1 of the levels"):
        np.testing.assert_array_equal(without_spikes("the levels", changed(rows, (5, 1), 9999)), rows, strict=True)
