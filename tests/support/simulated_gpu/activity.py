"""Counts what the host asks of the devices. Work counts when it is queued, not when it runs."""

import gc
import threading
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

from . import native

_watching = []


class Record(NamedTuple):
    kind: str  # "wait", "kernel", "copy" or "pinning"
    name: str
    device: int
    thread: threading.Thread
    size: int = 0  # of a copy or a pinning
    read: int = 0
    written: int = 0


def is_watched():
    return bool(_watching)


def note(kind, name, device, **amounts):
    for activity in tuple(_watching):
        activity.records.append(Record(kind, name, device, threading.current_thread(), **amounts))


@contextmanager
def watch():
    """Yield an `Activity` that grows until the block ends."""
    gc.collect()  # or an earlier test's pinned memory may be freed within the block
    activity = Activity([])
    _watching.append(activity)
    try:
        yield activity
    finally:
        _watching.remove(activity)
        activity.uses_at_end = _context_uses()


def _context_uses():
    return [native.library().count_context_uses(device) for device in range(native.DEVICES)]


class Activity:
    def __init__(self, records):
        self.records = records
        self.uses_at_start, self.uses_at_end = _context_uses(), None

    def on(self, thread):
        return Activity([record for record in self.records if record.thread is thread])

    def _of(self, kind):
        return [record for record in self.records if record.kind == kind]

    @property
    def waits(self):
        return Counter(record.name for record in self._of("wait"))

    @property
    def kernels(self):
        return Counter(record.name for record in self._of("kernel"))

    @property
    def copies(self):
        return Counter(record.name for record in self._of("copy"))

    @property
    def copied(self):
        sizes = Counter()
        for record in self._of("copy"):
            sizes[record.name] += record.size
        return sizes

    @property
    def pinnings(self):
        return self._of("pinning")

    @property
    def read(self):
        return sum(record.read for record in self.records)

    @property
    def written(self):
        return sum(record.written for record in self.records)

    @property
    def traffic(self):
        return self.read + self.written

    @property
    def contexts(self):
        now = self.uses_at_end or _context_uses()
        return {device for device, uses in enumerate(now) if uses > self.uses_at_start[device]}
