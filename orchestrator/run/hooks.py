"""Runs `on_commit` for one commit after another, beside training and later saves.

A marker in the run says that a call has yet to return, so that the next job can make it again.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from orchestrator.errors import CheckpointError, describe, printable
from orchestrator.formats.ours.annotations import delete_unless_pinned
from orchestrator.formats.ours.history import records_of
from orchestrator.formats.ours.manifest import Lineage, Metric
from orchestrator.formats.ours.run import Run, SaveAttempt
from orchestrator.util.threads import spawn
from orchestrator.util.waiting import wait_with_notices

log = logging.getLogger("orchestrator")

_BACKLOG = 3  # commits that wait their turn before the log says so


@dataclass(frozen=True)
class Commit:
    step: int
    path: str
    metrics: dict[str, Metric]
    id: str
    parent: str | None


class CommitHook:
    """Without a function, as on every rank but 0, it does nothing."""

    def __init__(self, function: Callable[[Commit], object] | None = None) -> None:
        self._function = function
        self._lock = threading.Lock()  # for the next two
        self._held: dict[SaveAttempt, Callable[[], object] | None] = {}  # with its deletion, if due
        self._calls: dict[Future[None], int] = {}  # with their steps, oldest first
        self._failures: list[CheckpointError] = []

    @property
    def held(self) -> tuple[str, ...]:
        """The names of the commits that must not be pruned yet."""
        with self._lock:
            return tuple(attempt.name for attempt in self._held)

    def catch_up(self, run: Run) -> None:
        """Make the calls that earlier jobs did not see to their end."""
        if not (self._function and (names := run.awaiting_hook())):
            return
        attempts = [attempt for attempt in run.attempts() if attempt.name in names]
        for name in names - {attempt.name for attempt in attempts}:
            _forget(run, name)
        for commit in (commit for attempt in attempts for commit in records_of(attempt)):
            if commit.lineage and not commit.is_damaged:
                self.add(commit.attempt, commit.lineage, commit.metrics)

    def expect(self, attempt: SaveAttempt) -> None:
        """Before the commit, so that no crash can come between that and its marker."""
        if self._function:
            Run(attempt.run).hook_marker(attempt.name).claim()

    def add(self, attempt: SaveAttempt, lineage: Lineage, metrics: Mapping[str, Metric]) -> None:
        if not self._function:
            return
        commit = Commit(attempt.step, str(attempt.folder), {**metrics}, lineage.id, lineage.parent)
        call = partial(self._function, commit)
        with self._lock:
            if sum(not each.done() for each in self._calls) == _BACKLOG:
                log.warning("on_commit is slower than saving: %d checkpoints wait for it", _BACKLOG)
            self._held[attempt] = None
            self._calls = {each: step for each, step in self._calls.items() if not each.done()}
            self._calls[spawn(partial(self._run, attempt, call, [*self._calls]))] = attempt.step

    def delete_later(self, attempt: SaveAttempt, check: Callable[[], None]) -> bool:
        """False if nothing holds it."""
        with self._lock:
            if attempt in self._held:
                self._held[attempt] = partial(delete_unless_pinned, attempt, check)
            return attempt in self._held

    def cancel_deletions(self) -> None:
        """The next pruning decides anew."""
        with self._lock:
            self._held = dict.fromkeys(self._held)

    def failure(self) -> str | None:
        """The oldest that has not been raised, for the other ranks."""
        return str(self._failures[0]) if self._failures else None

    def raise_failure(self, failure: str | None) -> None:
        if failure:
            raise self._failures.pop(0) if self._failures else CheckpointError(failure)

    def wait(self, timeout: float) -> None:
        """Only a wait has a time-out: we cannot tell a long upload from one that is stuck."""
        with self._lock:
            calls = [*self._calls.items()]
        for call, step in calls:
            what = f"on_commit of step {step}"
            if not wait_with_notices(partial(_is_done, call), what, timeout):
                raise CheckpointError(
                    f"{what} has not returned after a wait of {timeout:g} s. The checkpoint is "
                    "committed. To wait longer, raise Checkpointer(timeout=...)."
                )
        self.raise_failure(self.failure())

    def _run(
        self, attempt: SaveAttempt, call: Callable[[], object], after: list[Future[None]]
    ) -> None:
        wait(after)
        try:
            call()
        except BaseException as error:
            failure = CheckpointError(
                f"on_commit of step {attempt.step} raised {describe(error)}. The checkpoint "
                "itself is committed. It stays, and the next job calls on_commit for it again."
            )
            failure.__cause__ = error
            log.error("%s", printable(failure))
            self._failures.append(failure)
            return
        _forget(Run(attempt.run), attempt.name)
        with self._lock:
            delete = self._held.pop(attempt)
        if delete:
            delete()  # if this fails, so will the next save's pruning


def _forget(run: Run, name: str) -> None:
    with suppress(OSError, CheckpointError):  # a marker that stays only repeats a call
        run.hook_marker(name).remove()


def _is_done(future: Future[None], seconds: float) -> bool:
    return not wait([future], seconds).not_done
