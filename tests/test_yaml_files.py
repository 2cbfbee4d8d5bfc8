from pathlib import Path

import pytest

from sb3_ext.common.yaml_files import read_mapping
from sb3_ext.experiments.sweep_file import read_jobs
from sb3_ext.zoo.hyperparams import read_entry


def written(text):
    Path("file.yml").write_text(text)
    return Path("file.yml")


def test_tabs_are_taken_anywhere_but_in_the_indentation():
    assert read_mapping(written("a:\t1\t# one\n\t# note\nb: [2,\t3]\t\n\t\n")) == {"a": 1, "b": [2, 3]}
    with pytest.raises(ValueError, match=r"(?s)spaces, not tabs.*line 2"):
        read_mapping(written("a:\n\tb: 1\n"))


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("[1e-3, 1E6, 1_000, 010, .5, 1:30]", [0.001, 1e6, 1000, 10, 0.5, "1:30"]),
        ("[no, Yes, OFF, on, False, 'no', n]", [False, True, False, True, False, "no", "n"]),
        ("['x\ty',\n\t2]", ["x\ty", 2]),
        ("{<<: {x: 1, y: 1}, <<: {y: 2, z: 2}, z: 3}", {"x": 1, "y": 2, "z": 3}),
    ],
)
def test_values_as_people_type_them(typed, value):
    assert read_mapping(written(f"a: {typed}")) == {"a": value}


def test_a_repeated_key_is_refused_beside_a_merge():
    with pytest.raises(ValueError, match="'y' is given twice"):
        read_mapping(written("a: {<<: {x: 1}, y: 1, y: 2}"))


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}' if i else '1'] * 9)}]\n" for i in range(12)),
        "a0: &a0 {x: 1}\n" + "".join(f"a{i}: &a{i} {{<<: [*a{i - 1}, *a{i - 1}]}}\n" for i in range(1, 60)),
        "a: &a [*a]",
        "a: " + "[" * 2000 + "]" * 2000,
    ],
    ids=["aliases", "merges", "circle", "deep"],
)
def test_a_file_that_expands_without_bound_is_refused(text):
    with pytest.raises(ValueError, match=r"aliases expand|too deeply"):
        read_mapping(written(text))


def test_the_names_of_variants_stay_as_typed():
    text = "{algos: [sac], envs: [Pendulum-v1], seeds: [0], variants: {on: , off: , 1.1: , 1.10: , 007: , null: }}"
    assert [job.variant for job in read_jobs(written(text))] == ["on", "off", "1.1", "1.10", "007", "null"]


def test_a_repeated_key_matters_only_in_the_entry_that_is_used():
    path = written("default: &base {gamma: 0.9, gamma: 0.8}\nA-v0: {gamma: 0.5}\nB-v0: {<<: *base}\n")
    assert read_entry(path, "A-v0", False) == ("A-v0", {"gamma": 0.5})
    for env in ("B-v0", "C-v0"):
        with pytest.raises(ValueError, match=r"(?s)'gamma' is given twice.*line 1"):
            read_entry(path, env, False)
