"""Begins and prunes one job's checkpoints, and refuses once a newer job has taken over the run."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

from orchestrator.control.dag import Decision, DecisionContext, from_own_main
from orchestrator.control.world import RankInfo
from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.annotations import delete_unless_pinned
from orchestrator.formats.ours.generations import Job
from orchestrator.formats.ours.history import History, Record, Records
from orchestrator.formats.ours.manifest import Fork, Lineage, Manifest, Metric, Uptime
from orchestrator.formats.ours.run import MARK, Run, SaveAttempt
from orchestrator.formats.ours.shard import checksum
from orchestrator.run.hooks import CommitHook
from orchestrator.run.opening import OpenedRun, StorageOptions
from orchestrator.storage import Location
from orchestrator.tiers.retention import Retention, incomplete
from orchestrator.util.waiting import track_progress

_ALWAYS_REREAD = 16  # of the newest commits
_SAVES_WITHOUT_RANK = 10


@dataclass(frozen=True)
class SaveRequest:
    step: int
    sequence: int
    lineage: Lineage
    metrics: dict[str, Metric]
    called_at: float
    uptime: Uptime


class Begun(NamedTuple):
    """What a main rank has prepared. It holds no path, since those may differ by node."""

    generation: int
    sequence: int
    step: int
    created: str
    previous: str | None  # the commit whose files may be reused, as a path within the run
    link_group: str | None = None  # of that commit
    notes: tuple[str, ...] = ()  # the warnings to give
    link_depth: int = 0  # it says which part of a reused file is read back


@dataclass(frozen=True)
class Target:
    """Where a rank writes a checkpoint's files."""

    attempt: SaveAttempt
    created: str
    previous: Location | None
    link_group: str | None = None
    notes: tuple[str, ...] = ()
    link_depth: int = 0

    @classmethod
    def scratch(cls, folder: Location) -> "Target":
        return cls(SaveAttempt(0, 0, 0, folder), _now(), None)

    @property
    def folder(self) -> Location:
        return self.attempt.folder


