"""Which checkpoint a restore tries next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.control.progress import track_progress
from orchestrator.control.rank import Rank
from orchestrator.errors import CheckpointError, format_list
from orchestrator.formats.detect import resolve_source
from orchestrator.formats.ours.run import Attempt, Run
from orchestrator.run.writer import RunWriter
from orchestrator.storage import Location
from orchestrator.storage.nodes import Disks


@dataclass(frozen=True)
class RestoreRequest:
    source: Location | None = None
    step: int | None = None
    weights_only: bool = False
    strict: bool = True

    def format_call(self, disks: Disks) -> str:
        given = {
            "source": self.source and disks.format_path(self.source),
            "step": self.step,
            "weights_only": self.weights_only or None,
            "strict": None if self.strict else False,
        }
        shown = (f"{name}={value}" for name, value in given.items() if value is not None)
        return f"restore({', '.join(shown)})"


@dataclass(frozen=True)
class Choice:
    candidate: Attempt | Location | None
    is_warm_start: bool = False
    ignores_source: bool = False
    diverged: Sequence[Attempt] = ()  # newer ones that were passed over
    pruned: Sequence[Attempt] = ()  # those that were tried, and are gone since


def choose(
    rank: Rank, writer: RunWriter, request: RestoreRequest, tried: Sequence[Attempt]
) -> Choice:
    """The best checkpoint but for `tried`, as the run is now: another job may be saving to it."""
    source, run = request.source, writer.pooled()
    commits = run.commits()
    if not commits:
        writer.check_not_deleted()
    if source and source.parent == writer.run.folder and Attempt.named(source.name, run.folder):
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
    if request.step is not None:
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
