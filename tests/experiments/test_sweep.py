import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import DQN

from sb3_ext import __version__
from sb3_ext.common.run_summary import write_summary
from sb3_ext.experiments import jobs
from sb3_ext.experiments.results import read_results, write_results
from sb3_ext.experiments.sweep_file import read_jobs
from tests.support import ROOT, differences, sb3_ext

SWEEP = """\
algos: [dqn]
envs: CartPole-v1
seeds: [4]
n_timesteps: 2e2
eval_freq: 100
eval_episodes: 1
hyperparams: {learning_starts: 20, train_freq: 4, gradient_steps: 1, learning_rate: 1e-3, policy_kwargs: {net_arch: [8]}}
"""


def write(text):
    Path("sweep.yml").write_text(text)
    return Path("sweep.yml")


def model(variant, folder="logs/sweep"):
    return DQN.load(f"{folder}/CartPole-v1/dqn-{variant}/seed_4/dqn/CartPole-v1_1/CartPole-v1.zip")


def test_the_grid_and_its_overrides():
    found = read_jobs(
        write(SWEEP.replace("[4]", "[1, 0]") + "variants:\n  a:\n  b: {algos: [ppo, a2c], hyperparams: {gamma: 0.5}}")
    )
    assert [job.name for job in found[:4]] == [
        f"CartPole-v1/{name}" for name in ("dqn-a/seed_0", "ppo-b/seed_0", "a2c-b/seed_0", "dqn-a/seed_1")
    ]
    assert len(found) == 6
    assert found[1].settings["hyperparams"] == found[0].settings["hyperparams"] | {"gamma": 0.5}


def test_text_reaches_the_zoo_as_text():
    text = "__import__('os').getcwd() \" $(x)"
    [job] = read_jobs(write(SWEEP + f"env_kwargs: {{a: {json.dumps(text)}, b: [.inf]}}"))
    *_, first, second = job.flags(Path())
    assert [eval(flag.partition(":")[2]) for flag in (first, second)] == [text, [float("inf")]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SWEEP.replace("seeds", "seed"), "Did you mean 'seeds'"),
        (SWEEP.replace("[4]", "[]"), "seeds is missing or empty"),
        (SWEEP.replace("[4]", "1, 2"), "each seed must be a whole number"),
        (SWEEP.replace("[4]", "[4, 4]"), "listed twice"),
        (SWEEP.replace("[4]", str(list(range(10_001)))), "at most 10000 runs"),
        (SWEEP + "variants: {../up: }", "names a folder"),
        (SWEEP + "variants: {a: {gamma: 1}}", "Variant 'a' has no 'gamma'"),
    ],
    ids=range(7),
)
def test_a_bad_sweep_file_names_its_cause(text, message):
    with pytest.raises(ValueError, match=message):
        read_jobs(write(text))


@pytest.mark.parametrize("path", sorted(ROOT.glob("sweeps/*.yml")), ids=lambda path: path.stem)
def test_each_shipped_sweep_has_its_results(path):
    saved = json.loads((ROOT / "sweeps/results" / f"{path.stem}.json").read_bytes())["runs"]
    assert {(job.env, job.algo, job.variant, job.seed) for job in read_jobs(path)} == {
        (run["env"], run["algo"], run["variant"], run["seed"]) for run in saved
    }


@pytest.mark.parametrize(
    ("name", "text", "harmless", "changed"),
    [
        ("own.yml", "CartPole-v1: {gamma: 0.9, train_freq: 1}", "CartPole-v1: {gamma: 9e-1} # new\nOther-v0: {}", "0.9"),
        ("own.yml", "default: {gamma: 0.9}", "default: {gamma: 0.9, n_timesteps: 5}", "default"),
        ("own.py", "hyperparams = 0.9", "hyperparams = 0.9", "0.9"),
    ],
    ids=["entry", "default", "python"],
)
def test_a_change_to_the_hyperparameter_file_is_noticed(name, text, harmless, changed):
    Path(name).write_text(text)
    [job] = read_jobs(write(SWEEP + f"conf_file: {name}"))
    jobs.command(job, Path("logs/sweep"), Path())
    write_summary(jobs.run_folder(job, Path("logs/sweep")))
    Path(name).write_text(harmless)
    sb3_ext("sweep", "sweep.yml", "--dry-run")
    Path(name).write_text(text.replace(changed, "0.5" if changed == "0.9" else "CartPole-v1: {gamma: 0.5}\ndefault"))
    with pytest.raises(ValueError, match=f"{name} has changed"):
        sb3_ext("sweep", "sweep.yml", "--dry-run")


