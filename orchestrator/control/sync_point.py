"""Sync points: calls of `maybe_save` at which all ranks meet. Other calls neither wait nor send.

Ranks may be a step apart, so each counts its calls. A rank that wants a sync point tells the
coordinator its count. That wakes a listening thread on every other rank, which does the same,
whatever its training is busy with. The sync point is the first call that no rank has passed, and
until that is known, no rank passes another.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum
from functools import partial

from orchestrator.control.messages import SYNC_CALL, Failure, Leave, Listen, Propose, Reply
from orchestrator.control.session import Session
from orchestrator.control.world import World
from orchestrator.errors import CheckpointError, describe

_GLANCE_SECONDS = 0.5


class RestartReason(Enum):
    """Why the ranks are to end once a state is safe, for the job to be placed again."""

    STOP = "stop"
    RESIZE = "resize"


@dataclass
class Stop:
    """A request from outside the ranks that the job should end."""

    is_requested: bool = False
    is_polled: bool = False  # whether the job ever asks
    has_driver: bool = False  # of ours, which ends the ranks if they are stuck
    can_restart: bool = False
    can_grow: bool = False  # whether the cluster has capacity for more ranks

    def ends_attempt(self, is_signalled: bool) -> RestartReason | None:
        """At a save or a snapshot. A job that asks is left to stop in its own way."""
        if self.is_requested or is_signalled:
            return RestartReason.STOP if self.can_restart and not self.is_polled else None
        return RestartReason.RESIZE if self.can_grow else None


@dataclass
class _Wanted:
    since: float
    calls_passed: dict[int, int] = field(default_factory=dict)  # by rank
    reply: Reply | None = None


class SyncPoints:
    """The coordinator's part in agreeing on sync points."""

    def __init__(self, world: World, stop: Stop, timeout: float) -> None:
        self._world, self._stop, self._timeout = world, stop, timeout
        self._wanted: dict[int, _Wanted] = {}  # by number
        self._latest = 0
        self.left: dict[int, int] = {}  # the calls that such ranks have passed
        self._has_told_of_stop = False

    def propose(self, message: Propose, now: float) -> bool:
        """Returns whether a waiting rank may now have an answer."""
        if is_new := message.point > self._latest:
            self._want(now)
        if wanted := self._wanted.get(message.point):
            wanted.calls_passed[message.rank] = message.calls_passed
        return is_new or bool(wanted and len(wanted.calls_passed) == self._world.size)

    def leave(self, message: Leave, now: float) -> None:
        if not self.left:  # a rank that calls more often than this one did must fail
            self._want(now)
        self.left[message.rank] = message.calls_passed
        for wanted in self._wanted.values():
            wanted.calls_passed.setdefault(message.rank, message.calls_passed)

    def is_wanted(self, point: int, now: float) -> bool:
        if self._stop.is_requested and not self._has_told_of_stop:
            self._has_told_of_stop = True
            self._want(now)
        return point <= self._latest

    def reply_to(self, message: Propose, now: float) -> Reply | None:
        if not (wanted := self._wanted.get(message.point)):
            return Reply(
                {}, Failure("this rank is too many steps behind the others to save with them")
            )
        if not wanted.reply and len(wanted.calls_passed) == self._world.size:
            wanted.reply = Reply({SYNC_CALL: max(wanted.calls_passed.values()) + 1})
        if not wanted.reply and now - wanted.since > self._timeout:
            late = [rank for rank in range(self._world.size) if rank not in wanted.calls_passed]
            reason = (
                f"timed out after {self._timeout:g} s, waiting for {self._world.name(late)}. Every "
                "rank must make this call. To wait longer, raise Checkpointer(timeout=...)."
            )
            wanted.reply = Reply({}, Failure(reason))
        return wanted.reply

    def _want(self, now: float) -> None:
        self._latest += 1
        self._wanted[self._latest] = _Wanted(now, dict(self.left))
        # A rank is behind by at most its own, one for a stop and one for a rank that has left.
        self._wanted.pop(self._latest - 4, None)


class SyncPointClient:
    """A rank's part in agreeing on sync points."""

    def __init__(self, session: Session, wants_sync: Callable[[], bool]) -> None:
        """`wants_sync` is also asked between calls, so that a long step loses no time."""
        self._session, self._wants_sync = session, wants_sync
        self._lock = threading.Lock()  # for the next two, and the session's count
        self._proposed = 0  # the number of the latest sync point
        self._upcoming: list[Future[int]] = []  # their calls
        self._listening: Future[None] | None = None

    def is_sync_point(self, call: str, wants_one: bool) -> bool:
        """True on all ranks at the same call: this one if it is wanted, or one soon after."""
        session, number = self._session, self._session.calls_passed + 1
        try:
            self._keep_listening()
            if wants_one or self._wants_sync():
                self._ask_for_one()
            while True:
                with self._lock:
                    if not (unknown := [each for each in self._upcoming if not each.done()]):
                        session.calls_passed = number
                        return self._take_sync_points_at(number)
                session.runtime.wait(unknown)
        except CheckpointError as error:
            raise CheckpointError(f"{call} failed: {describe(error)}") from error
        finally:
            session.calls_passed = number  # after Ctrl-C too, since the other ranks count it

    def _take_sync_points_at(self, number: int) -> bool:
        upcoming, self._upcoming = self._upcoming, []  # so that a failure is raised only once
        self._upcoming = [each for each in upcoming if each.result() > number]
        return len(self._upcoming) < len(upcoming)

    def _keep_listening(self) -> None:
        if not self._listening or self._listening.done():
            # From this thread, so that the coordinator knows before a save that the job asks.
            self._session.link.send(Listen(*self._session.sender, self._proposed + 1))
            self._listening = self._session.runtime.spawn(self._listen, is_endless=True)

    def _listen(self) -> None:
        session = self._session
        while not session.has_left:
            point = self._proposed + 1
            asking = partial(session.request, Listen(*session.sender, point))
            answer = session.runtime.spawn(asking, is_endless=True)
            while not session.runtime.wait([answer], _GLANCE_SECONDS):
                if self._wants_sync():
                    self._ask_for_one()
            if answer.exception():  # asking finds out whether the coordinator's end is a failure
                self._ask_for_one()
                return
            if answer.result():
                with self._lock:
                    self._propose(point)

    def _ask_for_one(self) -> None:
        with self._lock:
            if not self._upcoming:
                self._propose(self._proposed + 1)

    def _propose(self, point: int) -> None:
        session = self._session
        if point > self._proposed and not session.has_left:
            self._proposed, proposal = point, Propose(*session.sender, point, session.calls_passed)
            self._upcoming.append(session.runtime.spawn(partial(self._agree, proposal)))

    def _agree(self, proposal: Propose) -> int:
        reply: Reply | None = None
        while reply is None:
            reply = self._session.request(proposal)
        if reply.failure:
            raise CheckpointError(reply.failure.message)
        return int(reply.decisions[SYNC_CALL])
