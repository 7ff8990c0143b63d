"""A value whose memory is used again, but never while somebody reads it."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Leased(Generic[T]):
    def __init__(self, value: T) -> None:
        self._value: T | None = value
        self._leases: list[Future[Any]] = []  # each lasts until it is done
        self._lock = threading.Lock()

    def lease_until(self, end: Future[Any]) -> T:
        """The value, which stays as it is until then."""
        with self._lock:
            if self._value is None:
                raise ReferenceError("the value has been reclaimed")
            self._leases.append(end)
            return self._value

    @contextmanager
    def lease(self) -> Iterator[T]:
        end: Future[None] = Future()
        try:
            yield self.lease_until(end)
        finally:
            end.set_result(None)

    def reclaim(self) -> bool:
        """For the owner of the memory. If True, there is no reader, and there never will be."""
        with self._lock:
            if all(lease.done() for lease in self._leases):
                self._value = None
            return self._value is None
