"""How the ranks agree to save or to stop early: together, and at the same step."""

import logging
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import NamedTuple, NoReturn, Protocol

from orchestrator.context import RankContext
from orchestrator.control import runner
from orchestrator.control.dag import ARRIVE, TRAINING, Decision, DecisionContext
from orchestrator.control.plan import Plan, PlanBuilder
from orchestrator.control.session import Session
from orchestrator.control.sync_point import RestartReason, Stop, SyncPointClient
from orchestrator.formats.ours.manifest import Uptime
from orchestrator.run.hooks import CommitHook
from orchestrator.run.rollbacks import RollbackWatch
from orchestrator.run.schedule import Due, Schedule
from orchestrator.run.sigterm import Sigterm

log = logging.getLogger("orchestrator")

_MOST_WAITS = 1024  # for an optimizer that may never step


class Restarting(BaseException):
    """Ends a rank's function, after a save or a snapshot, so that the job can be placed again.

    Like KeyboardInterrupt, it passes a training loop's `except Exception`.
    """

    def __init__(self, is_resize: bool) -> None:
        super().__init__("the job is restarting")
        self.is_resize = is_resize


class Gradients(IntEnum):
    """What a rank's gradients mean for a save that is due. The highest of all ranks counts."""

    USED = 0
    PENDING = 1  # the save waits for the optimizer's step
    NOT_WORTH_WAITING = 2


class SyncState(NamedTuple):
    """What a rank brings to a sync point, and what all ranks then agree on."""

    should_stop: bool
    due: Due | None = None
    has_ended: bool = False  # the save in flight, with a failure to raise or a commit to report
    notice: str | None = None
    gradients: Gradients = Gradients.USED
    is_busy: bool = False  # with a snapshot, so that the next would have to wait


def sync_plan(call: str, own: Callable[[], SyncState]) -> Plan[SyncState]:
    plan = PlanBuilder(call)
    return plan.build(plan.decide(_combine, plan.step(own, name=ARRIVE, thread=TRAINING)))


def _combine(states: Mapping[int, SyncState], context: DecisionContext) -> Decision[SyncState]:
    stop = context.memory(Stop)
    stop.is_polled = True
    stop.is_requested |= any(each.should_stop for each in states.values())
    has_ended = any(each.has_ended for each in states.values())
    gradients, first = max(each.gradients for each in states.values()), states[0]
    is_busy = any(each.is_busy for each in states.values())
    due = None if is_busy and first.due == "snapshot" else first.due
    return Decision(SyncState(stop.is_requested, due, has_ended, first.notice, gradients, is_busy))


class AccumulationView(Protocol):
    """See `state/accumulation.py`, which needs torch."""

    has_stepped: bool

    def is_pending(self) -> bool: ...

    def is_in_step(self) -> bool: ...

    def has_overflowed(self) -> bool: ...


class Policy:
    def __init__(
        self,
        session: Session,
        context: RankContext,
        schedule: Schedule,
        hook: CommitHook,
        rollbacks: RollbackWatch | None,
        accumulation: AccumulationView,
        sigterm: Sigterm,
    ) -> None:
        """`session` is that of the ranks that make the calls. A driver decides alone."""
        self._session, self._context, self._hook = session, context, hook
        self._rollbacks, self._accumulation = rollbacks, accumulation
        self._waits = 0  # calls in a row at which a save or a stop has waited for the optimizer
        self.schedule, self.sigterm = schedule, sigterm
        self.is_stopped = False
        self.stop_step: int | None = None  # at which `settle` found the stop
        self._sync_points = SyncPointClient(session, self._wants_sync)

    def check(self, call: str, step: int, has_ended: bool, is_busy: bool) -> SyncState:
        """Like `sync`, but the ranks meet only if something is due, or one of them wants to."""
        self.sigterm.is_polled = True
        self.schedule.add_step()
        self.notice()
        by_steps = self.schedule.due(step, by_clock=False)
        due = self.schedule.due(step) if self._session.rank.index == 0 else by_steps
        is_certain = bool(by_steps or self._waits)  # all ranks know of this sync point
        can_begin = due == "save" or (due == "snapshot" and not is_busy)
        is_wanted = not is_certain and (can_begin or has_ended)
        if not (self._sync_points.is_sync_point(call, is_wanted) or is_certain):
            return SyncState(self.is_stopped)
        agreed = self.sync(call, due, has_ended, is_busy)
        if by_steps == "snapshot" and agreed.is_busy:
            self.schedule.skip_snapshot(step)
        return agreed

    def sync(
        self, call: str, due: Due | None = None, has_ended: bool = False, is_busy: bool = False
    ) -> SyncState:
        """In the middle of gradient accumulation, nothing is due and nothing stops yet."""

        def own() -> SyncState:
            failure, gradients = self.notice(), self._gradients()
            return SyncState(self._is_asked(), due, has_ended, failure, gradients, is_busy)

        self.sigterm.is_polled = True
        agreed = runner.run(self._session, sync_plan(call, own))
        if (agreed.due or agreed.should_stop) and agreed.gradients is Gradients.PENDING:
            self._waits, self._accumulation.has_stepped = self._waits + 1, False
            # A failure can wait too, so that it does not cost the save.
            return SyncState(self.is_stopped)
        if agreed.gradients is not Gradients.PENDING:
            self._waits = 0
        self.is_stopped = agreed.should_stop
        self._context.has_stopped |= self.is_stopped
        if not (agreed.should_stop or agreed.due == "save"):  # or else that save comes first
            self._hook.raise_failure(agreed.notice)
        return agreed

    def notice(self) -> str | None:
        """Give what rank 0 has found for all ranks to raise: a failed hook, or a rollback."""
        if self._rollbacks:
            self._rollbacks.poll()
        return self._hook.failure() or (self._rollbacks.notice if self._rollbacks else None)

    def settle(self, step: int, due: Due | None, has_failed: Callable[[], bool]) -> Due | None:
        """What to do at `step`, once the ranks have agreed that `due` is.

        `has_failed` waits for the last save, and tells whether it has.
        """
        if self.is_stopped and self.stop_step is None:
            is_saved = self.schedule.is_saved(step) and not has_failed()
            self.stop_step, due = step, None if is_saved else "save"
        if due:
            self.schedule.mark(due, step)
        return due

    def close(self) -> None:
        if self.sigterm.is_received and self.sigterm.is_polled and not self._context.has_stopped:
            log.warning(
                "SIGTERM came after some rank's last call of maybe_save() or should_stop(), so it "
                "caused no save"
            )
        self.sigterm.release()

    def uptime(self) -> Uptime:
        return self.schedule.uptime(self.is_stopped)

    def end_attempt(self, reason: RestartReason) -> NoReturn:
        self._context.has_stopped = self.sigterm.is_polled = True
        raise Restarting(is_resize=reason is RestartReason.RESIZE)

    def _gradients(self) -> Gradients:
        own = self._accumulation
        if not (own.is_pending() or own.is_in_step()):
            return Gradients.USED
        # Some loops have new gradients at every call, and must be saved all the same.
        is_overdue = (self._waits and own.has_stepped) or self._waits >= _MOST_WAITS
        return (
            Gradients.NOT_WORTH_WAITING if is_overdue or own.has_overflowed() else Gradients.PENDING
        )

    def _is_asked(self) -> bool:
        return self.sigterm.is_received or self._context.is_preempted()

    def _wants_sync(self) -> bool:
        has_notice = self._hook.failure() or (self._rollbacks and self._rollbacks.notice)
        return bool(has_notice) or (self._is_asked() and not self.is_stopped)
