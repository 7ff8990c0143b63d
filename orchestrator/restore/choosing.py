"""Chooses the snapshot or checkpoint that a restore tries next."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import compress
from typing import Any, cast

from orchestrator.control.world import Groups, RankInfo
from orchestrator.errors import CheckpointError, format_list, format_names
from orchestrator.formats.detect import is_ours, resolve_source
from orchestrator.formats.ours.catalog import CATALOG
from orchestrator.formats.ours.history import History, Record, records_of
from orchestrator.formats.ours.manifest import MANIFEST, UNRECORDED, Lineage, Manifest
from orchestrator.formats.ours.pointer import Pointer
from orchestrator.formats.ours.rollback import last_rollback
from orchestrator.formats.ours.run import Run, SaveAttempt, holds_commits
from orchestrator.formats.published.versions import versions_at
from orchestrator.run.writer import RunWriter
from orchestrator.storage import Location, locate
from orchestrator.storage.pooled import Disks
from orchestrator.tiers.snapshots import SnapshotSource, Wanted, WholeSnapshot
from orchestrator.util.threads import prefetch_map
from orchestrator.util.units import parse_count
from orchestrator.util.waiting import track_progress

_MOST_LOOKS = 100  # into the folders of an empty run, for a renamed checkpoint


@dataclass(frozen=True)
class RestoreRequest:
    source: Location | None = None
    step: int | None = None
    weights_only: bool = False
    strict: bool = True
    resume: bool = False
    skip: frozenset[str] = frozenset()
    group: str | None = None  # of a driver's workers, if the source is for that alone
    clone: str | None = None  # the commit of `source` that takes the place of the run's own

    @classmethod
    def parse_all(cls, source: Any, workers: Groups, *options: Any) -> list["RestoreRequest"]:
        """Make one request, or one for each group that a dict of sources names."""
        if not isinstance(source, Mapping):
            return [cls.parse(source, *options)]
        if not source or source.keys() - workers.keys() or None in source.values():
            raise CheckpointError(
                f"a dict of sources gives paths for names that workers have attached, and not "
                f"{source!r:.200}. Those are: {format_names(workers) or 'none'}"
            )
        return [replace(cls.parse(path, *options), group=name) for name, path in source.items()]

    @classmethod
    def parse(
        cls, source: Any, step: Any, weights_only: bool, strict: bool, resume: bool, skip: Any
    ) -> "RestoreRequest":
        if resume and weights_only:
            raise CheckpointError(
                "resume=True also loads the optimizer, and weights_only=True does not; pass only "
                "one of them"
            )
        source = None if source is None else locate(source)
        step = None if step is None else parse_count("step", step, least=0)
        with suppress(TypeError):
            names = frozenset([skip] if isinstance(skip, str) else skip or ())
            if all(isinstance(name, str) for name in names):
                return cls(source, step, bool(weights_only), bool(strict), bool(resume), names)
        raise CheckpointError(f"skip must be a list of names, such as ['loader'], not {skip!r}")

    def for_trial(self, run: Location, given: Pointer, changed: set[str]) -> "RestoreRequest":
        """Start from the commit that Tune has given, but with the settings that it has changed."""
        is_plain = self.source is None or self.source.is_same(run)
        if is_plain and (self.step is not None or self.weights_only):
            return self
        request = self if is_plain else RestoreRequest()  # the warm start is behind the trial
        request = replace(request, skip=request.skip | changed)
        if (donor := locate(given.run)).is_same(run):
            return request
        return replace(request, source=donor, clone=given.name)

    def format_call(self, disks: Disks) -> str:
        given = {
            "source": self.source and disks.format_path(self.source),
            "step": self.step,
            "weights_only": self.weights_only or None,
            "strict": None if self.strict else False,
            "resume": self.resume or None,
            "skip": sorted(self.skip) or None,
        }
        shown = (f"{name}={value}" for name, value in given.items() if value is not None)
        return f"restore({', '.join(shown)})"


Tried = Sequence[WholeSnapshot | SaveAttempt]


@dataclass(frozen=True)
class Choice:
    candidate: WholeSnapshot | SaveAttempt | Location | None
    lineage: Lineage | None = None  # the candidate's, if it is ours
    is_warm_start: bool = False
    ignores_source: bool = False
    diverged: Sequence[SaveAttempt] = ()  # newer ones that were passed over
    pruned: Sequence[SaveAttempt] = ()  # those that were tried, and are gone since
    committed: Record | None = None  # of a snapshot: the newest commit that it descends from
    source_generation: int = 0  # of a warm start: the last one of the run that it lies in
    notes: Sequence[str] = ()
    outdated_snapshots: int = 0  # as in `Found`
    groups: Collection[str] = ()  # of a warm start: the names that its job's workers had attached
    goes_back: bool = False  # to one of the run's commits that is not its last


def choose(
    rank: RankInfo,
    writer: RunWriter,
    tiers: Sequence[SnapshotSource],
    request: RestoreRequest,
    tried: Tried,
) -> Choice:
    """Pick the best state that is not in `tried`. Another job may be saving to the run."""
    history = History(writer.pooled())
    writer.newest_commit = next((commit.attempt.position for commit in history), (0, 0))
    if request.source and request.clone:
        donor = Run(rank.disks.pool(request.source, {}, str(request.source)))
        return _clone(History(donor), request.clone, history, tried)
    if not tiers or _names_a_commit(request.source, writer):
        return _choose_stored(rank, writer, history, request, tried)
    is_own = request.source is None or request.source.is_same(writer.run.folder)
    step = request.step if is_own else None
    rivals = (c for c in history.line() if c.attempt not in tried and step in (None, c.step))
    wanted = Wanted(step, history, next((c for c in rivals if c.is_finite), None), tried)
    found = [tier.find(wanted) for tier in tiers]
    if snapshots := [each.snapshot for each in found if each.snapshot]:
        snapshot = reduce(lambda a, b: b if b.lineage.descends_from(a.lineage) else a, snapshots)
        if snapshot.tier == "local" and step is None:  # unlike memory, it may be an earlier job's
            _check_sees_newest(rank, writer, history)
        lineage = snapshot.lineage
        committed = next(
            (c for c in history if c.lineage and lineage.descends_from(c.lineage)), None
        )
        choice = Choice(snapshot, lineage, ignores_source=not is_own, committed=committed)
    else:
        choice = _choose_stored(rank, writer, history, request, tried)
    return replace(
        choice,
        notes=[note for each in found for note in each.notes],
        outdated_snapshots=max(each.outdated for each in found) if step is None else 0,
    )


def _clone(donor: History, name: str, own: History, tried: Tried) -> Choice:
    """Take another trial's commit or, if that trial has pruned it since, its newest."""
    named = [
        commit for commit in donor if commit.attempt.name == name and commit.attempt not in tried
    ]
    choice = _best(donor, None, tried, among=named or None)
    if not (choice.lineage or tried):
        raise CheckpointError(
            f"Tune starts this trial from {donor.run.folder}, which has no checkpoint here. Put "
            "the trials' runs on storage that all nodes share."
        )
    # As part of this run, it abandons the earlier commits, which retention can then give up.
    lineage = choice.lineage and replace(choice.lineage, run=(own.head or choice.lineage).run)
    notes = (
        []
        if named
        else [
            f"the trial to be cloned has pruned {name}, so its newest checkpoint is loaded instead"
        ]
    )
    return replace(choice, lineage=lineage, is_warm_start=True, notes=notes)


