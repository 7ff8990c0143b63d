"""Waits for the commits of a run, or for published versions, and gives each as an export."""

import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, takewhile

import numpy as np

from orchestrator.errors import CheckpointError, CheckpointWarning, DamageError, format_names
from orchestrator.export.layout import UNSHARDED, Export, ExportOptions, lay_out
from orchestrator.export.opening import as_exported
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.ours.history import History, Record
from orchestrator.formats.ours.rollback import last_rollback
from orchestrator.formats.ours.run import MOST_REREADS, PRUNED_TOO_FAST, Run, SaveAttempt
from orchestrator.formats.published.chain import Link, Loaded, load_version
from orchestrator.formats.published.versions import Publication, Version, newest_committed
from orchestrator.formats.source import Model, Source, select
from orchestrator.storage import Location
from orchestrator.tensors.pieces import Readable, have_same_bytes, read_raw
from orchestrator.tensors.regions import Box, chunks_of

_LOCAL_PAUSE = 0.05  # between looks, in seconds
_RUN_PAUSE, _PUBLISHED_PAUSE = 1.0, 0.2  # in a bucket
_SAMPLE = 1 << 14  # elements, among which a trained tensor nearly always shows a change
_STACK_LEVEL = 5  # of the loop over `orchestrator.follow`


@dataclass(frozen=True)
class Update:
    source: Source
    model: Model
    export: Export  # unsharded
    checkpoint: Checkpoint | None = None  # of a run
    changed: frozenset[str] | None = None  # of the main file's tensors, if it is known


def updates(
    folder: Location, model: str | None, timeout: float | None, newest_only: bool, option: str
) -> Iterator[Update]:
    """Yield the newest, and then the later ones. `option` is how the user names a model."""
    follower: _Commits | _Versions | None = None
    skips, since = True, time.monotonic()
    while True:
        follower = follower or _follower_of(folder, model, option)
        if follower and (update := follower.next(skips)):
            yield update
            del update  # which holds files open
            since = time.monotonic()
        elif timeout is not None and time.monotonic() - since >= timeout:
            return
        else:
            pause = _PUBLISHED_PAUSE if isinstance(follower, _Versions) else _RUN_PAUSE
            time.sleep(_LOCAL_PAUSE if folder.is_local else pause)
        skips = newest_only


def _follower_of(folder: Location, model: str | None, option: str) -> "_Commits | _Versions | None":
    if Publication(folder).exists():
        return _Versions(Publication(folder), model, option)
    return _Commits(Run(folder), model, option) if Run(folder).exists() else None


class _Commits:
    def __init__(self, run: Run, model: str | None, option: str) -> None:
        self._run, self._model, self._option = run, model, option
        self._last: Record | None = None
        self._seen: tuple[SaveAttempt, int] | None = None  # the last commit and rollback

    def next(self, skips: bool) -> Update | None:
        while new := self._newer(skips):
            last, self._last = self._last, new
            if not skips and last and _has_gap(last, new):
                _warn(
                    f"missed what was saved between steps {last.step} and {new.step}: it was pruned"
                )
            if not new.is_finite:
                _warn(f"passed over {new.attempt.folder}, which is not finite")
            elif update := self._open(new.attempt):
                return update
            elif not skips:
                _warn(f"missed step {new.step}: it was pruned")
        return None

    def _newer(self, skips: bool) -> Record | None:
        """Return the current line's next commit or, with `skips`, its newest finite one."""
        names, seen = self._run.folder.names(), self._seen
        attempts, rollback = self._run.attempts(names), last_rollback(names)
        if seen and rollback == seen[1] and not any(each > seen[0] for each in attempts):
            return None
        history = History(self._run)
        if not history:
            return None
        newest, after = next(iter(history)).attempt, seen and seen[0]
        if history.rollback and (not seen or rollback != seen[1]):
            if skips or not (self._last and history.is_current(self._last)):
                self._seen, target = (newest, rollback), history.newest_finite()
                return None if target == self._last else target
            after = self._last.attempt  # this reader has not come to what was abandoned
        later = takewhile(lambda commit: not after or commit.attempt > after, history)
        found: list[Record] = []
        for commit in filter(history.is_current, later):
            found = [commit] if skips and commit.is_finite else [*found, commit]
            if skips and commit.is_finite:
                break
        chosen = found[0 if skips else -1] if found else None
        self._seen = chosen.attempt if chosen else max(newest, after or newest), rollback
        return chosen

    def _open(self, commit: SaveAttempt) -> Update | None:
        try:
            source = (checkpoint := Checkpoint(commit.folder, hold=True)).as_source()
            model = select(source, self._model, self._option)
            export = lay_out(model, ExportOptions(live_dtypes=True, max_shard_size=UNSHARDED))
        except (CheckpointError, OSError):
            if commit.is_committed():
                raise
            return None  # a job has pruned it
        return Update(source, model, export, checkpoint)


