"""How a step shows that it is slow, and not stuck."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")

_listeners: ContextVar[Sequence[Callable[[], None]]] = ContextVar("progress", default=())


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
