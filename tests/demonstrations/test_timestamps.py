"""In these logs the level counts the samples, so a true step raises it by one."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sb3_ext.demonstrations import Demonstrations

pytestmark = pytest.mark.filterwarnings("error")


def log(samples, period="20min", start="2024-03-12 20:00", times=None):
    times = np.asarray(samples if times is None else times)
    return pd.DataFrame(dict(stamp=pd.Timestamp(start) + pd.Timedelta(period) * times, level=samples, valve=0.5))


def read(source, **options):
    return Demonstrations.from_table(source, "level", "valve", **options)


def saved(frame, name="logs.csv", **options):
    Path(name).parent.mkdir(exist_ok=True)
    frame.to_csv(name, **{"index": False} | options)
    return name


def episodes(data):
    """The first and last level of each."""
    assert ((data.next_observations - data.observations)[data.has_outcome] == 1).all()
    assert not data.terminations.any()
    return np.c_[data.observations[data.ages == 0], data.observations[data.ends - 1]].tolist()


def written(frame, form):
    return saved(frame.assign(stamp=frame.stamp.dt.strftime(form)))


def parquet(frame):
    frame.to_parquet("logs.parquet")
    return "logs.parquet"


def seconds(frame):
    return (frame.stamp - pd.Timestamp(0)).dt.total_seconds()


FORMS = {
    "column": lambda frame: frame,
    "index": lambda frame: frame.set_index("stamp").rename_axis(None),
    "index in a CSV file": lambda frame: saved(frame.set_index("stamp").rename_axis(None), index=True),
    "index in Parquet": lambda frame: parquet(frame.set_index("stamp").rename_axis(None)),
    "ISO": lambda frame: written(frame, "%Y-%m-%dT%H:%M:%S.%fZ"),
    "year first": lambda frame: written(frame, "%Y/%m/%d %H:%M"),
    "day first": lambda frame: written(frame, "%d/%m/%Y %H:%M:%S"),
    "month first": lambda frame: written(frame, "%m/%d/%y %I:%M:%S %p"),
    "German": lambda frame: written(frame, "%d.%m.%Y %H:%M:%S,000"),
    "month's name": lambda frame: written(frame, "%d-%b-%y %H:%M:%S"),
    "a zone's name": lambda frame: written(frame, "%Y-%m-%d %H:%M:%S CET"),
    "compact": lambda frame: written(frame.assign(time=frame.stamp.dt.strftime("%Y%m%dT%H%M%S")), "day"),
    "C's": lambda frame: written(frame, "%a %b %d %H:%M:%S %Y"),
    "a browser's": lambda frame: written(frame, "%a %b %d %Y %H:%M:%S GMT-0700 (Mountain Standard Time)"),
    "no year": lambda frame: written(frame, " %m/%d  %H:%M:%S"),
    "a system log's": lambda frame: written(frame, "%b %d %H:%M:%S"),
    "Arrow": lambda frame: frame.assign(stamp=frame.stamp.dt.tz_localize("CET")).convert_dtypes(dtype_backend="pyarrow"),
    "a region": lambda frame: written(frame, "%Y-%m-%d_%H:%M:%S:000 Europe/Berlin"),
    "elapsed, as pandas writes it": lambda frame: saved(frame.assign(stamp=frame.stamp - frame.stamp.min())),
    "time first": lambda frame: saved(frame.assign(time=frame.stamp.dt.strftime("%H:%M %d.%m.%Y")).drop(columns="stamp")),
    "time of day": lambda frame: written(frame, "%H:%M:%S"),
    "date and time": lambda frame: saved(frame.assign(stamp=frame.stamp.dt.date, Time=frame.stamp.dt.time)),
    "since 1970": lambda frame: saved(frame.assign(timestamp=1000 * seconds(frame)).drop(columns="stamp")),
    "hours": lambda frame: saved(
        frame.assign(stamp=frame.level / 3).rename(columns={"stamp": "Time [h]"}), sep=";", decimal=","
    ),
    "elapsed": lambda frame: frame.assign(stamp=frame.stamp - frame.stamp.min()),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_obvious_column_orders_the_rows_and_splits_them(form):
    newest_first = log([*range(15), *range(11, 18), 19, 20, 21])[::-1]
    with pytest.warns(
        UserWarning, match="kept 21 steps in 2 episodes, of 25 rows(?s:.*)4 exact repeats.*\n.*1 gap, before row"
    ):
        assert episodes(read(FORMS[form](newest_first))) == [[0, 17], [19, 21]]


def test_shuffled_rows_are_put_in_order_without_a_warning():
    frame = log(range(50)).sample(frac=1, random_state=0)
    assert "step every 1200 s" in (data := read(frame)).summary and episodes(data) == [[0, 49]]
    assert episodes(read(frame.assign(stamp=frame.level * 0.1), time="stamp")) == [[0, 49]]
    assert read(frame, time=False).observations[:, 0].tolist() == frame.level.tolist()


def test_jitter_is_no_gap_and_a_lost_row_is_one():
    rng = np.random.default_rng(0)
    samples = np.flatnonzero(rng.random(5000) > 0.05)
    with pytest.warns(UserWarning, match=f"{(np.diff(samples) > 1).sum()} gaps"):
        episodes(read(log(samples, times=samples + rng.uniform(-0.2, 0.2, len(samples)))))
    assert episodes(read(log(range(3000), times=np.arange(3000) + rng.uniform(-0.3, 0.3, 3000)))) == [[0, 2999]]
    assert episodes(read(log(range(9), times=np.arange(9) + 0.7 * (np.arange(9) == 4)))) == [[0, 8]]


@pytest.mark.parametrize(("first", "second"), [(1, 5), (5, 1), (1, 2), (1, 1.25)])
@pytest.mark.parametrize("n_first", [30, 70])
def test_a_change_of_the_period_is_refused_by_its_row(first, second, n_first):
    times = np.cumsum(np.where(np.arange(100) < n_first, first, second))
    with pytest.raises(ValueError, match=f"period changes from {first} s to {second} s at row {n_first + 2}\\b"):
        read(saved(log(range(100), "1s", times=times)))


def test_rows_that_are_logged_on_change_are_refused():
    with pytest.raises(ValueError, match=r"not evenly spaced|period changes"):
        read(log(range(200), times=np.random.default_rng(0).exponential(size=200).cumsum()))


def test_a_date_that_can_be_read_two_ways():
    name = written(log(range(30), start="2024-03-01 20:00"), "%d/%m/%Y %H:%M")
    with pytest.raises(ValueError, match=r"row 2 has the date '01/03/2024 20:00'.*dayfirst=True"):
        read(name)
    assert episodes(read(name, dayfirst=True)) == [[0, 29]]
    # Within one day, both readings give the same steps.
    assert episodes(read(written(log(range(5), start="2024-03-01"), "%d/%m/%Y %H:%M"))) == [[0, 4]]
    with pytest.raises(ValueError, match=r"row 14 has the date '13/03/2024 00:00'.*month first"):
        read(written(log(range(30)), "%d/%m/%Y %H:%M"), dayfirst=False)


def test_the_end_of_summer_time():
    frame = log(range(20), start="2024-10-26 22:00")
    frame["stamp"] = frame.stamp.dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin")
    assert episodes(read(frame)) == episodes(read(saved(frame))) == [[0, 19]]
    with pytest.warns(UserWarning, match="6 rows that share a time but differ: rows 8 to 13"):
        assert episodes(read(written(frame, "%Y-%m-%d %H:%M"))) == [[0, 5], [12, 19]]


def test_a_row_without_a_time_is_a_gap():
    Path("logs.csv").write_text(Path(saved(log(range(6)))).read_text().replace("2024-03-12 20:40:00", "Bad Input"))
    with pytest.warns(UserWarning, match="1 row with no time in 'stamp': row 4"):
        assert episodes(read("logs.csv")) == [[0, 1], [3, 5]]


def test_units_side_by_side_need_their_labels():
    frame = pd.concat([log(range(5)).assign(unit="a"), log(range(10, 15), times=range(5)).assign(unit="b")])
    frame = frame.sort_values("stamp", kind="stable", ignore_index=True)
    assert episodes(read(frame, episode="unit")) == [[0, 4], [10, 14]]
    with pytest.raises(ValueError, match=r"most rows share their 'stamp'.*give episode"):
        read(frame, time="stamp")


def test_a_column_that_is_too_coarse_is_refused_and_one_that_is_no_clock_is_not_used():
    with pytest.raises(ValueError, match="too coarse, give time=False"):
        read(name := written(log(range(12), "20s"), "%Y-%m-%d %H:%M"))
    assert episodes(read(name, time=False)) == [[0, 11]]
    durations = np.random.default_rng(0).random(40)
    assert episodes(read(pd.DataFrame(dict(time=durations, level=range(40), valve=0)))) == [[0, 39]]


@pytest.mark.parametrize("step", [1, -1])
def test_a_clock_that_starts_anew_with_each_run(step):
    frame = pd.DataFrame(dict(time=[0, 1, 2, 3, 0, 1, 2, 0, 1], level=[0, 1, 2, 3, 0, 1, 2, 7, 8], valve=np.arange(9) % 4))
    assert episodes(read(frame[::step])) == [[0, 3], [0, 2], [7, 8]]


def test_several_files_are_joined_only_where_one_goes_on_from_another():
    names = [saved(log(samples), f"logs/{name}.csv") for name, samples in dict(c=range(6), a=range(4, 9), b=[20, 21]).items()]
    for source in ("logs", "logs/*.csv", names, [log(range(6)), names[1:]]):
        assert episodes(read(source)) == [[0, 8], [20, 21]]
    assert episodes(read([log(range(4)), log(range(10, 14), times=np.arange(4) + 0.5)])) == [[0, 3], [10, 13]]
    assert episodes(read([log(range(3)), log(range(3, 6))], time=False)) == [[0, 2], [3, 5]]
    Path("logs/d.txt").write_text("level,valve")
    with pytest.warns(UserWarning, match=r"Left out 1 other file.*d\.txt"):
        assert episodes(read("logs")) == [[0, 8], [20, 21]]
    with pytest.raises(ValueError, match=r"table 2: .*no 'valve'"):
        read([log(range(3)), log(range(3)).drop(columns="valve")])


@pytest.mark.parametrize("start", ["2023-12-30", "2024-02-27", "2023-02-27"])
@pytest.mark.parametrize("form", [" %m/%d  ", "%Y-%m-%d ", "%d.%m.%Y ", ""])
def test_days_that_end_at_24_00(form, start):
    hours = pd.date_range(start, periods=96, freq="h")
    stamps = [f"{time:{form or ' '}}{time.hour + 1:02}:00:00" for time in hours]
    assert episodes(read(saved(log(range(96)).assign(stamp=stamps)))) == [[0, 95]]


def test_elapsed_hours_keep_their_long_gaps():
    hours = [*range(30), *range(54, 70)]
    with pytest.warns(UserWarning, match="1 gap"):
        assert episodes(read(log(hours).assign(stamp=[f"{hour}:00:00" for hour in hours]))) == [[0, 29], [54, 69]]


def test_a_notation_that_needs_its_format():
    name = written(log(range(30)), "%j/%Y, %Hh%M")
    with pytest.raises(ValueError, match="Give date_format"):
        read(name, time="stamp")
    assert episodes(read(name, time="stamp", date_format="%j/%Y, %Hh%M")) == [[0, 29]]


@pytest.mark.parametrize(("zone", "start"), [("Europe/Berlin", "2024-10-26 20:00"), ("America/Chicago", "2024-11-03 02:00")])
@pytest.mark.parametrize("period", ["1min", "47s", "7min"])
def test_the_repeated_hour_with_jitter(zone, start, period):
    frame = log(range(900), period, start, np.arange(900) + np.random.default_rng(0).uniform(0, 0.02, 900))
    frame["stamp"] = frame.stamp.dt.tz_localize("UTC").dt.tz_convert(zone)
    for form in ("%Y-%m-%d %H:%M:%S.%f %Z", "%b %d %Y %H:%M:%S.%f GMT%z"):
        assert episodes(read(written(frame, form))) == [[0, 899]]
    with pytest.warns(UserWarning, match="share a time"):
        assert len(episodes(read(written(frame, "%Y-%m-%d %H:%M:%S.%f")))) == 2


@pytest.mark.parametrize(
    ("n_units", "delay", "layout"),
    [
        *((*units, layout) for units in [(2, 0.004), (3, 0.01), (8, 0.05)] for layout in ("by time", "by unit", "no label")),
        *((*units, layout) for units in [(2, 0.5), (3, 1 / 3)] for layout in ("by time", "by unit", "no time")),
    ],
)
def test_units_that_are_polled_in_turn(n_units, delay, layout):
    logs = [log(100 * n + np.arange(40), times=np.arange(40) + n * delay).assign(unit=f"u{n}") for n in range(n_units)]
    frame = pd.concat(logs).sort_values("unit" if layout == "by unit" else "stamp", kind="stable", ignore_index=True)
    with pytest.raises(ValueError, match="episode"):
        read(frame.drop(columns={"no label": "unit", "no time": "stamp"}.get(layout, [])))
    assert episodes(read(frame, episode="unit")) == [[100 * n, 100 * n + 39] for n in range(n_units)]


def test_units_with_periods_of_their_own_and_the_first_week_of_energyplus():
    frame = pd.concat([log(range(90)).assign(unit=1), log(range(500, 560), times=0.1 + 1.5 * np.arange(60)).assign(unit=2)])
    with pytest.raises(ValueError, match="give episode='unit'"):
        read(frame.sort_values("stamp"))
    stamps = [f" 01/{hour // 24 + 1:02}  {hour % 24 + 1:02}:00:00" for hour in range(168)]
    assert episodes(read(log(range(168)).assign(stamp=stamps))) == [[0, 167]]


def test_a_column_that_only_cycles_is_no_unit():
    assert episodes(read(log(range(60)).assign(heartbeat=["tick", "tock"] * 30, quarter=np.arange(60) % 4))) == [[0, 59]]


def test_short_gaps_are_filled_only_on_request():
    samples = [sample for sample in range(200) if sample % 9 != 4 and sample not in (50, 51, 52)]
    frame = log(samples).assign(level=np.add(samples, 0.5), valve=np.divide(samples, 1000), mode=np.greater(samples, 13) * 2)
    frame.loc[1, "level"] = np.nan
    with pytest.warns(UserWarning, match="fill_gaps=N"):
        assert len(episodes(read(frame))) == 24
    with pytest.warns(UserWarning, match="Filled in 64 values"):
        data = Demonstrations.from_table(frame, ["level", "mode"], "valve", fill_gaps=2)
    assert data.observations[:, 0].tolist() == [sample + 0.5 for sample in (*range(49), *range(53, 200))]
    assert (data.ends.tolist(), data.observations[13, 1], data.actions[13, 0]) == ([49, 196], 0, np.float32(0.012))
    with pytest.warns(UserWarning):
        data = read(frame.assign(trip=np.equal(samples, 3)), terminated="trip", fill_gaps=2)
    assert data.observations[:5, 0].tolist() == [0.5, 1.5, 2.5, 3.5, 5.5]