def test_a_failure_stops_nothing_and_a_second_sweep_skips_and_resumes(capsys):
    killed = "{save_freq: 40, hyperparams: {callback: [{tests.support.SignalAt: {step: 130, name: SIGKILL}}]}}"
    write(SWEEP + f"variants: {{killed: {killed}, plain: }}")
    with pytest.raises(RuntimeError, match="1 of 2 runs failed"):
        sb3_ext("sweep", "sweep.yml")
    assert "FAILED CartPole-v1/dqn-killed/seed_4: exit code -9" in capsys.readouterr().out
    sb3_ext("sweep", "sweep.yml", "-j", 2)
    output = capsys.readouterr().out
    assert "2 runs, of which 1 are finished" in output and "dqn-plain" not in output
    assert "at step 120 of 200" in Path("logs/sweep/CartPole-v1/dqn-killed/seed_4/output.txt").read_text()
    assert differences(model("killed"), model("plain")) == []

    assert (
        "gamma" in json.loads(Path("logs/sweep/CartPole-v1/dqn-plain/seed_4/job.json").read_bytes())["entries"]["CartPole-v1"]
    )

    sb3_ext("report", "logs/sweep", "--markdown")
    assert "| CartPole-v1 | dqn killed | 200 |" in capsys.readouterr().out
    write(SWEEP.replace("1e-3", "1e-2") + "variants: {plain: }")
    with pytest.raises(ValueError, match="was run with other settings"):
        sb3_ext("sweep", "sweep.yml")


def test_the_commit_is_that_of_the_packages_own_checkout(monkeypatch):
    def git(*words):
        return subprocess.check_output(["git", "-c", "user.name=a", "-c", "user.email=a@localhost", *words], text=True)

    for folder in ("package", "venv/package"):
        Path(folder).mkdir(parents=True)
        Path(folder, "__init__.py").touch()
    for words in (["init", "-q"], ["add", "package"], ["commit", "-qm", "First"]):
        git(*words)
    monkeypatch.setattr(jobs.sb3_ext, "__file__", str(Path("package/__init__.py").absolute()))
    assert jobs.code_in_use() == dict(version=__version__, commit=git("rev-parse", "HEAD")[:12])
    Path("package/__init__.py").write_text("changed = True")
    assert jobs.code_in_use()["commit"].endswith("-dirty")
    monkeypatch.setattr(jobs.sb3_ext, "__file__", str(Path("venv/package/__init__.py").absolute()))
    assert jobs.code_in_use()["commit"] == "unknown"


def test_results_name_all_the_code_that_made_a_run(monkeypatch):
    [job], logs = read_jobs(write(SWEEP)), Path("logs")
    run = jobs.run_folder(job, logs)
    for commit in ("lost", "aaa", "bbb", "aaa"):
        monkeypatch.setattr(jobs, "code_in_use", lambda commit=commit: dict(version="1.0", commit=commit))
        jobs.command(job, logs, Path())
        if commit != "lost":
            (run / "checkpoints").mkdir(parents=True, exist_ok=True)
            (run / "checkpoints/step_0.ckpt").touch()
    jobs.check_unchanged(job, logs, Path())
    write_summary(run, env=job.env, algo=job.algo, seed=4, seconds=1, num_timesteps=200)
    np.savez(run / "evaluations.npz", timesteps=[200], results=[[1.0]])
    write_results(read_results(logs), Path("results.json"))
    assert [(result.version, result.commit) for result in read_results(Path("results.json"))] == [("1.0", "aaa, bbb")]
