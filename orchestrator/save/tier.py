"""A Checkpointer's snapshots, one after another, in whichever tier holds them."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from orchestrator.control.plan import In, Output, PlanBuilder
from orchestrator.control.runner import CallFuture
from orchestrator.control.session import Session
from orchestrator.errors import CheckpointError, format_names
from orchestrator.run.calls import Calls
from orchestrator.run.writer import RunWriter, SaveRequest
from orchestrator.save.buffer import BufferPool
from orchestrator.save.describing import Rendered
from orchestrator.save.planning import Capacity, DiskSpace
from orchestrator.save.reports import Collected, Outcome
from orchestrator.save.resumed_upload import ResumedUpload
from orchestrator.save.snapshot import LiveShards, Snapshot
from orchestrator.save.upload import Upload
from orchestrator.save.writing import Streamed
from orchestrator.tiers.snapshots import Resumed, SnapshotSource
from orchestrator.util.lease import Leased


class Staged(NamedTuple):
    """What a snapshot's plan has for the tier's steps."""

    snapshot: Output[Leased[Snapshot]]
    rendered: In[Rendered | None]
    unbuffered: Output[LiveShards] | None = None  # what a memory budget has no room for
    streamed: Streamed | None = None  # in place of that, if a save has written it already


@dataclass(frozen=True)
class SnapshotRequest(ABC):
    save: SaveRequest  # unless it is a save's, its sequence number is that of the last save
    upload: Upload | None = field(default=None, kw_only=True)  # if a save is to read it from there

    @abstractmethod
    def add_steps(self, plan: PlanBuilder, staged: Staged) -> Output[Outcome]:
        """Add the steps that put the snapshot into the tier."""


Request = TypeVar("Request", bound=SnapshotRequest)


class SnapshotTier(ABC, Generic[Request]):
    """Each snapshot stays until the next is whole.

    It goes through the same states on every rank, since a call ends alike on all.
    """

    shares_memory = False  # whether another process is to hold the rank's buffers
    has_emergency_save = False  # whether the launcher commits the newest if the job ends early
    buffers = 1  # that snapshots take in turn

    def __init__(self, session: Session, writer: RunWriter, calls: Calls) -> None:
        self.is_in_use = False  # from then on, saves go into the tier too
        self.has_failed = False  # the last one
        self.taken: Leased[Snapshot] | None = None  # for the one in flight
        self._session, self._writer, self._calls = session, writer, calls
        self._in_flight: tuple[Request, CallFuture[Outcome]] | None = None
        self._lacks_copy = False
        self._taken_so_far = 0

    @property
    def is_busy(self) -> bool:
        """Whether a snapshot would have to wait."""
        return bool(self._in_flight and not self._in_flight[1].done())

    @property
    def is_warm(self) -> bool:
        """Whether each buffer has been used, so that the next snapshot is like the later ones."""
        return self._taken_so_far >= self.buffers

    @property
    @abstractmethod
    def source(self) -> SnapshotSource | None:
        """Where a restore looks, unless the tier can have nothing of this run."""

    @abstractmethod
    def request(self, save: SaveRequest, is_save: bool) -> Request: ...

    @abstractmethod
    def measure_capacity(self, buffers: BufferPool) -> Capacity | DiskSpace | None: ...

    @abstractmethod
    def go_on_from(self, resumed: Resumed) -> None: ...

    @abstractmethod
    def close(self, has_ended_well: bool) -> None: ...

    @abstractmethod
    def _keep(self, request: Request, taken: Leased[Snapshot]) -> None:
        """Note that this snapshot is whole."""

    def expect_snapshots(self) -> None:
        """Begin what the first would otherwise wait for."""

    def lend_buffer(self, until: Future[Any]) -> None:
        """Note that a save or an export holds a buffer."""

    def make_way(self, buffers: BufferPool) -> None:
        """Wait for the last snapshot, and see to a buffer for the next."""
        self.settle()

    def resume_upload(self, resumed: Resumed) -> ResumedUpload | None:
        """Plan the rest of the save that a restored snapshot was taken for, if there was one."""
        return None

    def track(self, request: Request, future: CallFuture[Outcome]) -> None:
        self._in_flight, self.taken = (request, future), None
        self._taken_so_far += 1

    def settle(self) -> None:
        """Wait for the one in flight. The tier is a cache, so trouble only warns, and only once."""
        if not self._in_flight:
            return
        request, future = self._in_flight
        future.join()
        had_failed, lacked_copy, taken = self.has_failed, self._lacks_copy, self.taken
        self._in_flight = self.taken = None
        self.has_failed = (error := future.outcome.exception()) is not None
        if error and not (had_failed or future.raised_on):
            save = ", and its save does not depend on it" if request.upload else ""
            self._calls.warn(f"{error}\nTraining goes on without this snapshot{save}.")
        if error or not taken:
            return
        self._keep(request, taken)
        self._lacks_copy = (reason := future.outcome.result().without_copy) is not None
        if reason and not lacked_copy:
            step = request.save.step
            self._calls.warn(f"the snapshot of step {step} would not survive its node: {reason}")


def check_resumable(ranks: Collected) -> None:
    """Refuse a snapshot that is not fit to take the place of the last."""
    if ranks.non_finite:
        raise CheckpointError(f"{format_names(ranks.non_finite)} are not finite (NaN or infinite)")
    if ranks.lacks_gradients:
        raise CheckpointError("gradients that cannot be saved are waiting for the optimizer's step")
