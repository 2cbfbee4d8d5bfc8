"""Ends this process when another worker falls silent.

A worker that dies closes its connections, which the others notice at their next exchange. But they may be busy for long, and
a machine that hangs or loses its network closes nothing.
"""

import os
import sys
import threading
from datetime import timedelta

import torch.distributed as dist

BEAT_SECONDS = 2.0
# Beats are counted, not timed, so that a job that is suspended whole goes on afterwards.
MAX_MISSED = 20
FINISHED = b"finished"


class Heartbeat:
    """Within its block, each worker counts up a number in the store, and watches those of the others."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._others = store, rank, [other for other in range(size) if other != rank]
        self._stopped, self._thread = threading.Event(), threading.Thread(target=self._watch, daemon=True)
        self._beat(b"0")

    def _beat(self, value: bytes) -> None:
        self._store.set(f"heartbeat/{self._rank}", value)  # type: ignore[arg-type]

    def __enter__(self) -> None:
        self._store.set_timeout(timedelta(seconds=BEAT_SECONDS * MAX_MISSED))
        self._thread.start()

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._stopped.set()
        if error_type is None:
            self._thread.join()
            self._beat(FINISHED)

    def _watch(self) -> None:
        last_news, count = dict.fromkeys(self._others, (b"", 0)), 0
        while not self._stopped.wait(BEAT_SECONDS):
            count += 1
            # A store on a machine that has vanished may never answer.
            alarm = threading.Timer(BEAT_SECONDS * MAX_MISSED, self._abort, ["the machine that the workers meet on"])
            alarm.daemon = True
            alarm.start()
            try:
                self._beat(str(count).encode())
                beats = {other: self._store.get(f"heartbeat/{other}") for other in self._others}
            except RuntimeError:
                beats = {other: beat for other, (beat, _) in last_news.items()}
            finally:
                alarm.cancel()
            for other, beat in beats.items():
                if beat == FINISHED or beat != last_news[other][0]:
                    last_news[other] = beat, count
                elif count - last_news[other][1] >= MAX_MISSED:
                    self._abort(f"worker {other}")

    def _abort(self, silent: str) -> None:
        if not self._stopped.is_set():
            message = f"nothing has been heard from {silent} for {BEAT_SECONDS * MAX_MISSED:.0f} seconds"
            print(f"Worker {self._rank} stops: {message}. The last checkpoint is whole.", file=sys.stderr, flush=True)
            # The main thread may be waiting inside gloo, where no exception reaches it.
            os._exit(1)
