"""The steps that put a snapshot into the memory tier: on its own node, and on a peer."""

from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.control.messages import Timeline
from orchestrator.control.world import RankInfo
from orchestrator.errors import CheckpointError, format_names
from orchestrator.formats.ours.manifest import Manifest
from orchestrator.run.writer import RunWriter, SaveRequest
from orchestrator.save.commit import Contents, make_manifest
from orchestrator.save.files import Packed
from orchestrator.save.reports import Collected, Sealed, StoredFiles, Written
from orchestrator.save.snapshot import Snapshot
from orchestrator.save.writing import SmallFiles
from orchestrator.tiers import transfer
from orchestrator.tiers.agent import AgentError, AgentService, peers
from orchestrator.tiers.inventory import RunSettings, format_snapshot, leave_settings
from orchestrator.tiers.memory import Eviction, Extent, MemoryTier, SnapshotId
from orchestrator.tiers.remote import SnapshotFiles, SnapshotPath
from orchestrator.util.lease import Leased
from orchestrator.util.threads import spawn


@dataclass(frozen=True)
class MemoryRequest:
    service: AgentService
    eviction: Eviction
    settings: RunSettings
    save: SaveRequest  # its sequence number is that of the last save


class Adopted(NamedTuple):
    packed: Packed
    report: Written


def hand_over(rank: RankInfo, request: MemoryRequest, leased: Leased[Snapshot]) -> Adopted:
    """Give this rank's shards to its node's agent, which copies nothing."""
    with leased.lease() as snapshot:
        checking = spawn(lambda: snapshot.scan({}))
        packed = snapshot.pack()
        request.service.started().ask(rank.node, _adopt, request.eviction, packed.extents)
        report = snapshot.report(StoredFiles(packed.digests), snapshot.stall, checking.result())
        return Adopted(packed, report)


def replicate(
    rank: RankInfo, request: MemoryRequest, leased: Leased[Snapshot], own: Adopted
) -> str | None:
    """Returns why there is no copy, if there should be one. The snapshot is of use without."""
    with leased.lease():
        return _copy_to_peer(rank, request, own.packed)


def commit_in_memory(
    rank: RankInfo,
    writer: RunWriter,
    request: MemoryRequest,
    leased: Leased[Snapshot],
    ranks: Collected,
    timeline: Timeline,
) -> Sealed:
    """Add the small files and the manifest, once the agents have every rank's shards."""
    if ranks.non_finite:
        raise CheckpointError(f"{format_names(ranks.non_finite)} are not finite (NaN or infinite)")
    if ranks.lacks_gradients:
        raise CheckpointError("gradients that cannot be saved are waiting for the optimizer's step")
    with leased.lease() as snapshot:
        packed = Packed.of(snapshot.small_files)
        main = SmallFiles(
            StoredFiles(packed.digests), snapshot.models, snapshot.assignment.parameters
        )
    save, agents = request.save, request.service.started()
    target = writer.position(save.step, save.sequence)
    manifest = make_manifest(rank, target, Contents(ranks, main), save, timeline)
    agents.ask(rank.node, _adopt, request.eviction, packed.extents)
    agents.ask(rank.node, _commit, request.eviction.new, manifest, request.settings)
    path = format_snapshot(request.settings.run, save.step)
    return Sealed(path, save.step, ranks.stall, _copy_to_peer(rank, request, packed, manifest))


def _copy_to_peer(
    rank: RankInfo, request: MemoryRequest, packed: Packed, manifest: Manifest | None = None
) -> str | None:
    if not (peer := peers(rank.world.nodes, request.service.home).get(rank.node)):
        return None
    agents, eviction = request.service.started(), request.eviction
    holders = dict.fromkeys(packed.digests, (rank.node,))
    source = SnapshotPath.of(SnapshotFiles(agents.only([rank.node]), eviction.new, holders))
    try:
        agents.ask_patiently(peer, _fetch, eviction, source, packed.digests)
        if manifest:
            agents.ask(peer, _commit, eviction.new, manifest, request.settings)
    except AgentError as error:
        return str(error)
    return None


# The rest runs in the agents.


def _adopt(memory: MemoryTier, eviction: Eviction, files: dict[str, Extent]) -> None:
    memory.evict(eviction)
    memory.adopt(eviction.new, files)


def _fetch(
    memory: MemoryTier, eviction: Eviction, source: SnapshotPath, files: transfer.Digests
) -> None:
    memory.evict(eviction)
    destination = memory.folder(eviction.new, {name: file.size for name, file in files.items()})
    previous = memory.folder(eviction.whole) if eviction.whole else None
    transfer.copy(files, source, destination, previous)


def _commit(
    memory: MemoryTier, snapshot: SnapshotId, manifest: Manifest, settings: RunSettings
) -> None:
    leave_settings(memory, settings)
    transfer.commit(memory.folder(snapshot), manifest, {})
