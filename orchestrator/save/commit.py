"""The step that makes the ranks' files a checkpoint, by writing its manifest."""

import logging
import time
from dataclasses import dataclass, field

from orchestrator.control.messages import Timeline
from orchestrator.control.progress import track_progress
from orchestrator.control.rank import Rank
from orchestrator.errors import CheckpointError, printable
from orchestrator.formats.ours.manifest import MANIFEST, Manifest, Metric
from orchestrator.run.writer import RunWriter, Target
from orchestrator.save.reports import Collected, Committed, StoredFiles
from orchestrator.save.writing import SmallFiles
from orchestrator.storage import Location
from orchestrator.util.threads import prefetch_map
from orchestrator.util.units import format_size

log = logging.getLogger("orchestrator")


@dataclass(frozen=True)
class SaveRequest:
    step: int
    sequence: int
    metrics: dict[str, Metric]
    called_at: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class Contents:
    """All that was written, as a main rank knows it."""

    ranks: Collected
    main: SmallFiles


def commit(
    rank: Rank,
    writer: RunWriter,
    request: SaveRequest,
    target: Target,
    contents: Contents,
    timeline: Timeline,
) -> Committed:
    writer.check_current(target.attempt)
    _check_and_sync(target.folder, contents)
    manifest = _manifest(rank, target, contents, request.metrics, timeline)
    writer.commit(target.attempt, manifest)

    step, stall, took = request.step, contents.ranks.stall, time.monotonic() - request.called_at
    message = "step %d: %s, stall %.3f s, committed after %.2f s, %s"
    log.info(message, step, format_size(manifest.size), stall, took, printable(target.folder))
    own = StoredFiles.join([contents.ranks.on_this_disk, contents.main.files])
    slowest = contents.ranks.slowest_rank
    return Committed(str(target.folder), step, stall, slowest, own.written_bytes, own.reused_bytes)


def commit_to_scratch(rank: Rank, target: Target, contents: Contents) -> None:
    """For an export alone. It is in no run, so there is no other job to fence."""
    _check_and_sync(target.folder, contents)
    (target.folder / MANIFEST).write_atomic(_manifest(rank, target, contents, {}, {}).encode())


def _manifest(
    rank: Rank, target: Target, contents: Contents, metrics: dict[str, Metric], timeline: Timeline
) -> Manifest:
    return Manifest(
        step=target.attempt.step,
        epoch=target.attempt.epoch,
        sequence=target.attempt.sequence,
        created=target.created,
        metrics=metrics,
        nodes=list(rank.world.nodes),
        parameters=contents.main.parameters,
        models=contents.main.models,
        shared_state=contents.ranks.shared_state,
        shards=contents.ranks.shards,
        files=contents.main.files.digests,
        timeline=timeline,
    )


def _check_and_sync(folder: Location, contents: Contents) -> None:
    shards = contents.ranks.on_this_disk.digests

    def check(name: str) -> None:
        file = folder / name
        if not (file.wait_until_visible() and file.size() == shards[name].size):
            raise CheckpointError(f"{file} was written, but is missing or cut short")

    for _ in track_progress(prefetch_map(check, shards, folder.readers(1))):
        pass
    for parent in {(folder / name).parent for name in contents.main.files.digests}:
        parent.sync()
