from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from sb3_ext.common.run_summary import write_summary
from sb3_ext.experiments.reports import markdown
from tests.support import sb3_ext


def fake_run(number, returns, finished=True):
    folder = Path(f"logs/sac/Task-v0_{number}")
    (folder / "checkpoints").mkdir(parents=True)
    results = np.add.outer(returns, [-1, 1])
    np.savez(
        folder / "evaluations", timesteps=1000 * np.arange(1, len(returns) + 1), results=results, ep_lengths=100 - results
    )
    if finished:
        write_summary(folder, algo="sac", env="Task-v0", seed=number, num_timesteps=3000, seconds=10.0 * number)
    return folder


def test_table_figure_and_results_file(capsys):
    fake_run(1, [0, 7, 2])
    fake_run(2, [1, 2, 4, 999])
    fake_run(3, [5, 8, 9])
    fake_run(4, [500], finished=False)
    with pytest.warns(UserWarning, match="Task-v0_4 is not finished"):
        sb3_ext("report", "logs", "--markdown", "--threshold", 5, "--save", "results.json")
    table = capsys.readouterr().out
    assert table.splitlines()[2] == "| Task-v0 | sac | 3,000 | 2 / 4 / 9 | 5 [2, 9] | 20 | 2,000 / 4,000 / 1,000 |"
    assert imread("logs/curves.png").std() > 0
    sb3_ext("report", "results.json", "--markdown", "--threshold", 5)
    assert capsys.readouterr().out == table
    sb3_ext("report", "results.json", "--statistic", "median", "--threshold", 5000)
    assert "never" in capsys.readouterr().out


def test_lengths_count_down_to_the_threshold_from_a_later_step(capsys):
    fake_run(1, [80, 75, 10, 69, 71, 90])
    sb3_ext("report", "logs", "--markdown", "--metric", "length", "--threshold", 30, "--after", 2000)
    assert "| 6,000 | 10 | 10 | 10 | 3,000 |" in capsys.readouterr().out


def test_a_plain_zoo_run_is_read_too(capsys):
    folder = fake_run(1, [3], finished=False)
    (folder / "checkpoints").rmdir()
    (folder / "Task-v0.zip").touch()
    sb3_ext("report", "logs", "--markdown")
    assert "| Task-v0 | sac | 1,000 | 3 | 3 |  |" in capsys.readouterr().out


def test_bad_input_is_named_and_never_unpickled():
    Path("empty").mkdir()
    with pytest.raises(ValueError, match="holds no finished run"):
        sb3_ext("report", "empty")
    np.savez(fake_run(1, [3]) / "evaluations", timesteps=np.array([{}]), results=[[1]])
    with pytest.raises(ValueError, match=r"evaluations\.npz is damaged.*allow_pickle"):
        sb3_ext("report", "logs")
    Path("newer.json").write_text('{"format": 2, "runs": []}')
    with pytest.raises(ValueError, match="upgrade sb3-ext"):
        sb3_ext("report", "newer.json")


def test_names_stay_text_in_markdown():
    assert markdown([["a|b", "<i>", "[x](y)"]]).splitlines()[0] == r"| a\|b | \<i> | [x\](y) |"
