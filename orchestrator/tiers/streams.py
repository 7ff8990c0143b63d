"""Moves a file's bytes between nodes, at the speed of the link.

Each read has a connection and two threads to itself. They block in the kernel, without the GIL,
and no byte is pickled or buffered on the way. So several reads use several cores.
"""

import math
import socket
import struct
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from orchestrator.control.rpc import frame, read_frame
from orchestrator.storage import Location
from orchestrator.tiers.memory import MemoryTier
from orchestrator.util.waiting import report_progress

_TICK_SECONDS = 0.25
_MOST_IDLE = 16  # connections, so that a rank that reads from every node keeps few open


class SilenceError(Exception):
    """An agent has used up the caller's `Patience`."""


class Patience(NamedTuple):
    """How long an agent may be silent. It counts ticks, so our own pause is not held against it."""

    seconds: float
    # A lost agent must not time out a call that can do without it.
    counts_as_progress: bool = True

    def check(self, ticks: int) -> None:
        if ticks * _TICK_SECONDS >= self.seconds:
            raise SilenceError(f"has not answered for {self.seconds:.0f} s")
        if self.counts_as_progress:
            report_progress()

    def wait(self, futures: Collection[Future[Any]]) -> None:
        ticks = 0
        while wait(futures, _TICK_SECONDS).not_done:
            self.check(ticks := ticks + 1)


class Read(NamedTuple):
    """Asks an agent for a range of the file that `find` gives there."""

    find: Callable[[MemoryTier], Location]
    offset: int
    length: int


def serve(
    connected: socket.socket, first: Read, memory: MemoryTier, to_send: Callable[[Exception], Any]
) -> None:
    """Answer one client's reads until it hangs up. `to_send` makes an error fit for pickling."""
    read = first
    with connected, suppress(OSError):  # the client notices, and asks again
        while True:
            try:
                (file := read.find(memory)).check_holds(read.offset + read.length)
            except Exception as error:
                connected.sendall(frame(to_send(error)))
            else:
                connected.sendall(frame(None))
                file.send_to(connected, read.offset, read.length)
                del file
            _, read = read_frame(partial(_receive_bytes, connected, Patience(math.inf)))


def fetch(
    connected: socket.socket, read: Read, out: memoryview, patience: Patience
) -> Exception | None:
    """Fill `out`, or return the agent's error."""
    tick = struct.pack("ll", 0, int(_TICK_SECONDS * 1e6))
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, tick)
    connected.sendall(frame(read))
    error: Exception | None = read_frame(partial(_receive_bytes, connected, patience))[1]
    if not error:
        _receive(connected, patience, out)
    return error


class IdleConnections:
    """Connections that the next reads can use again, each under the key of its server."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[tuple[object, socket.socket]] = []

    def take(self, key: object) -> socket.socket | None:
        with self._lock:
            found = [index for index, (other, _) in enumerate(self._idle) if other == key]
            return self._idle.pop(found[-1])[1] if found else None

    def put(self, key: object, connected: socket.socket) -> None:
        with self._lock:
            self._idle.append((key, connected))
            if len(self._idle) > _MOST_IDLE:
                self._idle.pop(0)[1].close()


def _receive_bytes(connected: socket.socket, patience: Patience, length: int) -> bytes:
    _receive(connected, patience, out := memoryview(bytearray(length)))
    return bytes(out)


def _receive(connected: socket.socket, patience: Patience, out: memoryview) -> None:
    silent = 0
    while out:
        try:
            if not (count := connected.recv_into(out, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the connection was closed")
        except BlockingIOError:
            patience.check(silent := silent + 1)
        else:
            out, silent = out[count:], 0
            report_progress()
