"""A Checkpointer's snapshots in memory, one after another. Each stays until the next is whole."""

from contextlib import ExitStack
from itertools import count

from orchestrator.control.runner import CallFuture
from orchestrator.control.session import Session
from orchestrator.run.calls import Calls
from orchestrator.run.writer import SaveRequest
from orchestrator.save.memory import MemoryRequest
from orchestrator.save.planning import Capacity
from orchestrator.save.reports import Outcome
from orchestrator.save.snapshot import Snapshot
from orchestrator.save.workspace import Workspace
from orchestrator.tiers.agent import AgentService
from orchestrator.tiers.inventory import MemorySource, RunSettings
from orchestrator.tiers.memory import Eviction, MemoryTier, SnapshotId
from orchestrator.util.lease import Leased


class Snapshots:
    """Every rank's goes through the same states, since a call ends alike on all.

    Without a service, the launcher has no memory tier, and it does nothing.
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
