"""The memory tier of one node: snapshots as folders of files, which its agent holds."""

import errno
import logging
import mmap
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.catalog import writer_of
from orchestrator.formats.ours.manifest import MANIFEST
from orchestrator.storage.base import Bytes, Location
from orchestrator.storage.local import send_file
from orchestrator.util.memory import private_memory
from orchestrator.util.shared_memory import Reference, SharedMemory
from orchestrator.util.units import format_size

_MADV_FREE = 8  # conda's builds of Python lack the name

log = logging.getLogger("orchestrator")


class SnapshotId(NamedTuple):
    """Among the snapshots of one run, later ones sort last."""

    run: str
    attempt: int
    session: int
    number: int

    def precedes(self, other: "SnapshotId") -> bool:
        return self.run == other.run and self < other

    def is_of_session(self, other: "SnapshotId") -> bool:
        return (self.attempt, self.session) == (other.attempt, other.session)


class Extent(NamedTuple):
    """Where a file lies in memory."""

    memory: Reference | None  # if another process of the node can open it
    offset: int
    size: int


class Eviction(NamedTuple):
    """Which snapshots make way for a new one. No node can tell by itself which are whole."""

    new: SnapshotId
    whole: SnapshotId | None  # the newest that is; None if that may be any of an earlier session
    closed_runs: frozenset[str]

    def evicts(self, old: SnapshotId) -> bool:
        is_known = old.is_of_session(self.new) or self.whole is not None
        return old.precedes(self.new) and old != self.whole and is_known


class MemoryFile(NamedTuple):
    # A rank of this node shares its own. Copies lie in private memory, which is faster to fill.
    memory: SharedMemory | mmap.mmap
    offset: int
    size: int

    @property
    def is_copy(self) -> bool:
        return isinstance(self.memory, mmap.mmap)


class MemoryTier:
    """The snapshots that one node's agent holds. Any thread may call it."""

    def __init__(self, free_memory: Callable[[], int]) -> None:
        self.settings: dict[str, Any] = {}  # by run: what it takes to commit one of its snapshots
        self._free_memory = free_memory
        self._lock = threading.RLock()
        self._promised = 0  # bytes that copies are filling just now
        self._snapshots: dict[SnapshotId, dict[str, MemoryFile]] = {}
        # By run and name: the memory of evicted copies, which spares the next ones fresh pages.
        # It counts as free, and the kernel takes it back if anything else needs it.
        self._spare: dict[str, dict[str, mmap.mmap]] = {}
        self._has_warned = False

    def folder(self, snapshot: SnapshotId) -> "MemoryPath":
        return MemoryPath("memory", self, snapshot)

    def file(self, snapshot: SnapshotId, name: str) -> "MemoryPath":
        return self.folder(snapshot) / name

    def adopt(self, eviction: Eviction, files: Mapping[str, Extent]) -> None:
        """Take files of the new snapshot from a rank of this node, without copying them."""
        self.evict(eviction)
        opened = {memory: SharedMemory.open(memory) for memory, _, _ in files.values() if memory}
        for name, (memory, offset, size) in files.items():
            assert memory
            self.put(eviction.new, name, MemoryFile(opened[memory], offset, size))

    def give_back(self, snapshot: SnapshotId, rank: int) -> None:
        """Let go of a rank's own shards, since it is about to write over them."""
        self._drop(lambda old, name, file: old == snapshot and writer_of(name) == rank)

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

    @contextmanager
    def filling(self, snapshot: SnapshotId, name: str, size: int) -> Iterator[memoryview]:
        """Give memory for a copy, which becomes the snapshot's file at the end of the block."""
        with self._lock:
            memory = self._allocate(snapshot, name, size)
            self._promised += size
        try:
            yield memoryview(memory)[:size]
        finally:
            with self._lock:
                self._promised -= size
        self.put(snapshot, name, MemoryFile(memory, 0, size))

    def evict(self, eviction: Eviction) -> None:
        with self._lock:
            for run in eviction.closed_runs - {eviction.new.run}:
                self.forget(run)
            self._drop(lambda old, name, file: eviction.evicts(old))

    def trim(self, whole: SnapshotId) -> None:
        """Free what older snapshots take, once this one has all its copies.

        The buffers of the ranks that are running cost nothing more, so those files stay.
        """

        def is_freed(old: SnapshotId, name: str, file: MemoryFile) -> bool:
            stays = old.is_of_session(whole) and (name == MANIFEST or not file.is_copy)
            return old.precedes(whole) and not stays

        self._drop(is_freed)

    def forget(self, run: str) -> None:
        with self._lock:
            self._snapshots = {key: f for key, f in self._snapshots.items() if key.run != run}
            self._spare.pop(run, None)

    def holdings(self) -> dict[SnapshotId, list[str]]:
        with self._lock:
            return {snapshot: [*files] for snapshot, files in self._snapshots.items()}

    def extents(self, snapshot: SnapshotId) -> dict[str, Extent]:
        return {
            name: Extent(memory.reference if isinstance(memory, SharedMemory) else None, *span)
            for name, (memory, *span) in self.files(snapshot).items()
        }

    def size(self, attempt: int, session: int) -> int:
        """The bytes that it holds, except those that the ranks of that session share with it."""
        with self._lock:
            held = {
                file
                for snapshot, files in self._snapshots.items()
                for file in files.values()
                if file.is_copy or (snapshot.attempt, snapshot.session) != (attempt, session)
            }
        return sum(file.size for file in held)

    def _allocate(self, new: SnapshotId, name: str, size: int) -> mmap.mmap:
        """Find memory beside the older copies or, on a node with no room for both, in theirs."""

        def room() -> int:
            return max(self._free_memory() - self._promised, 0)

        def take_spare() -> mmap.mmap | None:
            spare = self._spare.get(new.run, {}).pop(name, None)
            return spare if spare and len(spare) >= size else None

        def drop_copies(only: str | None) -> bool:
            return self._drop(
                lambda old, other, file: (
                    old.precedes(new) and file.is_copy and only in (None, other)
                )
            )

        if size > room():
            if drop_copies(name) and (replaced := take_spare()):
                self._warn_of_little_room()
                return replaced
            drop_copies(None)  # after a restart, other ranks' files come
            if size > (free := room()):
                raise CheckpointError(
                    f"a copy needs {format_size(size)} of memory, but {format_size(free)} is free"
                )
        return take_spare() or private_memory(size)

    def _warn_of_little_room(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "this node has no memory to spare, so each copy of a snapshot replaces the last. "
                "If a node is lost during that copy, the job goes on from its last save."
            )

    def _drop(self, is_dropped: Callable[[SnapshotId, str, MemoryFile], bool]) -> bool:
        """Remove files, and make spares of those that were copies. Return whether any went."""
        with self._lock:
            dropped = [
                (snapshot, name, files.pop(name).memory)
                for snapshot, files in self._snapshots.items()
                for name, file in [*files.items()]
                if is_dropped(snapshot, name, file)
            ]
            self._snapshots = {key: files for key, files in self._snapshots.items() if files}
            linked = {f.memory for files in self._snapshots.values() for f in files.values()}
            for snapshot, name, memory in dropped:
                if isinstance(memory, mmap.mmap) and memory not in linked:
                    memory.madvise(_MADV_FREE)
                    self._spare.setdefault(snapshot.run, {})[name] = memory
            return bool(dropped)


