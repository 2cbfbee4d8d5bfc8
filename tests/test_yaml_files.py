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
    assert read_entry(path, "A-v0", False) == {"gamma": 0.5}
    for env in ("B-v0", "C-v0"):
        with pytest.raises(ValueError, match=r"(?s)'gamma' is given twice.*line 1"):
            read_entry(path, env, False)
