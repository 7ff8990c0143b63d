"""The memory tier of one node: snapshots as folders of files, which its agent holds."""

import errno
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from orchestrator.errors import CheckpointError
from orchestrator.storage.base import Bytes, Location
from orchestrator.util.shared_memory import Reference, SharedMemory
from orchestrator.util.units import format_size


class SnapshotId(NamedTuple):
    """Among the snapshots of one run, later ones sort last."""

    run: str
    attempt: int
    session: int
    number: int


class Extent(NamedTuple):
    """Where a file lies in memory that another process of the node can open."""

    memory: Reference
    offset: int
    size: int


class Eviction(NamedTuple):
    """Which snapshots make way for a new one. No node can tell by itself which are whole."""

    new: SnapshotId
    whole: SnapshotId | None  # the newest that is; None if that may be any of an earlier session
    closed_runs: frozenset[str]

    def evicts(self, old: SnapshotId) -> bool:
        if old.run != self.new.run:
            return False
        is_of_session = (old.attempt, old.session) == (self.new.attempt, self.new.session)
        return old < self.new and old != self.whole and (is_of_session or self.whole is not None)


class MemoryFile(NamedTuple):
    memory: SharedMemory
    offset: int
    size: int
    is_copy: bool  # otherwise, a rank of this node shares the memory


class MemoryTier:
    """The snapshots that one node's agent holds. Any thread may call it."""

    def __init__(self, free_memory: Callable[[], int]) -> None:
        self.settings: dict[str, Any] = {}  # by run: what it takes to commit one of its snapshots
        self._free_memory = free_memory
        self._lock = threading.RLock()
        self._promised = 0  # bytes that copies are allocating just now
        self._snapshots: dict[SnapshotId, dict[str, MemoryFile]] = {}
        # By run and name: evicted copies, whose memory the next ones take. New memory is slow.
        self._spare: dict[str, dict[str, MemoryFile]] = {}

    def folder(self, snapshot: SnapshotId, sizes: Mapping[str, int] | None = None) -> "MemoryPath":
        """`sizes` are those of the files that are to be written."""
        return MemoryPath("memory", self, snapshot, sizes or {})

    def adopt(self, snapshot: SnapshotId, files: Mapping[str, Extent]) -> None:
        """Take files from a rank of this node, without copying them."""
        opened = {memory: SharedMemory.open(memory) for memory, _, _ in files.values()}
        for name, (memory, offset, size) in files.items():
            self.put(snapshot, name, MemoryFile(opened[memory], offset, size, is_copy=False))

    def put(self, snapshot: SnapshotId, name: str, file: MemoryFile) -> None:
        with self._lock:
            self._snapshots.setdefault(snapshot, {})[name] = file

    def get(self, snapshot: SnapshotId, name: str) -> MemoryFile:
        if not (file := self._snapshots.get(snapshot, {}).get(name)):
            raise FileNotFoundError(errno.ENOENT, "This node's memory has no such file", name)
        return file

    def files(self, snapshot: SnapshotId) -> dict[str, MemoryFile]:
        return dict(self._snapshots.get(snapshot, {}))

    def remove(self, snapshot: SnapshotId, name: str) -> None:
        with self._lock:
            self._snapshots.get(snapshot, {}).pop(name, None)

    def allocate(self, run: str, name: str, size: int) -> SharedMemory:
        """Return memory for a copy, which is that of an evicted one if its name was the same."""
        with self._lock:
            spare = self._spare.get(run, {}).pop(name, None)
            memory = spare.memory if spare else SharedMemory.create(0)
            if (growth := size - (spare.size if spare else 0)) <= 0:
                return memory
            if growth > self._free_memory() - self._promised:
                self._spare.clear()  # after a restart, other ranks' files come
            if growth > (free := max(self._free_memory() - self._promised, 0)):
                raise CheckpointError(
                    f"a copy needs {format_size(growth)} of memory, but {format_size(free)} is free"
                )
            self._promised += growth
        try:
            os.posix_fallocate(memory.descriptor, 0, size)  # slow, so not under the lock
        finally:
            with self._lock:
                self._promised -= growth
        return memory

    def evict(self, eviction: Eviction) -> None:
        with self._lock:
            for run in eviction.closed_runs - {eviction.new.run}:
                self.forget(run)
            evicted = [self._snapshots.pop(s) for s in [*self._snapshots] if eviction.evicts(s)]
            if evicted:
                linked = {f.memory for files in self._snapshots.values() for f in files.values()}
                self._spare[eviction.new.run] = {
                    name: file
                    for files in evicted
                    for name, file in files.items()
                    if file.is_copy and file.memory not in linked
                }

    def forget(self, run: str) -> None:
        with self._lock:
            self._snapshots = {key: f for key, f in self._snapshots.items() if key.run != run}
            self._spare.pop(run, None)

    def holdings(self) -> dict[SnapshotId, list[str]]:
        with self._lock:
            return {snapshot: [*files] for snapshot, files in self._snapshots.items()}

    def extents(self, snapshot: SnapshotId) -> dict[str, Extent]:
        files = self.files(snapshot).items()
        return {name: Extent(f.memory.reference, f.offset, f.size) for name, f in files}

    def read(self, snapshot: SnapshotId, name: str, offset: int, length: int) -> Any:
        """The caller on another node gets it as bytes."""
        file = self.get(snapshot, name)
        return pickle.PickleBuffer(file.memory.view(file.offset + offset, length))

    def size(self, attempt: int, session: int) -> int:
        """The bytes that it holds, except those that the ranks of that session share with it."""
        with self._lock:
            held = {
                file
                for snapshot, files in self._snapshots.items()
                for file in files.values()
                if file.is_copy or (snapshot.attempt, snapshot.session) != (attempt, session)
            }
            held.update(file for files in self._spare.values() for file in files.values())
        return sum(file.size for file in held)


