"""Turns SIGTERM into a request to stop, for jobs that ask for such requests."""

import math
import multiprocessing
import os
import signal
import threading
import time
from contextlib import suppress
from multiprocessing.util import register_after_fork
from types import FrameType
from typing import Any

import psutil

# How long a signal waits for a job that has never called `should_stop`.
_TIMEOUT_SECONDS = 10.0
_TORCHS = "torch.utils.data._utils.signal_handling"

_WORKER_MODULES = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker")


class Sigterm:
    """Holds the signal back until `release`. Unless the job polls, it has its usual effect."""

    _of_process: "Sigterm | None" = None

    @classmethod
    def listen(cls) -> "Sigterm":
        """All listeners of a process share one. Python gives signals to the main thread alone.

        A process that ignores the signal goes on doing so, since its children inherit that.
        """
        if not _is_main_thread() or signal.getsignal(signal.SIGTERM) is signal.SIG_IGN:
            return cls()
        detach_running_workers()
        if cls._of_process is None:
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
        self._previous: Any = None
        self._on_child: Any = None

    def is_ignored_for(self, seconds: float) -> bool:
        """Whether a signal has waited that long for the job to ask, and will end the process."""
        has_waited = time.monotonic() - self._received_at > seconds
        return has_waited and not self.is_polled and self._previous_ends_the_process

    def release(self) -> None:
        self._listeners -= 1
        if self._listeners or not _is_main_thread() or self is not Sigterm._of_process:
            return
        self._timer.cancel()
        is_held_back = self.is_received and not self.is_polled and self._previous_ends_the_process
        if self.put_handlers_back() and is_held_back:
            signal.raise_signal(signal.SIGTERM)

    def put_handlers_back(self) -> bool:
        """False if the program has set a handler of SIGTERM since, which stays."""
        Sigterm._of_process, self._listeners = None, 0
        if self._on_child:
            signal.signal(signal.SIGCHLD, self._on_child)
        if is_ours := signal.getsignal(signal.SIGTERM) == self._on_signal:
            signal.signal(signal.SIGTERM, self._previous)
        return is_ours

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._is_overdue or not self._listeners:
            signal.signal(signal.SIGTERM, self._previous)
            signal.raise_signal(signal.SIGTERM)
            return
        is_first, self.is_received = not self.is_received, True
        # torch's handler would raise, even inside the last save, for workers that got it too.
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


_forking = threading.local()


def _before_fork() -> None:
    """Python drops a signal that its handler catches in a child before `fork` has returned."""
    held = {signal.SIGTERM} if Sigterm._of_process else set()
    _forking.held = held - signal.pthread_sigmask(signal.SIG_BLOCK, held)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _forking.held)


def _after_fork_in_child() -> None:
    """The child gets the handlers that it would have had without us."""
    if Sigterm._of_process:
        Sigterm._of_process.put_handlers_back()
        # multiprocessing calls it once the child knows what it is to run.
        register_after_fork(Sigterm, lambda _: detach_this_worker())
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def detach_this_worker() -> None:
    """If multiprocessing has just forked a loader's worker, take it out of the rank's group.

    torchrun sends its SIGTERM to that whole group, and the rank may need more batches before it
    saves. The workers keep their signal masks and handlers, and end once their rank has.
    """
    target = getattr(multiprocessing.current_process(), "_target", None)
    if getattr(target, "__module__", None) in _WORKER_MODULES:
        os.setpgid(0, 0)
        threading.Thread(target=_end_with_the_rank, daemon=True).start()


def _end_with_the_rank() -> None:
    """torch's own watchdog leaves a worker that is stuck, or whose batch nobody reads."""
    if rank := multiprocessing.parent_process():
        rank.join()
        os.killpg(0, signal.SIGKILL)


def detach_running_workers() -> None:
    """Detach the workers that were forked earlier, by the name that torch gives them."""
    for child in multiprocessing.active_children():
        with suppress(OSError, psutil.Error):  # it has ended, or was not forked
            if child.pid and psutil.Process(child.pid).name() == "pt_data_worker":
                os.setpgid(child.pid, 0)
