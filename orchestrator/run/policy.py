"""A rank's part in deciding, alike with the others, whether to save and whether to stop."""

import logging
from collections.abc import Callable
from typing import NoReturn, Protocol

from orchestrator.control import runner
from orchestrator.control.checks import Checks
from orchestrator.control.context import RankContext
from orchestrator.control.session import Session
from orchestrator.control.stop import Cut
from orchestrator.formats.ours.manifest import Uptime
from orchestrator.run.hooks import CommitHook
from orchestrator.run.schedule import Due, Schedule
from orchestrator.run.sigterm import Sigterm
from orchestrator.run.stopping import Gradients, Restarting, Vote, vote_plan

log = logging.getLogger("orchestrator")

_MOST_WAITS = 1024  # for an optimizer that may never step


class Accumulation(Protocol):
    """See `state/accumulation.py`, which needs torch."""

    has_stepped: bool

    def is_pending(self) -> bool: ...

    def has_overflowed(self) -> bool: ...


class Policy:
    def __init__(
        self,
        session: Session,
        context: RankContext,
        schedule: Schedule,
        hook: CommitHook,
        accumulation: Accumulation,
    ) -> None:
        self._session, self._context, self._hook = session, context, hook
        self._accumulation = accumulation
        self._waits = 0  # calls in a row at which a save or a stop has waited for the optimizer
        self.schedule, self.sigterm = schedule, Sigterm.listen()
        self.is_stopped = False
        self.stop_step: int | None = None  # at which `settle` found the stop
        self._checks = Checks(session, self._has_news)

    def check(self, call: str, step: int, has_failed: bool) -> Vote:
        """Like `vote`, but the ranks meet only if something is due, or one of them has news."""
        self.sigterm.is_polled = True
        by_steps = self.schedule.due(step, by_clock=False)
        due = self.schedule.due(step) if self._session.rank.index == 0 else by_steps
        is_certain = bool(by_steps or self._waits)  # all ranks know of this vote
        is_wanted = not is_certain and (due is not None or has_failed)
        if self._checks.is_vote(call, is_wanted) or is_certain:
            return self.vote(call, due, has_failed)
        return Vote(self.is_stopped)

    def vote(self, call: str, due: Due | None = None, has_failed: bool = False) -> Vote:
        """In the middle of gradient accumulation, nothing is due and nothing stops yet."""

        def own() -> Vote:
            return Vote(self._is_asked(), due, has_failed, self._hook.failure(), self._gradients())

        self.sigterm.is_polled = True
        agreed = runner.run(self._session, vote_plan(call, own))
        if (agreed.due or agreed.should_stop) and agreed.gradients is Gradients.PENDING:
            self._waits, self._accumulation.has_stepped = self._waits + 1, False
            # A failure can wait too, so that it does not cost the save.
            return Vote(self.is_stopped)
        if agreed.gradients is not Gradients.PENDING:
            self._waits = 0
        self.is_stopped = agreed.should_stop
        self._context.has_stopped |= self.is_stopped
        if not (agreed.should_stop or agreed.due == "save"):  # or else that save comes first
            self._hook.raise_failure(agreed.hook_failure)
        return agreed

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
            log.warning("SIGTERM came after some rank's last check for it, so nothing was stopped")
        self.sigterm.release()

    def uptime(self) -> Uptime:
        return self.schedule.uptime(self.is_stopped)

    def end_attempt(self, cut: Cut) -> NoReturn:
        self._context.has_stopped = self.sigterm.is_polled = True
        raise Restarting(is_resize=cut is Cut.RESIZE)

    def _gradients(self) -> Gradients:
        own = self._accumulation
        if not own.is_pending():
            return Gradients.USED
        # Some loops have new gradients at every call, and must be saved all the same.
        is_overdue = (self._waits and own.has_stepped) or self._waits >= _MOST_WAITS
        return (
            Gradients.NOT_WORTH_WAITING if is_overdue or own.has_overflowed() else Gradients.PENDING
        )

    def _is_asked(self) -> bool:
        return self.sigterm.is_received or self._context.is_preempted()

    def _has_news(self) -> bool:
        return bool(self._hook.failure()) or (self._is_asked() and not self.is_stopped)
