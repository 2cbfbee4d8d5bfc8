"""Runs a sweep's jobs in local processes or on a Ray cluster. Both yield each job as it ends, with its failure if any."""

import contextlib
import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Generator
from pathlib import Path

from sb3_ext.common.extras import import_extra
from sb3_ext.experiments import jobs
from sb3_ext.experiments.sweep_file import Job

Outcomes = Generator[tuple[Job, str | None], None, None]

RAY_RETRIES = 5
# How long a job waits for the process of a lost worker to save and let go of the run.
HANDOVER_SECONDS = 600


def run_locally(todo: list[Job], log_folder: Path, sweep_folder: Path, n_jobs: int) -> Outcomes:
    waiting = deque(todo)
    running: dict[subprocess.Popen[bytes], Job] = {}
    try:
        while waiting or running:
            while waiting and len(running) < n_jobs:
                job = waiting.popleft()
                running[jobs.start(job, log_folder, sweep_folder)] = job
            time.sleep(0.2)
            for process in [process for process in running if process.poll() is not None]:
                job = running.pop(process)
                yield job, jobs.failure(job, log_folder, process.returncode)
    finally:
        for process in running:
            process.terminate()
        for process in running:
            process.wait()


def _ray_task(job: Job, log_folder: Path, sweep_folder: Path, working_folder: Path) -> str | None:
    from filelock import FileLock

    # Ray cancels a task through the handler of SIGINT. A cluster that a script started in the background ignores that signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    checkpoints = jobs.run_folder(job, log_folder) / "checkpoints"
    if checkpoints.is_dir():
        with FileLock(checkpoints / ".lock", timeout=HANDOVER_SECONDS):
            pass
    process = jobs.start(job, log_folder, sweep_folder, working_folder)
    try:
        # A blocking wait would not notice the KeyboardInterrupt.
        while process.poll() is None:
            time.sleep(0.2)
    except KeyboardInterrupt:
        process.terminate()
        while process.poll() is None:
            with contextlib.suppress(KeyboardInterrupt):
                time.sleep(0.2)
        raise
    if process.returncode < 0:
        # Killed from outside, as by a node that runs out of memory. Ray tries again, from the checkpoint.
        raise ChildProcessError(jobs.failure(job, log_folder, process.returncode))
    return jobs.failure(job, log_folder, process.returncode)


def run_on_ray(todo: list[Job], log_folder: Path, sweep_folder: Path, address: str) -> Outcomes:
    """Each job takes one CPU. Every node needs this package, and the two folders and the working folder at the same paths."""
    if address == "local":
        # Ray would start a cluster with its defaults, which query the cloud providers' metadata services.
        raise ValueError("--ray needs the address of a running cluster. To run on this machine, use --jobs.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = import_extra("ray", "ray")
    on_sigterm = signal.getsignal(signal.SIGTERM)
    ray.init(address=address, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    # Ray's own handler would end this process before the jobs have saved.
    signal.signal(signal.SIGTERM, on_sigterm)
    running = {}
    try:
        task = ray.remote(num_cpus=1, max_retries=RAY_RETRIES, retry_exceptions=[ChildProcessError])(_ray_task)
        running = {task.remote(job, log_folder, sweep_folder, Path.cwd()): job for job in todo}
        while running:
            [ended], _ = ray.wait(list(running))
            try:
                failure = ray.get(ended)
            except ray.exceptions.RayError as error:
                failure = str(error).strip().rpartition("\n")[2]
            yield running.pop(ended), failure
    finally:
        # Once this process has left, Ray kills its workers and their children, so the jobs must save first.
        for reference in running:
            ray.cancel(reference)
        if running:
            ray.wait(list(running), num_returns=len(running), timeout=HANDOVER_SECONDS)
        ray.shutdown()