def _names_a_commit(source: Location | None, writer: RunWriter) -> bool:
    run = writer.run.folder
    if not (source and SaveAttempt.named(source.name, run)):
        return False
    within = source.parent
    return within.is_same(run) or (holds_commits(within) and within.parent.is_same(run))


def _choose_stored(
    rank: RankInfo, writer: RunWriter, history: History, request: RestoreRequest, tried: Tried
) -> Choice:
    source, step = request.source, request.step
    if not history:
        writer.check_not_deleted()
    if not (_names_a_commit(source, writer) or (history and step is not None)):
        _check_sees_newest(rank, writer, history)
    if source is None or source.is_same(writer.run.folder):
        if not history:
            _check_has_no_checkpoint(history)
        return _best(history, step, tried)
    is_inside = holds_commits(source) and source.parent.is_same(writer.run.folder)
    if is_inside and (inside := [c for c in history if c.attempt.within == source.name]):
        return _best(history, step, tried, among=inside)
    if _names_a_commit(source, writer):
        if not (named := [commit for commit in history if commit.attempt.name == source.name]):
            steps = _format_steps(history)
            raise CheckpointError(f"{source} is not a committed checkpoint; its run has: {steps}")
        return _best(history, step, tried, among=named)
    source = rank.disks.pool(source, {}, str(source))
    if history and not _goes_further(source, history, request, tried):
        return replace(_best(history, None, tried), ignores_source=True)
    choice = replace(_warm_start(source, request, tried), is_warm_start=True)
    if request.group and choice.lineage:
        folder = getattr(choice.candidate, "folder", choice.candidate)
        with suppress(CheckpointError, OSError):  # the load will find that damage
            choice = replace(choice, groups=[*Manifest.read(cast(Location, folder)).workers])
    return choice


def _check_sees_newest(rank: RankInfo, writer: RunWriter, history: History) -> None:
    """Refuse to go on from an older step because the nodes with the newest are out of reach."""
    seen = max((attempt.generation for attempt in history.attempts), default=0)
    if nodes := rank.disks.writers.missing(writer.run.folder, seen):
        older = f"pass step= one of {_format_steps(history.line())}" if history else ""
        raise CheckpointError(
            f"the newest checkpoints of {writer.run.folder} are on the disk of "
            f"{format_list(nodes)}, which does not answer. Bring that node back or, to do "
            f"without them, {older or 'name a new run folder'}."
        )


