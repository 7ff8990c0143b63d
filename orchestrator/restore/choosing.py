"""Which snapshot or checkpoint a restore tries next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestrator.control.keepers import Keepers
from orchestrator.control.progress import track_progress
from orchestrator.control.rank import Rank
from orchestrator.errors import CheckpointError, format_list
from orchestrator.formats.detect import is_ours, resolve_source
from orchestrator.formats.ours.run import Attempt, Run, holds_commits
from orchestrator.memory.finding import Kept, RunNote, Survey, leave_note
from orchestrator.run.writer import RunWriter
from orchestrator.storage import Location
from orchestrator.storage.nodes import Disks


@dataclass(frozen=True)
class RestoreRequest:
    source: Location | None = None
    step: int | None = None
    weights_only: bool = False
    strict: bool = True
    resume: bool = False
    skip: frozenset[str] = frozenset()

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


class Memory(NamedTuple):
    """Of a job that has taken snapshots."""

    keepers: Keepers
    note: RunNote


@dataclass(frozen=True)
class Choice:
    candidate: Kept | Attempt | Location | None
    is_warm_start: bool = False
    ignores_source: bool = False
    diverged: Sequence[Attempt] = ()  # newer ones that were passed over
    pruned: Sequence[Attempt] = ()  # those that were tried, and are gone since
    committed: int = 0  # the step of the run's newest commit
    notes: Sequence[str] = ()


def choose(
    rank: Rank,
    writer: RunWriter,
    memory: Memory | None,
    request: RestoreRequest,
    tried: Sequence[Kept | Attempt],
) -> Choice:
    """The best state but for `tried`, as the run is now: another job may be saving to it."""
    run = writer.pooled()
    commits = run.commits()
    stored = [each for each in tried if isinstance(each, Attempt)]
    choice, notes = None, list[str]()
    if memory and not _names_a_commit(request.source, writer):
        is_own = request.source in (None, writer.run.folder)
        step = request.step if is_own else None
        rivals = [c for c in commits if c not in stored and step in (None, c.step)]
        kept, notes = _newest_snapshot(memory, step, rivals, tried)
        choice = kept and Choice(kept, ignores_source=not is_own)
    choice = choice or _choose_stored(rank, writer, run, commits, request, stored)
    return replace(choice, committed=commits[-1].step if commits else 0, notes=notes)


def _newest_snapshot(
    memory: Memory, step: int | None, rivals: list[Attempt], tried: Sequence[Kept | Attempt]
) -> tuple[Kept | None, list[str]]:
    """Unless storage has something newer. Also returns the warnings to give."""
    survey, run = Survey(memory.keepers), memory.note.run
    survey.keepers.ask_all(leave_note, memory.note)
    # A load that meets damage has overwritten weights, and then it is too late to start from 0.
    verify = not rivals or any(isinstance(each, Kept) for each in tried)
    whole = (kept for kept in survey.whole(run, verify) if kept not in tried)
    kept = next((kept for kept in whole if step in (None, kept.step)), None)
    notes = [f"a snapshot in the memory of {node} is damaged" for node in set(survey.damaged)]
    if not kept and step is None and (run in survey.runs or not survey.runs):
        notes.append(
            "no snapshot in memory is whole any more, so the steps since the last save are lost"
        )
    if kept and any(not (kept.is_newer_than(c) or c.has_diverged()) for c in reversed(rivals)):
        return None, notes
    return kept, notes


def _names_a_commit(source: Location | None, writer: RunWriter) -> bool:
    run = writer.run.folder
    if not (source and Attempt.named(source.name, run)):
        return False
    return source.parent == run or (source.parent.parent == run and holds_commits(source.parent))


def _choose_stored(
    rank: Rank,
    writer: RunWriter,
    run: Run,
    commits: list[Attempt],
    request: RestoreRequest,
    tried: Sequence[Attempt],
) -> Choice:
    source = request.source
    if not commits:
        writer.check_not_deleted()
    if source and source.parent == writer.run.folder and holds_commits(source):
        inside = [commit for commit in commits if commit.within == source.name]
        if inside:
            return _best(inside, run.folder, request.step, tried, is_asked_for=True)
    if source and _names_a_commit(source, writer):
        named = [commit for commit in commits if commit.name == source.name]
        if not named:
            steps = _format_steps(commits)
            raise CheckpointError(f"{source} is no committed checkpoint; its run has: {steps}")
        return _best(named, run.folder, request.step, tried, is_asked_for=True)
    if source is None or source == writer.run.folder:
        return _best(commits, run.folder, request.step, tried)
    if commits:
        return replace(_best(commits, run.folder, None, tried), ignores_source=True)
    source = rank.disks.pool(source, {}, str(source))
    if commits := Run(source).commits():
        return replace(_best(commits, source, request.step, tried), is_warm_start=True)
    if request.step is not None and not (request.resume and not is_ours(source)):
        raise CheckpointError(f"step= picks among a run's checkpoints, but {source} is no run")
    return Choice(resolve_source(source)[-1], is_warm_start=True)


def _best(
    commits: list[Attempt],
    run: Location,
    step: int | None,
    tried: Sequence[Attempt],
    is_asked_for: bool = False,
) -> Choice:
    if step is not None and all(commit.step != step for commit in commits):
        raise CheckpointError(
            f"{run} has no checkpoint of step {step}; it has: {_format_steps(commits)}"
        )
    pruned = [attempt for attempt in tried if not attempt.is_committed()]
    diverged: list[Attempt] = []
    for commit in track_progress(reversed(commits)):
        if commit not in tried and step in (None, commit.step):
            if step is not None or is_asked_for or not commit.has_diverged():
                return Choice(commit, diverged=diverged, pruned=pruned)
            diverged.append(commit)
    return Choice(None, diverged=diverged, pruned=pruned)


def _format_steps(commits: list[Attempt]) -> str:
    return format_list([str(commit.step) for commit in reversed(commits)]) or "none"
