"""Runs a sweep's jobs in local processes or on a Ray cluster. Both yield each job as it ends, with its failure if any."""

import contextlib
import os
import signal
import subprocess
import time
import warnings
from collections import deque
from collections.abc import Generator
from pathlib import Path
from typing import Any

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


def reservation(job: Job) -> dict[str, int]:
    """What Ray sets aside for a job: a core for each of its workers, and one GPU for them all if it asks for CUDA."""
    kind, _, index = str(job.settings.get("device", "auto")).partition(":")
    if kind == "cuda" and index not in ("", "0"):
        raise ValueError(f"{job.name} has device: cuda:{index}, but Ray chooses the GPU. Write device: cuda.")
    return {"num_cpus": max(job.settings.get("n_workers", 1), 1), "num_gpus": int(kind == "cuda")}


def _warn_of_unfit(reservations: list[dict[str, int]], nodes: list[dict[str, Any]]) -> None:
    """No error, since a cluster may grow to meet the need."""
    sizes = [(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0)) for node in nodes if node["Alive"]]
    for cpus, gpus in sorted({(needs["num_cpus"], needs["num_gpus"]) for needs in reservations}):
        if not any(cpus <= has_cpus and gpus <= has_gpus for has_cpus, has_gpus in sizes):
            warnings.warn(f"Some runs need {cpus} CPU(s) and {gpus} GPU(s), and wait until a node has them.", stacklevel=1)


def _ray_task(job: Job, log_folder: Path, sweep_folder: Path, working_folder: Path) -> str | None:
    from filelock import FileLock

    # Ray cancels a task through the handler of SIGINT. A cluster that a script started in the background ignores that signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    checkpoints = jobs.run_folder(job, log_folder) / "checkpoints"
    if checkpoints.is_dir():
        with FileLock(checkpoints / ".lock", timeout=HANDOVER_SECONDS):
            pass
    # Ray shows every GPU to a task that has reserved none, and device "auto" would take one.
    variables = {} if reservation(job)["num_gpus"] else {"CUDA_VISIBLE_DEVICES": ""}
    process = jobs.start(job, log_folder, sweep_folder, working_folder, **variables)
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
    """Every node needs this package, and the two folders and the working folder at the same paths."""
    if address == "local":
        # Ray would start a cluster with its defaults, which query the cloud providers' metadata services.
        raise ValueError("--ray needs the address of a running cluster. To run on this machine, use --jobs.")
    reservations = [reservation(job) for job in todo]
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = import_extra("ray", "ray")
    on_sigterm = signal.getsignal(signal.SIGTERM)
    ray.init(address=address, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    # Ray's own handler would end this process before the jobs have saved.
    signal.signal(signal.SIGTERM, on_sigterm)
    running = {}
    try:
        _warn_of_unfit(reservations, ray.nodes())
        task = ray.remote(max_retries=RAY_RETRIES, retry_exceptions=[ChildProcessError])(_ray_task)
        for job, needs in zip(todo, reservations, strict=True):
            running[task.options(**needs).remote(job, log_folder, sweep_folder, Path.cwd())] = job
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
