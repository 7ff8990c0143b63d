"""A run's commits, and which of them are on its current line.

The current line is the newest commit and its ancestors. Whatever picks among commits goes by it.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.manifest import UNRECORDED, Lineage, Manifest, Metric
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
        self._read = {path: [record] for path, record in (known or {}).items()}
        self.attempts: list[SaveAttempt] = []
        # Those that were listed may have made way for a new one.
        while not self and (listed := run.attempts()) != self.attempts:
            self.attempts = listed

    def __iter__(self) -> Iterator[Record]:
        for attempt in reversed(self.attempts):
            yield from self._records_of(attempt)

    def __bool__(self) -> bool:
        return any(self)

    @cached_property
    def head(self) -> Lineage | None:
        return next((record.lineage for record in self if record.lineage), None)

    def oldest_first(self) -> list[Record]:
        """Return all commits, on any line, oldest first."""
        unread = [attempt for attempt in self.attempts if attempt.path not in self._read]
        for _ in prefetch_map(self._records_of, unread, self.run.folder.readers(1)):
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

    def _records_of(self, attempt: SaveAttempt) -> list[Record]:
        if attempt.path not in self._read:
            self._read[attempt.path] = records_of(attempt)
        return self._read[attempt.path]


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
