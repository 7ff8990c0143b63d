"""With a `snapshot_path`, a save is written to the node's disk and uploaded from there."""

import logging
from collections.abc import Collection
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce

from orchestrator.control.dag import from_own_main
from orchestrator.control.plan import Plan, PlanBuilder
from orchestrator.control.world import MAIN, NODE, RankInfo
from orchestrator.errors import CheckpointError, describe, printable
from orchestrator.formats.ours.catalog import writer_of
from orchestrator.formats.ours.manifest import Manifest
from orchestrator.formats.ours.run import UPLOADED
from orchestrator.formats.ours.shard import FileDigest
from orchestrator.run.node_folder import NodeFolder
from orchestrator.run.writer import RunWriter, Target
from orchestrator.save.reports import Outcome, first_fault
from orchestrator.save.snapshot import Snapshot
from orchestrator.save.writing import Streamed
from orchestrator.storage import Location
from orchestrator.storage.pooled import from_any_copy
from orchestrator.tiers.committing import RunOnNode
from orchestrator.tiers.inventory import RunSettings
from orchestrator.tiers.local import LocalSnapshot
from orchestrator.tiers.transfer import check_file
from orchestrator.util.lease import Leased

log = logging.getLogger("orchestrator")


class Upload:
    """Passes a save's snapshot from the call that writes it locally to the call that uploads it.

    They are two calls so that neither a slow bucket nor a failed disk holds up the other.
    """

    def __init__(self, target: Target) -> None:
        self.target = target  # on the node's disk
        self.frees_buffer: Future[None] = Future()
        self._written: Future[Snapshot | None] = Future()
        self._outcome: Future[Outcome] | None = None

    @property
    def is_over(self) -> bool:
        return not self._outcome or self._outcome.done()

    @property
    def is_stored(self) -> bool:
        """Whether storage has this state, and a restore would take it from there."""
        if not (self._outcome and self._outcome.done()) or self._outcome.exception():
            return False
        return bool(self._outcome.result().path and self._outcome.result().is_finite)

    def follow(self, outcome: Future[Outcome]) -> None:
        """Begin, as the call with that outcome."""
        self._outcome = outcome
        outcome.add_done_callback(self._end)

    def depend_on(self, local: Future[Outcome] | None) -> None:
        """Wait for the disk no longer than for this call, which writes there."""
        local.add_done_callback(lambda _: self.give(None)) if local else self.give(None)

    def give(self, written: Snapshot | None) -> None:
        """Pass on the snapshot as it lies on the disk, or None if it never will."""
        with suppress(InvalidStateError):
            self._written.set_result(written)
            if written:
                self.frees_buffer.set_result(None)

    def wait_for_disk(
        self, leased: Leased[Snapshot], streamed: Streamed | None
    ) -> Leased[Snapshot]:
        """Return what to upload from. If the node's disk has failed, that is the rank's buffer."""
        if written := self._written.result():
            return Leased(written)
        if streamed and streamed.files.digests:
            raise CheckpointError(
                "the state does not fit memory_budget, and could not be written to snapshot_path"
            )
        return leased

    def mark_uploaded(self) -> None:
        """If the checkpoint is deleted, no later job must take this for an unfinished upload."""
        with suppress(OSError):
            if self.target.folder.is_folder():
                (self.target.folder / UPLOADED).claim()

    def _end(self, outcome: object) -> None:
        self.give(None)
        with suppress(InvalidStateError):
            self.frees_buffer.set_result(None)


def resumed_upload_plan(
    rank: RankInfo,
    writer: RunWriter,
    settings: RunSettings,
    snapshot: LocalSnapshot,
    folder: NodeFolder,
    upload: Upload,
) -> Plan[Outcome]:
    """Plan finishing the save of a job that died while it uploaded. It may have been the last.

    The commit takes that save's own place, and so fences no job. Where another job is at work,
    nothing is done, and the outcome has no path.
    """
    run, source = RunOnNode(settings, rank.node), snapshot.folder()

    def read_manifest() -> Manifest:
        return replace(Manifest.read(source), origin=None)

    def find_other_jobs() -> str | None:
        return "the job that began it is alive" if folder.is_used_by_others() else None

    def begin(manifest: Manifest, obstacle: str | None) -> str | None:
        try:
            if not obstacle:
                run.clear(None, manifest)
                obstacle = None if run.begin(None, manifest) else "another job has done so"
        except (CheckpointError, OSError) as error:  # it is superseded, or can only read
            obstacle = describe(error)
        return obstacle

    def write_files(manifest: Manifest, obstacle: str | None) -> None:
        files = _share_of([rank.index], rank, manifest)
        files |= manifest.files if rank.index == rank.main else {}
        for name, digest in () if obstacle else files.items():
            sound = from_any_copy(source / name, partial(_checked, name, digest))
            run.write(None, manifest, sound, {name: digest})

    def commit(manifest: Manifest, obstacle: str | None) -> str:
        if obstacle:
            log.info("the save of step %d is not resumed: %s", manifest.step, printable(obstacle))
            return ""
        path = run.commit(None, manifest, _share_of(rank.on_same_disk, rank, manifest))
        writer.note_commit(run.attempt(manifest), manifest)
        log.info("step %d: committed from its snapshot, %s", manifest.step, printable(path))
        if settings.is_shared and rank.index == 0:
            run.prune(None)
        return path

    def mark_uploaded(obstacle: str | None) -> None:
        if not obstacle:
            upload.mark_uploaded()

    plan = PlanBuilder(f"the resumed save(step={snapshot.step})", label=f"step-{snapshot.step}")
    manifest = plan.step(read_manifest)
    obstacle = plan.decide(first_fault, plan.step(find_other_jobs, on=NODE))
    obstacle = plan.decide(first_fault, plan.step(begin, manifest, obstacle, on=MAIN))
    uploaded = plan.step(write_files, manifest, obstacle)
    committed = plan.step(commit, manifest, obstacle, on=MAIN, after=[uploaded])
    plan.step(mark_uploaded, obstacle, on=NODE, after=[committed])
    return plan.build(plan.decide(from_own_main, committed).map(Outcome))


def _share_of(ranks: Collection[int], rank: RankInfo, manifest: Manifest) -> dict[str, FileDigest]:
    """Return the shards that these ranks upload. The job may have another size by now."""
    shards, size = manifest.shards.items(), rank.world.size
    return {name: digest for name, digest in shards if (writer_of(name) or 0) % size in ranks}


def _checked(name: str, digest: FileDigest, file: Location) -> Location:
    """Return the folder of one disk's copy of a file, if that is sound."""
    folder = reduce(lambda place, _: place.parent, name.split("/"), file)
    check_file(folder, name, digest)
    return folder
