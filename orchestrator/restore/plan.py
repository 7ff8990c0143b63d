"""A restore: choose once, then load together. Damage moves every rank back one checkpoint."""

import warnings
from dataclasses import dataclass

from orchestrator.control.plan import ARRIVE, Plan, Step
from orchestrator.control.session import Job, Session
from orchestrator.errors import CheckpointError, CheckpointWarning, DamageError, format_list
from orchestrator.formats.detect import resolve_source
from orchestrator.formats.ours.run import Attempt, Run
from orchestrator.restore.loading import Load, Restored
from orchestrator.run.writer import RunWriter
from orchestrator.save.plan import ARRIVAL, BACKGROUND, FIRST
from orchestrator.save.reports import Choice
from orchestrator.state.training_state import TrainingState
from orchestrator.storage import Location


@dataclass(frozen=True)
class Request:
    source: Location | None
    step: int | None
    weights_only: bool
    strict: bool

    def format_call(self, session: Session) -> str:
        given = {
            "source": self.source and session.format_path(self.source),
            "step": self.step,
            "weights_only": self.weights_only or None,
            "strict": None if self.strict else False,
        }
        shown = (f"{name}={value}" for name, value in given.items() if value is not None)
        return f"restore({', '.join(shown)})"


def restore(
    session: Session, state: TrainingState, writer: RunWriter, request: Request
) -> tuple[int, Restored | None]:
    """The step that training has behind it, and what was loaded."""
    call = request.format_call(session)
    choice = session.run(_Choose(session, writer, request))
    # The arguments describe the warm start. Once the run has saves of its own, it just resumes.
    how = (
        Request(None, None, False, True) if request.source and not choice.is_warm_start else request
    )
    faults = []
    for candidate in choice.candidates:
        folder = candidate.folder if isinstance(candidate, Attempt) else candidate
        load = Load(session, call, state, folder, how.weights_only, how.strict)
        try:
            notes = session.run(load)
        except DamageError as damage:
            faults.append(str(damage).removeprefix(f"{call} failed "))
            if isinstance(candidate, Attempt) and not choice.is_warm_start:
                writer.damaged.append(candidate)
            continue
        notes = [f"passed over a damaged checkpoint {fault}" for fault in faults] + notes
        for note in notes if session.rank == 0 else ():
            warnings.warn(f"restoring {folder}: {note}", CheckpointWarning, stacklevel=3)
        starts_over = choice.is_warm_start and load.is_weights_only
        return 0 if starts_over else load.restored.step or 0, load.restored
    if faults:
        raise CheckpointError(
            f"{call} found no checkpoint that loads: {'; '.join(faults[:3])}. Bring the files "
            "back, or name a new run folder to start over."
        )
    return 0, None


class _Choose(Job):
    def __init__(self, session: Session, writer: RunWriter, request: Request) -> None:
        super().__init__(session)
        self._writer = writer
        self._request = request

    def plan(self) -> Plan:
        steps = (ARRIVAL, Step("choose", FIRST, BACKGROUND, (ARRIVE,)))
        return Plan(self._request.format_call(self.session), steps, result="choose")

    def choose(self) -> Choice:
        source, run = self._request.source, self._writer.pooled()
        attempts = self.progressing(run.attempts())
        commits = [attempt for attempt in attempts if attempt.is_committed()]
        if source is None:
            return Choice(self._at_step(commits, run.folder), is_warm_start=False)
        if commits or source == self._writer.run.folder:
            return Choice(list(reversed(commits)), is_warm_start=False)
        source = self.session.pool(source, {}, str(source))
        if commits := Run(source).commits():
            return Choice(self._at_step(commits, source), is_warm_start=True)
        if self._request.step is not None:
            raise CheckpointError(f"step= picks among a run's checkpoints, but {source} is no run")
        return Choice([resolve_source(source)[-1]], is_warm_start=True)

    def _at_step(self, commits: list[Attempt], folder: Location) -> list[Attempt | Location]:
        step = self._request.step
        if step is not None and all(commit.step != step for commit in commits):
            steps = format_list([str(commit.step) for commit in reversed(commits)]) or "none"
            raise CheckpointError(f"{folder} has no checkpoint of step {step}; it has: {steps}")
        return [commit for commit in reversed(commits) if step in (None, commit.step)]
