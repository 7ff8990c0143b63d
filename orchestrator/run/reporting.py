"""Tells Ray Train or Tune of each commit, and takes up the one that Tune gives a trial."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from orchestrator.context import Reporter
from orchestrator.control import runner
from orchestrator.control.dag import ARRIVE, TRAINING
from orchestrator.control.plan import PlanBuilder
from orchestrator.control.session import Session
from orchestrator.formats.ours.manifest import Metric
from orchestrator.formats.ours.pointer import Pointer
from orchestrator.storage import locate


class _Pending(NamedTuple):
    outcome: Future[Any]  # of the save
    step: int
    metrics: Mapping[str, Metric]


class CommitReports:
    """Ray wants a report from every rank's training thread, so it is sent from a later call."""

    def __init__(
        self,
        reporter: Reporter | None,
        session: Session | None,
        run: str,
        optimizers: Iterable[Any],
    ) -> None:
        """`session` is that of the ranks that report. A driver of workers reports alone."""
        self._reporter, self._session, self._run = reporter, session, run
        self._settings = _settings_of(optimizers) if reporter else {}
        self._pending: _Pending | None = None
        self._has_restored = False

    @property
    def is_pending(self) -> bool:
        return self._pending is not None

    @property
    def is_due(self) -> bool:
        return bool(self._pending and self._pending.outcome.done())

    def expect(self, outcome: Future[Any], step: int, metrics: Mapping[str, Metric]) -> None:
        self._pending = _Pending(outcome, step, metrics) if self._reporter else None

    def close(self, has_ended_well: bool) -> None:
        if self._reporter:
            self._reporter.close(has_ended_well)

    def send(self) -> None:
        """Call it on all ranks, once the last save has ended on some."""
        pending, self._pending = self._pending, None
        if self._reporter and pending and not pending.outcome.exception():
            if self._session:  # Ray's own barrier has no time-out, and names no rank
                plan = PlanBuilder(f"the report of step {pending.step}")
                runner.run(
                    self._session, plan.build(plan.step(lambda: None, name=ARRIVE, thread=TRAINING))
                )
            outcome, (_, step, metrics) = pending.outcome.result(), pending
            pointer = Pointer(self._run, locate(outcome.path).name, step, self._settings)
            self._reporter.report(pointer if outcome.is_finite else None, step, metrics)

    def take_given(self) -> tuple[Pointer | None, set[str]]:
        """Give the commit that Tune starts this trial from, and the settings that it has changed.

        Only the first restore takes it.
        """
        has_restored, self._has_restored = self._has_restored, True
        if has_restored or not (self._reporter and (given := self._reporter.given())):
            return None, set()
        changed = (key for key, value in self._settings.items() if given.settings.get(key) != value)
        return given, {key.removeprefix("initial_") for key in changed}


def _settings_of(optimizers: Iterable[Any]) -> dict[str, str]:
    """List each hyperparameter's values. A scheduler has moved the first ones to `initial_*`."""
    values: dict[str, list[object]] = {}
    for optimizer in optimizers:
        names = getattr(optimizer, "defaults", {})
        for key, value in (item for group in optimizer.param_groups for item in group.items()):
            is_plain = isinstance(value, int | float | tuple) or getattr(value, "ndim", None) == 0
            if is_plain and str(key).removeprefix("initial_") in names:
                values.setdefault(key, []).append(value.item() if hasattr(value, "item") else value)
    return {key: repr(each) for key, each in values.items()}
