"""Keeps other threads, signal handlers and forked children from tangling a rank's calls."""

import functools
import inspect
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from types import CodeType, FrameType
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from orchestrator.errors import CheckpointError

P = ParamSpec("P")
R = TypeVar("R")

_SET_A_FLAG = (
    "Have the handler set a flag, and save from the training loop. For SIGTERM, should_stop() "
    "does that, alike on all ranks."
)


class Callers:
    """Who is inside one Checkpointer."""

    def __init__(self) -> None:
        self.turn = threading.Lock()
        self.threads: set[int] = set()
        self._process = os.getpid()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    def check(self, call: str) -> None:
        if self.is_forked:
            raise CheckpointError(
                f"{call}() was called in a forked process. Only the process that opened a "
                "Checkpointer can use it."
            )
        if threading.get_ident() in self.threads:
            raise CheckpointError(
                f"{call}() was called from a signal handler or a hook, inside another call of the "
                f"Checkpointer, which goes on. {_SET_A_FLAG}"
            )


class _Guarded(Protocol):
    _callers: Callers


Owner = TypeVar("Owner", bound=_Guarded)
Method = Callable[Concatenate[Owner, P], R]


def guarded(*, takes_turns: bool) -> Callable[[Method[Owner, P, R]], Method[Owner, P, R]]:
    """For public methods. Of those that take turns, one runs at a time."""

    def decorate(method: Method[Owner, P, R]) -> Method[Owner, P, R]:
        # Not a context manager: Ctrl-C between its `yield` and the block would keep the turn.
        @functools.wraps(method)
        def call(self: Owner, /, *arguments: P.args, **keywords: P.kwargs) -> R:
            callers, thread = self._callers, threading.get_ident()
            callers.check(method.__name__.strip("_").removesuffix("_in_turn"))
            try:
                callers.threads.add(thread)
                with callers.turn if takes_turns else nullcontext():
                    return method(self, *arguments, **keywords)
            finally:
                callers.threads.discard(thread)

        return call

    return decorate


def check_signal_handler(call: str, ranks: int, optimizers: Iterable[object]) -> None:
    if not (interrupted := _interrupted_code()):
        return
    steps = filter(None, (getattr(type(each), "step", None) for each in optimizers))
    if ranks > 1:
        where = "while the other ranks may be anywhere, even in a collective"
    elif any(getattr(inspect.unwrap(step), "__code__", None) in interrupted for step in steps):
        where = "in the middle of the optimizer's step"
    else:
        return
    raise CheckpointError(f"{call}() was called from a signal handler, {where}. {_SET_A_FLAG}")


def _interrupted_code() -> set[CodeType]:
    """If this is a signal handler, the functions that it has interrupted. Otherwise none."""
    handlers = {_code_of(signal.getsignal(number)) for number in range(1, signal.NSIG)}
    for frame in _frames(sys._getframe()):
        if frame.f_code in handlers and _was_given_its_caller(frame):
            return {each.f_code for each in _frames(frame.f_back)}
    return set()


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _code_of(handler: object) -> object:
    if not callable(handler):
        return None
    function = handler.func if isinstance(handler, functools.partial) else handler
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _was_given_its_caller(frame: FrameType) -> bool:
    """As a handler is by Python, and not when the program calls the same function."""
    return any(
        each is frame.f_back
        for value in frame.f_locals.values()
        for each in (value if type(value) is tuple else [value])
    )
