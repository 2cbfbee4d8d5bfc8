"""Checkpoints of several workers.

Each worker but the leader is a run of its own in a scratch folder. The leader's checkpoint holds theirs, so one file has the
whole run, it is whole or absent, and the machines need share no disk.
"""

import signal
from collections import deque
from pathlib import Path
from typing import Any

from sb3_ext.checkpoint import ResumableCallback
from sb3_ext.checkpoint.store import Checkpoint, CheckpointError, CheckpointStore, read_chunks
from sb3_ext.parallel.workers import Workers


def _member(rank: int) -> str:
    return f"workers/{rank}.ckpt"


class SharedResumableCallback(ResumableCallback):
    """All workers save at the same step, and a signal to any of them stops them all."""

    def __init__(self, workers: Workers, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._workers = workers

    def _decide(self) -> tuple[bool, bool]:
        received, is_due = self._signals.received, super()._decide()[1]
        n_terminated, n_interrupted, n_due = self._workers.sum([received == signal.SIGTERM, received == signal.SIGINT, is_due])
        if n_terminated or n_interrupted:
            self._signals.note(signal.SIGTERM if n_terminated else signal.SIGINT)
        return n_terminated + n_interrupted > 0, n_due > 0

    def _on_failure(self) -> None:
        """The other workers are elsewhere in their loops, so there is no saving together."""
        self._release()

    def _save(self, rollout_started: bool, after_failure: bool = False) -> None:
        # Whatever fails on one worker, each must send or receive all that the others expect.
        if self._workers.is_leader:
            self._save_all(rollout_started)
        else:
            self._hand_in(rollout_started)

    def _save_all(self, rollout_started: bool) -> None:
        workers, self._saved_at = self._workers, self.model.num_timesteps
        if failures := [f"worker {rank}: {error}" for rank, error in enumerate(workers.gather(None)) if error is not None]:
            raise CheckpointError("; ".join(failures))
        streams = {_member(rank): workers.receive(rank) for rank in range(1, workers.size)}
        try:
            self._write(rollout_started, False, {"n_workers": workers.size}, streams)
        finally:
            for stream in streams.values():
                deque(stream, maxlen=0)

    def _hand_in(self, rollout_started: bool) -> None:
        try:
            path, failure = self._write(rollout_started, False, {"n_workers": self._workers.size}), None
        except Exception as error:
            path, failure = None, repr(error)
        if not any(self._workers.gather(failure)) and path is not None:
            with path.open("rb") as file:
                self._workers.send(0, read_chunks(file))
        if path is not None:
            path.unlink()


def hand_out(checkpoint: Checkpoint, workers: Workers) -> None:
    """The leader sends each worker its part of a checkpoint."""
    for rank in range(1, workers.size):
        workers.send(rank, checkpoint.attachment(_member(rank)))


def take_part(run_folder: Path, workers: Workers) -> None:
    """The other side of ``hand_out``: the part becomes the only checkpoint of this worker's own run."""
    folder = CheckpointStore(run_folder).folder
    folder.mkdir(parents=True)
    with (folder / "step_0.ckpt").open("wb") as file:
        file.writelines(workers.receive(0))
