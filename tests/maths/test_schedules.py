import pickle

import pytest

from sb3_ext.common.schedules import make_schedule


@pytest.mark.parametrize(
    ("text", "values"),
    [
        (3, [3, 3, 3, 3]),
        ("1e-3", [1e-3] * 4),
        ("const_2", [2, 2, 2, 2]),
        ("lin_4", [4, 3, 2, 0]),
        ("lin_1_9_0.5", [1, 5, 9, 9]),
        ("cos_2", [2, 1 + 0.5**0.5, 1, 0]),
        ("cos_3_1_0.5", [3, 2, 1, 1]),
        ("exp_1_1e-4", [1, 0.1, 0.01, 1e-4]),
        ("piecewise_0.25:1_0.75:5", [1, 1, 3, 5]),
    ],
)
def test_values_at_0_25_50_and_100_percent_after_pickling(text, values):
    schedule = pickle.loads(pickle.dumps(make_schedule(text)))
    assert [schedule(remaining) for remaining in (1, 0.75, 0.5, 0)] == pytest.approx(values)
    assert schedule(-0.1) == pytest.approx(values[-1])


@pytest.mark.parametrize(
    "text", ["sin_1", "lin_", "lin_1_2_3", "lin_1_2_1_4", "exp_1", "piecewise_0.5:1_0.2:3", "piecewise_1", "fast", "nan", None]
)
def test_a_bad_schedule_is_refused_by_name(text):
    with pytest.raises(ValueError, match=f"beta={text!r} is not a schedule"):
        make_schedule(text, "beta")
