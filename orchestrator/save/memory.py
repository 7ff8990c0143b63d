"""Snapshots in the memory tier, and the steps that put one on its node and a peer."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, ParamSpec

from orchestrator.control.dag import from_first_rank
from orchestrator.control.messages import Timeline
from orchestrator.control.plan import TIMELINE, Output, PlanBuilder, combine
from orchestrator.control.session import Session
from orchestrator.control.world import FIRST, NODE, RankInfo
from orchestrator.formats.ours.manifest import Manifest
from orchestrator.run.calls import Calls
from orchestrator.run.writer import RunWriter, SaveRequest
from orchestrator.save.buffer import BufferPool
from orchestrator.save.commit import Contents, make_manifest
from orchestrator.save.comparing import Unequal
from orchestrator.save.describing import Rendered
from orchestrator.save.files import Packed
from orchestrator.save.planning import Capacity
from orchestrator.save.reports import (
    Collected,
    CommittedSnapshot,
    Outcome,
    StoredFiles,
    Written,
    collect,
    first_fault,
)
from orchestrator.save.snapshot import Snapshot, add_fingerprints
from orchestrator.save.tier import SnapshotRequest, SnapshotTier, Staged, check_resumable
from orchestrator.save.writing import SmallFiles
from orchestrator.tiers import replicating
from orchestrator.tiers.agent import AgentError, AgentService, Request, peers
from orchestrator.tiers.inventory import MemorySnapshot, MemorySource, RunSettings, format_snapshot
from orchestrator.tiers.memory import Eviction, MemoryTier, SnapshotId
from orchestrator.tiers.remote import SnapshotFiles, SnapshotPath
from orchestrator.tiers.snapshots import Resumed
from orchestrator.tiers.transfer import Digests
from orchestrator.util.lease import Leased
from orchestrator.util.threads import spawn

P = ParamSpec("P")


class Adopted(NamedTuple):
    packed: Packed
    report: Written


@dataclass(frozen=True)
class MemoryRequest(SnapshotRequest):
    rank: RankInfo
    writer: RunWriter
    service: AgentService
    eviction: Eviction
    settings: RunSettings
    # On rank 0, once it has committed them: the small files and the manifest.
    _committed: list[tuple[Digests, Manifest]] = field(default_factory=list)

    def add_steps(self, plan: PlanBuilder, staged: Staged) -> Output[Outcome]:
        snapshot = staged.snapshot
        unequal = add_fingerprints(plan, snapshot)
        adopted = plan.step(self.hand_over, snapshot, unequal)
        shards = plan.decide(collect, adopted.map(lambda adopted: adopted.report))
        committed = plan.step(
            self.commit_in_memory, snapshot, staged.rendered, shards, TIMELINE, on=FIRST
        )
        # Only now, since a copy may take the place of the last snapshot's.
        copied = plan.step(self.copy_to_peer, snapshot, adopted, after=[committed])
        fault = plan.decide(first_fault, copied)
        plan.step(self.trim, fault, on=NODE)
        return combine(
            lambda committed, fault: Outcome(committed.path, without_copy=fault),
            plan.decide(from_first_rank, committed),
            fault,
        )

    def hand_over(self, leased: Leased[Snapshot], unequal: Unequal) -> Adopted:
        """Give this rank's shards to its node's agent, which copies nothing."""
        with leased.lease() as snapshot:
            checking = spawn(lambda: snapshot.scan({}))
            packed = snapshot.pack()
            self._adopt(packed)
            files = StoredFiles(packed.digests)
            report = snapshot.report(files, snapshot.stall, checking.result(), unequal)
            return Adopted(packed, report)

    def commit_in_memory(
        self,
        leased: Leased[Snapshot],
        rendered: Rendered | None,
        ranks: Collected,
        timeline: Timeline,
    ) -> CommittedSnapshot:
        """Add the small files and the manifest, once the agents have every rank's shards."""
        check_resumable(ranks)
        with leased.lease() as snapshot:
            files, models = snapshot.describe(rendered)
            packed, parameters = Packed.of(files), snapshot.assignment.parameters
            main = SmallFiles(StoredFiles(packed.digests), models, parameters)
        save = self.save
        target = self.writer.position(save.step, save.sequence)
        manifest = make_manifest(self.rank, target, Contents(ranks, main), save, timeline)
        self._adopt(packed)
        self._commit_on(self.rank.node, manifest)
        self._committed.append((packed.digests, manifest))
        path = format_snapshot(self.settings.run, save.step)
        return CommittedSnapshot(path, save.step, ranks.stall)

    def copy_to_peer(self, leased: Leased[Snapshot], own: Adopted) -> str | None:
        """Copy this rank's files to the peer node. If that fails, say why: the snapshot stands."""
        if not self._peer:
            return None
        small_files, manifest = self._committed[0] if self._committed else ({}, None)
        files, node = {**own.packed.digests, **small_files}, self.rank.node
        agents, holders = self.service.started(), dict.fromkeys(files, (node,))
        source = SnapshotPath.of(SnapshotFiles(agents.only([node]), self.eviction.new, holders))
        try:
            with leased.lease():
                agents.ask_patiently(self._peer, replicating.fetch, self.eviction, source, files)
            if manifest:
                self._commit_on(self._peer, manifest)
        except AgentError as error:
            return str(error)
        return None

    def trim(self, without_copy: str | None) -> None:
        if not without_copy:
            agents = self.service.started().only(filter(None, [self.rank.node, self._peer]))
            agents.ask_all(MemoryTier.trim, self.eviction.new)

    @property
    def _peer(self) -> str | None:
        return peers(self.rank.world, self.service.home).get(self.rank.node)

    def _adopt(self, packed: Packed) -> None:
        self.service.started().ask(self.rank.node, MemoryTier.adopt, self.eviction, packed.extents)

    def _commit_on(self, node: str, manifest: Manifest) -> None:
        agents = self.service.started()
        agents.ask(node, replicating.commit, self.eviction.new, manifest, self.settings)


