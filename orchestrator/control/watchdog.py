"""Ends ranks that wait for a frozen or a lost one, where no driver of ours could do that."""

import time

from orchestrator.control.coordinator import CoordinatorServer
from orchestrator.control.link import Link, format_silence
from orchestrator.control.messages import Abort, Goodbye
from orchestrator.control.rpc import background_loop
from orchestrator.util.threads import abort

_TICK_SECONDS = 0.2
_LONGEST_TICK = 1.0
_GRACE_SECONDS = 5.0  # before an abort, so that the ranks that can will raise in the usual way


class AwakeClock:
    """It stands still while this process does, so that a suspended job blames no rank.

    One thread must read it several times a second.
    """

    def __init__(self) -> None:
        self._now, self._read_at = 0.0, time.monotonic()

    def __call__(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._now += min(self._read_at - before, _LONGEST_TICK)
        return self._now


class Watchdog:
    """Rank 0 has the server and watches the others. They watch rank 0, until their link ends."""

    def __init__(self, link: Link, server: CoordinatorServer | None, timeout: float) -> None:
        self._link, self._server, self._timeout = link, server, timeout
        self._clock = AwakeClock()
        self._received = 0
        self._heard_at = self._healthy_at = 0.0
        self._is_stopped = False
        background_loop().call_soon_threadsafe(self._tick)

    def stop(self) -> None:
        self._is_stopped = True

    def _tick(self) -> None:
        if self._is_stopped or self._link.client.ended.done():
            return
        background_loop().call_later(_TICK_SECONDS, self._tick)
        now, server = self._clock(), self._server
        if not (deadlock := server.schedulers.deadlock() if server else self._silence(now)):
            self._healthy_at = now
        elif now - self._healthy_at > _GRACE_SECONDS:
            if server:
                server.tell_all(Abort(deadlock))
            abort(deadlock)

    def _silence(self, now: float) -> str | None:
        if self._link.cut_off.done():
            return self._link.cut_off.result()
        if self._link.client.received != self._received:
            self._received, self._heard_at = self._link.client.received, now
        silence, reason = now - self._heard_at, format_silence(self._timeout)
        if silence > self._timeout:
            self._link.give_up(Goodbye(reason, {}, {}))
        return f"{self._link.who} {reason}" if silence > 1.5 * self._timeout else None
