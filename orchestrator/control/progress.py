"""How a step shows that it is slow, and not stuck."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")

_listener: ContextVar[Callable[[], None]] = ContextVar("progress", default=lambda: None)


def track_progress(items: Iterable[Item]) -> Iterator[Item]:
    """Within a step, each item puts off the time-out, and raises once the call has ended."""
    report = _listener.get()
    for item in items:
        report()
        yield item


@contextmanager
def reporting_progress(listener: Callable[[], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
