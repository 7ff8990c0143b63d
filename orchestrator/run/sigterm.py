"""Turns SIGTERM into a request to stop, for jobs that ask for such requests."""

import math
import os
import signal
import threading
import time
from types import FrameType
from typing import Any

from orchestrator.run.loader_workers import outlive_sigterm

# How long a signal waits for a job that has never called `should_stop`.
_TIMEOUT_SECONDS = 10.0
_TORCHS = "torch.utils.data._utils.signal_handling"


class Sigterm:
    """Holds the signal back until `release`. Unless the job polls, it has its usual effect."""

    _of_process: "Sigterm | None" = None

    @classmethod
    def listen(cls) -> "Sigterm":
        """All listeners of a process share one. Python gives signals to the main thread alone."""
        if not _is_main_thread():
            return cls()
        if cls._of_process is None or cls._of_process._process != os.getpid():
            cls._of_process = new = cls()
            new._previous = signal.signal(signal.SIGTERM, new._on_signal) or signal.SIG_DFL
        cls._of_process._listeners += 1
        return cls._of_process

    def __init__(self) -> None:
        self.is_received = False
        self.is_polled = False
        self._received_at = math.inf
        self._listeners = 0
        self._is_overdue = False
        self._timer = threading.Timer(_TIMEOUT_SECONDS, self._send_again)
        self._timer.daemon = True
        self._process = os.getpid()
        self._previous: Any = None
        self._on_child: Any = None

    def is_ignored_for(self, seconds: float) -> bool:
        """Whether a signal has waited that long for the job to ask, and will end the process."""
        has_waited = time.monotonic() - self._received_at > seconds
        return has_waited and not self.is_polled and self._previous_ends_the_process

    def release(self) -> None:
        self._listeners -= 1
        if self._listeners or not _is_main_thread():
            return
        Sigterm._of_process = None
        self._timer.cancel()
        if self._on_child:
            signal.signal(signal.SIGCHLD, self._on_child)
        if signal.getsignal(signal.SIGTERM) == self._on_signal:
            signal.signal(signal.SIGTERM, self._previous)
            if self.is_received and not self.is_polled and self._previous_ends_the_process:
                signal.raise_signal(signal.SIGTERM)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # A forked child inherits this handler, and must still be able to end.
        if self._is_overdue or not self._listeners or os.getpid() != self._process:
            signal.signal(signal.SIGTERM, self._previous)
            signal.raise_signal(signal.SIGTERM)
            return
        is_first, self.is_received = not self.is_received, True
        # torch's handler would raise for the workers that we could not keep alive.
        if is_first and getattr(signal.getsignal(signal.SIGCHLD), "__module__", "") == _TORCHS:
            self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not self._previous_ends_the_process:
            if callable(self._previous):
                self._previous(number, frame)
        elif is_first:
            self._received_at = time.monotonic()
            self._timer.start()

    def _send_again(self) -> None:
        if not self.is_polled:
            self._is_overdue = True
            os.kill(os.getpid(), signal.SIGTERM)

    @property
    def _previous_ends_the_process(self) -> bool:
        module = getattr(self._previous, "__module__", None) or ""
        return self._previous is signal.SIG_DFL or module.partition(".")[0] == "ray"


def _after_fork() -> None:
    if Sigterm._of_process:
        outlive_sigterm()


os.register_at_fork(after_in_child=_after_fork)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
