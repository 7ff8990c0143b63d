"""A value whose memory is used again, but never while somebody reads it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class Leased(Generic[T]):
    def __init__(self, value: T) -> None:
        self._value: T | None = value
        self._readers = 0
        self._lock = threading.Lock()

    @contextmanager
    def lease(self) -> Iterator[T]:
        """The value, which stays as it is until the block ends."""
        with self._lock:
            if (value := self._value) is None:
                raise ReferenceError("the value has been reclaimed")
            self._readers += 1
        try:
            yield value
        finally:
            with self._lock:
                self._readers -= 1

    def reclaim(self) -> bool:
        """For the owner of the memory. If True, there is no reader, and there never will be."""
        with self._lock:
            if not self._readers:
                self._value = None
            return self._value is None
