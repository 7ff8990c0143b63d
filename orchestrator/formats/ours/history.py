"""A run's commits, and which of them are on its current line.

The current line is the newest commit and its ancestors, unless a rollback has named another since.
Whatever picks among commits goes by it.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.annotations import Annotations
from orchestrator.formats.ours.manifest import UNRECORDED, Lineage, Manifest, Metric
from orchestrator.formats.ours.rollback import Rollback, last_rollback
from orchestrator.formats.ours.run import Run, SaveAttempt
from orchestrator.storage.pooled import Pooled
from orchestrator.util.threads import prefetch_map


@dataclass(frozen=True)
class Record:
    """The facts needed to choose among commits. A record is far smaller than a manifest."""

    attempt: SaveAttempt
    lineage: Lineage | None  # None if neither the manifest nor the mark tells
    is_damaged: bool = field(default=False, compare=False)  # as far as is known without the shards
    is_finite: bool = field(default=True, compare=False)
    metrics: Mapping[str, Metric] = field(default_factory=dict, compare=False)
    link_group: str = field(default=UNRECORDED, compare=False)
    link_depth: int = field(default=0, compare=False)
    created: str = field(default="", compare=False)
    lacks_gradients: bool = field(default=False, compare=False)
    is_pinned: bool = field(default=False, compare=False)

    def __hash__(self) -> int:
        return hash(self.attempt.name)  # far quicker than that of the fields

    @property
    def step(self) -> int:
        return self.attempt.step

    @property
    def id(self) -> str | None:
        return self.lineage.id or None if self.lineage else None

    @property
    def parent(self) -> str | None:
        return self.lineage.parent if self.lineage else None


Records = dict[str, Record]  # by their paths within the run


class History:
    """Iterates over the commits, newest first. It reads no manifest before that is wanted."""

    def __init__(self, run: Run, known: Mapping[str, Record] | None = None) -> None:
        """The commits in `known` are not read again."""
        self.run = run
        self._known = dict(known or {})
        self._read: dict[str, list[Record]] = {}
        self.attempts: list[SaveAttempt] = []
        self._last_rollback = 0
        while not self:  # those that were listed may have made way for a new one
            if (listed := run.attempts(names := run.folder.names())) == self.attempts:
                break
            self.attempts, self._last_rollback = listed, last_rollback(names)

    def __iter__(self) -> Iterator[Record]:
        for attempt in reversed(self.attempts):
            yield from self._annotated(attempt)

    def __bool__(self) -> bool:
        return any(map(self._records_of, reversed(self.attempts)))

    @cached_property
    def newest(self) -> Lineage | None:
        """That of the commit that was saved last."""
        return next((record.lineage for record in self if record.lineage), None)

    @cached_property
    def rollback(self) -> Rollback | None:
        """The last rollback, unless a job has saved since, or nothing of its line is left."""
        newest = next(iter(self), None) if self._last_rollback else None
        if not newest or newest.attempt.generation > self._last_rollback:
            return None
        rollback = Rollback.read(self.run.folder, self._last_rollback)
        has_line = any(
            each.lineage and rollback.lineage.descends_from(each.lineage) for each in self
        )
        return rollback if has_line else None

    @property
    def head(self) -> Lineage | None:
        """The end of the current line."""
        return self.rollback.lineage if self.rollback else self.newest

    def abandons_snapshot(self, generation: int, lineage: Lineage) -> bool:
        return bool(self.rollback and self.rollback.abandons(generation, lineage))

    @cached_property
    def oldest_first(self) -> Sequence[Record]:
        """All commits, on any line, oldest first."""
        unread = [a for a in self.attempts if a.path not in self._known or self._annotations.has(a)]
        for _ in prefetch_map(self._annotated, unread, self.run.folder.readers(1)):
            pass
        records = [*self][::-1]
        for index in range(1, len(records)):
            # Formats 1 and 2 record no parent: it is the commit before.
            if (own := records[index].lineage) and own.branch == UNRECORDED:
                parented = replace(own, parent=records[index - 1].id)
                records[index] = replace(records[index], lineage=parented)
        return records

    def line(self) -> Iterator[Record]:
        """Iterate over the current line, newest first."""
        return filter(self.is_current, self)

    def newest_finite(self) -> Record | None:
        return next((record for record in self.line() if record.is_finite), None)

    def is_current(self, record: Record) -> bool:
        """Return whether a commit is on the current line.

        A commit of unknown descent counts as current, so that a reader reports its damage.
        """
        return not (record.lineage and self.head) or self.head.descends_from(record.lineage)

    def is_abandoned(self, record: Record) -> bool:
        """Return whether a rollback left the commit behind. A fresh start abandons nothing."""
        own = record.lineage
        return bool(own and self.head and own.run == self.head.run and not self.is_current(record))

    @cached_property
    def _annotations(self) -> Annotations:
        return Annotations(self.run)

    def _annotated(self, attempt: SaveAttempt) -> list[Record]:
        if (records := self._records_of(attempt)) and self._annotations.has(attempt):
            return [annotated(each, self._annotations) for each in records]
        return records

    def _records_of(self, attempt: SaveAttempt) -> list[Record]:
        if known := self._known.get(attempt.path):
            return [known]
        if attempt.path not in self._read:
            self._read[attempt.path] = records_of(attempt)
        return self._read[attempt.path]


def annotated(record: Record, annotations: Annotations) -> Record:
    metrics = {**record.metrics, **annotations.metrics(record.attempt)}
    return replace(record, metrics=metrics, is_pinned=annotations.is_pinned(record.attempt))


def records_of(attempt: SaveAttempt) -> list[Record]:
    """Return an attempt's commits, newest first. There are several if nodes' disks disagree."""
    if not isinstance(pool := attempt.run, Pooled):
        return [record] if (record := _read(attempt)) else []

    def look(copy: SaveAttempt) -> tuple[Record | None, str | None]:
        record = _read(copy)
        lineage = record.lineage if record else copy.marked_lineage()
        return record, lineage.id or None if lineage else None

    found = pool.ask_all(lambda disk: look(replace(attempt, run=disk)))
    records = sorted((record for record, _ in found if record), key=lambda each: each.created)
    by_id = {record.id: record for record in records}
    if len(by_id) > 1:
        by_id.pop(None, None)  # a damaged copy of one of the others
    versions = []
    for id, record in by_id.items():
        # Each is read from the disks that have no other, so that no two ranks load different ones.
        disks = [d for d, (_, on) in zip(pool.members, found, strict=True) if on in (id, None)]
        own = replace(attempt, run=replace(pool, members=tuple(disks)))
        versions.append(replace(record, attempt=own))
    return sorted(versions, key=lambda each: each.created, reverse=True)


def _read(attempt: SaveAttempt) -> Record | None:
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        try:
            manifest = Manifest.read(attempt.folder)
        except CheckpointError:  # damaged, or of a newer format: whoever loads it will say so
            return Record(attempt, attempt.marked_lineage(), is_damaged=True)
        return Record(
            attempt,
            manifest.lineage,
            attempt.is_marked_damaged(),
            not manifest.non_finite,
            manifest.metrics,
            manifest.link_group,
            manifest.link_depth,
            manifest.created,
            manifest.lacks_gradients,
        )
    return None
