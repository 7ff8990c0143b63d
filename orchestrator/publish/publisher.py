"""Starts the versions that a Checkpointer publishes: one at a time, beside any save."""

from collections.abc import Callable
from typing import NamedTuple

from orchestrator.control import runner
from orchestrator.control.runner import CallFuture
from orchestrator.control.session import Session
from orchestrator.errors import CheckpointError
from orchestrator.formats.published.versions import Publication
from orchestrator.publish.copies import Copies
from orchestrator.publish.plan import PublishRequest, publish_plan
from orchestrator.publish.writer import VersionWriter
from orchestrator.run.calls import Calls
from orchestrator.save.assignment import PUBLISH
from orchestrator.save.capture import CaptureRequest
from orchestrator.save.exporting import ExportArguments
from orchestrator.save.handle import Handle, log_failure
from orchestrator.save.reports import Outcome
from orchestrator.save.workspace import Workspace

_MOST_COPIES = 4  # or a script that names a new folder each time would run out of memory


class _Destination(NamedTuple):
    model: str
    writer: VersionWriter
    copies: Copies


class Publisher:
    def __init__(self, session: Session, workspace: Workspace, calls: Calls) -> None:
        self._session, self._workspace, self._calls = session, workspace, calls
        self._destinations: dict[str, _Destination] = {}  # the one that was used last comes last
        self._in_flight: Handle | None = None

    def publish(
        self, step: int, arguments: ExportArguments, tell_workers: Callable[[], None]
    ) -> Handle:
        workspace, rank, model = self._workspace, self._session.rank, arguments.model
        called_at = workspace.begin("publish")
        self.settle()
        _, writer, copies = self._destination(arguments)
        tell_workers()
        call = f"publish(step={step}, {arguments.elsewhere!r}{arguments.as_typed})"
        is_adapter = workspace.state.traits()[model].has_adapters
        request = PublishRequest(rank, step, arguments, is_adapter, writer, copies)
        capture = CaptureRequest(workspace, PUBLISH, called_at, only=model)
        future, _ = runner.start(self._session, publish_plan(call, capture, request), self._track)
        if rank.index == 0:
            future.outcome.add_done_callback(log_failure)
        assert self._in_flight
        return self._in_flight

    def join(self) -> None:
        if self._in_flight:
            self._in_flight._future.join()

    def forget(self) -> None:
        """Wait for the version in flight. Its failure has been logged, and is not raised later."""
        self.join()
        self._in_flight = None

    def settle(self) -> None:
        """Wait for the version in flight, and raise its failure unless some call has."""
        if self._in_flight:
            self._in_flight._settle()

    def _track(self, future: CallFuture[Outcome]) -> None:
        self._in_flight = Handle(future, self._calls)

    def _destination(self, arguments: ExportArguments) -> _Destination:
        known, folder, model = self._destinations, arguments.destination, arguments.model
        if (path := str(folder)) not in known:
            writer, copies = VersionWriter(Publication(folder)), Copies(self._session.rank.cores)
            known[path] = _Destination(model, writer, copies)
        if known[path].model != model:
            raise CheckpointError(
                f"{known[path].model!r} is published to {folder}; give {model!r} another folder"
            )
        known[path] = known.pop(path)
        for unused in [*known.values()][-_MOST_COPIES - 1 : -_MOST_COPIES]:
            unused.copies.clear()
        return known[path]
