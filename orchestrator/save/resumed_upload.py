"""Finishes the save of a job that died while it uploaded. That may have been its last save."""

import logging
from collections.abc import Collection
from dataclasses import replace
from functools import cache, partial, reduce
from typing import NamedTuple

from orchestrator.control.dag import TRAINING, from_own_main
from orchestrator.control.plan import Output, Plan, PlanBuilder
from orchestrator.control.world import MAIN, NODE, RankInfo
from orchestrator.errors import CheckpointError, describe, printable
from orchestrator.formats.ours.catalog import writer_of
from orchestrator.formats.ours.manifest import Manifest
from orchestrator.formats.ours.shard import FileDigest
from orchestrator.run.writer import RunWriter
from orchestrator.save.reports import Outcome, first_fault
from orchestrator.save.upload import Upload
from orchestrator.storage import Location
from orchestrator.storage.pooled import from_any_copy
from orchestrator.tiers.committing import RunOnNode
from orchestrator.tiers.inventory import RunSettings
from orchestrator.tiers.local.finding import LocalSnapshot
from orchestrator.tiers.local.folder import NodeFolder
from orchestrator.tiers.transfer import check_file

log = logging.getLogger("orchestrator")


class ResumedUpload(NamedTuple):
    plan: Plan[Outcome]
    upload: Upload
    is_under_way: Output[bool]  # the training thread knows this


def plan_resumed_upload(
    rank: RankInfo,
    writer: RunWriter,
    settings: RunSettings,
    folder: NodeFolder,
    snapshot: LocalSnapshot,
    upload: Upload,
) -> ResumedUpload:
    """The commit takes that save's own place, as an emergency save may, and so fences no job.

    Where another job is at work, nothing is done, and the outcome has no path.
    """
    run, source = RunOnNode(settings, rank.node), snapshot.folder()

    @cache
    def manifest() -> Manifest:
        return replace(Manifest.read(source), origin=None)

    def find_other_jobs() -> str | None:
        return "the job that began it is alive" if folder.is_used_by_others() else None

    def begin(obstacle: str | None) -> str | None:
        try:
            if not obstacle:
                run.clear(manifest())
                obstacle = None if run.begin(manifest()) else "another job has done so"
        except (CheckpointError, OSError) as error:  # it is superseded, or can only read
            obstacle = describe(error)
        return obstacle

    def carry_on(obstacle: str | None) -> bool:
        if obstacle and rank.index == 0:
            log.info("the save of step %d is not resumed: %s", snapshot.step, printable(obstacle))
        return not obstacle

    def write_files(is_under_way: bool) -> None:
        if is_under_way:
            files = _share_of([rank.index], rank, manifest())
            for name, digest in (
                files | (manifest().files if rank.index == rank.main else {})
            ).items():
                sound = from_any_copy(source / name, partial(_checked, name, digest))
                run.write(manifest(), sound, {name: digest})

    def commit(is_under_way: bool) -> str:
        if not is_under_way:
            return ""
        path = run.commit(manifest(), _share_of(rank.on_same_disk, rank, manifest()))
        writer.note_commit(run.attempt(manifest()), manifest())
        log.info("step %d: committed from its snapshot, %s", snapshot.step, printable(path))
        if settings.is_shared:
            run.prune()
        return path

    def mark_uploaded(is_under_way: bool) -> None:
        if is_under_way:
            upload.mark_uploaded()

    plan = PlanBuilder(f"the resumed save(step={snapshot.step})", label=f"step-{snapshot.step}")
    obstacle = plan.decide(first_fault, plan.step(find_other_jobs, on=NODE))
    obstacle = plan.decide(first_fault, plan.step(begin, obstacle, on=MAIN))
    is_under_way = plan.step(carry_on, obstacle, thread=TRAINING)
    committed = plan.step(
        commit, is_under_way, on=MAIN, after=[plan.step(write_files, is_under_way)]
    )
    plan.step(mark_uploaded, is_under_way, on=NODE, after=[committed])
    outcome = plan.decide(from_own_main, committed).map(Outcome)
    return ResumedUpload(plan.build(outcome), upload, is_under_way)


def _share_of(ranks: Collection[int], rank: RankInfo, manifest: Manifest) -> dict[str, FileDigest]:
    """Return the shards that these ranks upload. The job may have another size by now."""
    shards, size = manifest.shards.items(), rank.world.size
    return {name: digest for name, digest in shards if (writer_of(name) or 0) % size in ranks}


def _checked(name: str, digest: FileDigest, file: Location) -> Location:
    """Return the folder of one disk's copy of a file, if that is sound."""
    folder = reduce(lambda place, _: place.parent, name.split("/"), file)
    check_file(folder, name, digest)
    return folder
