"""A scheduler for each open Checkpointer."""

import time
from collections.abc import Callable
from typing import Any

from orchestrator.control.dag import DecisionContext
from orchestrator.control.messages import (
    Abandon,
    Failure,
    HeartbeatReply,
    Join,
    Leave,
    Message,
    Poll,
    Propose,
    Reply,
)
from orchestrator.control.scheduler import Scheduler, Watch
from orchestrator.control.stop import Stop
from orchestrator.control.world import World


class Coordinator:
    def __init__(
        self,
        nodes: tuple[str, ...],
        watch: Callable[[Join], Watch] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.nodes = nodes
        self.stop = Stop()
        self.schedulers: dict[int, Scheduler] = {}  # by session
        self._watch = watch
        self.clock = clock

    def handle(self, message: Message) -> tuple[Any, bool]:
        """The answer (None for "not yet"), and whether waiting ranks should look again.

        A message that was answered with None can safely be handled again.
        """
        has_changed = self.receive(message)
        answer, has_timed_out = self.answer(message)
        return answer, has_changed or has_timed_out

    def receive(self, message: Message) -> bool:
        if not (scheduler := self.schedulers.get(message.session)):
            if not isinstance(message, Join):
                return False
            context = DecisionContext(World(self.nodes, message.mains), self.stop)
            watch = self._watch(message) if self._watch else lambda call, passed: None
            scheduler = self.schedulers[message.session] = Scheduler(
                context, message.timeout, watch
            )
        before = scheduler.changes
        scheduler.receive(message, self.clock())
        if isinstance(message, Leave) and scheduler.is_closed:
            del self.schedulers[message.session]
        return scheduler.changes != before

    def answer(self, message: Message) -> tuple[Any, bool]:
        if not (scheduler := self.schedulers.get(message.session)):
            closed = Reply({}, Failure("the Checkpointer is closed on every rank"))
            is_question = isinstance(message, Poll | Abandon | Propose)
            return closed if is_question else HeartbeatReply(), False
        before = scheduler.changes
        return scheduler.answer(message, self.clock()), scheduler.changes != before

    def deadlock(self) -> str | None:
        now = self.clock()
        return next(filter(None, (s.deadlock(now) for s in self.schedulers.values())), None)