def _check_has_no_checkpoint(history: History) -> None:
    """Refuse to start from step 0 if a run without commits seems to hold a checkpoint after all."""
    run = history.run.folder
    for attempt in history.attempts:
        if (lineage := attempt.marked_lineage()) and lineage.parent:
            raise CheckpointError(
                f"{attempt.folder} has no {MANIFEST}, and the checkpoint before it is gone. If the "
                "run is a copy, copy it whole. To start over, name a new run folder."
            )
    names = [name for name in run.names() if not name.startswith(".")][:_MOST_LOOKS]
    folders = [run, *(run / name for name in names)]
    for folder in compress(folders, prefetch_map(_is_checkpoint, folders, run.readers(1))):
        raise CheckpointError(
            f"{folder} is a checkpoint, but not one of a run. To go on from it, name a new run "
            f"folder and call restore({str(folder)!r}). To make a run of copied checkpoints, keep "
            "their folders' names."
        )


def _is_checkpoint(folder: Location) -> bool:
    with suppress(OSError):  # such as lost+found
        return {MANIFEST, CATALOG} <= {*folder.names()}
    return False


def _goes_further(source: Location, own: History, request: RestoreRequest, tried: Tried) -> bool:
    """Whether the source is a copy of this run that has later steps than the run's own folder."""
    if request.weights_only or request.step is not None or not own.head:
        return False
    with suppress(CheckpointError, OSError):  # a warm start's source may be long gone
        if own.rollback and last_rollback(source.names()) < own.rollback.generation:
            return False  # what it has beyond that step is what the rollback has abandoned
        history = History(Run(source))
        # All runs of formats 1 and 2 have the same branch, so there only a common commit tells.
        if own.head.branch == UNRECORDED and own.head.id not in (commit.id for commit in history):
            return False
        theirs = _best(history, None, tried).lineage
        return bool(theirs and theirs != own.head and theirs.descends_from(own.head))
    return False


def _warm_start(source: Location, request: RestoreRequest, tried: Tried) -> Choice:
    if history := History(Run(source)):
        return replace(
            _best(history, request.step, tried), source_generation=history.run.latest_generation()
        )
    if request.step is not None and (versions := versions_at(source)):
        if not (named := [version for version in versions if version.step == request.step]):
            steps = format_list([str(version.step) for version in versions])
            raise CheckpointError(
                f"{source} has no version of step {request.step}; it has: {steps}"
            )
        return Choice(named[-1].folder)
    if request.step is not None and not (request.resume and not is_ours(source)):
        raise CheckpointError(f"step= picks among a run's checkpoints, but {source} is not a run")
    place = resolve_source(source)[-1]
    if not (is_ours(place) and (place / MANIFEST).is_file()):
        return Choice(place)
    attempt = SaveAttempt.named(place.name, place.parent)
    for commit in records_of(attempt)[:1] if attempt else ():
        generation = Run(place.parent).latest_generation()
        return Choice(commit.attempt.folder, commit.lineage, source_generation=generation)
    manifest = Manifest.read(place)  # its folder was renamed
    return Choice(place, manifest.lineage, source_generation=manifest.generation)


def _best(
    history: History, step: int | None, tried: Tried, among: Sequence[Record] | None = None
) -> Choice:
    """Pick the current line's newest finite commit, or the one that the user names.

    Among several commits that the user's words fit, one on the current line comes first.
    """
    candidates: Iterable[Record] = history.line()
    if is_named := (step is not None or among is not None):
        commits = among or history.oldest_first[::-1]
        if not (named := [commit for commit in commits if step in (None, commit.step)]):
            raise CheckpointError(
                f"{history.run.folder} has no checkpoint of step {step}; it has: "
                f"{_format_steps(commits)}"
            )
        candidates = [commit for commit in named if history.is_current(commit)] or named
    pruned = [each for each in tried if isinstance(each, SaveAttempt) and not each.is_committed()]
    diverged: list[SaveAttempt] = []
    for commit in track_progress(candidates):
        if commit.attempt not in tried:
            if is_named or commit.is_finite:
                own, newest = commit.lineage, history.newest
                goes_back = bool(own and newest and not own.descends_from(newest))
                return Choice(
                    commit.attempt, own, diverged=diverged, pruned=pruned, goes_back=goes_back
                )
            diverged.append(commit.attempt)
    return Choice(None, diverged=diverged, pruned=pruned)


def _format_steps(commits: Iterable[Record]) -> str:
    return format_list([str(commit.step) for commit in commits]) or "none"
