"""A rank's link to its coordinator. It carries messages, and no tensor bytes."""

import socket
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any

from orchestrator.control.liveness import format_cut_off, is_cut_off, is_loopback, keep_alive
from orchestrator.control.messages import (
    SYNC_CALL,
    Abandon,
    Abort,
    Goodbye,
    KeepAlive,
    Message,
    Poll,
    Propose,
    Reply,
)
from orchestrator.control.rpc import Client, Endpoint, connect
from orchestrator.errors import WAIT_LONGER, CheckpointError
from orchestrator.util.threads import abort
from orchestrator.util.waiting import wait_with_notices

_COORDINATOR = "the coordinator"


class Link:
    """A rank's connection to its coordinator. Messages arrive in the order of their sending."""

    def __init__(self, connected: socket.socket, who: str = _COORDINATOR) -> None:
        """`who` stands for the coordinator in error messages."""
        self.who = who
        self.cut_off: Future[str] = Future()  # done once the coordinator's node is lost
        self._lost: Future[Goodbye] = Future()
        self.client = Client(connected, self._on_notice)

    @classmethod
    def to(cls, endpoint: Endpoint, rank: int, who: str = _COORDINATOR) -> "Link":
        try:
            link = cls(connect(endpoint), who)
            if not is_loopback(endpoint.host):
                link._watch_node(connect(endpoint), rank)
            return link
        except ConnectionError as error:
            raise CheckpointError(f"{who} is out of reach: {error}") from None

    def send(self, message: Message) -> None:
        """Send it without waiting."""
        self.client.send(message)

    def request(self, message: Message, timeout: float) -> Any:
        """The answer, or None for "not yet". Raises CheckpointError if the coordinator is gone."""
        answer = self.client.call(message)
        either: list[Future[Any]] = [answer, self._lost]
        try:
            what = f"{self.who} to answer"
            if not wait_with_notices(
                lambda s: wait(either, s, FIRST_COMPLETED).done, what, timeout
            ):
                raise CheckpointError(f"{self.who} {format_silence(timeout)}")
        finally:
            answer.cancel()
        if not (answer.cancelled() or answer.exception()):
            return answer.result()
        if not self._lost.done():
            raise CheckpointError(f"{self.who} is gone ({answer.exception()})")
        return self._answer_from(self._lost.result(), message)

    def give_up(self, goodbye: Goodbye) -> None:
        """End all requests, now and later."""
        with suppress(InvalidStateError):
            self._lost.set_result(goodbye)

    def _watch_node(self, connected: socket.socket, rank: int) -> None:
        """This takes a second connection, since TCP's keep-alive pauses while data is under way."""

        def on_end(ended: Future[None]) -> None:
            if is_cut_off(ended.exception()):
                self.give_up(Goodbye(format_cut_off(), {}, {}))
                self.cut_off.set_result(f"{self.who} {format_cut_off()}")

        keep_alive(connected)
        idle = Client(connected)
        idle.send(KeepAlive(rank))
        idle.ended.add_done_callback(on_end)
        self.client.ended.add_done_callback(lambda _: idle.close())

    def _answer_from(self, goodbye: Goodbye, message: Message) -> Reply:
        session = message.session
        if isinstance(message, Poll | Abandon) and (session, message.call) in goodbye.endings:
            return goodbye.endings[session, message.call]
        if isinstance(message, Propose) and session in goodbye.calls_passed:
            return Reply(
                {SYNC_CALL: goodbye.calls_passed[session] + 1}
            )  # the first that rank 0 has missed
        raise CheckpointError(f"{self.who} {goodbye.reason}")

    def _on_notice(self, notice: Goodbye | Abort) -> None:
        if isinstance(notice, Abort):
            abort(notice.reason)
        self.give_up(notice)
        self.client.close()


def format_silence(seconds: float) -> str:
    return f"has not answered for {seconds:g} s. {WAIT_LONGER}"