class MemorySnapshots(SnapshotTier[MemoryRequest]):
    """The newest whole snapshot keeps one of the rank's buffers, and the next takes another."""

    shares_memory, has_emergency_save, buffers = True, True, 2

    def __init__(
        self,
        session: Session,
        writer: RunWriter,
        calls: Calls,
        service: AgentService,
        settings: RunSettings,
        is_new: bool,
    ) -> None:
        super().__init__(session, writer, calls)
        self._service, self._settings = service, settings
        self._numbers = count(1)
        self._whole: SnapshotId | None = None
        self._lease = ExitStack()  # on that one
        # As in a sweep that empties its folder between trials.
        self._was_deleted = is_new and settings.run in service.closed_runs
        service.closed_runs.discard(settings.run)
        if self._was_deleted and service.running and session.rank.index == 0:
            service.running.ask_all(MemoryTier.forget, settings.run)

    @property
    def source(self) -> MemorySource | None:
        agents, is_empty = self._service.running, self._was_deleted and not self.is_in_use
        return MemorySource(agents, self._settings) if agents and not is_empty else None

    def request(self, save: SaveRequest, is_save: bool) -> MemoryRequest:
        rank, eviction = self._session.rank, self._eviction(next(self._numbers))
        return MemoryRequest(save, rank, self._writer, self._service, eviction, self._settings)

    def measure_capacity(self, buffers: BufferPool) -> Capacity:
        service, session = self._service, self._session
        free = service.free_memory()
        if service.running:
            own = service.running.only([session.rank.node])
            free += sum(own.ask_all(MemoryTier.size, service.attempt, session.number).values())
        return Capacity(free, buffers.size, buffers.budget)

    def expect_snapshots(self) -> None:
        if self._session.rank.index == 0:
            self._service.request()  # the agents take seconds to start

    def make_way(self, buffers: BufferPool) -> None:
        """While a save holds one of two buffers, the peer's copy stands in for the other."""
        self.settle()
        rank = self._session.rank
        has_copy = peers(rank.world, self._service.home) and not self._lacks_copy
        if self._whole and has_copy and buffers.all_leased(self.buffers):
            self._tell_own_agent(MemoryTier.give_back, self._whole, rank.index)
            self._lease.close()

    def go_on_from(self, resumed: Resumed) -> None:
        if isinstance(restored := resumed.snapshot, MemorySnapshot):
            self.is_in_use = True
            if not self._whole:  # the others must go before the ranks make buffers of their own
                self._whole = restored.id
                self._tell_own_agent(MemoryTier.evict, self._eviction(0))

    def close(self, has_ended_well: bool) -> None:
        """The newest stays with the agents, until another run needs the memory."""
        self._lease.close()
        self._service.closed_runs.add(self._settings.run)

    def _keep(self, request: MemoryRequest, taken: Leased[Snapshot]) -> None:
        self._lease.close()
        self._lease.enter_context(taken.lease())
        self._whole = request.eviction.new

    def _eviction(self, number: int) -> Eviction:
        new = SnapshotId(self._settings.run, self._service.attempt, self._session.number, number)
        return Eviction(new, self._whole, frozenset(self._service.closed_runs))

    def _tell_own_agent(self, request: Request[P, None], *args: P.args, **kwargs: P.kwargs) -> None:
        """Training does not wait for it. If it comes too late, checksums tell."""
        if self._service.running:
            for agent in self._service.running.only([self._session.rank.node]).handles.values():
                agent.submit(request, *args, **kwargs)
