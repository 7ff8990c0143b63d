"""A scheduler for each open Checkpointer."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from orchestrator.control.dag import DecisionContext
from orchestrator.control.messages import (
    Abandon,
    Failure,
    HeartbeatReply,
    Join,
    Message,
    Poll,
    Reply,
)
from orchestrator.control.scheduler import Scheduler, Watch
from orchestrator.control.world import World


class Cut(Enum):
    """Why the ranks are to end once a state is safe, for the job to be placed again."""

    STOP = "stop"
    RESIZE = "resize"


@dataclass
class Stop:
    """A request from outside the ranks that the job should end."""

    is_requested: bool = False
    is_polled: bool = False  # whether the job ever asks
    can_restart: bool = False
    has_more_room: bool = False  # for more ranks than it has

    def ends_attempt(self, is_signalled: bool) -> Cut | None:
        """At a save or a snapshot. A job that asks is left to stop in its own way."""
        if self.is_requested or is_signalled:
            return Cut.STOP if self.can_restart and not self.is_polled else None
        return Cut.RESIZE if self.has_more_room else None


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
        self._clock = clock

    def handle(self, message: Message) -> tuple[Any, bool]:
        """The answer (None for "not yet"), and whether waiting ranks should look again.

        A message that was answered with None can safely be handled again.
        """
        if isinstance(message, Join) and message.session not in self.schedulers:
            context = DecisionContext(World(self.nodes, message.mains), self.stop)
            watch = self._watch(message) if self._watch else lambda call, passed: None
            self.schedulers[message.session] = Scheduler(context, message.timeout, watch)
        scheduler = self.schedulers.get(message.session)
        if scheduler is None:
            closed = Reply({}, Failure("the Checkpointer is closed on every rank"))
            return closed if isinstance(message, Poll | Abandon) else HeartbeatReply(), False
        before, now = scheduler.changes, self._clock()
        scheduler.receive(message, now)
        answer = scheduler.answer(message, now)
        if scheduler.is_closed:
            del self.schedulers[message.session]
        return answer, scheduler.changes != before

    def deadlock(self) -> str | None:
        now = self._clock()
        return next(filter(None, (s.deadlock(now) for s in self.schedulers.values())), None)
