"""A snapshot in the keepers' memory, read like a checkpoint's folder."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from orchestrator.control.keepers import KeeperError, Keepers
from orchestrator.errors import DamageError, describe
from orchestrator.formats.ours.catalog import writer_of
from orchestrator.storage.base import ReadOnlyLocation
from orchestrator.storage.keeper import RECORD, Extent, Extents, Keeper, Part, PartId, SnapshotId
from orchestrator.util.shared_memory import SharedMemory

Holders = Mapping[int, tuple[str, ...]]  # for each part, the nodes that have it


class Parts:
    """Reads each part from this node's memory if it is there, and else from a peer's."""

    def __init__(
        self, keepers: Keepers, snapshot: SnapshotId, holders: Holders, here: str | None = None
    ) -> None:
        # Many ranks may queue at a keeper that has the last copy.
        self._keepers = replace(keepers, restarts_silent=False)
        self._snapshot, self._holders, self._here = snapshot, holders, here
        self._opened: dict[int, tuple[Extents, SharedMemory | None]] = {}

    @property
    def are_local(self) -> bool:
        return all(self._here in nodes for nodes in self._holders.values())

    def files(self, rank: int) -> Extents:
        return self._open(rank)[0] if rank in self._holders else {}

    def read_into(self, rank: int, offset: int, out: memoryview) -> None:
        _, memory = self._open(rank)
        with _any_doubt_is_damage():
            if memory:
                memory.read_into(offset, out)
            elif out:
                node, part = self._holders[rank][0], PartId(self._snapshot, rank)
                out[:] = self._keepers.ask(node, Keeper.read, part, offset, len(out)).data

    def _open(self, rank: int) -> tuple[Extents, SharedMemory | None]:
        if rank not in self._opened:
            nodes = self._holders[rank]
            node = next((node for node in nodes if node == self._here), nodes[0])
            with _any_doubt_is_damage():
                part = PartId(self._snapshot, rank)
                memory, files = self._keepers.ask(node, Keeper.describe, part)
                shared = SharedMemory.open(memory) if node == self._here else None
            self._opened[rank] = files, shared
        return self._opened[rank]


@dataclass(frozen=True, repr=False)
class KeptPath(ReadOnlyLocation):
    """The folder lists only the record's files. The manifest among them lists the shards."""

    root: str
    parts: Parts = field(compare=False)

    @property
    def is_local(self) -> bool:
        return self.parts.are_local

    def names(self) -> list[str]:
        paths, prefix = (f"{self.root}/{n}" for n in self.parts.files(RECORD)), f"{self.path}/"
        inside = (path.removeprefix(prefix) for path in paths if path.startswith(prefix))
        return sorted({path.partition("/")[0] for path in inside})

    def size(self) -> int:
        return self._find()[1].size

    def read_into(self, offset: int, out: memoryview) -> None:
        rank, extent = self._find()
        if offset + len(out) > extent.size:
            raise self._cut_short(offset + len(out))
        self.parts.read_into(rank, extent.offset + offset, out)

    def _find(self) -> tuple[int, Extent]:
        name = self.path.removeprefix(f"{self.root}/")
        rank = RECORD if (writer := writer_of(name)) is None else writer
        if not (extent := self.parts.files(rank).get(name)):
            raise FileNotFoundError(errno.ENOENT, "No keeper has this file", self.path)
        return rank, extent


@dataclass(frozen=True, repr=False)
class HeldFile(ReadOnlyLocation):
    """One file of a part, in its keeper's own process. `path` is its name."""

    part: Part = field(compare=False)

    def names(self) -> list[str]:
        return []

    def size(self) -> int:
        return self.part.files[self.path].size

    def read_into(self, offset: int, out: memoryview) -> None:
        if offset + len(out) > self.size():
            raise self._cut_short(offset + len(out))
        self.part.memory.read_into(self.part.files[self.path].offset + offset, out)


@contextmanager
def _any_doubt_is_damage() -> Iterator[None]:
    """Memory is only a cache, so a restore moves on where it would give up on storage."""
    try:
        yield
    except (KeeperError, OSError) as error:
        raise DamageError(describe(error)) from error
