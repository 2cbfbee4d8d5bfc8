"""Run algorithms x environments x seeds x variants as Zoo runs. Run again, it goes on from where it stopped."""

import argparse
import signal
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sb3_ext.experiments.runners import Outcomes


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the sweep, in YAML")
    parser.add_argument("-f", "--log-folder", type=Path, help="where the runs go (default: logs/ and the file's name)")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("-j", "--jobs", type=int, default=1, help="runs at once, each on one thread (default: 1)")
    where.add_argument("--ray", metavar="ADDRESS", help="run on this Ray cluster, whose nodes share the log folder")
    parser.add_argument("--dry-run", action="store_true", help="list the runs and their flags, and start nothing")


def run(args: argparse.Namespace) -> None:
    from filelock import FileLock, Timeout

    from sb3_ext.experiments import jobs, runners
    from sb3_ext.experiments.sweep_file import read_jobs

    if args.jobs < 1:
        raise ValueError(f"--jobs must be at least 1, got {args.jobs}")
    log_folder, sweep_folder = (args.log_folder or Path("logs", args.file.stem)).absolute(), args.file.absolute().parent
    all_jobs = read_jobs(args.file)
    for job in all_jobs:
        jobs.check_unchanged(job, log_folder, sweep_folder)
    todo = [job for job in all_jobs if not jobs.is_finished(job, log_folder)]
    print(f"{len(all_jobs)} runs, of which {len(all_jobs) - len(todo)} are finished")
    if args.dry_run:
        for job in todo:
            print(job.name, *job.flags(sweep_folder))
        return

    log_folder.mkdir(parents=True, exist_ok=True)
    if args.ray:
        outcomes = runners.run_on_ray(todo, log_folder, sweep_folder, args.ray)
    else:
        outcomes = runners.run_locally(todo, log_folder, sweep_folder, args.jobs)
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with FileLock(log_folder / ".lock", timeout=0), closing(outcomes):
            n_failed = _show_progress(outcomes, len(all_jobs), len(all_jobs) - len(todo))
    except Timeout:
        raise RuntimeError(f"another sweep is running in {log_folder}") from None
    finally:
        signal.signal(signal.SIGTERM, previous)
    if n_failed:
        raise RuntimeError(f"{n_failed} of {len(all_jobs)} runs failed. Run the sweep again to retry them.")


def _show_progress(outcomes: "Outcomes", total: int, finished: int) -> int:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    n_failed = 0
    with Progress("runs", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()) as progress:
        bar = progress.add_task("runs", total=total, completed=finished)
        for job, failure in outcomes:
            n_failed += failure is not None
            line = f"FAILED {job.name}: {failure}" if failure else f"done   {job.name}"
            progress.console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
            progress.advance(bar)
    return n_failed
