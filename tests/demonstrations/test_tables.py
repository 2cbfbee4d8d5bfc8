"""Reading the cells of a table. Their times are in test_timestamps.py."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from sb3_ext.demonstrations import Demonstrations, load_demonstrations
from sb3_ext.demonstrations.tables import csv_file, sources
from tests.support import sb3_ext

pytestmark = pytest.mark.filterwarnings("error")

CLEAN = """time,run,level,flow,valve,profit,trip
0,a,1.5,2,0.25,-1,0
1,a,2.5,1250.5,0.5,-2,1
2,b,3.5,4,0.75,-3,0
3,b,4.5,5,1,-4,0
"""
COLUMNS = dict(observations=["level", "flow"], actions=["valve"], reward="profit", episode="run", terminated="trip")
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, *ROWS = CLEAN.splitlines(keepends=True)


def read(text, saved_as="utf-8", columns=COLUMNS, **options):
    Path("logs.csv").write_bytes(text.encode(saved_as))
    return Demonstrations.from_table("logs.csv", **columns | options)


def read_levels(text, **options):
    return read(text, columns=dict(observations="level", actions="valve"), **options)


def pairs(data):
    """Each first observation, and the one that is taken to follow it."""
    return np.c_[data.observations[:, 0], data.next_observations[:, 0]][data.has_outcome].tolist()


def noted(*notes):
    return HEADER.replace("\n", ",note\n") + "".join(
        row.replace("\n", f"{note}\n") for row, note in zip(ROWS, notes, strict=True)
    )


def assert_clean(data):
    np.testing.assert_array_equal(data.observations, np.float32([[1.5, 2], [2.5, 1250.5], [3.5, 4], [4.5, 5]]), strict=True)
    np.testing.assert_array_equal(np.c_[data.actions, data.rewards], [[0.25, -1], [0.5, -2], [0.75, -3], [1, -4]])
    assert (data.terminations.tolist(), data.truncations.tolist()) == ([0, 1, 0, 0], [0, 0, 0, 1])


SAVED_AS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + "".join(row.partition(",")[2] for row in [HEADER, *ROWS]),
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "quoted decimal commas": "".join(",".join(f'"{cell}"' for cell in row.split(";")) + "\n" for row in GERMAN.splitlines()),
    "letter case and spaces": HEADER.upper().replace(",", " , ") + "".join(ROWS).replace(",", " , "),
    "empty rows": "\n" + HEADER + ",,,,,,\n" + "\n".join(ROWS) + ",,,,,,\n" * 9 + "\n \n",
    "title": "sep=;\nLevel log, week 3;;;\n\n" + GERMAN,
    "a title that lists the tags": "Tags,run,flow,level,trip,valve,profit\nExported,2024-06-14\n" + CLEAN,
    "R's row names": HEADER + "".join(f'"{number}",{row}' for number, row in enumerate(ROWS, 1)),
    "trailing separators": HEADER + "".join(ROWS).replace("\n", ",\n"),
    "one trailing separator": CLEAN.replace("-3,0", "-3,0,"),
    "flags in words": CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",True\n"),
    "units": HEADER + "s,,cm,m3/h,[1]\n" + "".join(ROWS),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "NumPy's header": "# " + CLEAN,
    "labels that pandas takes for gaps": CLEAN.replace(",a,", ",NA,").replace(",b,", ",None,"),
    "notes on some rows": noted("", ",checked", "", ""),
    "no note on one row": noted(",ok", ',5" pipe', "", ",ok"),
    "a note of two lines": noted(",", ',"leak, small,\nfixed, twice"', ",", ","),
}


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_files_as_spreadsheets_save_them(text):
    assert_clean(read(text))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN.replace(",", "  "), dict(sep=r"\s+")),
        (GERMAN.replace("1250,5", "1.250,5"), dict(thousands=".")),
        (CLEAN.replace("1250.5", '"1,250.5"'), dict(thousands=",")),
        (GERMAN.replace("1250,5", "1 250,5"), dict(thousands=" ")),
        (CLEAN.replace("time", "°C"), dict(saved_as="cp1252", encoding="cp1252")),
        (CLEAN, dict(saved_as="utf-16", encoding="utf-16")),
    ],
)
def test_an_error_names_the_argument_with_which_the_file_is_read(text, options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        read(text, options.get("saved_as", "utf-8"))
    assert_clean(read(text, **options))


@pytest.mark.parametrize(("mark", "other"), [".,", ",."])
@pytest.mark.parametrize("rows", ["998;1;0\n1{0}021;1;0\n", "2;1;0{1}5\n1{0}021;1;0\n"])
def test_a_mark_that_may_be_for_thousands_must_be_explained(rows, mark, other):
    text = "level;valve;other\n" + rows.format(mark, other)
    with pytest.raises(ValueError, match="'level', may mark decimals or thousands"):
        read_levels(text)
    assert read_levels(text, thousands=mark).observations[1] == 1021
    assert read_levels(text, decimal=mark).observations[1] == np.float32(1.021)


def test_a_notation_that_shows_only_far_down_loses_no_value(monkeypatch):
    monkeypatch.setattr(csv_file, "HEAD_SIZE", 1)
    with pytest.raises(ValueError, match=r"row 8, column 'level', holds '1\.021'.*thousands"):
        read_levels("level;valve\n" + "998;0,5\n" * 6 + "1.021;0,5\n")


def test_a_data_frame_and_parquet():
    read(CLEAN)
    frame = pd.read_csv("logs.csv").rename(columns=str.title)
    frame.to_parquet("logs.parquet")
    frame.set_index(["Run", "Time"]).to_parquet("indexed.parquet")
    for source in (frame, frame.set_index(["Run", "Time"]), frame.convert_dtypes(), "logs.parquet", "indexed.parquet"):
        assert_clean(Demonstrations.from_table(source, **COLUMNS))
    data = Demonstrations.from_table(frame, observations={"a": "level", "b": ["flow", "valve"]})
    assert {key: part.shape for key, part in data.observations.items()} == {"a": (4, 1), "b": (4, 2)}
    assert Demonstrations.from_table(pd.DataFrame(np.eye(3)), [2, 0], 1).observations.tolist() == [[0, 1], [0, 0], [1, 0]]


def test_columns_that_hold_vectors():
    states = np.arange(12, dtype=np.float32).reshape(4, 3)
    frame = pd.DataFrame({"observation.state": list(states), "action": (-states[:, :2]).tolist(), "grip": 0.5})
    frame.assign(episode_index=[0, 0, 1, 1], timestamp=[0, 0.1, 0, 0.1]).to_parquet("robot.parquet")
    data = Demonstrations.from_table("robot.parquet", ["observation.state", "grip"], "action", episode="episode_index")
    np.testing.assert_array_equal(np.c_[data.observations, data.actions], np.c_[states, [0.5] * 4, -states[:, :2]])
    assert data.ends.tolist() == [2, 4]
    with pytest.raises(ValueError, match="row 2, column 'action', holds 1 numbers, not 2"):
        Demonstrations.from_table(frame.assign(action=[[1, 2], None, [3], [4, 5]]), "grip", "action")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace(",1\n", ",2\n"), "row 3, column 'trip', holds '2', which is not 0, 1"),
        (CLEAN.replace("flow", "flows"), "no 'flow'. Did you mean 'flows'"),
        (CLEAN.replace("time", "level"), "2 columns named 'level'"),
        (CLEAN.replace("time", "other").replace("3,b", "3,a"), "row 5 .*must stand together"),
        (CLEAN.replace("-3", "3-"), "row 4, column 'profit', holds '3-'"),
        (CLEAN.replace(".", ","), "row 2 has 9 values, and the header has 7"),
        ("Title\n" + CLEAN.replace("3.5,", ""), "row 5 has 6 values"),
        (CLEAN[:-6], "row 5 has 5 values"),
        (noted(",", ",", ",", ",").replace("1250.5", "1,250.5"), "row 3 has 9 values"),
        (noted("", "", "", "").replace("1250.5", "1,250.5"), "row 3 has 8 values"),
        (noted(",", ",", ",", ",").replace("3.5,", ""), "row 4 has 7 values"),
        (noted(",ok", ',"', ',"', ",ok"), "row 3 has a stray quote"),
        (noted(",ok", ',"open', ",ok", ",ok"), "row 3 has a stray quote"),
        (CLEAN.replace(".5,", ".5 cm,"), r"most of column 'level' holds no readings, such as '1\.5 cm': rows 2 to 5"),
        (HEADER, "no rows"),
        ("", "no line near its top"),
    ],
)
def test_what_is_wrong_is_named(text, message):
    with pytest.raises(ValueError, match=f"logs.csv: .*{message}"):
        read(text)


def test_wrong_arguments_and_sizes_are_refused(monkeypatch):
    for options, message in [
        (dict(observations={"level", "flow"}), "order of the columns"),
        (dict(observations=[]), "at least one column"),
        (dict(sep=";;"), "sep must be one character"),
        (dict(encoding="utf-9"), "encoding='utf-9'"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(CLEAN, **options)
    for limit in ("MAX_ROWS", "MAX_BYTES"):
        monkeypatch.setattr(sources, limit, 3)
        with pytest.raises(ValueError, match="limit"):
            read(CLEAN)


@pytest.mark.parametrize(
    "cell", ["", "Bad Input", "#DIV/0!", "NaN", "inf", "1e99", "3.4e38", "-9999", "65535", "FALSE", "<0.1"]
)
def test_a_bad_observation_splits_the_data_and_is_reported(cell):
    with pytest.warns(
        UserWarning, match="kept 4 steps in 2 episodes, of 5 rows.*\n.*no reading of 'level'.*: row 4"
    ) as caught:
        data = read_levels(f"level,valve\n2,0\n3,0\n{cell},0\n8,0\n9,0\n")
    assert (pairs(data), data.terminations.any(), data.summary) == ([[2, 3], [8, 9]], False, str(caught[0].message))


def test_the_step_before_a_bad_action_keeps_its_outcome():
    with pytest.warns(UserWarning, match="'valve', such as 'I/O Timeout': row 4"):
        read_levels("level,valve\n1,0\n2,0\n3,I/O Timeout\n4,0\n5,0\n").save("logs.npz")
    env = gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), abs, gym.spaces.Box(0, 9, (1,)))
    assert pairs(load_demonstrations("logs.npz", env)) == [[1, 2], [2, 3], [4, 5]]


def test_rows_that_are_empty_or_filtered_out_are_not_joined_over():
    frame = pd.DataFrame(dict(level=[1, 2, 3, np.nan, 8, 9], valve=[0, 0, 0, np.nan, 0, 0]))
    frame.to_csv("logs.csv", index=False)
    frame.to_parquet("logs.parquet")
    frame.dropna().to_csv("filtered.csv")
    frame.dropna().to_parquet("filtered.parquet")
    for source in (frame, frame.dropna(), "logs.csv", "logs.parquet", "filtered.csv", "filtered.parquet"):
        with pytest.warns(UserWarning, match="Split at 1"):
            assert pairs(Demonstrations.from_table(source, "level", "valve")) == [[1, 2], [2, 3], [8, 9]]


def test_an_empty_line_is_an_empty_cell_where_there_is_one_column():
    with pytest.warns(UserWarning, match="before row 5"):
        assert pairs(read("level\n1\n2\n\n8\n9\n\n", columns=dict(observations="level"))) == [[1, 2], [8, 9]]


def test_a_code_is_a_reading_where_it_fits_in_or_the_user_says_so():
    assert len(read_levels("level,valve\n9998,0\n9999,0\n10000,0\n")) == 3
    with pytest.warns(UserWarning, match="the code -1: row 3"):
        assert pairs(read_levels("level,valve\n5,0\n-1,0\n9999,0\n6,0\n", bad_values=[-1])) == [[9999, 6]]
    assert read(CLEAN.replace("-2,1", "-9999,1")).rewards[1] == -9999


def test_a_row_with_only_the_final_observation_is_no_step():
    with pytest.warns(UserWarning, match="'valve': row 4"):
        data = read_levels("level,valve,trip\n1,0,0\n2,0,0\n7,,1\n4,0,0\n5,0,0\n", terminated="trip")
    assert (pairs(data), data.terminations.tolist()) == ([[1, 2], [2, 7], [4, 5]], [0, 1, 0, 0])


def test_a_table_of_transitions():
    data = read_levels("level,valve,then\n5,0,6\n1,0,2\n2,0,3\n", next_observations="then")
    assert (pairs(data), data.ends.tolist()) == ([[5, 6], [1, 2], [2, 3]], [1, 3])


def test_large_values_keep_their_small_changes():
    data = read_levels("level,valve\n" + "".join(f"{5_400_000 + step / 50:.2f},0\n" for step in range(9)))
    np.testing.assert_allclose(np.diff(data.observations[:, 0]), 0.02, rtol=1e-6)

    def plant(dtype):
        return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), abs, gym.spaces.Box(0, 1e7, (1,), dtype))

    with pytest.raises(ValueError, match=r"column 0 of observations is near 5400000.*Subtract a fixed offset"):
        load_demonstrations(data, plant(np.float32))
    with pytest.warns(UserWarning, match="networks compute in float32"):
        np.testing.assert_array_equal(load_demonstrations(data, plant(np.float64)).observations, data.observations)


def test_convert_writes_a_file_that_loads_and_refuses_other_units(capsys):
    Path("a.csv").write_text("at,x,y,speed,torque\n01/02/2024 10:01,1,0,0.1,-2\n01/02/2024 10:00,1,0,0,0.5\n")
    Path("b.csv").write_text("at,x,y,speed,torque\n01/02/2024 10:02,1,0,0.2,1\n01/02/2024 10:03,1,0,Bad Input,0\n")
    command = ["convert", "b.csv", "a.csv", "--observations", "x", "y", "speed", "--actions", "torque", "--env", "Pendulum-v1"]
    sb3_ext(*command, "--time", "at", "--dayfirst", "--out", "logs.npz")
    assert "such as 'Bad Input': row 3 of b.csv" in capsys.readouterr().out
    data = load_demonstrations("logs.npz", gym.make("Pendulum-v1"))
    assert (data.actions.tolist(), data.ends.tolist()) == ([[0.5], [-2], [1]], [3])
    with pytest.raises(FileExistsError):
        sb3_ext(*command, "--out", "logs.npz")
    Path("b.csv").write_text("x,y,speed,torque\n1,0,0,0.5\n1,0,0.1,-2.5\n")
    with pytest.raises(ValueError, match=r"at step 1.*other units"):
        sb3_ext(*command, "--no-time", "--out", "other.npz")


def test_a_second_header_in_another_order_swaps_no_column():
    text = "Tags,valve,level\nPeriod,10,10\nrun,level,valve\na,5,0\na,6,0\na,7,0\n"
    with pytest.raises(ValueError, match=r"row 3 is another header, with 'valve' in place of 'level'.*skiprows"):
        read_levels(text)
    assert pairs(read_levels(text, skiprows=2)) == [[5, 6], [6, 7]]


@pytest.mark.parametrize("order", ["when", "tag"])
@pytest.mark.parametrize("columns", [("level", "valve"), ("valve",)])
def test_a_long_table_is_refused_with_the_line_that_mends_it(order, columns):
    wide = pd.DataFrame(dict(when=pd.date_range("2024-06-14", periods=150, freq="min"), level=np.arange(150.0), valve=0.5))
    wide.melt("when", var_name="tag").assign(quality=192).sort_values(order).to_csv("logs.csv", index=False)
    for source in ("logs.csv", frame := pd.read_csv("logs.csv")):
        with pytest.raises(ValueError, match="long table") as caught:
            Demonstrations.from_table(source, *columns)
        mended = eval(str(caught.value).partition("and give ")[2].rstrip("."), {"frame": frame})
        assert pairs(Demonstrations.from_table(mended, "level", "valve")) == [[n, n + 1] for n in range(149)]
