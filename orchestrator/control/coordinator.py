"""The coordinator: it serves its ranks, and holds the requests that it cannot answer yet."""

import asyncio
import pickle
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any, NamedTuple

from orchestrator.control.dag import DecisionContext
from orchestrator.control.liveness import format_cut_off, node_timeout
from orchestrator.control.messages import (
    Abandon,
    Abort,
    Failure,
    Goodbye,
    HeartbeatReply,
    Hello,
    Join,
    KeepAlive,
    Leave,
    Message,
    Poll,
    Propose,
    Reply,
)
from orchestrator.control.rpc import (
    Connection,
    Endpoint,
    Server,
    allow_connections_of,
    background_loop,
)
from orchestrator.control.scheduler import Scheduler, Watch
from orchestrator.control.sync_point import Stop
from orchestrator.control.world import NO_WORKERS, Groups, World

# Long, for each "not yet" costs a message for every rank. But a rank remarks on 30 s of silence.
_HOLD_SECONDS = 20.0
_TICK_SECONDS = 0.1
_GOODBYE_SECONDS = 5.0


class Schedulers:
    """A scheduler for each open Checkpointer."""

    def __init__(
        self,
        nodes: tuple[str, ...],
        watch: Callable[[Join], Watch] | None = None,
        clock: Callable[[], float] = time.monotonic,
        workers: Groups = NO_WORKERS,
    ) -> None:
        self.world = World(nodes, workers=workers)
        self.stop = Stop()
        self.by_session: dict[int, Scheduler] = {}
        self.cut_off: dict[int, float] = {}  # when each rank on a lost node was last heard
        self._watch = watch
        self.clock = clock

    def receive(self, message: Message) -> bool:
        """Returns whether waiting ranks should look again."""
        if not (scheduler := self.by_session.get(message.session)):
            if not isinstance(message, Join):
                return False
            context = DecisionContext(replace(self.world, mains=message.mains), self.stop)
            watch = self._watch(message) if self._watch else lambda call, passed: None
            scheduler = self.by_session[message.session] = Scheduler(
                context, message.timeout, watch, message.step_timeout
            )
        before = scheduler.changes
        scheduler.receive(message, self.clock())
        if isinstance(message, Leave) and scheduler.is_closed:
            del self.by_session[message.session]
        return scheduler.changes != before

    def answer(self, message: Message) -> tuple[Any, bool]:
        """The answer to a message that was received, and whether a call has timed out just now.

        The answer is None while the rank has to wait.
        """
        if not (scheduler := self.by_session.get(message.session)):
            closed = Reply({}, Failure("the Checkpointer is closed on every rank"))
            wants_reply = isinstance(message, Poll | Abandon | Propose)
            return closed if wants_reply else HeartbeatReply(), False
        before = scheduler.changes
        return scheduler.answer(message, self.clock()), scheduler.changes != before

    def deadlock(self) -> str | None:
        if self.cut_off:
            return f"{self.world.name([*self.cut_off])} {format_cut_off()}"
        now = self.clock()
        return next(filter(None, (s.deadlock(now) for s in self.by_session.values())), None)

    def culprits(self) -> list[int]:
        """List the ranks that have made a step outlast `step_timeout`."""
        endings = (scheduler.steps.ending for scheduler in self.by_session.values())
        return [rank for ending in endings if ending for rank in ending.culprits]

    def silence(self) -> float:
        """Return how long ago the last sign of life came from a rank that is lost or frozen."""
        now = self.clock()
        silences = [scheduler.silence(now) for scheduler in self.by_session.values()]
        return max([0, *silences, *(now - heard_at for heard_at in self.cut_off.values())])


class _Pending(NamedTuple):
    message: Message
    connection: Connection
    number: int
    until: float