@dataclass(frozen=True, repr=False)
class MemoryPath(Location):
    """A snapshot's folder or one of its files, within the agent's process."""

    tier: MemoryTier
    snapshot: SnapshotId

    def names(self) -> list[str]:
        return names_in(self.path, "memory", self.tier.files(self.snapshot))

    def size(self) -> int:
        return self._file.size

    def read_into(self, offset: int, out: memoryview) -> None:
        self.check_holds(offset + len(out))
        memory, start, _ = self._file
        if isinstance(memory, SharedMemory):
            memory.read_into(start + offset, out)
        else:
            out[:] = memoryview(memory)[offset : offset + len(out)]

    def send_to(self, connected: socket.socket, offset: int, length: int) -> None:
        memory, start, _ = self._file
        if isinstance(memory, SharedMemory):
            send_file(connected, memory.descriptor, start + offset, length)
        else:
            connected.sendall(memoryview(memory)[offset : offset + length])

    def write(self, chunks: Iterable[Bytes]) -> None:
        data = b"".join(chunks)
        with self.tier.filling(self.snapshot, self._name, len(data)) as out:
            out[:] = data

    def write_from(self, source: Location, size: int) -> None:
        with self.tier.filling(self.snapshot, self._name, size) as out:
            source.read_into(0, out)

    def link_to(self, target: Self) -> None:
        # A rank will write its next snapshots into the memory that it shares.
        if not (file := self._file).is_copy:
            raise OSError(errno.ENOTSUP, "A rank's own memory cannot be linked", self.path)
        self.tier.put(target.snapshot, target._name, file)

    def claim(self) -> bool:
        raise OSError(errno.ENOTSUP, "Only one job writes here, so nothing is claimed", self.path)

    def remove(self) -> None:
        self.tier.remove(self.snapshot, self._name)

    @property
    def _name(self) -> str:
        return self.path.partition("/")[2]

    @property
    def _file(self) -> MemoryFile:
        return self.tier.get(self.snapshot, self._name)


def names_in(folder: str, root: str, files: Iterable[str]) -> list[str]:
    """The entries of a folder, given the paths of all files below `root`."""
    paths = (f"{root}/{name}" for name in files)
    inside = (path.removeprefix(f"{folder}/") for path in paths if path.startswith(f"{folder}/"))
    return sorted({path.partition("/")[0] for path in inside})
