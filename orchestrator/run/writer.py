"""Begins, commits and prunes the checkpoints of one job, behind its epoch."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.manifest import MANIFEST, Manifest
from orchestrator.formats.ours.run import Attempt, Run
from orchestrator.formats.ours.shard import checksum
from orchestrator.run.retention import Retention, debris

Progress = Callable[[Iterable[Attempt]], Iterator[Attempt]]


@dataclass
class RunWriter:
    """One job's dealings with its run folder. Only main ranks touch the storage."""

    run: Run
    pooled: Callable[[], Run]  # the run as all nodes together have it
    retention: Retention
    reuses: bool
    epoch_at_opening: int
    token: str
    sequence: int = 0  # counted by every rank
    damaged: list[Attempt] = field(default_factory=list)  # found by a restore, not yet marked
    _epoch: int | None = None
    _previous: Attempt | None = None

    def next_token(self) -> str:
        """A new name for an export, the same on every rank."""
        self.token = checksum(self.token.encode())[: len(self.token)]
        return self.token

    def begin(self, step: int, sequence: int, progressing: Progress) -> Attempt:
        self._epoch = self._epoch or self.run.claim_epoch(after=self.epoch_at_opening)
        self.run.check_not_superseded(self._epoch)
        attempt = Attempt(self._epoch, sequence, step, self.run.folder)
        while self.damaged:
            replace(self.damaged.pop(), run=self.run.folder).mark_damaged()
        # Before writing, so that a save that filled the disk does not starve the next.
        unseen = [a for a in self.run.attempts() if not self._previous or a >= self._previous]
        for dead in progressing(debris(unseen, before=attempt)):
            # With node-local disks, a manifest on any one node is a commit.
            if not replace(dead, run=self.pooled().folder).is_committed():
                dead.delete()
        self._previous = attempt
        attempt.begin()
        return attempt

    def reusable(self) -> str | None:
        commit = self.run.newest_intact_commit() if self.reuses else None
        return commit.name if commit else None

    def check_current(self, attempt: Attempt) -> None:
        """The newer job takes this attempt for debris, and may have deleted part of it."""
        try:
            self.run.check_not_superseded(attempt.epoch)
        except CheckpointError:
            attempt.delete()
            raise

    def commit(self, attempt: Attempt, manifest: Manifest) -> None:
        self.check_current(attempt)
        (attempt.folder / MANIFEST).write_atomic(manifest.encode())
        self.check_current(attempt)

    def prune(self, attempt: Attempt, progressing: Progress) -> None:
        self.run.check_not_superseded(attempt.epoch)
        for expired in progressing(self.retention.expired(self.run)):
            expired.delete()
