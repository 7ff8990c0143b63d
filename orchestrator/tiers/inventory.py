"""Which snapshots of a run the nodes still have whole in memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.errors import DamageError
from orchestrator.formats.ours.generations import Job
from orchestrator.formats.ours.history import History
from orchestrator.formats.ours.manifest import MANIFEST, Manifest
from orchestrator.formats.ours.run import SaveAttempt
from orchestrator.tiers.agent import Agents
from orchestrator.tiers.memory import MemoryTier, SnapshotId
from orchestrator.tiers.remote import SnapshotFiles, SnapshotPath
from orchestrator.tiers.retention import Retention
from orchestrator.tiers.snapshots import Found, Wanted, WholeSnapshot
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


@dataclass(frozen=True)
class MemorySnapshot(WholeSnapshot):
    id: SnapshotId
    size: int
    holders: tuple[tuple[str, tuple[str, ...]], ...]  # each file's name, and its nodes
    agents: Agents = field(compare=False)

    tier = "memory"

    def is_at_least_as_new_as(self, commit: SaveAttempt) -> bool:
        """For the same state, the snapshot wins, since memory is faster to read."""
        return self.after >= commit.position

    def is_current(self, history: History) -> bool:
        """False if a later commit was made after a rollback, or by a job that never restored."""
        newest = next(iter(history), None)
        if not (newest and history.head) or self.is_at_least_as_new_as(newest.attempt):
            return True
        return history.head.descends_from(self.lineage)

    def folder(self, here: str | None = None) -> SnapshotPath:
        files = SnapshotFiles(self.agents, self.id, dict(self.holders), here)
        return SnapshotPath.of(files, format_snapshot(self.id.run, self.step))


class MemorySource(NamedTuple):
    """Where a job that has taken snapshots can restore one from."""

    agents: Agents
    settings: RunSettings

    def find(self, wanted: Wanted) -> Found:
        step, history, rival, tried = wanted
        inventory, run = Inventory(self.agents), self.settings.run
        inventory.agents.ask_all(store_settings, self.settings)
        # A load that meets damage has overwritten weights, and then it is too late to start from 0.
        verify = not rival or any(isinstance(each, MemorySnapshot) for each in tried)
        whole = (snapshot for snapshot in inventory.whole(run, verify) if snapshot not in tried)
        snapshot = next((snapshot for snapshot in whole if step in (None, snapshot.step)), None)
        notes = [f"a snapshot in the memory of {node} is damaged" for node in {*inventory.damaged}]
        if not snapshot and step is None and (run in inventory.runs or not inventory.runs):
            notes.append(
                "no snapshot in memory is whole any more, so the steps since the last save are lost"
            )
        if not snapshot or (rival and not snapshot.is_at_least_as_new_as(rival.attempt)):
            return Found(None, notes)
        if step is None and history.abandons_snapshot(snapshot.after[0], snapshot.lineage):
            return Found(None, notes)
        return Found(snapshot if step is not None or snapshot.is_current(history) else None, notes)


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

    def whole(self, run: str, verify: bool = False) -> Iterator[MemorySnapshot]:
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
                common = manifest.step, (manifest.generation, manifest.sequence), manifest.lineage
                listed = tuple(sorted(holders.items()))
                yield MemorySnapshot(*common, snapshot, manifest.size, listed, self.agents)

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
