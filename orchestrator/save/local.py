"""Snapshots in the local tier, and the steps that put one on its node's disk and the next."""

import logging
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from orchestrator.control.dag import from_first_rank
from orchestrator.control.messages import Timeline
from orchestrator.control.plan import TIMELINE, Output, PlanBuilder, combine
from orchestrator.control.session import Session
from orchestrator.control.world import FIRST, NODE, RankInfo
from orchestrator.errors import CheckpointError, describe, printable
from orchestrator.formats.ours.catalog import writer_of
from orchestrator.formats.ours.manifest import Manifest, Origin
from orchestrator.formats.ours.run import SaveAttempt
from orchestrator.run.calls import Calls
from orchestrator.run.writer import RunWriter, SaveRequest, Target
from orchestrator.save.buffer import BufferPool
from orchestrator.save.commit import Contents, make_manifest
from orchestrator.save.comparing import Unequal
from orchestrator.save.describing import Rendered
from orchestrator.save.files import WrittenShard
from orchestrator.save.planning import DiskSpace
from orchestrator.save.reports import (
    CommittedSnapshot,
    Outcome,
    Written,
    collect,
    first_fault,
    for_monitoring,
)
from orchestrator.save.resumed_upload import ResumedUpload, plan_resumed_upload
from orchestrator.save.snapshot import Snapshot, add_fingerprints
from orchestrator.save.tier import SnapshotRequest, SnapshotTier, Staged, check_resumable
from orchestrator.save.upload import Upload
from orchestrator.save.writing import Streamed, add_streaming, write_main, write_shards
from orchestrator.tiers import transfer
from orchestrator.tiers.inventory import RunSettings
from orchestrator.tiers.local.disk import GENERATION
from orchestrator.tiers.local.finding import LocalSnapshot, LocalSource
from orchestrator.tiers.local.folder import NodeFolder
from orchestrator.tiers.snapshots import Resumed
from orchestrator.util.lease import Leased
from orchestrator.util.threads import spawn

log = logging.getLogger("orchestrator")


@dataclass(frozen=True)
class LocalRequest(SnapshotRequest):
    rank: RankInfo
    writer: RunWriter
    folder: NodeFolder
    target: Target
    make_room: Callable[[], None]

    def add_steps(self, plan: PlanBuilder, staged: Staged) -> Output[Outcome]:
        snapshot, target = staged.snapshot, self.target
        names = plan.decide(
            from_first_rank, plan.step(name_files, snapshot, staged.rendered, on=FIRST)
        )
        begun = plan.step(self.begin_locally, names, on=NODE)
        streamed = add_streaming(plan, staged.unbuffered, target, [begun]) or staged.streamed
        unequal = add_fingerprints(plan, snapshot)
        written = plan.step(self.write_locally, snapshot, streamed, unequal, after=[begun])
        small_files = plan.step(
            write_main, snapshot, staged.rendered, target, on=FIRST, after=[begun]
        )
        contents = combine(Contents, plan.decide(collect, written), small_files)
        described = plan.step(self.describe, contents, TIMELINE, on=FIRST)
        shared = plan.decide(from_first_rank, described)
        copied = plan.step(self.copy_from_neighbour, shared.map(lambda each: each[0]), on=NODE)
        fault = plan.decide(first_fault, copied)
        plan.decide(for_monitoring, plan.step(self.commit_locally, shared, on=NODE, after=[fault]))
        return fault.map(lambda fault: Outcome(str(target.folder), without_copy=fault))

    def begin_locally(self, small_files: list[str]) -> None:
        self.make_room()
        if self.folder.is_first_on_disk:
            self.target.attempt.begin(small_files, self.save.lineage)

    def write_locally(
        self, leased: Leased[Snapshot], streamed: Streamed | None, unequal: Unequal
    ) -> Written:
        written = write_shards(leased, self.target, streamed, unequal)
        if self.upload:
            folder, digests = self.target.folder, written.shards.digests.items()
            with leased.lease() as snapshot:
                shards = {name: WrittenShard(folder / name, digest) for name, digest in digests}
                self.upload.give(snapshot.moved_to(shards, written))
        return written

    def describe(self, contents: Contents, timeline: Timeline) -> tuple[Manifest, float]:
        """Make the manifest, which every disk gets. Return it with the stall."""
        check_resumable(contents.ranks)
        save, origin = self.save, Origin(self.writer.newest_commit, is_save=bool(self.upload))
        position = self.writer.position(save.step, save.sequence)
        manifest = make_manifest(self.rank, position, contents, save, timeline)
        return replace(manifest, origin=origin), contents.ranks.stall

    def copy_from_neighbour(self, manifest: Manifest) -> str | None:
        """Copy the files of the disk before this one. If that fails, say why: they stand there."""
        target = self.target
        for ranks in self.folder.neighbours:
            files = _files_of(ranks, manifest)
            try:
                source = self.folder.disk_of(ranks[0]) / target.attempt.name
                transfer.copy(files, source, target.folder, target.previous, streams=len(ranks))
            except (OSError, CheckpointError) as error:
                for name in files:  # a full disk still has to take the manifest
                    (target.folder / name).remove()
                return f"{self.rank.node} could not copy its neighbour's files: {describe(error)}"
        return None

    def commit_locally(self, described: tuple[Manifest, float]) -> CommittedSnapshot:
        (manifest, stall), folder = described, self.target.folder
        if self.folder.is_first_on_disk:
            own = _files_of(self.folder.own_ranks, manifest)
            transfer.commit(folder, manifest, own, small_files=own)
        return CommittedSnapshot(str(folder), manifest.step, stall)


