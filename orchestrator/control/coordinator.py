"""A scheduler for each open Checkpointer, and the link to it within one process."""

import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from orchestrator.control.messages import POLL_SECONDS, Failure, Join, Message, Poll, Reply
from orchestrator.control.plan import World
from orchestrator.control.scheduler import Scheduler, Watch
from orchestrator.storage import Location, locate

STOP = "stop"  # the key of the `Stop` in each scheduler's memory


@dataclass
class Stop:
    """A request from outside the ranks that the job should end."""

    is_requested: bool = False
    is_polled: bool = False  # whether the job ever asks


class Coordinator:
    def __init__(
        self, nodes: tuple[str, ...], watch: Callable[[Join], Watch] | None = None
    ) -> None:
        self.nodes = nodes
        self.stop = Stop()
        self.schedulers: dict[int, Scheduler] = {}  # by session
        self._watch = watch

    def handle(self, message: Message) -> tuple[Any, bool]:
        """The answer (None for "not yet"), and whether waiting ranks should look again.

        A message that was answered with None can safely be handled again.
        """
        if isinstance(message, Join) and message.session not in self.schedulers:
            watch = self._watch(message) if self._watch else lambda call: None
            opened = Scheduler(World(self.nodes, message.mains), message.timeout, watch)
            opened.memory[STOP] = self.stop
            self.schedulers[message.session] = opened
        scheduler = self.schedulers.get(message.session)
        if scheduler is None:
            closed = Reply({}, Failure("the Checkpointer is closed on every rank"))
            return closed if isinstance(message, Poll) else False, False
        before, now = scheduler.changes, time.monotonic()
        scheduler.receive(message, now)
        answer = scheduler.answer(message, now)
        if scheduler.is_closed:
            del self.schedulers[message.session]
        return answer, scheduler.changes != before

    def deadlock(self) -> str | None:
        now = time.monotonic()
        return next(filter(None, (s.deadlock(now) for s in self.schedulers.values())), None)


@dataclass
class LocalLink:
    """Reaches a coordinator in this process. By default that of a lone rank."""

    rank: int = 0
    coordinator: Coordinator = field(default_factory=lambda: Coordinator((socket.gethostname(),)))
    changed: threading.Condition = field(default_factory=threading.Condition)
    _sessions: Iterator[int] = field(default_factory=count)

    @property
    def nodes(self) -> tuple[str, ...]:
        return self.coordinator.nodes

    def next_session(self) -> int:
        return next(self._sessions)

    def send(self, message: Message) -> None:
        with self.changed:
            self._handle(message)

    def request(self, message: Message, timeout: float) -> Any:
        with self.changed:
            answer = self._handle(message)
            if answer is None:
                self.changed.wait(POLL_SECONDS)
            return answer

    def reach(self, folders: Mapping[str, str], elsewhere: str | None) -> list[Location]:
        return [locate(path) for path in (*folders.values(), elsewhere) if path]

    def _handle(self, message: Message) -> Any:
        answer, changed = self.coordinator.handle(message)
        if changed:
            self.changed.notify_all()
        return answer
