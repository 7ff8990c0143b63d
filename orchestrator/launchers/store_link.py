"""A rank's link to the coordinator on rank 0, for torchrun and every other launcher but Ray."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, ClassVar, NoReturn

from orchestrator.control.context import RankContext
from orchestrator.control.messages import (
    CHECK,
    POLL_SECONDS,
    Abandon,
    Message,
    Poll,
    Propose,
    Reply,
)
from orchestrator.control.world import World
from orchestrator.errors import CheckpointError, describe
from orchestrator.launchers.hosting import Host
from orchestrator.launchers.letters import Abort, Answer, Errand, Gone, Question
from orchestrator.launchers.mailboxes import Broken, Mailboxes
from orchestrator.launchers.neighbours import Neighbours
from orchestrator.launchers.rendezvous import Meeting
from orchestrator.storage import Location
from orchestrator.storage.nodes import RemotePath
from orchestrator.util.threads import spawn
from orchestrator.util.waiting import wait_with_notices

_TICK_SECONDS = 0.2
_GOODBYE_SECONDS = 15.0  # the longest that rank 0 stays for the others
_GRACE_SECONDS = 5.0  # before an abort, for the ranks that can to raise in the usual way
_WAIT_LONGER = "To wait longer, raise Checkpointer(timeout=...)."


def link_over_store(store: Any, meeting: Meeting, rank: int, timeout: float) -> RankContext:
    link = StoreLink(store, meeting, rank, timeout)
    return RankContext(rank, meeting.nodes, link, link.mount_nodes, release=link.close)


class StoreLink:
    """It lasts as long as its Checkpointer. One thread takes the letters, and keeps watch."""

    open: ClassVar[list["StoreLink"]] = []

    def __init__(self, store: Any, meeting: Meeting, rank: int, timeout: float) -> None:
        self.name, self._world = meeting.name, World(meeting.nodes)
        self.node = self._world.nodes[rank]
        self._rank, self._timeout = rank, timeout
        self._inbox: SimpleQueue[tuple[int, Any]] = SimpleQueue()
        self._mail = Mailboxes(store, meeting.name, rank, lambda *item: self._inbox.put(item))
        self._host = Host(meeting.nodes, self._mail.post, lambda: self._now) if rank == 0 else None
        self._neighbours = Neighbours(meeting.members, rank)
        self._numbers = count()
        self._answers: dict[int, Future[Answer]] = {}
        self._lost: Future[Gone] = Future()  # the coordinator
        # The clock stands still while this process does: a suspended job blames nobody.
        self._now = self._heard_at = self._sound_at = 0.0
        self._closing_at: float | None = None
        self._serving = spawn(self._serve)
        self.open.append(self)

    def send(self, message: Message) -> None:
        if not self._lost.done():
            self._mail.post(0, Question(None, message))

    def request(self, message: Message, timeout: float) -> Any:
        if answer := self._ask(0, lambda number: Question(number, message), timeout):
            return answer.value
        if not self._lost.done():
            raise CheckpointError(self._blame(f"has not answered for {timeout:g} s"))
        gone = self._lost.result()
        if isinstance(message, Poll | Abandon) and (message.session, message.call) in gone.endings:
            return gone.endings[message.session, message.call]
        if isinstance(message, Propose) and message.session in gone.checks:
            return Reply({CHECK: gone.checks[message.session] + 1})  # the first that it has missed
        raise CheckpointError(self._blame(gone.reason))

    def mount_nodes(self, folders: Mapping[str, str], elsewhere: str | None) -> list[Location]:
        paths = ((node, folders.get(node, elsewhere)) for node in sorted({*self._world.nodes}))
        return [RemotePath(path, _Node(self.name, node)) for node, path in paths if path]

    def run_on(self, node: str, work: Callable[[], Any]) -> Any:
        rank = self._world.nodes.index(node)
        if not (answer := self._ask(rank, lambda number: Errand(number, work), self._timeout)):
            raise CheckpointError(f"{self._world.name([rank])} does not serve its disk any more")
        if answer.error:
            raise answer.error
        return answer.value

    def close(self, reason: str) -> None:
        self.open.remove(self)
        self._inbox.put((self._rank, Gone(self._rank, reason)))
        wait([self._serving], _GOODBYE_SECONDS + 2 * POLL_SECONDS)

    def _ask(self, rank: int, letter: Callable[[int], object], timeout: float) -> Answer | None:
        number = next(self._numbers)
        answer = self._answers[number] = Future()
        either: list[Future[Any]] = [answer, self._lost]
        try:
            if not self._lost.done():
                self._mail.post(rank, letter(number))
            what = f"{self._world.name([rank])} to answer"
            wait_with_notices(lambda most: wait(either, most, FIRST_COMPLETED).done, what, timeout)
            return answer.result() if answer.done() else None
        finally:
            del self._answers[number]

    def _blame(self, reason: str) -> str:
        return f"{self._world.name([0])}, which runs the coordinator, {reason}"

    # The rest runs on the link's own thread.

    def _serve(self) -> None:
        ticked_at, reason = time.monotonic(), "has lost its coordinator"
        try:
            while self._is_needed():
                with suppress(Empty):
                    sender, letter = self._inbox.get(timeout=_TICK_SECONDS)
                    if sender == 0:
                        self._heard_at = self._now
                    if isinstance(letter, Gone) and letter.rank == self._rank:
                        reason = letter.reason
                    self._receive(sender, letter)
                if (elapsed := time.monotonic() - ticked_at) >= _TICK_SECONDS:
                    self._now += min(elapsed, 5 * _TICK_SECONDS)
                    ticked_at += elapsed
                    self._tick()
        except Exception as error:
            self._lose(
                Gone(0, f"is gone, or cannot be reached ({describe(error).splitlines()[0]})")
            )
        else:
            self._lose(Gone(0, reason))
        self._mail.close(POLL_SECONDS, None if self._host else Gone(self._rank, reason))

    def _is_needed(self) -> bool:
        if self._closing_at is None:
            return True
        is_patient = self._now - self._closing_at < min(self._timeout, _GOODBYE_SECONDS)
        return bool(self._host and is_patient and self._host.is_needed())

    def _receive(self, sender: int, letter: object) -> None:
        match letter, self._host:
            case Answer(number) as answer, _:
                if waiting := self._answers.get(number):
                    waiting.set_result(answer)
            case Question() as question, Host() as host:
                host.ask(question)
            case Errand() as errand, _:
                spawn(partial(self._run_errand, sender, errand))
            case Gone(0, reason), Host() as host:
                host.say_goodbye(reason)
                self._closing_at = self._now
            case Gone(rank, reason), Host() as host:
                host.lose(rank, reason)
            case Gone(rank) as gone, None:  # rank 0, or this one
                if rank == 0:
                    self._lose(gone)
                self._closing_at = self._now
            case Abort(reason), _:
                self._abort(reason)
            case Broken(error), _:
                raise error

    def _run_errand(self, sender: int, errand: Errand) -> None:
        try:
            self._mail.post(sender, Answer(errand.number, errand.work()))
        except Exception as error:
            self._mail.post(sender, Answer(errand.number, None, error))

    def _tick(self) -> None:
        for dead in self._neighbours.newly_dead():
            for rank in range(1, self._world.size) if dead == 0 else [0]:
                self._mail.post(rank, Gone(dead, "died"))
        deadlock, silence = None, self._now - self._heard_at
        if self._host:
            self._host.tick()
            deadlock = self._host.coordinator.deadlock()
        elif silence > self._timeout:
            froze = f"has not answered for {self._timeout:g} s. {_WAIT_LONGER}"
            self._lose(Gone(0, froze))
            deadlock = self._blame(froze) if silence > 1.5 * self._timeout else None
        if not deadlock or self._closing_at is not None:
            self._sound_at = self._now
        elif self._now - self._sound_at > _GRACE_SECONDS:
            for rank in range(1, self._world.size) if self._host else ():
                self._mail.post(rank, Abort(deadlock))
            self._abort(deadlock)

    def _lose(self, gone: Gone) -> None:
        if not self._lost.done():
            self._lost.set_result(gone)

    def _abort(self, reason: str) -> NoReturn:
        """No exception reaches a thread inside a collective. On Ray, the driver ends the ranks."""
        print(f"error: {reason}", file=sys.stderr, flush=True)
        self._mail.close(POLL_SECONDS)
        os._exit(1)


@dataclass(frozen=True)
class _Node:
    """Paths go from rank to rank, so it finds the link of the process that it is in."""

    meeting: str
    name: str

    @property
    def is_here(self) -> bool:
        return self._link.node == self.name

    def run(self, work: Callable[[], Any]) -> Any:
        return self._link.run_on(self.name, work)

    @property
    def _link(self) -> StoreLink:
        return next(link for link in StoreLink.open if link.name == self.meeting)
