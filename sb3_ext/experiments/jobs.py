"""Runs one job of a sweep, from wherever it last got to."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import sb3_ext
from sb3_ext.common.files import atomic_write
from sb3_ext.common.run_summary import read_summary
from sb3_ext.experiments.job_entries import entries_behind, file_behind
from sb3_ext.experiments.sweep_file import JOB_FORMAT, JOB_NAME, UNKNOWN, Job

OUTPUT_NAME = "output.txt"
DEFAULT_SAVE_FREQ = 10_000


def run_folder(job: Job, log_folder: Path) -> Path:
    """The job's folder is the Zoo's ``-f``, and holds this one run."""
    return log_folder / job.name / job.algo / f"{job.env.replace('/', '-')}_1"


def is_finished(job: Job, log_folder: Path) -> bool:
    return read_summary(run_folder(job, log_folder)) is not None


def has_checkpoint(job: Job, log_folder: Path) -> bool:
    return any(run_folder(job, log_folder).glob("checkpoints/*.ckpt"))


def check_unchanged(job: Job, log_folder: Path, sweep_folder: Path) -> None:
    """Refuse to pass off a run made with other settings as this job."""
    path = log_folder / job.name / JOB_NAME
    started = has_checkpoint(job, log_folder) or is_finished(job, log_folder)
    if not (started and path.is_file()):
        return
    stored, advice = json.loads(path.read_bytes()), "Delete it, rename the variant or use another log folder."
    if stored["format"] > JOB_FORMAT:
        raise ValueError(f"{path} has format {stored['format']}: upgrade sb3-ext to read it.")
    if any(stored[name] != value for name, value in job.description().items() if name != "format"):
        raise ValueError(f"{path.parent} was run with other settings. {advice}")
    # Format 1 did not keep them.
    if "entries" in stored and stored["entries"] != entries_behind(job, sweep_folder):
        file = file_behind(job, sweep_folder)
        raise ValueError(f"{path.parent} was run with other settings: {file} has changed since. {advice}")


def code_in_use() -> dict[str, str]:
    """This package's version and, if it runs from a checkout, its commit. That ends in "-dirty" if the package differs."""
    package, commit = Path(sb3_ext.__file__).parent, UNKNOWN
    if (package.parent / ".git").exists() and shutil.which("git"):
        head, changes = (
            subprocess.run(["git", "--no-optional-locks", *words], cwd=package, capture_output=True, text=True).stdout.strip()
            for words in (["rev-parse", "--verify", "--short=12", "HEAD"], ["status", "--porcelain", "."])
        )
        commit = (head or UNKNOWN) + "-dirty" * bool(changes)
    return {"version": sb3_ext.__version__, "commit": commit}


def command(job: Job, log_folder: Path, sweep_folder: Path) -> list[str]:
    """Prepare the job's folder, and return the arguments of ``sb3-ext`` that start or resume it."""
    folder = log_folder / job.name
    is_started, path, code = has_checkpoint(job, log_folder), folder / JOB_NAME, code_in_use()
    record = job.description() | {"entries": entries_behind(job, sweep_folder)}
    if is_started and path.is_file():
        # A run that goes on under other code was made by both.
        record = json.loads(path.read_bytes())
        code = {key: ", ".join(dict.fromkeys([*record.get(key, UNKNOWN).split(", "), now])) for key, now in code.items()}
    with atomic_write(path) as file:
        file.write(json.dumps(record | code, indent=1).encode())
    if is_started:
        return ["resume", str(run_folder(job, log_folder))]
    # Killed before its first checkpoint, which comes before its first step: there is nothing in it to keep.
    shutil.rmtree(run_folder(job, log_folder), ignore_errors=True)
    defaults = ["--save-freq", str(DEFAULT_SAVE_FREQ), "--num-threads", "1", "--verbose", "0"]
    return ["train", *defaults, "-f", str(folder), "-tb", str(folder / "tensorboard"), *job.flags(sweep_folder)]


def start(
    job: Job, log_folder: Path, sweep_folder: Path, working_folder: Path | None = None, **variables: str
) -> "subprocess.Popen[bytes]":
    """Start the job in a process of its own, which stops with a checkpoint if this one dies.

    :param working_folder: Where the user's relative paths and modules are, if not here.
    :param variables: More environment variables for it.
    """
    arguments = command(job, log_folder, sweep_folder)
    with (log_folder / job.name / OUTPUT_NAME).open("ab") as output:
        return subprocess.Popen(
            [sys.executable, "-m", "sb3_ext.cli", "--stop-with-stdin", *arguments],
            cwd=working_folder,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"} | variables,
            # Out of reach of the terminal's Ctrl-C: the sweep passes on one SIGTERM instead.
            start_new_session=True,
        )


def failure(job: Job, log_folder: Path, exit_code: int) -> str | None:
    """Why a job whose process has ended is not finished, or None if it is."""
    if is_finished(job, log_folder):
        return None
    output = log_folder / job.name / OUTPUT_NAME
    last_line = output.read_text(errors="replace").strip().rpartition("\n")[2]
    return f"exit code {exit_code}: {last_line} (see {output})"
