"""Begins, commits and prunes the checkpoints of one job, behind its epoch."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from orchestrator.errors import CheckpointError
from orchestrator.formats.manifest import MANIFEST, Manifest
from orchestrator.formats.run import Attempt, Run
from orchestrator.retention import Retention, debris

Progress = Callable[[Iterable[Attempt]], Iterator[Attempt]]


@dataclass
class RunWriter:
    """One job's dealings with its run folder. Only main ranks call the methods."""

    run: Run
    retention: Retention
    epoch_at_opening: int
    sequence: int = 0  # counted by every rank
    damaged: list[Attempt] = field(default_factory=list)  # found by a restore, not yet marked
    _epoch: int | None = None
    _previous: Attempt | None = None

    def begin(self, step: int, sequence: int, progressing: Progress) -> Attempt:
        self._epoch = self._epoch or self.run.claim_epoch(after=self.epoch_at_opening)
        self.run.check_not_superseded(self._epoch)
        attempt = Attempt(self._epoch, sequence, step, self.run.folder)
        while self.damaged:
            self.damaged.pop().mark_damaged()
        # Before writing, so that a save that filled the disk does not starve the next.
        unseen = [a for a in self.run.attempts() if not self._previous or a >= self._previous]
        for dead in progressing(debris(unseen, before=attempt)):
            dead.delete()
        self._previous = attempt
        attempt.begin()
        return attempt

    def commit(self, attempt: Attempt, manifest: Manifest) -> None:
        self.run.check_not_superseded(attempt.epoch)
        (attempt.folder / MANIFEST).write_whole(manifest.encode())
        try:
            self.run.check_not_superseded(attempt.epoch)
        except CheckpointError:
            attempt.withdraw()  # the newer job may have begun to clear it away as debris
            raise

    def prune(self, attempt: Attempt, progressing: Progress) -> None:
        self.run.check_not_superseded(attempt.epoch)
        for expired in progressing(self.retention.expired(self.run)):
            expired.delete()
