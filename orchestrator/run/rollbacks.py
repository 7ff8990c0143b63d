"""Rolling a run back from outside, and a live job's watch for that."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from orchestrator.errors import CheckpointError, format_list
from orchestrator.formats.ours.annotations import outlasts_deletion
from orchestrator.formats.ours.generations import Job
from orchestrator.formats.ours.history import History, Record
from orchestrator.formats.ours.rollback import Rollback, last_rollback
from orchestrator.formats.ours.run import Run
from orchestrator.util.threads import spawn

_LEAST_PAUSE = 1.0  # between two looks, in seconds
_PAUSE_FOR_EACH_SECOND = 100  # that a look has taken, so that a bucket is asked less often


def roll_back(run: Run, to: int | str) -> Record:
    """End the current line at the commit of that step or name, and fence any live job."""
    target = _choose(History(run), to)
    assert target.lineage
    generation = run.latest_generation() + 1
    Rollback(generation, target.step, target.lineage).write(run.folder)
    # This sorts after the jobs that opened before that file, and before those that saw it.
    with suppress(CheckpointError):  # one of the latter has claimed the run already
        run.claim_generation(Job(generation, 0))
    if not outlasts_deletion(target.attempt):
        raise CheckpointError(
            f"the job pruned {target.attempt.folder} just now, and is stopped. `orchestrator list` "
            "shows where the run stands. Roll back again to choose another step."
        )
    return target


def _choose(history: History, to: int | str) -> Record:
    """Of several commits of one step, take that of the current line, or else the newest."""
    commits, run = history.oldest_first, history.run.folder
    if not (
        named := [each for each in commits if to in (each.step, *each.attempt.path.split("/"))]
    ):
        steps = (
            format_list([*dict.fromkeys(str(each.step) for each in reversed(commits))]) or "none"
        )
        wanted = f"of step {to}" if isinstance(to, int) else repr(to)
        raise CheckpointError(f"{run} has no checkpoint {wanted}; its steps are: {steps}")
    sound = [each for each in named if each.is_finite and each.lineage and not each.is_damaged]
    if not sound:
        fault = "is damaged" if named[-1].is_finite else "is not finite"
        raise CheckpointError(f"{named[-1].attempt.folder} {fault}; roll back to another step")
    return ([each for each in sound if history.is_current(each)] or sound)[-1]


class RollbackWatch:
    """Rank 0 looks now and then, in the background, so that the job ends before its next save."""

    def __init__(self, run: Callable[[], Run], job: Job) -> None:
        self.notice: str | None = None
        self._run, self._job = run, job
        self._looking: Future[None] | None = None
        self._next_look = time.monotonic() + _LEAST_PAUSE

    def poll(self) -> None:
        if time.monotonic() > self._next_look and (not self._looking or self._looking.done()):
            self._looking = spawn(self._look, is_endless=True)

    def _look(self) -> None:
        began = time.monotonic()
        with suppress(OSError, CheckpointError):  # the next save will say so
            folder = self._run().folder
            if (generation := last_rollback(folder.names())) > self._job.generation_seen:
                self.notice = Rollback.read(folder, generation).describe(folder)
        took = time.monotonic() - began
        self._next_look = began + took + min(max(_LEAST_PAUSE, _PAUSE_FOR_EACH_SECOND * took), 60)