@dataclass(frozen=True, repr=False)
class MemoryPath(Location):
    """A snapshot's folder or one of its files, within the agent's process."""

    tier: MemoryTier
    snapshot: SnapshotId
    expected: Mapping[str, int] = field(compare=False)

    def names(self) -> list[str]:
        return names_in(self.path, "memory", self.tier.files(self.snapshot))

    def size(self) -> int:
        return self.tier.get(self.snapshot, self._name).size

    def read_into(self, offset: int, out: memoryview) -> None:
        file = self.tier.get(self.snapshot, self._name)
        if offset + len(out) > file.size:
            raise self._cut_short(offset + len(out))
        file.memory.read_into(file.offset + offset, out)

    def write(self, chunks: Iterable[Bytes]) -> None:
        size, name = 0, self._name
        memory = self.tier.allocate(self.snapshot.run, name, self.expected.get(name, 0))
        for chunk in chunks:
            memory.write(size, chunk)
            size += len(chunk)
        self.tier.put(self.snapshot, name, MemoryFile(memory, 0, size, is_copy=True))

    def link_to(self, target: Self) -> None:
        # A rank will write its next snapshots into the memory that it shares.
        if not (file := self.tier.get(self.snapshot, self._name)).is_copy:
            raise OSError(errno.ENOTSUP, "A rank's own memory cannot be linked", self.path)
        self.tier.put(target.snapshot, target._name, file)

    def claim(self) -> bool:
        raise OSError(errno.ENOTSUP, "Only one job writes here, so nothing is claimed", self.path)

    def remove(self) -> None:
        self.tier.remove(self.snapshot, self._name)

    @property
    def _name(self) -> str:
        return self.path.partition("/")[2]


def names_in(folder: str, root: str, files: Iterable[str]) -> list[str]:
    """The entries of a folder, given the paths of all files below `root`."""
    paths = (f"{root}/{name}" for name in files)
    inside = (path.removeprefix(f"{folder}/") for path in paths if path.startswith(f"{folder}/"))
    return sorted({path.partition("/")[0] for path in inside})