def agree_on_generation(reports: Mapping[int, Begun], context: DecisionContext) -> Decision[Begun]:
    if len({begun.generation for begun in reports.values()}) > 1:
        raise CheckpointError(
            "another job began to save to this run at the same moment; stop one of them"
        )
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
    damaged: set[SaveAttempt] = field(default_factory=set)  # found by a restore, not yet marked
    parent: str | None = None  # the id of the commit that was restored, or made last
    newest_commit: tuple[int, int] = (0, 0)  # the position of the run's, as far as rank 0 knows
    identity: str | None = None  # by which snapshots on the nodes' disks know the run
    _sequence: int = 0
    _known: Records = field(default_factory=dict)
    _generation: int | None = None
    _least_generation: int = 1
    _previous: SaveAttempt | None = None
    _duplicated: set[SaveAttempt] = field(default_factory=set)
    _emptied: list[SaveAttempt] = field(default_factory=list)  # NFS keeps a folder that is in use

    @classmethod
    def of(
        cls,
        rank: RankInfo,
        storage: StorageOptions,
        opened: OpenedRun,
        retention: Retention,
        hook: CommitHook,
    ) -> "RunWriter":
        return cls(
            Run(storage.run),
            partial(opened.pooled, rank, storage),
            retention,
            storage.reuses,
            opened.job,
            opened.token,
            storage.replicates and len(rank.world.disks) > 1,
            opened.folders,
            hook,
            newest_commit=opened.local.newest_commit if opened.local else (0, 0),
            identity=opened.local.identity if opened.local else None,
        )

    def __post_init__(self) -> None:
        self._lineage = Lineage.start(self.token)

    def next_sequence(self) -> int:
        """Number a new save. Every rank counts for itself, so all get the same number."""
        self._sequence += 1
        return self._sequence

    @property
    def sequence(self) -> int:
        return self._sequence

    @property
    def has_history(self) -> bool:
        """Whether this job has restored or saved."""
        return bool(self._lineage.forks or self._lineage.number)

    def next_lineage(self) -> Lineage:
        """Return the lineage of a new save or snapshot."""
        self._lineage = self._lineage.child(self.parent)
        return self._lineage

    def descend_from(self, restored: Lineage | None, parent: str | None, fork: Fork | None) -> None:
        """Begin a branch after a restore. After one of weights alone, begin a line."""
        branch, self.parent = self.next_token(), parent
        self._lineage = restored.fork(branch) if restored else Lineage.start(branch)
        if fork:
            self._lineage = replace(self._lineage, forked_from=replace(fork, branch=branch))

    def note_commit(self, attempt: SaveAttempt, manifest: Manifest) -> None:
        """Go on from a commit that this job has just made."""
        self.parent, self.newest_commit = manifest.lineage.id, attempt.position
        self.hook.add(attempt, manifest.lineage, manifest.metrics)

    def sort_after(self, generation: int, sequence: int) -> None:
        """Make later saves sort after a state that was restored from memory or from a copy."""
        if generation > self.job.generation_seen:
            self._least_generation = max(self._least_generation, generation)
            self._sequence = max(self._sequence, sequence)

    def position(self, step: int, sequence: int) -> Target:
        """Where a snapshot stands among the run's checkpoints. It takes no storage to tell."""
        generation = max(self._generation or self.job.generation_seen + 1, self._least_generation)
        return Target(SaveAttempt(generation, sequence, step, self.run.folder), _now(), None)

    def next_token(self) -> str:
        """A new name for an export or a branch, the same on every rank."""
        self.token = checksum(self.token.encode())[: len(self.token)]
        return self.token

    def begin(self, request: SaveRequest, small_files: Iterable[str]) -> Begun:
        if not self._generation or self._generation < self._least_generation:
            self._generation = self.run.claim_generation(self.job, self._least_generation)
        self.run.check_not_superseded(self._generation)
        was_deleted = not self.run.has_generation(self._generation)
        if was_deleted:
            self.run.reclaim_generation(self._generation)
            if self.identity:
                self.run.identity_marker(self.identity).claim()
        attempt = SaveAttempt(self._generation, request.sequence, request.step, self.run.folder)
        while self.damaged:
            self._known.clear()
            replace(self.damaged.pop(), run=self.run.folder).mark_damaged()
        # Before writing, so that a save that filled the disk does not starve the next.
        history = History(self.run, self._known)
        self._delete_incomplete(history.attempts, before=attempt)
        attempt.begin(small_files, request.lineage)
        self.hook.expect(attempt)
        new = Record(attempt, request.lineage, metrics=request.metrics, link_group=attempt.name)
        source = self._link_source(history, new, request.lineage) if self.reuses else None
        return Begun(
            self._generation,
            request.sequence,
            request.step,
            _now(),
            source.attempt.path if source else None,
            source.link_group if source else None,
            (*_warnings(history, request, was_deleted), *self._unranked(history, request)),
            source.link_depth + 1 if source else 0,
        )

    def _delete_incomplete(self, attempts: list[SaveAttempt], before: SaveAttempt) -> None:
        """Look at each attempt once, or for as long as a move by a copy has left it twice."""
        seen = bisect_left(attempts, self._previous) if self._previous else 0
        unseen = [*filter(self._duplicated.__contains__, attempts[:seen]), *attempts[seen:]]
        for dead in track_progress(incomplete(unseen, before)):
            # With node-local disks, a manifest on any one node is a commit.
            if not replace(dead, run=self.pooled().folder).is_committed():
                dead.delete()
        self._previous, self._duplicated = before, {a for a, b in pairwise(unseen) if a == b}

    def _unranked(self, history: History, request: SaveRequest) -> Iterator[str]:
        """Warn once if no metric comes for `keep_best`, neither with a save nor later."""
        best = self.retention.best
        if best and request.sequence == _SAVES_WITHOUT_RANK and not best.pick(history.oldest_first):
            yield (
                f"keep_best ranks by {best.metric!r}, which no checkpoint has yet, so all of them "
                "stay. Pass it to save(), or add it with annotate()."
            )

    def _link_source(self, history: History, new: Record, lineage: Lineage) -> Record | None:
        """The new commit shares no file with the newest other one that is to be kept."""

        def is_ancestor(commit: Record) -> bool:
            return commit.lineage is not None and lineage.descends_from(commit.lineage)

        others: Iterable[Record] = (c for c in history if _is_sound(c) and is_ancestor(c))
        if self.retention:
            line = [c for c in history.oldest_first if _is_sound(c) and is_ancestor(c)]
            others = reversed(self.retention.kept([*line, new])[:-1])
        strangers = (c for c in history if _is_sound(c) and not is_ancestor(c))
        avoided = next((commit.link_group for commit in chain(others, strangers)), None)
        return next((c for c in history if not c.is_damaged and c.link_group != avoided), None)

    def target(self, begun: Begun) -> Target:
        folder = self.run.folder
        attempt = SaveAttempt(begun.generation, begun.sequence, begun.step, folder)
        previous = folder / begun.previous if begun.previous else None
        return Target(
            attempt, begun.created, previous, begun.link_group, begun.notes, begun.link_depth
        )

    def check_not_deleted(self, attempt: SaveAttempt | None = None) -> None:
        """Raise if the run's folder, or that of `attempt`, has gone."""
        if attempt and MARK not in attempt.folder.names():
            self.run.check_not_superseded(attempt.generation)
            gone = (
                attempt.folder if self.run.has_generation(attempt.generation) else self.run.folder
            )
        elif not attempt and self._generation and not self.run.has_generation(self._generation):
            gone = self.run.folder
        else:
            return
        raise CheckpointError(
            f"{gone} was deleted, moved or unmounted while this job was using it. Bring it back, "
            "or save again."
        )

    def prune(self, committed: Target, held: Collection[str]) -> None:
        check = partial(self.run.check_not_superseded, committed.attempt.generation)
        check()
        # The newest and the best are why others may go, so those are read again each time.
        known, best = [*self._known.values()], self.retention.best
        for commit in (*known[-_ALWAYS_REREAD:], *(best.pick(known) if best else ())):
            self._known.pop(commit.attempt.path, None)
        history = History(self.run, self._known)
        self._known = {c.attempt.path: c for c in history.oldest_first if not c.is_damaged}
        self.hook.cancel_deletions()

        def is_held(attempt: SaveAttempt) -> bool:
            return attempt.name in held or self.hook.delete_later(attempt, check)

        emptied, self._emptied = self._emptied, []
        for expired in track_progress(chain(emptied, self.retention.deletable(history, is_held))):
            is_deleted = delete_unless_pinned(expired, check)
            if is_deleted and expired.folder.is_local and expired.is_ours():
                self._emptied.append(expired)


def _is_sound(commit: Record) -> bool:
    return commit.is_finite and not commit.is_damaged


def _warnings(history: History, request: SaveRequest, was_deleted: bool) -> Iterator[str]:
    run, step = history.run.folder, request.step
    if was_deleted:
        yield (
            f"the run {run} was deleted, moved or unmounted since the last save. Step {step} is "
            "the first checkpoint in a new folder at that path."
        )
    if not request.lineage.forks and history.head and history.head.run != request.lineage.run:
        last = str(next(history.line()).attempt.folder)
        yield (
            f"this job has not restored from {run}, so step {step} begins a new line of "
            "checkpoints, which restore() resumes from now on. The earlier checkpoints stay; "
            f"restore({last!r}) goes back to them."
        )


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
