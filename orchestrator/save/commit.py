"""The steps that open a checkpoint's folder, and that commit it by writing its manifest."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from orchestrator.control.messages import Timeline
from orchestrator.control.world import RankInfo
from orchestrator.errors import format_names, printable
from orchestrator.formats.ours.catalog import writer_of
from orchestrator.formats.ours.manifest import Manifest
from orchestrator.run.writer import Begun, RunWriter, SaveRequest, Target
from orchestrator.save.describing import Rendered
from orchestrator.save.reports import Collected, Committed, StoredFiles
from orchestrator.save.snapshot import Snapshot
from orchestrator.save.writing import SmallFiles
from orchestrator.tiers import transfer
from orchestrator.util.lease import Leased
from orchestrator.util.units import format_size

log = logging.getLogger("orchestrator")


@dataclass(frozen=True)
class Contents:
    """All that was written, as a main rank knows it."""

    ranks: Collected
    main: SmallFiles


def begin(
    writer: RunWriter, request: SaveRequest, leased: Leased[Snapshot], rendered: Rendered | None
) -> Begun:
    """Make and mark the new checkpoint's folder."""
    with leased.lease() as snapshot:
        return writer.begin(request, snapshot.describe(rendered).files)


def commit(
    rank: RankInfo,
    writer: RunWriter,
    request: SaveRequest,
    target: Target,
    contents: Contents,
    timeline: Timeline,
) -> Committed:
    """Write the manifest on this main rank's disk, which makes the folder a checkpoint."""
    target.attempt.check_current()
    writer.check_not_deleted(target.attempt)
    manifest = make_manifest(rank, target, contents, request, timeline)
    own = StoredFiles.join([contents.ranks.on_this_disk, contents.main.files])
    # The copies of another node's shards may be links too.
    if target.link_group is not None and (own.reused_bytes or writer.mirrors):
        manifest = replace(manifest, link_group=target.link_group, link_depth=target.link_depth)
    if rank.index == 0:
        rank.disks.writers.record(writer.run.folder, manifest.generation, {*rank.world.nodes})
    shards = contents.ranks.on_this_disk.digests
    transfer.commit(target.folder, manifest, shards, target.attempt.check_current)
    writer.note_commit(target.attempt, manifest)

    step, stall, took = request.step, contents.ranks.stall, time.monotonic() - request.called_at
    message = "step %d: %s, stall %.3f s, committed after %.2f s, %s"
    message += " (NOT FINITE)" if manifest.non_finite else ""
    log.info(message, step, format_size(manifest.size), stall, took, printable(target.folder))
    slowest = contents.ranks.slowest_rank
    counts = (own.written_bytes, own.reused_bytes)
    notes = tuple(_warnings(target, manifest))
    held, is_finite = writer.hook.held, not manifest.non_finite
    return Committed(str(target.folder), step, stall, slowest, *counts, notes, held, is_finite)


def _warnings(target: Target, manifest: Manifest) -> Iterator[str]:
    yield from target.notes
    if manifest.non_finite:
        yield (
            f"step {manifest.step} has diverged: {format_names(manifest.non_finite)} are not "
            "finite (NaN or infinite). The checkpoint is saved and marked. No finite checkpoint is "
            f"pruned for it, and restore() skips it unless you pass step={manifest.step}."
        )


def commit_to_scratch(rank: RankInfo, target: Target, contents: Contents) -> None:
    """For an export alone. It is in no run, so there is no other job to fence."""
    manifest = make_manifest(rank, target, contents, None, {})
    transfer.commit(target.folder, manifest, contents.ranks.on_this_disk.digests)


def make_manifest(
    rank: RankInfo,
    target: Target,
    contents: Contents,
    request: SaveRequest | None,
    timeline: Timeline,
) -> Manifest:
    manifest = Manifest(
        step=target.attempt.step,
        generation=target.attempt.generation,
        sequence=target.attempt.sequence,
        created=target.created,
        metrics={},
        nodes=list(rank.world.nodes),
        workers={name: [*ranks] for name, ranks in rank.world.workers.items()},
        parameters=contents.main.parameters,
        models=contents.main.models,
        state_ranks=contents.ranks.state_ranks,
        shards=contents.ranks.shards,
        files=contents.main.files.digests,
        timeline=timeline,
        per_rank=contents.ranks.per_rank,
        non_finite=contents.ranks.non_finite,
        expected_non_finite=contents.ranks.expected_non_finite,
        omitted=contents.ranks.omitted,
        lacks_gradients=contents.ranks.lacks_gradients,
    )
    if not request:
        return manifest
    own = request.lineage
    return replace(
        manifest, metrics=request.metrics, uptime=request.uptime, lineage=own, link_group=own.id
    )


def mirror(rank: RankInfo, writer: RunWriter, target: Target, contents: Contents) -> None:
    """With node-local disks, each takes a copy of another's shards before the commit."""
    for other in rank.world.copied_to[rank.index]:
        node, ranks = rank.world.nodes[other], rank.world.disks[other]
        run = rank.disks.pool(writer.run.folder, {node: writer.folders[node]})
        shards = {n: file for n, file in contents.ranks.shards.items() if writer_of(n) in ranks}
        theirs, streams = run / target.attempt.name, len(ranks)
        transfer.copy(shards, theirs, target.folder, target.previous, verify=True, streams=streams)
