from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

from sb3_ext.common.run_summary import write_summary
from sb3_ext.common.tables import print_table
from sb3_ext.experiments.reports import draw_curves, markdown
from sb3_ext.experiments.results import Result, read_results
from tests.algorithms import tiny_flags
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


def test_a_finished_run_without_evaluations_is_named():
    fake_run(1, [3])
    (folder := fake_run(2, [3])).joinpath("evaluations.npz").unlink()
    (folder / "Task-v0").mkdir()
    (folder / "Task-v0/args.yml").touch()
    with pytest.warns(UserWarning, match="Task-v0_2 was never evaluated"):
        assert len(read_results(Path("logs"))) == 1


def test_a_run_that_ends_early_counts_with_its_final_model(capsys):
    for seed, returns in enumerate(([1, 2], [3, 4, 5, 6])):
        fields = dict(algo="bc", env="Task-v0", seed=seed, seconds=1, total_timesteps=9000)
        write_summary(fake_run(seed, returns), num_timesteps=1000 * len(returns), **fields)
    sb3_ext("report", "logs", "--markdown")
    assert "| 4,000 | 2 / 6 |" in capsys.readouterr().out


@pytest.mark.parametrize("width", [40, 80, 300])
def test_a_wide_table_breaks_no_number(width, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(width))
    numbers = [f"{-0.001234 * index:.4g}" for index in range(1, 15)]
    print_table(["Row", *(f"obs[{index}]" for index in range(13))], [["first", *numbers[:12], " ".join(numbers[12:])]])
    output = capsys.readouterr().out
    assert set(numbers) <= set(output.split()) and max(map(len, output.splitlines())) <= width
    assert (output.count("first") == 1) == (width == 300)


def test_bad_input_is_named_and_never_unpickled():
    Path("empty").mkdir()
    with pytest.raises(ValueError, match="holds no finished run"):
        sb3_ext("report", "empty")
    np.savez(fake_run(1, [3]) / "evaluations", timesteps=np.array([{}]), results=[[1]])
    with pytest.raises(ValueError, match=r"evaluations\.npz is damaged.*allow_pickle"):
        sb3_ext("report", "logs")
    Path("newer.json").write_text('{"format": 3, "runs": []}')
    with pytest.raises(ValueError, match="upgrade sb3-ext"):
        sb3_ext("report", "newer.json")


def test_names_stay_text_in_markdown():
    assert markdown([["a|b", "<i>", "[x](y)"]]).splitlines()[0] == r"| a\|b | \<i> | [x\](y) |"
    assert markdown([["$x$", "_a_ b_c", "two\nlines"]]).splitlines()[0] == r"| \$x\$ | \_a\_ b_c | two lines |"


def test_a_label_stays_text_in_the_figure(monkeypatch):
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure) or figure.draw_without_rendering())
    draw_curves([Result("$E_$", "_sac", "cost $5_$", 0, 1, [1], [1.0])], "mean", "return", Path("curves.png"))
    assert [text.get_text() for text in drawn[0].axes[0].get_legend().texts] == [r" _sac cost \$5_\$ (n=1)"]


def test_a_run_counts_once_and_small_returns_survive():
    fake_run(1, [4e-7])
    sb3_ext("report", "logs", "--save", "results.json")
    [result] = read_results(Path("logs"), Path("logs/sac"), Path("results.json"))
    assert result.returns == [pytest.approx(4e-7, rel=1e-4)]


def test_a_damaged_summary_is_named():
    (fake_run(1, [3]) / "summary.json").write_text("")
    with pytest.raises(ValueError, match=r"summary\.json is damaged"):
        sb3_ext("report", "logs")


@pytest.mark.parametrize(("n_seeds", "header", "cell"), [(9, "range", "5 [1, 9]"), (10, "95% interval", "5.5 [3.")])
def test_a_range_is_called_a_range(n_seeds, header, cell, capsys):
    for seed in range(1, n_seeds + 1):
        fake_run(seed, [seed])
    sb3_ext("report", "logs", "--markdown")
    first, _, row = capsys.readouterr().out.splitlines()
    assert f"mean [{header}]" in first and cell in row


def test_runs_that_differ_in_more_than_their_seed_are_labelled_by_what_differs():
    def train(*flags, **hyperparams):
        evaluation = ["--eval-freq", 10, "--eval-episodes", 1, "--env-kwargs", "max_episode_steps:5"]
        sb3_ext("train", *tiny_flags("option_ppo", **hyperparams), "-n", 10, *evaluation, *flags)

    train(gamma=0.9)
    train("--seed", 1, gamma=0.9)
    train(gamma=0.5)
    train("-n", 20, gamma=0.9)
    train("--env-kwargs", "max_episode_steps:5", "g:3.0", gamma=0.9)
    train("-i", "logs/option_ppo/Pendulum-v1_1/Pendulum-v1.zip", gamma=0.9)
    assert [result.variant for result in read_results(Path("logs"))] == [
        "gamma=0.9 n_timesteps=10",
        "gamma=0.9 n_timesteps=10",
        "gamma=0.5 n_timesteps=10",
        "gamma=0.9 n_timesteps=20",
        "env_kwargs.g=3 gamma=0.9 n_timesteps=10",
        "gamma=0.9 n_timesteps=20 warm_start=yes",
    ]
