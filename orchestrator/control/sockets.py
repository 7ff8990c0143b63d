"""A link over a plain socket, so that one coordinator can serve thousands of ranks.

A rank opens with the port's secret, which Ray has carried to it, and nothing is unpickled before
that. Then each pickle follows its length.
"""

import asyncio
import pickle
import resource
import secrets
import socket
import struct
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import Any, NamedTuple, cast

from orchestrator.control.link import wait_for_answer
from orchestrator.control.messages import Message
from orchestrator.control.questions import Respond
from orchestrator.errors import CheckpointError, describe
from orchestrator.util.threads import spawn

Ask = Callable[[int, Message, Respond | None], None]  # takes the attempt first

_HEAD = struct.Struct("!QQ")  # the length, and the question's number: 0 if no answer is wanted
_WELCOME = b"orchestrator"
_CONNECT_SECONDS = 5.0
_BACKLOG = 1 << 15  # all ranks connect at once


class Port(NamedTuple):
    host: str
    number: int
    secret: bytes


def _frame(number: int, data: bytes) -> bytes:
    return _HEAD.pack(len(data), number) + data


class _Pickler:
    """It remembers the last answer, since one goes to nearly all ranks in a row."""

    def __init__(self) -> None:
        self._answer, self._data = object(), b""

    def dumps(self, answer: object) -> bytes:
        if answer is not self._answer:
            self._answer, self._data = answer, pickle.dumps(answer)
        return self._data


async def serve(host: str, ask: Ask) -> Port:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each rank takes a descriptor
    secret, loop = secrets.token_bytes(32), asyncio.get_running_loop()
    connection = partial(_Connection, secret, ask, _Pickler())
    server = await loop.create_server(connection, host, 0, backlog=_BACKLOG)
    return Port(host, server.sockets[0].getsockname()[1], secret)


class _Connection(asyncio.Protocol):
    """The coordinator's end."""

    def __init__(self, secret: bytes, ask: Ask, pickler: _Pickler) -> None:
        self._secret, self._ask, self._pickler = secret, ask, pickler
        self._is_admitted = False
        self._received = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        self._is_admitted = self._is_admitted or self._admit()
        while self._is_admitted and len(received) >= _HEAD.size:
            length, number = _HEAD.unpack_from(received)
            if len(received) < (end := _HEAD.size + length):
                return
            attempt, message = pickle.loads(received[_HEAD.size : end])
            del received[:end]
            self._ask(attempt, message, partial(self._respond, number) if number else None)

    def _admit(self) -> bool:
        if len(self._received) < (length := len(self._secret)):
            return False
        if not secrets.compare_digest(self._received[:length], self._secret):
            self._transport.abort()
            return False
        del self._received[:length]
        self._transport.write(_WELCOME)
        return True

    def _respond(self, number: int, answer: object) -> None:
        if not self._transport.is_closing():
            self._transport.write(_frame(number, self._pickler.dumps(answer)))


class SocketLink:
    """A rank's end. Only its own threads touch the socket, so Ctrl-C cannot cut a message."""

    def __init__(self, port: Port, attempt: int) -> None:
        """Raises OSError if the port cannot be reached."""
        self._attempt, self._numbers = attempt, count(1)
        self._outbox: SimpleQueue[bytes] = SimpleQueue()
        self._answers: dict[int, Future[Any]] = {}
        self._socket = socket.create_connection((port.host, port.number), _CONNECT_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._socket.sendall(port.secret)
        self._stream = self._socket.makefile("rb")
        if self._read(len(_WELCOME)) != _WELCOME:
            raise ConnectionError("something else answers there")
        self._socket.settimeout(None)
        self._receiving = spawn(self._receive, is_endless=True)
        spawn(self._send, is_endless=True)

    def send(self, message: Message) -> None:
        self._outbox.put(_frame(0, pickle.dumps((self._attempt, message))))

    def request(self, message: Message, timeout: float) -> Any:
        number = next(self._numbers)
        answer = self._answers[number] = Future()
        either: list[Future[Any]] = [answer, self._receiving]
        try:
            self._outbox.put(_frame(number, pickle.dumps((self._attempt, message))))
            wait_for_answer(lambda most: wait(either, most, FIRST_COMPLETED).done, timeout)
        finally:
            del self._answers[number]
        if not answer.done():
            error = cast(BaseException, self._receiving.exception())
            raise CheckpointError(f"the coordinator is gone ({describe(error)})")
        return pickle.loads(answer.result())

    def _send(self) -> None:
        with suppress(OSError):  # the receiving thread notices it too
            while True:
                frames = [self._outbox.get()]
                frames += [self._outbox.get() for _ in range(self._outbox.qsize())]
                self._socket.sendall(b"".join(frames))

    def _receive(self) -> None:
        while True:
            length, number = _HEAD.unpack(self._read(_HEAD.size))
            data = self._read(length)
            if answer := self._answers.get(number):
                answer.set_result(data)

    def _read(self, length: int) -> bytes:
        if len(data := self._stream.read(length)) < length:
            raise ConnectionError("it has closed the connection")
        return data
