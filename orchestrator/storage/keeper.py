"""A keeper: it holds snapshots in one node's memory, and outlives the ranks that made them.

It only ever answers, so no keeper waits for another. A snapshot comes in parts: each rank's files,
and the record, which has the manifest and the small files.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import CheckpointError
from orchestrator.util.shared_memory import Reference, SharedMemory
from orchestrator.util.units import format_size

RECORD = -1  # in place of a rank


class SnapshotId(NamedTuple):
    """Of one run's, later ones sort last."""

    run: str
    attempt: int
    session: int
    number: int


class PartId(NamedTuple):
    snapshot: SnapshotId
    rank: int


class Extent(NamedTuple):
    """Where a file lies in its part's memory, and its digest."""

    offset: int
    size: int
    checksum: str


Extents = Mapping[str, Extent]  # by the file's name


class Turnover(NamedTuple):
    """A snapshot that is coming in, and what must stay until it is whole."""

    new: SnapshotId
    whole: SnapshotId | None  # the newest that is; None if that may be any of an earlier session
    closed_runs: frozenset[str]

    def displaces(self, part: PartId, rank: int) -> bool:
        """When that rank's part comes in."""
        old = part.snapshot
        if old.run != self.new.run:
            return old.run in self.closed_runs
        if old in (self.new, self.whole):
            return False
        if (old.attempt, old.session) == (self.new.attempt, self.new.session):
            return part.rank == rank
        return self.whole is not None and old < self.new  # a past attempt's rank may wake up


@dataclass
class Part:
    memory: SharedMemory
    files: Extents
    is_copy: bool  # otherwise, a rank of this node shares the memory
    is_complete: bool

    @property
    def size(self) -> int:
        return max((file.offset + file.size for file in self.files.values()), default=0)


class Keeper:
    def __init__(self, free_memory: Callable[[], int]) -> None:
        self.parts: dict[PartId, Part] = {}
        self.notes: dict[str, Any] = {}  # by run: what it takes to commit one of its snapshots
        self._free_memory = free_memory

    def adopt(self, turnover: Turnover, rank: int, memory: Reference, files: Extents) -> None:
        """Take a part from a rank of this node, without copying it."""
        self._make_way(turnover, rank)
        part = Part(SharedMemory.open(memory), files, is_copy=False, is_complete=True)
        self.parts[PartId(turnover.new, rank)] = part

    def begin_copy(self, turnover: Turnover, rank: int, files: Extents) -> list[str]:
        """Returns the files to `write`. The others lie in the reused memory already."""
        spare = self._make_way(turnover, rank)
        memory = spare.memory if spare else SharedMemory.create(0)
        part = Part(memory, files, is_copy=True, is_complete=False)
        if (growth := part.size - (spare.size if spare else 0)) > 0:
            promised = sum(other.size for other in self.parts.values() if not other.is_complete)
            if growth > (free := max(self._free_memory() - promised, 0)):
                raise CheckpointError(
                    f"a copy needs {format_size(growth)} of memory, but {format_size(free)} is free"
                )
        self.parts[PartId(turnover.new, rank)] = part
        present = spare.files if spare and spare.is_complete else {}
        return [name for name, extent in files.items() if present.get(name) != extent]

    def write(self, part: PartId, offset: int, data: NDArray[np.uint8]) -> None:
        self.parts[part].memory.write(offset, data.data)

    def end_copy(self, part: PartId) -> None:
        self.parts[part].is_complete = True

    def forget(self, run: str) -> None:
        self.parts = {key: part for key, part in self.parts.items() if key.snapshot.run != run}

    def holdings(self) -> list[PartId]:
        return [key for key, part in self.parts.items() if part.is_complete]

    def describe(self, part: PartId) -> tuple[Reference, Extents]:
        return self.parts[part].memory.reference, self.parts[part].files

    def read(self, part: PartId, offset: int, length: int) -> NDArray[np.uint8]:
        return np.asarray(self.parts[part].memory.view(offset, length))

    def size(self, attempt: int, session: int) -> int:
        """Of all that it holds, but for what the ranks of that session share with it."""
        return sum(
            part.size
            for (snapshot, _), part in self.parts.items()
            if part.is_copy or (snapshot.attempt, snapshot.session) != (attempt, session)
        )

    def _make_way(self, turnover: Turnover, rank: int) -> Part | None:
        """Returns an earlier copy of that rank's, since memory is slow to get."""
        spare = None
        for key in [key for key in self.parts if turnover.displaces(key, rank)]:
            part = self.parts.pop(key)
            if part.is_copy and (key.snapshot.run, key.rank) == (turnover.new.run, rank):
                spare = part
        return spare
