"""Slow work shows that it is not stuck, and long waits say what they are waiting for."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TypeVar

from orchestrator.errors import CheckpointError

NOTICE_SECONDS = 30.0  # until the first notice; each later one comes after twice as long
_SHORTCUT_SECONDS = 2.0

log = logging.getLogger("orchestrator")

Item = TypeVar("Item")

_listeners: ContextVar[Sequence[Callable[[], None]]] = ContextVar("progress", default=())


@dataclass
class Retries:
    """How long a request to a store is retried. The threads of one step share this."""

    seconds: float  # from the request's first failure
    limit: float  # from its start, which also ends a request that gets no answer
    gave_up_at: float = -math.inf
    logged_at: float = -math.inf


_OUTSIDE_A_JOB = Retries(60.0, 600.0)
_retries: ContextVar[Retries] = ContextVar("retries", default=_OUTSIDE_A_JOB)
current_retries = _retries.get


@contextmanager
def retrying_for(seconds: float, limit: float | None = None) -> Iterator[None]:
    """Set how long failed requests to a store are retried within the block."""
    outer = _retries.get()
    token = _retries.set(Retries(seconds, limit) if limit else replace(outer, seconds=seconds))
    try:
        yield
    finally:
        _retries.reset(token)


@contextmanager
def shortcut() -> Iterator[None]:
    """Leave the block if storage refuses it or fails for a moment, since there is another way."""
    with suppress(OSError, CheckpointError), retrying_for(_SHORTCUT_SECONDS):
        yield


def wait_with_notices(
    is_done: Callable[[float], object], what: str | Callable[[], str], timeout: float
) -> bool:
    """False after `timeout`. `is_done` must wait for up to as many seconds as it is given."""
    waited, until = 0.0, min(NOTICE_SECONDS, timeout)
    while not is_done(until - waited):
        if until == timeout:
            return False
        waited, until = until, min(2 * until, timeout)
        log.warning("waiting for %s (%g s so far)", what() if callable(what) else what, waited)
    return True


def report_progress() -> None:
    """Within a step, put off the time-out, and raise once the call has ended."""
    for report in _listeners.get():
        report()


def track_progress(items: Iterable[Item]) -> Iterator[Item]:
    """Within a step, each item puts off the time-out, and raises once the call has ended."""
    listeners = _listeners.get()
    for item in items:
        for report in listeners:
            report()
        yield item


@contextmanager
def reporting_progress(listener: Callable[[], None]) -> Iterator[None]:
    listeners = [listener]
    token = _listeners.set(listeners)
    try:
        yield
    finally:
        _listeners.reset(token)
        # A storage client's event loop copies the context, and would keep the call's tensors alive.
        listeners.clear()
