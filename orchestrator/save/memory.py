"""Snapshots in the memory tier: their order, and the steps that put one on its node and a peer."""

from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from orchestrator.control.messages import Timeline
from orchestrator.control.runner import CallFuture
from orchestrator.control.session import Session
from orchestrator.control.world import RankInfo
from orchestrator.errors import CheckpointError, format_names
from orchestrator.formats.ours.manifest import Manifest
from orchestrator.run.calls import Calls
from orchestrator.run.writer import RunWriter, SaveRequest
from orchestrator.save.commit import Contents, make_manifest
from orchestrator.save.comparing import Unequal
from orchestrator.save.files import Packed
from orchestrator.save.planning import Capacity
from orchestrator.save.reports import Collected, CommittedInMemory, Outcome, StoredFiles, Written
from orchestrator.save.snapshot import Snapshot
from orchestrator.save.workspace import Workspace
from orchestrator.save.writing import SmallFiles
from orchestrator.tiers import transfer
from orchestrator.tiers.agent import AgentError, AgentService, peers
from orchestrator.tiers.inventory import MemorySource, RunSettings, format_snapshot, store_settings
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


class Snapshots:
    """A Checkpointer's snapshots, one after another. Each stays until the next is whole.

    It goes through the same states on every rank, since a call ends alike on all. Without a
    service, the launcher has no memory tier, and it does nothing.
    """

    def __init__(
        self,
        service: AgentService | None,
        session: Session,
        settings: RunSettings,
        is_new: bool,
        calls: Calls,
    ) -> None:
        self.service = service
        self.is_in_use = False  # from then on, saves go into memory too
        self.has_failed = False  # the last one
        self.taken: Leased[Snapshot] | None = None  # for the one in flight
        self._session, self._settings, self._calls = session, settings, calls
        self._numbers = count(1)
        self._whole: SnapshotId | None = None
        self._lease = ExitStack()  # on that one
        self._in_flight: tuple[MemoryRequest, CallFuture[Outcome]] | None = None
        self._lacks_copy = False
        # As in a sweep that empties its folder between trials.
        self._was_deleted = bool(service and is_new and settings.run in service.closed_runs)
        if service:
            service.closed_runs.discard(settings.run)
            if self._was_deleted and service.running and session.rank.index == 0:
                service.running.ask_all(MemoryTier.forget, settings.run)

    @property
    def source(self) -> MemorySource | None:
        """Where a restore looks, unless no agent can have anything of this run."""
        agents = self.service.running if self.service else None
        is_empty = self._was_deleted and not self.is_in_use
        return MemorySource(agents, self._settings) if agents and not is_empty else None

    def request(self, save: SaveRequest) -> MemoryRequest:
        service = self.service
        assert service
        number = self._session.number, next(self._numbers)
        new = SnapshotId(self._settings.run, service.attempt, *number)
        eviction = Eviction(new, self._whole, frozenset(service.closed_runs))
        return MemoryRequest(service, eviction, self._settings, save)

    def track(self, request: MemoryRequest, future: CallFuture[Outcome]) -> None:
        self._in_flight, self.taken = (request, future), None

    def go_on_from(self, restored: SnapshotId) -> None:
        self.is_in_use, self._whole = True, self._whole or restored

    def settle(self) -> None:
        """Wait for the one in flight. Memory is a cache, so trouble only warns, and only once."""
        if not self._in_flight:
            return
        request, future = self._in_flight
        future.join()
        had_failed, lacked_copy, taken = self.has_failed, self._lacks_copy, self.taken
        self._in_flight = self.taken = None
        self.has_failed = (error := future.outcome.exception()) is not None
        if error and not (had_failed or future.raised_on):
            self._calls.warn(f"{error}\nTraining goes on without this snapshot.")
        if error or not taken:
            return
        self._lease.close()
        self._lease.enter_context(taken.lease())
        self._whole, reason = request.eviction.new, future.outcome.result().without_copy
        self._lacks_copy = reason is not None
        if reason and not lacked_copy:
            step = request.save.step
            self._calls.warn(f"step {step} is in memory, but would not survive its node: {reason}")

    def measure_capacity(self, workspace: Workspace) -> Capacity:
        service = self.service
        assert service
        free, session = service.free_memory(), self._session
        if service.running:
            own = service.running.only([session.rank.node])
            free += sum(own.ask_all(MemoryTier.size, service.attempt, session.number).values())
        return Capacity(free, workspace.buffers.size, workspace.buffers.budget)

    def close(self) -> None:
        """The newest stays with the agents, until another run needs the memory."""
        self._lease.close()
        if self.service:
            self.service.closed_runs.add(self._settings.run)


class Adopted(NamedTuple):
    packed: Packed
    report: Written


def hand_over(
    rank: RankInfo, request: MemoryRequest, leased: Leased[Snapshot], unequal: Unequal
) -> Adopted:
    """Give this rank's shards to its node's agent, which copies nothing."""
    with leased.lease() as snapshot:
        checking = spawn(lambda: snapshot.scan({}))
        packed = snapshot.pack()
        request.service.started().ask(rank.node, _adopt, request.eviction, packed.extents)
        files = StoredFiles(packed.digests)
        return Adopted(packed, snapshot.report(files, snapshot.stall, checking.result(), unequal))


def copy_to_peer(
    rank: RankInfo, request: MemoryRequest, leased: Leased[Snapshot], own: Adopted
) -> str | None:
    """Copy this rank's shards to the peer node. If that fails, return why: the snapshot stands."""
    with leased.lease():
        return _send_to_peer(rank, request, own.packed)


def commit_in_memory(
    rank: RankInfo,
    writer: RunWriter,
    request: MemoryRequest,
    leased: Leased[Snapshot],
    ranks: Collected,
    timeline: Timeline,
) -> CommittedInMemory:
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
    return CommittedInMemory(
        path, save.step, ranks.stall, _send_to_peer(rank, request, packed, manifest)
    )


def _send_to_peer(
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
    store_settings(memory, settings)
    transfer.commit(memory.folder(snapshot), manifest, {})
