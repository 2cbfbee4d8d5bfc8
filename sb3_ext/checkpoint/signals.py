"""Holds back SIGTERM and SIGINT until training reaches a point where it can be saved."""

import signal
import threading
import traceback
from types import FrameType
from typing import Any


class DeferredSignals:
    """Notes a request to stop in ``received`` while ``model.learn`` runs. A second Ctrl-C is not held back."""

    def __init__(self, model: object) -> None:
        self.received: signal.Signals | None = None
        self._model = model
        self._previous: dict[signal.Signals, Any] = {}
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # SB3 tells no callback when ``learn`` ends in an exception, so this handler can outlive it.
        learning = any(
            f.f_code.co_name == "learn" and f.f_locals.get("self") is self._model for f, _ in traceback.walk_stack(frame)
        )
        if not learning or self.received == number == signal.SIGINT:
            self.release()
            signal.raise_signal(number)
        else:
            self.received = signal.Signals(number)

    def release(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def stop(self) -> None:
        """End the program in the way that the signal asked for."""
        raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + signal.SIGTERM)