class CoordinatorServer:
    """Answers the ranks' requests. A change costs one look at each topic, however many wait."""

    def __init__(
        self,
        schedulers: Schedulers,
        loop: asyncio.AbstractEventLoop | None = None,
        on_loss: Callable[[int, str], None] = lambda rank, reason: None,
    ) -> None:
        self.schedulers, self._on_loss = schedulers, on_loss
        self.rpc = Server(loop or background_loop(), self._receive, self._lose)
        self._pending: dict[object, deque[_Pending]] = defaultdict(deque)  # by topic, oldest first
        self._ranks: dict[Connection, int] = {}
        self._idle: dict[Connection, int] = {}  # the ranks' second connections
        self._lost: dict[int, str] = {}  # how, by rank
        self._all_lost: Future[None] = Future()
        self._goodbye: str | None = None
        self._last_answer: tuple[object, bytes] = object(), b""
        self.rpc.loop.call_soon_threadsafe(self._tick)

    def listen(self, host: str) -> Endpoint:
        allow_connections_of(self.schedulers.world.size)
        return self.rpc.listen(host)

    def tell_all(self, notice: object, but: Connection | None = None) -> None:
        """Call it on the server's loop. Rank 0 is told last."""
        for connection in sorted(self._ranks, key=self._ranks.__getitem__, reverse=True):
            if connection is not but:
                connection.write(pickle.dumps(notice))

    def say_goodbye(self, reason: str) -> None:
        """For a coordinator that ends with rank 0. It waits until the others have hung up."""

        def begin() -> None:
            self._goodbye = reason
            for connection, rank in self._ranks.items():
                self._send_goodbye(connection, rank, reason)

        self.rpc.loop.call_soon_threadsafe(begin)
        wait([self._all_lost], _GOODBYE_SECONDS)
        wait([self.rpc.close()], _GOODBYE_SECONDS)

    def _send_goodbye(self, connection: Connection, rank: int, reason: str) -> None:
        sessions = self.schedulers.by_session.items()
        endings = {
            (session, call): ending
            for session, scheduler in sessions
            for call, ending in scheduler.endings_for(rank).items()
        }
        calls_passed = {
            session: scheduler.sync_points.left.get(0, 0) for session, scheduler in sessions
        }
        connection.write(pickle.dumps(Goodbye(reason, endings, calls_passed)))

    def _receive(
        self, connection: Connection, number: int, message: Message | KeepAlive | Hello
    ) -> None:
        if isinstance(message, Hello):
            self._ranks[connection] = message.rank
            return
        if isinstance(message, KeepAlive):
            self._idle[connection] = message.rank
            connection.keep_alive()
            return
        if is_join := isinstance(message, Join):
            self._ranks[connection] = message.rank
            if self._goodbye:
                self._send_goodbye(connection, message.rank, self._goodbye)
                return
        changed = self.schedulers.receive(message)
        if number:
            answer, has_timed_out = self.schedulers.answer(message)
            changed |= has_timed_out
            if answer is None:
                timeout = self.schedulers.by_session[message.session].timeout
                until = self.schedulers.clock() + min(timeout / 2, _HOLD_SECONDS)
                self._pending[message.topic].append(_Pending(message, connection, number, until))
            else:
                self._respond(connection, number, answer)
        if is_join:
            self._report_lost()
        while changed:
            changed = self._look_again()

    def _lose(self, connection: Connection) -> None:
        """A rank that is done has left its sessions by now, so any other has died."""
        if self.rpc.is_closed:
            return
        if (rank := self._ranks.pop(connection, None)) is not None:
            self._lost.setdefault(rank, "died")
        elif (rank := self._idle.pop(connection, None)) is not None and connection.is_cut_off:
            self._lost.setdefault(rank, format_cut_off())
            self.schedulers.cut_off[rank] = self.schedulers.clock() - node_timeout()
        else:
            return
        self._report_lost()
        if len(self._lost) == self.schedulers.world.size and not self._all_lost.done():
            self._all_lost.set_result(None)

    def _report_lost(self) -> None:
        """Have lost ranks leave their sessions. The next tick tells the ranks that wait."""
        for session, scheduler in [*self.schedulers.by_session.items()]:
            for rank in [rank for rank in self._lost if rank not in scheduler.left]:
                if not self._goodbye:  # upon which the ranks hang up
                    self._on_loss(rank, self._lost[rank])
                self.schedulers.receive(Leave(session, rank, self._lost[rank]))

    def _tick(self) -> None:
        if not self.rpc.is_closed:
            self.rpc.loop.call_later(_TICK_SECONDS, self._tick)
            while self._look_again():
                pass

    def _look_again(self) -> bool:
        """Returns whether that has itself changed something, as a time-out does."""
        now, has_changed = self.schedulers.clock(), False
        for topic, queue in list(self._pending.items()):
            while queue:
                answer, changed = self.schedulers.answer(queue[0].message)
                has_changed |= changed
                if answer is None and now < queue[0].until:
                    break
                pending = queue.popleft()
                self._respond(pending.connection, pending.number, answer)
            if not queue:
                del self._pending[topic]
        return has_changed

    def _respond(self, connection: Connection, number: int, answer: object) -> None:
        if answer is not self._last_answer[0]:  # one answer goes to nearly all ranks in a row
            self._last_answer = answer, pickle.dumps(answer)
        connection.write(self._last_answer[1], number)
        reason = answer.abort if isinstance(answer, HeartbeatReply) else None
        if reason and not self.schedulers.world.workers:
            # Its exit breaks the others' collective, with an error that blames it.
            self.tell_all(Abort(reason), but=connection)
