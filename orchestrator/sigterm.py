"""Turns SIGTERM into a request to stop, for jobs that ask for such requests."""

import os
import signal
import threading
from types import FrameType
from typing import Any

# How long a signal waits for a job that has never called `should_stop`.
_PATIENCE_SECONDS = 10.0


class Sigterm:
    """Holds the signal back until `release`. If nobody heeds it, it has its usual effect."""

    def __init__(self) -> None:
        self.is_received = False
        self.is_heeded = False
        self._is_overdue = False
        self._timer = threading.Timer(_PATIENCE_SECONDS, self._send_again)
        self._timer.daemon = True
        self._process = os.getpid()
        self._previous: Any = None
        if threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGTERM, self._on_signal) or signal.SIG_DFL

    def release(self) -> None:
        self._timer.cancel()
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == self._on_signal:
            signal.signal(signal.SIGTERM, self._previous)
            if self.is_received and not self.is_heeded and self._previous_ends_the_process:
                signal.raise_signal(signal.SIGTERM)
        self._process = 0  # a later handler may still call ours

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # A forked data loader worker inherits this handler, and must still be able to end.
        if self._is_overdue or os.getpid() != self._process:
            signal.signal(signal.SIGTERM, self._previous)
            signal.raise_signal(signal.SIGTERM)
            return
        is_first, self.is_received = not self.is_received, True
        if is_first and self._previous_ends_the_process:
            self._timer.start()
        if callable(self._previous) and not self._previous_ends_the_process:
            self._previous(number, frame)

    def _send_again(self) -> None:
        if not self.is_heeded:
            self._is_overdue = True
            os.kill(os.getpid(), signal.SIGTERM)

    @property
    def _previous_ends_the_process(self) -> bool:
        module = getattr(self._previous, "__module__", None) or ""
        return self._previous is signal.SIG_DFL or module.partition(".")[0] == "ray"
