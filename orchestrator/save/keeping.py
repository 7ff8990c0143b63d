"""The steps that hand a snapshot to the keepers: that of its own node, and that of a peer."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from orchestrator.control.keepers import KeeperError, Keepers, KeeperService, peers
from orchestrator.control.messages import Timeline
from orchestrator.control.rank import Rank
from orchestrator.errors import CheckpointError, format_names
from orchestrator.formats.ours.manifest import MANIFEST
from orchestrator.formats.ours.shard import checksum
from orchestrator.memory.finding import RunNote, format_snapshot, leave_note
from orchestrator.run.writer import RunWriter, SaveRequest
from orchestrator.save.commit import Contents, make_manifest
from orchestrator.save.files import Packed
from orchestrator.save.reports import Collected, Sealed, StoredFiles, Written
from orchestrator.save.snapshot import Snapshot
from orchestrator.save.writing import SmallFiles
from orchestrator.storage.keeper import RECORD, Extent, Keeper, PartId, Turnover
from orchestrator.util.lease import Leased
from orchestrator.util.shared_memory import SharedMemory
from orchestrator.util.threads import spawn

_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class KeepRequest:
    service: KeeperService
    turnover: Turnover
    note: RunNote
    save: SaveRequest  # its sequence number is that of the last save


class Adopted(NamedTuple):
    packed: Packed
    report: Written


def keep(rank: Rank, request: KeepRequest, leased: Leased[Snapshot]) -> Adopted:
    with leased.lease() as snapshot:
        checking = spawn(lambda: snapshot.scan({}))
        packed = snapshot.pack()
        part = (request.turnover, rank.index, packed.memory.reference, packed.files)
        request.service.started().ask(rank.node, Keeper.adopt, *part)
        return Adopted(packed, snapshot.report(packed.stored, snapshot.stall, checking.result()))


def seal(
    rank: Rank,
    writer: RunWriter,
    request: KeepRequest,
    leased: Leased[Snapshot],
    ranks: Collected,
    timeline: Timeline,
) -> Sealed:
    """Like a commit: the manifest comes once every rank's part is kept."""
    if ranks.non_finite:
        raise CheckpointError(f"{format_names(ranks.non_finite)} are not finite (NaN or infinite)")
    if ranks.lacks_gradients:
        raise CheckpointError("gradients that cannot be saved are waiting for the optimizer's step")
    with leased.lease() as snapshot:
        files = snapshot.small_files
        digests = StoredFiles({name: file.digest() for name, file in files.items()})
        main = SmallFiles(digests, snapshot.models, snapshot.assignment.parameters)
    save = request.save
    target = writer.position(save.step, save.sequence)
    manifest = make_manifest(rank, target, Contents(ranks, main), save, timeline)
    record = _pack({MANIFEST: manifest.encode(), **{n: file.data for n, file in files.items()}})
    keepers = request.service.started()
    keepers.ask(rank.node, leave_note, request.note)
    keepers.ask(
        rank.node, Keeper.adopt, request.turnover, RECORD, record.memory.reference, record.files
    )
    path = format_snapshot(request.note.run, save.step)
    return Sealed(path, save.step, ranks.stall, _copy_to_peer(rank, request, RECORD, record))


def copy(rank: Rank, request: KeepRequest, leased: Leased[Snapshot], own: Adopted) -> str | None:
    """Returns why there is no copy, if there should be one. The snapshot is of use without."""
    with leased.lease():
        return _copy_to_peer(rank, request, rank.index, own.packed)


def _copy_to_peer(rank: Rank, request: KeepRequest, index: int, packed: Packed) -> str | None:
    if not (peer := peers(rank.world.nodes, request.service.home).get(rank.node)):
        return None
    keepers, part = request.service.started(), PartId(request.turnover.new, index)
    try:
        if index == RECORD:
            keepers.ask(peer, leave_note, request.note)
        wanted = keepers.ask(peer, Keeper.begin_copy, request.turnover, index, packed.files)
        _send(keepers, peer, part, replace(packed, files={n: packed.files[n] for n in wanted}))
        keepers.ask(peer, Keeper.end_copy, part)
    except KeeperError as error:
        return str(error)
    return None


def _send(keepers: Keepers, peer: str, part: PartId, packed: Packed) -> None:
    """One chunk travels while the next is sent off."""
    under_way: dict[str, Future[Any]] = {}
    for start, stop in packed.ranges():
        for offset in range(start, stop, _CHUNK_BYTES):
            chunk = np.asarray(packed.memory.view(offset, min(_CHUNK_BYTES, stop - offset)))
            sent = {peer: keepers.links[peer].submit(Keeper.write, part, offset, chunk)}
            keepers.collect(under_way)
            under_way = sent
    keepers.collect(under_way)


def _pack(files: Mapping[str, bytes]) -> Packed:
    memory, extents, offset = SharedMemory.create(0), {}, 0
    for name, data in files.items():
        memory.write(offset, data)
        extents[name] = Extent(offset, len(data), checksum(data))
        offset += len(data)
    return Packed(memory, extents)
