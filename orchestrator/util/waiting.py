"""Slow work shows that it is not stuck, and long waits say what they are waiting for."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

NOTICE_SECONDS = 30.0  # until the first notice; each later one comes after twice as long

log = logging.getLogger("orchestrator")

Item = TypeVar("Item")

_listeners: ContextVar[Sequence[Callable[[], None]]] = ContextVar("progress", default=())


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