def name_files(leased: Leased[Snapshot], rendered: Rendered | None) -> list[str]:
    with leased.lease() as snapshot:
        return [*snapshot.describe(rendered).files]


def _files_of(ranks: Collection[int], manifest: Manifest) -> transfer.Digests:
    """Return the files that these ranks have written. The small ones are rank 0's."""
    shards = {name: file for name, file in manifest.shards.items() if writer_of(name) in ranks}
    return shards | (manifest.files if 0 in ranks else {})


class LocalSnapshots(SnapshotTier[LocalRequest]):
    """Every save and snapshot is written to the node's disk, which frees the rank's one buffer."""

    def __init__(
        self,
        session: Session,
        writer: RunWriter,
        calls: Calls,
        folder: NodeFolder,
        settings: RunSettings,
    ) -> None:
        super().__init__(session, writer, calls)
        self.is_in_use = True
        self._folder, self._settings = folder, settings
        self._sequence = folder.disks.first_sequence - 1  # of the last one that was begun
        self._whole: SaveAttempt | None = None
        self._upload: Upload | None = None  # the last
        self._lent: list[Future[Any]] = []
        self._newest: int | None = None  # the one that has the state that the job is at
        self._outdated = 0  # those before this number add nothing to storage

    @property
    def is_busy(self) -> bool:
        return super().is_busy or not all(each.done() for each in self._lent)

    @property
    def source(self) -> LocalSource:
        return self._folder.source

    def request(self, save: SaveRequest, is_save: bool) -> LocalRequest:
        self._newest = self._sequence = self._sequence + 1
        attempt = self._attempt(self._sequence, save.step)
        previous = self._whole.folder if self._whole and self._writer.reuses else None
        target = Target(attempt, "", previous, link_depth=self._sequence)
        spared = {self._whole.sequence} if self._whole else set()
        if self._upload and not self._upload.is_over:
            spared.add(self._upload.target.attempt.sequence)
        rank, writer, folder = self._session.rank, self._writer, self._folder
        make_room, upload = partial(folder.make_room, self._sequence, spared), None
        if is_save:
            upload = self._upload = Upload(self._session, target, make_room)
        return LocalRequest(save, rank, writer, folder, target, make_room, upload=upload)

    def measure_capacity(self, buffers: BufferPool) -> DiskSpace | None:
        if not (folder := self._folder).is_first_on_disk:
            return None
        ranks = [*chain(folder.own_ranks, *folder.neighbours)]
        return DiskSpace(str(folder.disks.folder.parent), folder.room(), ranks)

    def lend_buffer(self, until: Future[Any]) -> None:
        self._lent = [until]

    def make_way(self, buffers: BufferPool) -> None:
        """An export keeps the one buffer, and so does a save whose files the disk has refused."""
        self.settle()
        self._session.runtime.wait(self._lent)

    def go_on_from(self, resumed: Resumed) -> None:
        self._outdated, self._folder.restored_from = resumed.outdated, resumed.path
        if isinstance(restored := resumed.snapshot, LocalSnapshot):
            self._whole = self._whole or self._attempt(restored.number, restored.step)

    def resume_upload(self, resumed: Resumed) -> ResumedUpload | None:
        is_owed = resumed.is_unsaved and self._newest is None  # this job's own failure has raised
        restored = resumed.snapshot
        if not (is_owed and isinstance(restored, LocalSnapshot) and restored.origin.is_save):
            return None
        target = Target(self._attempt(restored.number, restored.step), "", None)
        self._newest, self._upload = restored.number, Upload(self._session, target)
        context = self._session.rank, self._writer, self._settings, self._folder
        return plan_resumed_upload(*context, restored, self._upload)

    def close(self, has_ended_well: bool) -> None:
        upload = self._upload
        is_saved = upload and upload.is_stored and upload.target.attempt.sequence == self._newest
        own = self._sequence + 1 if has_ended_well and is_saved else 0
        leaving = spawn(partial(self._folder.leave, own, self._outdated if has_ended_well else 0))
        if not self._session.runtime.wait([leaving], self._session.timeout) or leaving.exception():
            reason = leaving.exception() if leaving.done() else "the disk is stuck"
            log.warning(printable(f"could not clear {self._folder.disks.folder}: {reason}"))

    def _keep(self, request: LocalRequest, taken: Leased[Snapshot]) -> None:
        self._whole = request.target.attempt

    def _attempt(self, sequence: int, step: int) -> SaveAttempt:
        return SaveAttempt(GENERATION, sequence, step, self._folder.disks.folder)
