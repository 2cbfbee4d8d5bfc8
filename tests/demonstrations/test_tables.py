from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from sb3_ext.demonstrations import Demonstrations, load_demonstrations, tables
from tests.support import sb3_ext

CLEAN = """time,run,level,flow,valve,profit,trip
0,a,1.5,2,0.25,-1,0
1,a,2.5,1250.5,0.5,-2,1
2,b,3.5,4,0.75,-3,0
3,b,4.5,5,1,-4,0
"""
COLUMNS = dict(observations=["level", "flow"], actions=["valve"], reward="profit", episode="run", terminated="trip")
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, *ROWS = CLEAN.splitlines(keepends=True)


def read(text, encoding="utf-8", **columns):
    Path("logs.csv").write_bytes(text.encode(encoding))
    return Demonstrations.from_table("logs.csv", **COLUMNS | columns)


def assert_clean(data):
    np.testing.assert_array_equal(data.observations, [[1.5, 2], [2.5, 1250.5], [3.5, 4], [4.5, 5]])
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
    "letter case and spaces": HEADER.upper().replace(",", " , ") + "".join(ROWS).replace(",", ", "),
    "empty rows": "\n" + HEADER + ",,,,,,\n" + "\n".join(ROWS) + ",,,,,,\n\n",
    "title": "sep=;\nLevel log, week 3;;;\n\n" + GERMAN,
    "trailing separators": HEADER + "".join(ROWS).replace("\n", ",\n"),
    "flags in words": CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",True\n"),
}


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_files_as_spreadsheets_save_them(text, monkeypatch):
    monkeypatch.setattr(tables, "CELLS_AT_ONCE", 21)
    assert_clean(read(text))


def test_a_data_frame_and_parquet():
    read(CLEAN)
    frame = pd.read_csv("logs.csv").rename(columns=str.title)
    frame.to_parquet("logs.parquet")
    for source in (frame, "logs.parquet"):
        assert_clean(Demonstrations.from_table(source, **COLUMNS))
    data = Demonstrations.from_table(frame, observations={"a": "level", "b": ["flow", "valve"]})
    assert ({key: part.shape for key, part in data.observations.items()}, data.ends.tolist()) == (
        {"a": (4, 1), "b": (4, 2)},
        [4],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n" + CLEAN.replace("3.5", ""), r"row 5, column 'level', has no value"),
        (GERMAN.replace("3,5", "#DIV/0!"), r"row 4, column 'level', holds '#DIV/0!'"),
        (CLEAN.replace("3.5", "1e99"), "not a finite number"),
        (CLEAN.replace(",1\n", ",2\n"), "column 'trip', holds '2', which is not 0, 1"),
        (CLEAN.replace("flow", "flows"), "no 'flow'. Did you mean 'flows'"),
        (CLEAN.replace("time", "level"), "2 columns named 'level'"),
        (CLEAN.replace("3,b", "3,a"), "row 5, column 'run'.*must stand together"),
        (CLEAN.replace("1250.5", '"1,250"'), "decimals or thousands"),
        (GERMAN.replace("1250,5", "1.250,5"), "decimals or thousands"),
        (CLEAN.replace(".", ","), "more values than the header"),
        (HEADER, "no rows"),
        ("", "no line near its top"),
    ],
)
def test_what_is_wrong_is_named(text, message):
    with pytest.raises(ValueError, match=f"logs.csv: .*{message}"):
        read(text)


def test_other_encodings_and_sizes_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="not UTF-8"):
        read(CLEAN, "utf-16")
    for limit in ("MAX_ROWS", "MAX_BYTES"):
        monkeypatch.setattr(tables, limit, 3)
        with pytest.raises(ValueError, match="limit"):
            read(CLEAN)


def test_convert_writes_a_file_that_loads_and_refuses_other_units():
    Path("logs.csv").write_text("x,y,speed,torque\n1,0,0,0.5\n1,0,0.1,-2\n")
    command = ["convert", "logs.csv", "--observations", "x", "y", "speed", "--actions", "torque", "--env", "Pendulum-v1"]
    sb3_ext(*command, "--out", "logs.npz")
    assert load_demonstrations("logs.npz", gym.make("Pendulum-v1")).actions.tolist() == [[0.5], [-2]]
    with pytest.raises(FileExistsError):
        sb3_ext(*command, "--out", "logs.npz")
    Path("logs.csv").write_text("x,y,speed,torque\n1,0,0,0.5\n1,0,0.1,-2.5\n")
    with pytest.raises(ValueError, match=r"at step 1.*other units"):
        sb3_ext(*command, "--out", "other.npz")
