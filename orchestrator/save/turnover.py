"""A Checkpointer's snapshots, one after another. Each stays until the next is whole."""

from contextlib import ExitStack
from itertools import count
from typing import NamedTuple

from orchestrator.control.keepers import Keepers, KeeperService
from orchestrator.control.runner import CallFuture
from orchestrator.control.session import Session
from orchestrator.memory.finding import RunNote
from orchestrator.run.writer import SaveRequest
from orchestrator.save.admission import Room
from orchestrator.save.capture import Scope
from orchestrator.save.keeping import KeepRequest
from orchestrator.save.reports import Outcome
from orchestrator.save.workspace import Workspace
from orchestrator.storage.keeper import Keeper, SnapshotId, Turnover


class _InFlight(NamedTuple):
    id: SnapshotId
    scope: Scope
    future: CallFuture[Outcome]


class KeptSnapshots:
    """Every rank's goes through the same states, since a call ends alike on all."""

    def __init__(
        self, service: KeeperService, session: Session, note: RunNote, is_new: bool
    ) -> None:
        self.service, self.note = service, note
        self.is_in_use = False  # from then on, saves are kept too
        self.has_failed = False  # the last one
        self._node = session.rank.node
        self._session, _ = session.sender
        self._numbers = count(1)
        self._whole: SnapshotId | None = None
        self._lease = ExitStack()  # on that one
        self._in_flight: _InFlight | None = None
        self._lacks_copy = False
        # As in a sweep that empties its folder between trials.
        self._was_deleted = is_new and note.run in service.closed_runs
        if self._was_deleted and service.running and session.rank.index == 0:
            service.running.ask_all(Keeper.forget, note.run)
        service.closed_runs.discard(note.run)

    @property
    def keepers(self) -> Keepers | None:
        """Unless they cannot have anything of this run."""
        return None if self._was_deleted and not self.is_in_use else self.service.running

    def request(self, save: SaveRequest) -> KeepRequest:
        new = SnapshotId(self.note.run, self.service.attempt, self._session, next(self._numbers))
        turnover = Turnover(new, self._whole, frozenset(self.service.closed_runs))
        return KeepRequest(self.service, turnover, self.note, save)

    def track(self, request: KeepRequest, scope: Scope, future: CallFuture[Outcome]) -> None:
        self._in_flight = _InFlight(request.turnover.new, scope, future)

    def go_on_from(self, restored: SnapshotId) -> None:
        self.is_in_use, self._whole = True, self._whole or restored

    def settle(self) -> list[str]:
        """Wait for the one in flight. Returns warnings, for trouble that has only just begun."""
        if not (last := self._in_flight):
            return []
        last.future.join()
        self._in_flight, had_failed, lacked_copy = None, self.has_failed, self._lacks_copy
        self.has_failed = (error := last.future.outcome.exception()) is not None
        if error or not last.scope.snapshot:
            is_news = not (had_failed or last.future.raised_on)
            return [f"{error}\nTraining goes on without this snapshot."] if is_news else []
        self._lease.close()
        self._lease.enter_context(last.scope.snapshot.lease())
        self._whole = last.id
        reason = last.future.outcome.result().without_copy
        self._lacks_copy = reason is not None
        if not reason or lacked_copy:
            return []
        return [f"step {last.scope.step} is in memory, but would not survive its node: {reason}"]

    def measure_room(self, workspace: Workspace) -> Room:
        service, held = self.service, 0
        if service.running:
            own = service.running.only([self._node])
            held = sum(own.ask_all(Keeper.size, service.attempt, self._session).values())
        return Room(service.free_memory() + held, workspace.buffers.size, workspace.buffers.budget)

    def close(self) -> None:
        """The newest stays with the keepers, until another run needs the memory."""
        self._lease.close()
        self.service.closed_runs.add(self.note.run)
