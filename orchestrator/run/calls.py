"""What each public call of a Checkpointer goes through: its turn, and the queue of warnings."""

import functools
import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from orchestrator.control.pace import StepClock
from orchestrator.errors import CheckpointError, CheckpointWarning

P = ParamSpec("P")
R = TypeVar("R")

SET_A_FLAG = (
    "Have a signal handler set a flag, and save from the training loop. For SIGTERM, call "
    "should_stop(), which gives all ranks the same answer."
)


class Calls:
    """Keeps other threads, signal handlers and forked children from tangling one rank's calls."""

    def __init__(self, is_first_rank: bool, is_worker: bool, clock: StepClock) -> None:
        self.is_worker, self.clock = is_worker, clock
        self.turn = threading.Lock()
        self.threads: set[int] = set()  # those that are inside a call
        self.warnings: deque[str] = deque()
        self._is_first_rank = is_first_rank
        self._warned: set[str] = set()
        self._process = os.getpid()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    def warn(self, *notes: str) -> None:
        """Rank 0 gives the warnings as the call returns, so that they name the caller's line."""
        self.warnings.extend(notes if self._is_first_rank else ())

    def warn_once(self, note: str) -> None:
        if note not in self._warned:
            self._warned.add(note)
            self.warn(note)

    def check(self, call: str) -> None:
        if self.is_forked:
            raise CheckpointError(
                f"{call}() was called in a forked process. Only the process that opened a "
                "Checkpointer can use it."
            )
        if threading.get_ident() in self.threads:
            raise CheckpointError(
                f"{call}() was called from a signal handler or a hook, while another call of the "
                f"Checkpointer was running. That call is not affected. {SET_A_FLAG}"
            )


class _HasCalls(Protocol):
    _calls: Calls


Owner = TypeVar("Owner", bound=_HasCalls)
Method = Callable[Concatenate[Owner, P], R]


def public(
    takes_turns: bool = True, stacklevel: int = 2
) -> Callable[[Method[Owner, P, R]], Method[Owner, P, R]]:
    """Marks a public method. Of those that take turns, one runs at a time."""

    def decorate(method: Method[Owner, P, R]) -> Method[Owner, P, R]:
        # Not a context manager: Ctrl-C between its `yield` and the block would keep the turn.
        @functools.wraps(method)
        def call(self: Owner, /, *arguments: P.args, **keywords: P.kwargs) -> R:
            calls, thread = self._calls, threading.get_ident()
            calls.check(method.__name__.strip("_"))
            try:
                calls.threads.add(thread)
                calls.clock.enter(is_wait=not takes_turns)
                with calls.turn if takes_turns else nullcontext():
                    return method(self, *arguments, **keywords)
            finally:
                calls.clock.leave()
                calls.threads.discard(thread)
                while calls.warnings:
                    warnings.warn(calls.warnings.popleft(), CheckpointWarning, stacklevel)

        return call

    return decorate


def fail_at_exit() -> None:
    """Have the process end with status 1, which an `atexit` handler cannot set.

    Python clears `sys` last, once the other handlers have run and the program's files are closed.
    """
    if "_orchestrator_exit_status" not in vars(sys):
        vars(sys)["_orchestrator_exit_status"] = _FailsWhenFreed()


class _FailsWhenFreed:
    def __del__(self, exit: Callable[[int], object] = os._exit) -> None:
        exit(1)
