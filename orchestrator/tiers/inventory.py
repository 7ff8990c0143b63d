"""Which snapshots of a run the nodes still have whole in memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.errors import DamageError
from orchestrator.formats.ours.history import History
from orchestrator.formats.ours.manifest import MANIFEST, Lineage, Manifest
from orchestrator.formats.ours.run import Job, SaveAttempt
from orchestrator.tiers.agent import Agents
from orchestrator.tiers.memory import MemoryTier, SnapshotId
from orchestrator.tiers.remote import SnapshotFiles, SnapshotPath
from orchestrator.tiers.retention import Retention
from orchestrator.tiers.transfer import Digests, check_file

_SLOWEST_CHECKSUMS = 200e6  # bytes a second


class RunSettings(NamedTuple):
    """What the agents must know of a run to commit one of its snapshots."""

    run: str  # its path on any node, by which its snapshots go
    folders: Mapping[str, str]  # its path on some nodes, where that may differ
    is_shared: bool
    retention: Retention
    job: Job
    has_hook: bool  # on rank 0
    timeout: float  # the Checkpointer's


class MemorySource(NamedTuple):
    """Where a job that has taken snapshots can restore one from."""

    agents: Agents
    settings: RunSettings


@dataclass(frozen=True)
class WholeSnapshot:
    """A snapshot of which every file is in some node's memory."""

    id: SnapshotId
    step: int
    after: tuple[int, int]  # the generation and the sequence number of the last save before it
    lineage: Lineage = field(compare=False)
    size: int
    holders: tuple[tuple[str, tuple[str, ...]], ...]  # each file's name, and its nodes

    def is_at_least_as_new_as(self, commit: SaveAttempt) -> bool:
        """For the same state, the snapshot wins, since memory is faster to read."""
        return self.after >= (commit.generation, commit.sequence)

    def is_current(self, history: History) -> bool:
        """False if a later commit was made after a rollback, or by a job that never restored."""
        newest = next(iter(history), None)
        if not (newest and history.head) or self.is_at_least_as_new_as(newest.attempt):
            return True
        return history.head.descends_from(self.lineage)

    def folder(self, agents: Agents, here: str | None = None) -> SnapshotPath:
        files = SnapshotFiles(agents, self.id, dict(self.holders), here)
        return SnapshotPath.of(files, format_snapshot(self.id.run, self.step))


def format_snapshot(run: str, step: int) -> str:
    return f"memory:{run}/step-{step}"


class Inventory:
    """What the agents hold just now. Those that do not answer hold nothing."""

    def __init__(self, agents: Agents) -> None:
        self.damaged: list[str] = []  # the nodes where a file has failed its checksums
        self._holders: dict[SnapshotId, dict[str, tuple[str, ...]]] = defaultdict(dict)
        answers = agents.ask_all(MemoryTier.holdings)
        self.agents = agents.only(answers)
        for node, snapshots in answers.items():
            for snapshot, names in snapshots.items():
                holders = self._holders[snapshot]
                holders.update({name: (*holders.get(name, ()), node) for name in names})

    @property
    def runs(self) -> set[str]:
        return {snapshot.run for snapshot in self._holders}

    def whole(self, run: str, verify: bool = False) -> Iterator[WholeSnapshot]:
        """Newest first. With `verify`, every byte is read, and damaged files are dropped."""
        for snapshot in sorted((each for each in self._holders if each.run == run), reverse=True):
            holders = self._holders[snapshot]
            if not (manifest := self._manifest_of(snapshot)) and MANIFEST in holders:
                self._drop_damaged(snapshot, {})
                manifest = self._manifest_of(snapshot)
            if not manifest:
                continue
            files = manifest.shards | manifest.files
            if verify and holders.keys() >= files.keys():
                self._drop_damaged(snapshot, files)
            if holders.keys() >= {MANIFEST, *files}:
                after, listed = (
                    (manifest.generation, manifest.sequence),
                    tuple(sorted(holders.items())),
                )
                lineage, size = manifest.lineage, manifest.size
                yield WholeSnapshot(snapshot, manifest.step, after, lineage, size, listed)

    def _manifest_of(self, snapshot: SnapshotId) -> Manifest | None:
        with suppress(DamageError, FileNotFoundError):
            files = SnapshotFiles(self.agents, snapshot, self._holders[snapshot])
            return Manifest.read(SnapshotPath.of(files))
        return None

    def _drop_damaged(self, snapshot: SnapshotId, files: Digests) -> None:
        """Have the agents check those files and the manifest."""
        holders, names = self._holders[snapshot], (MANIFEST, *files)
        agents = self.agents.only(node for name in names for node in holders[name])
        agents = agents.allowing(sum(file.size for file in files.values()), _SLOWEST_CHECKSUMS)
        dropped = agents.ask_all(_drop_damaged, snapshot, files)
        self.damaged += [node for node, damaged in dropped.items() if damaged]
        for name in names:
            holders[name] = tuple(n for n in holders[name] if name not in dropped.get(n, [name]))
            if not holders[name]:
                del holders[name]


def store_settings(memory: MemoryTier, settings: RunSettings) -> None:
    memory.settings[settings.run] = settings


def _drop_damaged(memory: MemoryTier, snapshot: SnapshotId, files: Digests) -> list[str]:
    folder, damaged = memory.folder(snapshot), []
    for name in memory.files(snapshot).keys() & {MANIFEST, *files}:
        try:
            Manifest.read(folder) if name == MANIFEST else check_file(folder, name, files[name])
        except (DamageError, OSError):
            (folder / name).remove()
            damaged.append(name)
    return damaged