class _Versions:
    """Holds the last version in memory, so that the next costs only its patch."""

    def __init__(self, publication: Publication, model: str | None, option: str) -> None:
        self._publication, self._model, self._option = publication, model, option
        self._last: Version | None = None
        self._passed: set[Version] = set()  # it, and the older ones that were listed with it
        self._held: Loaded | None = None
        self._tensors: Mapping[str, Readable] = {}

    def next(self, skips: bool) -> Update | None:
        after: Version | None = None  # the one that could not be read
        for _ in range(MOST_REREADS):
            listed = self._publication.versions()
            if not (wanted := self._choose(listed, skips or bool(after))):
                return None
            try:
                loaded = self._load(wanted)
            except DamageError as error:
                after = wanted
                if wanted.is_committed():  # or else it has been pruned meanwhile
                    self._pass_over(wanted, error)
            else:
                if (
                    not skips
                    and (last := self._last)
                    and last not in listed
                    and wanted.sequence != last.sequence + 1
                    and wanted.publisher == last.publisher
                ):
                    _warn(f"missed what was published between steps {last.step} and {wanted.step}")
                self._last, self._passed = wanted, {each for each in listed if each <= wanted}
                return self._update(loaded)
        raise CheckpointError(f"cannot follow {self._publication.folder}: {PRUNED_TOO_FAST}")

    def _choose(self, listed: list[Version], skips: bool) -> Version | None:
        if (last := self._last) and last in listed:
            later = [each for each in listed if each > last]
        else:  # the follower is new or has fallen behind, or the folder was emptied
            later, skips = (
                [each for each in listed if each not in self._passed],
                skips or bool(last),
            )
        return newest_committed(later if skips else later[::-1])

    def _load(self, version: Version) -> Loaded:
        link = Link.read(version.folder)
        try:
            return load_version(link, self._held)
        except DamageError:
            if not self._held:
                raise
        return load_version(link, None)  # a full version may lie past the damage

    def _pass_over(self, version: Version, error: DamageError) -> None:
        """Raise unless there is a later full version to catch up from."""
        if not newest_committed(
            [v for v in self._publication.versions() if v.is_full and v > version]
        ):
            raise DamageError(
                f"{error}. Delete {version.folder}, and the job's next version is a full one."
            ) from error
        _warn(f"passed over {version.folder}: {error}")

    def _update(self, loaded: Loaded) -> Update:
        source, export = as_exported(loaded.link, loaded)
        if self._model not in (None, *source.models):
            raise CheckpointError(
                f"{self._publication.folder} holds {format_names(source.models)}, and not "
                f"{self._model!r}. Leave out {self._option}."
            )
        old, self._held, self._tensors = self._tensors, loaded, source.tensors
        changed = (n for n, new in source.tensors.items() if n not in old or _differ(old[n], new))
        return Update(source, select(source, None), export, changed=frozenset(changed))


def _has_gap(last: Record, new: Record) -> bool:
    """Whether commits lay between two of one line. Formats 1 and 2 do not tell."""
    is_descendant = new.lineage and last.lineage and new.lineage.descends_from(last.lineage)
    return bool(is_descendant and new.parent and new.parent != last.id)


def _warn(note: str) -> None:
    warnings.warn(note, CheckpointWarning, _STACK_LEVEL)


def _differ(old: Readable, new: Readable) -> bool:
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return True
    first = islice(chunks_of(Box.whole(new.shape), _SAMPLE), 1)
    shows = any(not np.array_equal(read_raw(old, box), read_raw(new, box)) for box in first)
    return shows or not have_same_bytes(old, new)
