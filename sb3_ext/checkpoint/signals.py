"""Holds back SIGTERM and SIGINT until training reaches a point where it can be saved."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

# ``timeout`` and job schedulers send SIGTERM to a process and then to its group. That is one request, not two.
ECHO_SECONDS = 0.1


class DeferredSignals:
    """From ``hold`` to ``release``, notes a request to stop in ``received``. A second request is not held back.

    :param on_abort: Called before a second request ends the program.
    """

    def __init__(self, on_abort: Callable[[], None]) -> None:
        self.received: signal.Signals | None = None
        self._on_abort, self._received_at = on_abort, 0.0
        self._previous: dict[signal.Signals, Any] = {}

    def hold(self) -> None:
        if not self._previous and threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self) for number in (signal.SIGINT, signal.SIGTERM)}

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.note(signal.Signals(number))
        elif number == signal.SIGINT or time.monotonic() - self._received_at > ECHO_SECONDS:
            self.release()
            self._on_abort()
            signal.raise_signal(number)
            # The program has a handler of its own, or ignores the signal.
            self.stop()

    def note(self, request: signal.Signals) -> None:
        """Take this as the request to stop, unless there is one already."""
        if self.received is None:
            self.received, self._received_at = request, time.monotonic()

    def release(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def stop(self) -> None:
        """End the program in the way that the signal asked for."""
        raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + signal.SIGTERM)
