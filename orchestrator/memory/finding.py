"""Which snapshots of a run the keepers still have whole."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.control.keepers import Keepers
from orchestrator.errors import DamageError
from orchestrator.formats.ours.catalog import writer_of
from orchestrator.formats.ours.history import History
from orchestrator.formats.ours.lineage import Lineage
from orchestrator.formats.ours.manifest import Manifest
from orchestrator.formats.ours.run import Attempt, Job
from orchestrator.formats.ours.shard import FileDigest, ShardReader, checksum
from orchestrator.memory.folder import HeldFile, KeptPath, Parts
from orchestrator.run.retention import Retention
from orchestrator.storage.keeper import RECORD, Keeper, Part, PartId, SnapshotId

_SLOWEST_CHECKSUMS = 200e6  # bytes a second


class RunNote(NamedTuple):
    """What the keepers must know of a run to commit one of its snapshots."""

    run: str  # its path on any node, by which its snapshots go
    folders: Mapping[str, str]  # its path on some nodes, where that may differ
    is_shared: bool
    retention: Retention
    job: Job
    has_hook: bool  # on rank 0


@dataclass(frozen=True)
class Kept:
    """A snapshot of which every part is on some node."""

    id: SnapshotId
    step: int
    after: tuple[int, int]  # the epoch and the sequence number of the last save before it
    lineage: Lineage = field(compare=False)
    size: int
    holders: tuple[tuple[int, tuple[str, ...]], ...]  # each part's rank, and its nodes

    def is_newer_than(self, commit: Attempt) -> bool:
        """Or the same: memory is faster to read."""
        return self.after >= (commit.epoch, commit.sequence)

    def is_current(self, history: History) -> bool:
        """False if a later commit was made after a rollback, or by a job that never restored."""
        newest = next(iter(history), None)
        if not (newest and history.head) or self.is_newer_than(newest.attempt):
            return True
        return history.head.descends_from(self.lineage)

    def folder(self, keepers: Keepers, here: str | None = None) -> KeptPath:
        root = format_snapshot(self.id.run, self.step)
        return KeptPath(root, root, Parts(keepers, self.id, dict(self.holders), here))


def format_snapshot(run: str, step: int) -> str:
    return f"memory:{run}/step-{step}"


class Survey:
    """What the keepers hold just now. Those that do not answer hold nothing."""

    def __init__(self, keepers: Keepers) -> None:
        self.damaged: list[str] = []  # the nodes where a part has failed its checksums
        self._holders: dict[SnapshotId, dict[int, tuple[str, ...]]] = defaultdict(dict)
        answers = keepers.ask_all(Keeper.holdings)
        self.keepers = keepers.only(answers)
        for node, parts in answers.items():
            for snapshot, rank in parts:
                self._holders[snapshot][rank] = (*self._holders[snapshot].get(rank, ()), node)

    @property
    def runs(self) -> set[str]:
        return {snapshot.run for snapshot in self._holders}

    def whole(self, run: str, verify: bool = False) -> Iterator[Kept]:
        """Newest first. With `verify`, every byte is read, and damaged parts are dropped."""
        for snapshot in sorted((each for each in self._holders if each.run == run), reverse=True):
            kept = self._as_whole(snapshot)
            if verify or (not kept and RECORD in self._holders[snapshot]):
                self._scrub(snapshot, kept.size if kept else 0)
                kept = self._as_whole(snapshot)
            if kept:
                yield kept

    def _as_whole(self, snapshot: SnapshotId) -> Kept | None:
        holders = self._holders[snapshot]
        with suppress(DamageError, FileNotFoundError):
            manifest = Manifest.read(KeptPath("m", "m", Parts(self.keepers, snapshot, holders)))
            if all(writer_of(name) in holders for name in manifest.shards):
                after, listed = (manifest.epoch, manifest.sequence), tuple(sorted(holders.items()))
                return Kept(snapshot, manifest.step, after, manifest.lineage, manifest.size, listed)
        return None

    def _scrub(self, snapshot: SnapshotId, size: int) -> None:
        """Without a size, only the record is looked at."""
        holders = self._holders[snapshot]
        parts = [PartId(snapshot, rank) for rank in (holders if size else {RECORD} & {*holders})]
        keepers = self.keepers.only(node for part in parts for node in holders[part.rank])
        dropped = keepers.allowing(size, _SLOWEST_CHECKSUMS).ask_all(_drop_damaged, parts)
        self.damaged += [node for node, ranks in dropped.items() if ranks]
        for _, rank in parts:
            holders[rank] = tuple(n for n in holders[rank] if rank not in dropped.get(n, [rank]))
            if not holders[rank]:
                del holders[rank]


def leave_note(keeper: Keeper, note: RunNote) -> None:
    keeper.notes[note.run] = note


def _drop_damaged(keeper: Keeper, parts: list[PartId]) -> list[int]:
    damaged = [key for key in parts if key in keeper.parts and not _is_sound(keeper.parts[key])]
    for key in damaged:
        del keeper.parts[key]
    return [key.rank for key in damaged]


def _is_sound(part: Part) -> bool:
    try:
        for name, extent in part.files.items():
            file = HeldFile(name, part)
            if writer_of(name) is not None:
                ShardReader(file, FileDigest(extent.size, extent.checksum)).verify()
            elif checksum(file.read()) != extent.checksum:
                return False
    except (DamageError, OSError):
        return False
    return True
