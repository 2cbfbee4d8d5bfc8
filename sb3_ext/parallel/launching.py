"""Starts workers on this machine. The process that starts them is their leader."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from sb3_ext.parallel.joining import joined, require_distributed
from sb3_ext.parallel.workers import WorkerLostError, Workers

# How long the other workers get to end by themselves, once the leader has.
GRACE_SECONDS = 5


def _store(folder: str) -> "dist.Store":
    # A file, since PyTorch's TCP store listens on every address. With no count of its users, none of them deletes it.
    return dist.FileStore(str(Path(folder, "store")), -1)


def _joined(store: "dist.Store", rank: int, size: int) -> contextlib.AbstractContextManager[Workers]:
    # The store is in a folder that only the user can read.
    key = store.get("key")
    return joined(store, Workers(rank, size, size, lambda: key), on_loopback=True)


@contextmanager
def leading(size: int, module: str) -> Iterator[Workers]:
    """Start ``size`` - 1 processes of ``python -m module``, which must enter ``following``. They end with the block."""
    require_distributed()
    with tempfile.TemporaryDirectory(prefix="sb3-ext-workers-") as folder, contextlib.ExitStack() as cleanup:
        store, processes = _store(folder), {}
        store.set("key", secrets.token_hex(32))
        for rank in range(1, size):
            processes[rank] = process = subprocess.Popen(
                [sys.executable, "-m", module, folder, str(rank), str(size)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                # Out of reach of the terminal's Ctrl-C, which the leader passes on when all can stop together.
                start_new_session=True,
            )
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
        while not store.check([f"started/{rank}" for rank in processes]):
            if any(process.poll() is not None for process in processes.values()):
                raise WorkerLostError(f"{_deaths(processes)} before training began.")
            time.sleep(0.05)
        try:
            with _joined(store, 0, size) as workers:
                yield workers
        except WorkerLostError as error:
            _wait(processes)
            raise WorkerLostError(f"{_deaths(processes)}, so training has stopped. The last checkpoint is whole.") from error
        _wait(processes)


def _wait(processes: dict[int, "subprocess.Popen[bytes]"]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    for process in processes.values():
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))


def _deaths(processes: dict[int, "subprocess.Popen[bytes]"]) -> str:
    codes = {rank: process.returncode for rank, process in processes.items() if process.returncode}
    causes = [
        f"worker {rank} {f'was killed by signal {-code}' if code < 0 else f'failed with exit code {code}'}"
        for rank, code in codes.items()
    ]
    return (", and ".join(causes) or "a worker was lost").capitalize()


@contextmanager
def following() -> Iterator[Workers]:
    """The other side of ``leading``."""
    folder, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    threading.Thread(target=_end_with_leader, daemon=True).start()
    # The leader removes this folder, however this process ends.
    tempfile.tempdir = folder
    store = _store(folder)
    store.set(f"started/{rank}", "")
    # It is for the leader to say who was lost.
    with contextlib.suppress(WorkerLostError), _joined(store, rank, size) as workers:
        yield workers


def _end_with_leader() -> None:
    """The leader holds this process's input open."""
    os.read(0, 1)
    os._exit(1)
