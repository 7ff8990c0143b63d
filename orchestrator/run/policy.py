"""A rank's part in deciding, alike with the others, whether to save and whether to stop."""

import logging
from typing import NoReturn

from orchestrator.control import runner
from orchestrator.control.checks import Checks
from orchestrator.control.context import RankContext
from orchestrator.control.session import Session
from orchestrator.control.stop import Cut
from orchestrator.formats.ours.manifest import Uptime
from orchestrator.run.hooks import CommitHook
from orchestrator.run.schedule import Due, Schedule
from orchestrator.run.sigterm import Sigterm
from orchestrator.run.stopping import Restarting, Vote, vote_plan

log = logging.getLogger("orchestrator")


class Policy:
    def __init__(
        self, session: Session, context: RankContext, schedule: Schedule, hook: CommitHook
    ) -> None:
        self._session, self._context, self._hook = session, context, hook
        self.schedule, self.sigterm = schedule, Sigterm.listen()
        self.is_stopped = False
        self.stop_step: int | None = None  # at which `settle` found the stop
        self._checks = Checks(session, self._has_news)

    def check(self, call: str, step: int, has_failed: bool) -> Vote:
        """Like `vote`, but the ranks meet only if one of them has something to say."""
        self.sigterm.is_polled = True
        by_steps = self.schedule.due(step, by_clock=False)
        due = self.schedule.due(step) if self._session.rank.index == 0 else by_steps
        if self._checks.is_vote(call, wants_one=due != by_steps or has_failed):
            return self.vote(call, due, has_failed)
        return Vote(self.is_stopped, by_steps)

    def vote(self, call: str, due: Due | None = None, has_failed: bool = False) -> Vote:
        def own() -> Vote:
            return Vote(self._is_asked(), due, has_failed, self._hook.failure())

        self.sigterm.is_polled = True
        agreed = runner.run(self._session, vote_plan(call, own))
        self.is_stopped = agreed.should_stop
        self._context.has_stopped |= self.is_stopped
        if not (agreed.should_stop or agreed.due == "save"):  # or else that save comes first
            self._hook.raise_failure(agreed.hook_failure)
        return agreed

    def settle(self, step: int, due: Due | None) -> Due | None:
        """What to do at `step`, once the ranks have agreed that `due` is."""
        if self.is_stopped and self.stop_step is None:
            self.stop_step, due = step, None if self.schedule.is_saved(step) else "save"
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

    def _is_asked(self) -> bool:
        return self.sigterm.is_received or self._context.is_preempted()

    def _has_news(self) -> bool:
        return bool(self._hook.failure()) or (self._is_asked() and not self.is_stopped)
