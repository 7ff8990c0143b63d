"""The memory tier of one node."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator import CheckpointError
from orchestrator.tiers.memory import Eviction, MemoryTier, SnapshotId

OLD, NEW = SnapshotId("run", 0, 0, 1), SnapshotId("run", 0, 0, 2)


def test_evicted_copies_make_way_for_files_of_other_names():
    memory = MemoryTier(lambda: 150 - memory.size(0, 0))
    (memory.folder(OLD, {"rank-0": 100}) / "rank-0").write([bytes(100)])
    memory.evict(Eviction(NEW, None, frozenset()))
    (memory.folder(NEW, {"rank-1": 100}) / "rank-1").write([b"x" * 100])
    assert (memory.folder(NEW) / "rank-1").read() == b"x" * 100


def test_a_slow_allocation_holds_up_no_request_and_its_memory_is_not_promised_twice(monkeypatch):
    began, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(os, "posix_fallocate", lambda *_: (began.set(), may_end.wait(20)))
    memory = MemoryTier(lambda: 150)
    with ThreadPoolExecutor() as threads:
        allocating = threads.submit(memory.allocate, "run", "rank-0", 100)
        began.wait()
        with pytest.raises(CheckpointError, match="needs 100 B of memory, but 50 B is free"):
            memory.allocate("run", "rank-1", 100)
        assert not allocating.done()
        may_end.set()
