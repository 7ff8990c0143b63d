"""Lets ranks check at every step whether to meet, and neither wait nor send while none wants to.

Ranks may be a step apart, so each counts its checks. One that wants a sync point tells the
coordinator its count. That wakes a listening thread on every other rank, which does the same,
whatever its training is busy with. The sync point is the first check that no rank has passed, and
until that is known, no rank passes another.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from orchestrator.control.messages import CHECK, Listen, Propose, Reply
from orchestrator.control.session import Session
from orchestrator.errors import CheckpointError, describe

_GLANCE_SECONDS = 0.5


class Checks:
    def __init__(self, session: Session, wants_sync: Callable[[], bool]) -> None:
        """`wants_sync` is also asked between checks, so that a long step loses no time."""
        self._session, self._wants_sync = session, wants_sync
        self._lock = threading.Lock()  # for the next two, and the session's count
        self._proposed = 0  # the number of the latest sync point
        self._upcoming: list[Future[int]] = []  # their checks
        self._listening: Future[None] | None = None

    def is_sync_point(self, call: str, wants_one: bool) -> bool:
        """True on all ranks at the same check: this one if it is wanted, or one soon after."""
        session, check = self._session, self._session.checks + 1
        try:
            self._keep_listening()
            if wants_one or self._wants_sync():
                self._ask_for_one()
            while True:
                with self._lock:
                    if not (unknown := [each for each in self._upcoming if not each.done()]):
                        session.checks = check
                        return self._take_sync_points_at(check)
                session.runtime.wait(unknown)
        except CheckpointError as error:
            raise CheckpointError(f"{call} failed: {describe(error)}") from error
        finally:
            session.checks = check  # after Ctrl-C too, since the other ranks count it

    def _take_sync_points_at(self, check: int) -> bool:
        upcoming, self._upcoming = self._upcoming, []  # so that a failure is raised only once
        self._upcoming = [each for each in upcoming if each.result() > check]
        return len(self._upcoming) < len(upcoming)

    def _keep_listening(self) -> None:
        if not self._listening or self._listening.done():
            # From this thread, so that the coordinator knows before a save that the job checks.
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
            self._proposed, proposal = point, Propose(*session.sender, point, session.checks)
            self._upcoming.append(session.runtime.spawn(partial(self._agree, proposal)))

    def _agree(self, proposal: Propose) -> int:
        reply: Reply | None = None
        while reply is None:
            reply = self._session.request(proposal)
        if reply.failure:
            raise CheckpointError(reply.failure.message)
        return int(reply.decisions[CHECK])
