"""What a restore needs of a tier that holds snapshots."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

from orchestrator.formats.ours.history import History, Record
from orchestrator.formats.ours.manifest import Lineage
from orchestrator.storage import Location


@dataclass(frozen=True)
class WholeSnapshot(ABC):
    """A snapshot of which every file is on some node."""

    step: int
    after: tuple[int, int]  # the generation and the sequence number of the last save before it
    lineage: Lineage = field(compare=False)

    tier: ClassVar[str]  # as in `Restored`

    @abstractmethod
    def folder(self, here: str | None = None) -> Location:
        """Return it for reading on that node."""


class Wanted(NamedTuple):
    """What a restore looks for."""

    step: int | None
    history: History
    rival: Record | None  # the commit that it would take otherwise
    tried: Collection[object]


class Found(NamedTuple):
    snapshot: WholeSnapshot | None
    notes: Sequence[str] = ()  # the warnings to give
    outdated: int = 0  # snapshots on disk with a lower number have nothing that storage lacks


class Resumed(NamedTuple):
    """What the tiers learn of a restore."""

    path: str = ""
    snapshot: WholeSnapshot | None = None
    is_unsaved: bool = False  # whether training goes on from that snapshot, and storage lacks it
    outdated: int = 0  # as in `Found`


class SnapshotSource(Protocol):
    def find(self, wanted: Wanted) -> Found:
        """Find the newest snapshot of the current line, unless storage has something newer."""
