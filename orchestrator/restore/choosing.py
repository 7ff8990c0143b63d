"""Which checkpoints a restore tries, and in what order."""

from dataclasses import dataclass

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
    candidates: list[Attempt | Location]  # best first
    is_warm_start: bool


def choose(rank: Rank, writer: RunWriter, request: RestoreRequest) -> Choice:
    source, run = request.source, writer.pooled()
    commits = [attempt for attempt in track_progress(run.attempts()) if attempt.is_committed()]
    if source is None:
        return Choice(_at_step(request.step, commits, run.folder), is_warm_start=False)
    if commits or source == writer.run.folder:
        return Choice(list(reversed(commits)), is_warm_start=False)
    source = rank.disks.pool(source, {}, str(source))
    if commits := Run(source).commits():
        return Choice(_at_step(request.step, commits, source), is_warm_start=True)
    if request.step is not None:
        raise CheckpointError(f"step= picks among a run's checkpoints, but {source} is no run")
    return Choice([resolve_source(source)[-1]], is_warm_start=True)


def _at_step(step: int | None, commits: list[Attempt], run: Location) -> list[Attempt | Location]:
    if step is not None and all(commit.step != step for commit in commits):
        steps = format_list([str(commit.step) for commit in reversed(commits)]) or "none"
        raise CheckpointError(f"{run} has no checkpoint of step {step}; it has: {steps}")
    return [commit for commit in reversed(commits) if step in (None, commit.step)]
