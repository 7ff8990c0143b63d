"""Begins, commits and prunes the checkpoints of one job, behind its epoch."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import NamedTuple

from orchestrator.control.dag import Decision, DecisionContext, from_own_main
from orchestrator.control.progress import track_progress
from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.run import MARK, Attempt, Job, Run, newest_intact_commit
from orchestrator.formats.ours.shard import checksum
from orchestrator.run.hooks import CommitHook
from orchestrator.run.retention import Retention, Verdicts, debris
from orchestrator.storage import Location


class Begun(NamedTuple):
    """What a main rank has prepared. It holds no path, since those may differ by node."""

    epoch: int
    sequence: int
    step: int
    created: str
    previous: str | None  # the commit whose files may be reused, as a path within the run
    was_deleted: bool = False  # the run's folder, since this job's last save
    turn: int = 0  # says which part of a reused file is read back


@dataclass(frozen=True)
class Target:
    """Where a rank writes a checkpoint's files."""

    attempt: Attempt
    created: str
    previous: Location | None
    was_deleted: bool = False
    turn: int = 0

    @classmethod
    def scratch(cls, folder: Location) -> "Target":
        return cls(Attempt(0, 0, 0, folder), _now(), None)

    @property
    def folder(self) -> Location:
        return self.attempt.folder


def agree_on_epoch(reports: Mapping[int, Begun], context: DecisionContext) -> Decision[Begun]:
    if len({begun.epoch for begun in reports.values()}) > 1:
        raise CheckpointError("the nodes claimed different epochs: another job is using this run")
    return from_own_main(reports, context)


@dataclass
class RunWriter:
    """One job's dealings with its run folder. Only main ranks touch the storage."""

    run: Run
    pooled: Callable[[], Run]  # the run as all nodes together have it
    retention: Retention
    reuses: bool
    job: Job
    token: str
    mirrors: bool = False  # whether each node-local disk gets a copy of another's shards
    folders: Mapping[str, str] = field(default_factory=dict)  # the run's path, by node
    hook: CommitHook = field(default_factory=CommitHook)
    damaged: set[Attempt] = field(default_factory=set)  # found by a restore, not yet marked
    _sequence: int = 0
    _saves: int = 0  # unlike `_sequence`, without the snapshots
    _verdicts: Verdicts = field(default_factory=dict)
    _epoch: int | None = None
    _previous: Attempt | None = None

    def next_sequence(self) -> int:
        """Every rank counts, so all get the same."""
        self._sequence += 1
        return self._sequence

    @property
    def sequence(self) -> int:
        return self._sequence

    def follow(self, epoch: int, sequence: int) -> None:
        """Have later saves sort after a snapshot, whose job may never have claimed its epoch."""
        if epoch > self.job.epoch_seen:
            self._sequence = max(self._sequence, sequence)

    def position(self, step: int, sequence: int) -> Target:
        """Where a snapshot stands among the run's checkpoints. It takes no storage to tell."""
        epoch = self._epoch or self.job.epoch_seen + 1
        return Target(Attempt(epoch, sequence, step, self.run.folder), _now(), None)

    def next_token(self) -> str:
        """A new name for an export, the same on every rank."""
        self.token = checksum(self.token.encode())[: len(self.token)]
        return self.token

    def begin(self, step: int, sequence: int, small_files: Iterable[str]) -> Begun:
        self._epoch = self._epoch or self.run.claim_epoch(self.job)
        self.run.check_not_superseded(self._epoch)
        was_deleted = not self.run.has_epoch(self._epoch)
        if was_deleted:
            self.run.reclaim_epoch(self._epoch)
        attempt = Attempt(self._epoch, sequence, step, self.run.folder)
        while self.damaged:
            self._verdicts.clear()
            replace(self.damaged.pop(), run=self.run.folder).mark_damaged()
        # Before writing, so that a save that filled the disk does not starve the next.
        attempts = self.run.attempts()
        unseen = attempts[bisect_left(attempts, self._previous) if self._previous else 0 :]
        for dead in track_progress(debris(unseen, before=attempt)):
            # With node-local disks, a manifest on any one node is a commit.
            if not replace(dead, run=self.pooled().folder).is_committed():
                dead.delete()
        self._previous = attempt
        attempt.begin(small_files)
        reusable = newest_intact_commit(attempts) if self.reuses else None
        previous = reusable.path if reusable else None
        self._saves += 1
        turn = self._epoch + self._saves  # so that jobs of one save each take turns too
        return Begun(self._epoch, sequence, step, _now(), previous, was_deleted, turn)

    def target(self, begun: Begun) -> Target:
        folder = self.run.folder
        attempt = Attempt(begun.epoch, begun.sequence, begun.step, folder)
        previous = folder / begun.previous if begun.previous else None
        return Target(attempt, begun.created, previous, begun.was_deleted, begun.turn)

    def check_not_deleted(self, attempt: Attempt | None = None) -> None:
        """The run, or the folder of a save in flight."""
        if attempt and MARK not in attempt.folder.names():
            self.run.check_not_superseded(attempt.epoch)
            gone = attempt.folder if self.run.has_epoch(attempt.epoch) else self.run.folder
        elif not attempt and self._epoch and not self.run.has_epoch(self._epoch):
            gone = self.run.folder
        else:
            return
        raise CheckpointError(
            f"{gone} was deleted, moved or unmounted while this job was using it. Bring it back, "
            "or save again."
        )

    def prune(self, committed: Target, held: Collection[str]) -> None:
        self.run.check_not_superseded(committed.attempt.epoch)
        for expired in track_progress(self.retention.expired(self.run, known=self._verdicts)):
            if expired.name not in held and not self.hook.delete_later(expired):
                expired.delete()


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
