"""Runs `on_commit` for one commit after another, beside training and later saves."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial

from orchestrator.errors import CheckpointError, describe
from orchestrator.formats.ours.manifest import Metric
from orchestrator.formats.ours.run import Attempt
from orchestrator.util.threads import spawn
from orchestrator.util.waiting import wait_with_notices

log = logging.getLogger("orchestrator")

_BACKLOG = 3  # commits that wait their turn before the log says so


@dataclass(frozen=True)
class Commit:
    step: int
    path: str
    metrics: dict[str, Metric]


class CommitHook:
    """Without a function, as on every rank but 0, it does nothing."""

    def __init__(self, function: Callable[[Commit], object] | None = None) -> None:
        self._function = function
        self._lock = threading.Lock()  # for the next two
        self._held: dict[Attempt, bool] = {}  # and whether it has expired meanwhile
        self._calls: dict[Future[None], int] = {}  # with their steps, oldest first
        self._failures: list[CheckpointError] = []

    @property
    def held(self) -> tuple[str, ...]:
        """The names of the commits that must not be pruned yet."""
        with self._lock:
            return tuple(attempt.name for attempt in self._held)

    def add(self, attempt: Attempt, metrics: dict[str, Metric]) -> None:
        if not self._function:
            return
        call = partial(self._function, Commit(attempt.step, str(attempt.folder), dict(metrics)))
        with self._lock:
            if len(self._held) == _BACKLOG:
                log.warning("on_commit is slower than saving: %d checkpoints wait for it", _BACKLOG)
            self._held[attempt] = False
            self._calls = {each: step for each, step in self._calls.items() if not each.done()}
            self._calls[spawn(partial(self._run, attempt, call, [*self._calls]))] = attempt.step

    def delete_later(self, attempt: Attempt) -> bool:
        """False if nothing holds it."""
        with self._lock:
            if attempt in self._held:
                self._held[attempt] = True
            return attempt in self._held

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

    def _run(self, attempt: Attempt, call: Callable[[], object], after: list[Future[None]]) -> None:
        wait(after)
        try:
            call()
        except BaseException as error:
            failure = CheckpointError(
                f"on_commit of step {attempt.step} raised {describe(error)}. The checkpoint "
                "itself is committed."
            )
            failure.__cause__ = error
            self._failures.append(failure)
        with self._lock:
            is_expired = self._held.pop(attempt)
        if is_expired:
            attempt.delete()  # if this fails, so will the next save's pruning


def _is_done(future: Future[None], seconds: float) -> bool:
    return not wait([future], seconds).not_done
