"""With a `snapshot_path`, a save is written to the node's disk and uploaded from there."""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from orchestrator.control.session import Session
from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.run import UPLOADED
from orchestrator.run.writer import Target
from orchestrator.save.reports import Outcome
from orchestrator.save.snapshot import Snapshot
from orchestrator.save.writing import Streamed
from orchestrator.util.lease import Leased


class Upload:
    """Passes a save's snapshot from the call that writes it locally to the call that uploads it.

    They are two calls so that neither a slow bucket nor a failed disk holds up the other.
    """

    def __init__(
        self, session: Session, target: Target, make_room: Callable[[], None] = lambda: None
    ) -> None:
        self.target, self._make_room = target, make_room  # on the node's disk
        self.buffer_released: Future[None] = Future()
        self._session, self._is_disk_stuck = session, False
        self._written: Future[Snapshot | None] = Future()
        self._outcome: Future[Outcome] | None = None

    @property
    def is_over(self) -> bool:
        return not self._outcome or self._outcome.done()

    @property
    def is_stored(self) -> bool:
        """Whether storage has this state, and a restore would take it from there."""
        if not (self._outcome and self._outcome.done()) or self._outcome.exception():
            return False
        return bool(self._outcome.result().path and self._outcome.result().is_finite)

    def follow(self, outcome: Future[Outcome]) -> None:
        """Begin, as the call with that outcome."""
        self._outcome = outcome
        outcome.add_done_callback(self._end)

    def depend_on(self, local: Future[Outcome] | None) -> None:
        """Wait for the disk no longer than for this call, which writes there."""
        if local:
            local.add_done_callback(lambda _: self.give(None))
        else:
            self.give(None)

    def make_room(self) -> None:
        self._make_room()

    def give(self, written: Snapshot | None) -> None:
        """Pass on the snapshot as it lies on the disk, or None if it never will."""
        with suppress(InvalidStateError):
            self._written.set_result(written)
            if written:
                self.buffer_released.set_result(None)

    def wait_for_disk(
        self, leased: Leased[Snapshot], streamed: Streamed | None
    ) -> Leased[Snapshot]:
        """Return what to upload from. If the node's disk has failed, that is the rank's buffer."""
        session, progress = self._session, self._session.progress
        # Give up before the call times out, so that a disk that hangs does not cost the save.
        while not session.runtime.wait([self._written], session.timeout / 3):
            if progress == (progress := session.progress):
                self._is_disk_stuck = True
                self.give(None)
        if written := self._written.result():
            return Leased(written)
        if streamed and streamed.files.digests:
            raise CheckpointError(
                "the state does not fit memory_budget, and could not be written to snapshot_path"
            )
        return leased

    def mark_uploaded(self) -> None:
        """If the checkpoint is deleted, no later job must take this for an unfinished upload."""
        with suppress(OSError):
            if not self._is_disk_stuck and self.target.folder.is_folder():
                (self.target.folder / UPLOADED).claim()

    def _end(self, outcome: object) -> None:
        self.give(None)
        with suppress(InvalidStateError):
            self.buffer_released.set_result(None)
