"""Finds the newest whole snapshot of the current line on the nodes' disks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from orchestrator.errors import CheckpointError, DamageError, describe, format_list
from orchestrator.formats.ours.catalog import writer_of
from orchestrator.formats.ours.history import Record
from orchestrator.formats.ours.manifest import MANIFEST, Lineage, Manifest, Origin
from orchestrator.formats.ours.run import UPLOADED, SaveAttempt
from orchestrator.storage import Location
from orchestrator.storage.local import LocalPath
from orchestrator.storage.pooled import Pooled
from orchestrator.tiers.local.disk import snapshots_in
from orchestrator.tiers.remote import call_at
from orchestrator.tiers.snapshots import Found, Wanted, WholeSnapshot
from orchestrator.util.threads import prefetch_map

_DISKS_AT_ONCE = 16

Listing = dict[str, dict[str, int]]  # of one disk: the sizes of each snapshot's files


@dataclass(frozen=True, repr=False)
class _SnapshotFolder(Pooled):
    """Knows which disks have each file, so that no rank has to ask them all."""

    holders: Mapping[str, Sequence[int]] = field(default_factory=dict, compare=False)

    def __truediv__(self, name: str) -> Self:
        members = [self.members[index] for index in self.holders.get(name, ())] or self.members
        return Pooled.__truediv__(replace(self, members=tuple(members), holders={}), name)


@dataclass(frozen=True)
class LocalSnapshot(WholeSnapshot):
    number: int  # the sequence number in its name
    origin: Origin
    is_uploaded: bool = field(compare=False)
    files: Location = field(compare=False)

    tier = "local"

    def folder(self, here: str | None = None) -> Location:
        return self.files

    def has_lost_commit(self, head: Record | None) -> bool:
        """Return whether a commit that it knows of has been deleted, as for a rollback by hand."""
        known = self.after if self.is_uploaded else self.origin.newest_commit
        return known > (head.attempt.position if head else (0, 0))

    def is_current(self, head: Record | None) -> bool:
        """Return whether it is on the line of the run's newest commit, or begins a later one."""
        if not (head and head.lineage) or self.origin.newest_commit == head.attempt.position:
            return True
        return self.is_related_to(head.lineage)

    def is_related_to(self, other: Lineage) -> bool:
        return self.lineage.descends_from(other) or other.descends_from(self.lineage)

    def is_at_least_as_new_as(self, commit: Record | None) -> bool:
        """For the same state, the snapshot wins, since it is faster to read."""
        if not commit or self.origin.newest_commit >= commit.attempt.position:
            return True
        return bool(commit.lineage and self.lineage.descends_from(commit.lineage))


_Listed = tuple[LocalSnapshot, list[str]]  # with the nodes whose files no disk has


@dataclass
class LocalSource:
    """A run's folder on every disk that the job can reach."""

    mount: Callable[[], Sequence[Location]]
    disks: Sequence[Location] = ()  # as of the last look

    def find(self, wanted: Wanted) -> Found:
        self.disks, doubts = self.mount(), list[str]()
        listings = [*prefetch_map(partial(_listing_of, doubts), self.disks, _DISKS_AT_ONCE)]
        named = (SaveAttempt.named(name, self.disks[0]) for each in listings for name in each)
        attempts = sorted({*filter(None, named)}, reverse=True)
        line = [*_line_of([*self._snapshots(attempts, listings, doubts)], wanted)]
        is_outdated = not line or (wanted.rival and wanted.rival.id == line[0][0].lineage.id)
        outdated = attempts[0].sequence + 1 if attempts and is_outdated and not doubts else 0
        notes = [f"could not read all snapshots: {doubt}" for doubt in doubts[:1]]
        for snapshot, lacking in line:
            if snapshot in wanted.tried or wanted.step not in (None, snapshot.step):
                continue
            if not lacking:
                return Found(snapshot, notes, outdated)
            if not (notes or is_outdated):
                notes.append(
                    f"passed over the snapshot of step {snapshot.step}, since no node of the job "
                    f"has all the files that {format_list(lacking)} wrote"
                )
        return Found(None, notes, outdated)

    def _snapshots(
        self, attempts: list[SaveAttempt], listings: list[Listing], doubts: list[str]
    ) -> Iterator[_Listed]:
        """Yield those that have a manifest."""
        for attempt in attempts:
            sizes = [listing.get(attempt.name, {}) for listing in listings]
            members = tuple(disk / attempt.name for disk in self.disks)
            committed = [index for index, own in enumerate(sizes) if MANIFEST in own]
            folder = _SnapshotFolder(attempt.folder.path, members, {MANIFEST: committed})
            if not (committed and (manifest := _manifest_of(doubts, folder)) and manifest.origin):
                continue
            files, holders = manifest.shards | manifest.files, defaultdict(list)
            for index, own in enumerate(sizes):
                for name, size in own.items():
                    if name == MANIFEST or (name in files and files[name].size == size):
                        holders[name].append(index)
            lacking = {manifest.nodes[writer_of(name) or 0] for name in files.keys() - holders}
            common = manifest.step, (manifest.generation, manifest.sequence), manifest.lineage
            folder = replace(folder, holders=dict(holders))
            own_facts = attempt.sequence, manifest.origin, any(UPLOADED in own for own in sizes)
            yield LocalSnapshot(*common, *own_facts, folder), sorted(lacking)


def _line_of(newest_first: Sequence[_Listed], wanted: Wanted) -> Iterator[_Listed]:
    """Yield the snapshots of the current line that are no older than the commit to beat."""
    head, newest = next(iter(wanted.history), None), None
    undone = [each.lineage for each, _ in newest_first if each.has_lost_commit(head)]
    for snapshot, lacking in newest_first:
        is_current = snapshot.is_current(head) and not any(map(snapshot.is_related_to, undone))
        is_current &= not wanted.history.abandons_snapshot(snapshot.after[0], snapshot.lineage)
        if is_current and snapshot.is_at_least_as_new_as(wanted.rival):
            # A rollback that has not been saved yet shows only in the newest snapshot.
            newest = newest or snapshot.lineage
            if newest.descends_from(snapshot.lineage):
                yield snapshot, lacking


def _manifest_of(doubts: list[str], folder: Location) -> Manifest | None:
    with _noting(doubts):
        return Manifest.read(folder)
    return None


def _listing_of(doubts: list[str], disk: Location) -> Listing:
    """A disk that fails or does not answer holds nothing."""
    with _noting(doubts):
        return call_at(disk, _list)
    return {}


@contextmanager
def _noting(doubts: list[str]) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        pass  # a live job has just deleted it
    except (CheckpointError, OSError) as error:
        doubts.append(describe(error))


def _list(folder: LocalPath) -> Listing:
    return {each.name: dict(_sizes_below(each.folder)) for each in snapshots_in(folder)}


def _sizes_below(folder: Location) -> Iterator[tuple[str, int]]:
    for name in folder.names():
        # A job may be deleting it, or it may not be ours.
        with suppress(FileNotFoundError, IsADirectoryError, DamageError):
            if not (entry := folder / name).is_folder():
                yield name, entry.size()
            elif not entry.is_link():
                yield from ((f"{name}/{path}", size) for path, size in _sizes_below(entry))
