"""Calls between processes, over a socket. Ranks reach the coordinator and node agents this way.

Both ends first prove that they know the server's secret, by `multiprocessing`'s challenge. Only
then is anything unpickled. Each pickle follows its length and the number of its call.

Plans name the functions that decide on their steps, so a schema in place of pickle would not make
a peer less trusted. Other transports do not fit. Ray's calls cost ten times as much, and torchrun
has none. torch's store does not tell that a rank has died. ZeroMQ hides a disconnect, gRPC is
unsafe across `fork`, and `multiprocessing`'s own connections need a thread each.
"""

import asyncio
import errno
import multiprocessing.connection
import os
import pickle
import re
import resource
import secrets
import socket
import struct
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from multiprocessing.connection import answer_challenge, deliver_challenge
from queue import SimpleQueue
from typing import Any, cast

from orchestrator.control import liveness
from orchestrator.errors import CheckpointError, describe
from orchestrator.util.threads import spawn

PORTS = "ORCHESTRATOR_PORTS"

_HEADER = struct.Struct("!QQ")
_NO_ANSWER = 0  # in place of a call's number
_CONNECT_SECONDS = 20
_BACKLOG = 1 << 15  # all ranks connect at once
_LARGE_BYTES = 1 << 16
_DESCRIPTORS_A_RANK = 5  # two at the coordinator, and three at torch's store
_OTHER_DESCRIPTORS = 512

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


@cache
def background_loop() -> asyncio.AbstractEventLoop:
    """The event loop for servers in a process that has none of its own."""
    loop = asyncio.SelectorEventLoop()
    spawn(loop.run_forever, is_endless=True)
    return loop


def _close_inherited_sockets() -> None:
    """A forked child that kept them open would hide its parent's death."""
    background_loop.cache_clear()
    for inherited in _sockets:
        with suppress(OSError):
            os.close(inherited.detach())


os.register_at_fork(after_in_child=_close_inherited_sockets)


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    secret: str = field(repr=False)


class Connection(asyncio.Protocol):
    """The server's end of one client's socket. It is used on the server's loop alone."""

    def __init__(self, server: "Server") -> None:
        self.is_cut_off = False
        self._server = server
        self._received = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)
        if self._server.is_closed:
            self.close()

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= _HEADER.size:
            length, number = _HEADER.unpack_from(received)
            if len(received) < (end := _HEADER.size + length):
                return
            request = pickle.loads(received[_HEADER.size : end])
            del received[:end]
            self._server.on_request(self, number, request)

    def connection_lost(self, error: Exception | None) -> None:
        self.is_cut_off = liveness.is_cut_off(error)
        self._server.connections.discard(self)
        self._server.on_disconnect(self)

    def write(self, pickled: bytes, number: int = _NO_ANSWER) -> None:
        """Answer that call. Without a number, the client takes it as a notice. It never waits."""
        header, transport = _HEADER.pack(len(pickled), number), self._transport
        for part in (header, pickled) if len(pickled) > _LARGE_BYTES else [header + pickled]:
            if not transport.is_closing():
                transport.write(memoryview(part))

    def keep_alive(self) -> None:
        liveness.keep_alive(self._transport.get_extra_info("socket"))

    def detach(self) -> socket.socket:
        """Take the socket off the loop, for a thread that blocks on it."""
        detached: socket.socket = self._transport.get_extra_info("socket").dup()
        self.close()
        detached.setblocking(True)
        _sockets.add(detached)
        self._server.detached.add(detached)
        return detached

    def close(self) -> None:
        self._transport.abort()


class Server:
    """Serves any number of clients on one event loop. Any thread may call its methods."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        on_request: Callable[[Connection, int, Any], None],
        on_disconnect: Callable[[Connection], None] = lambda connection: None,
    ) -> None:
        """`on_request` gets the call's number, which is 0 if the client wants no answer."""
        self.loop, self.on_request, self.on_disconnect = loop, on_request, on_disconnect
        self.connections: set[Connection] = set()
        self.detached: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self.is_closed = False
        self._listener: socket.socket | None = None

    def listen(self, host: str) -> Endpoint:
        self._listener = listener = _bind(host)
        _sockets.add(listener)
        listener.setblocking(False)
        endpoint = Endpoint(host, listener.getsockname()[1], secrets.token_hex(32))
        self.loop.call_soon_threadsafe(self._watch, listener, endpoint.secret)
        return endpoint

    def socket_pair(self) -> socket.socket:
        """A client's socket for this process, which needs neither a port nor the secret."""
        ours, theirs = socket.socketpair()
        theirs.setblocking(True)  # whatever the program has set as the default time-out
        self._serve(ours)
        return theirs

    def close(self) -> Future[None]:
        """The future is done once the port is free again."""

        async def close() -> None:
            self.is_closed = True
            if self._listener and self._listener.fileno() >= 0:
                self.loop.remove_reader(self._listener)
                self._listener.close()
            for connection in [*self.connections]:
                connection.close()
            for detached in [*self.detached]:
                with suppress(OSError):  # its thread has closed it
                    detached.shutdown(socket.SHUT_RDWR)

        return asyncio.run_coroutine_threadsafe(close(), self.loop)

    def _watch(self, listener: socket.socket, secret: str) -> None:
        if not self.is_closed:
            self.loop.add_reader(listener, self._accept, listener, secret)

    def _accept(self, listener: socket.socket, secret: str) -> None:
        def admit(accepted: socket.socket) -> None:
            _authenticate(accepted, secret, deliver_challenge, answer_challenge)
            self._serve(accepted)

        try:
            spawn(partial(admit, listener.accept()[0]), is_endless=True)
        except OSError:  # the process may be out of descriptors, so do not spin
            self.loop.remove_reader(listener)
            self.loop.call_later(0.1, self._watch, listener, secret)

    def _serve(self, connected: socket.socket) -> None:
        _sockets.add(connected)
        serving = self.loop.connect_accepted_socket(partial(Connection, self), connected)
        asyncio.run_coroutine_threadsafe(serving, self.loop)


class Client:
    """Calls a server. Only its own threads touch the socket, so Ctrl-C cannot cut a message."""

    def __init__(
        self, connected: socket.socket, on_notice: Callable[[Any], None] = lambda notice: None
    ) -> None:
        _sockets.add(connected)
        self.received = 0  # the number of answers and notices so far
        self._socket, self._on_notice = connected, on_notice
        self._numbers = count(1)
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._calls: dict[int, Future[Any]] = {}
        self.ended = spawn(self._receive, is_endless=True)  # it fails with the reason
        self.ended.add_done_callback(self._fail_calls)
        spawn(self._send, is_endless=True)

    def send(self, request: object) -> None:
        """It neither waits nor gets an answer. Requests arrive in the order of their sending."""
        self._put(frame(request))

    def call(self, request: object) -> Future[Any]:
        """The future fails with OSError if the connection ends first. Cancel it to give up."""
        framed = frame(request, number := next(self._numbers))
        answer = self._calls[number] = Future()
        answer.add_done_callback(lambda _: self._calls.pop(number))
        self._put(framed)
        if self.ended.done():
            self._fail_calls(self.ended)
        return answer

    def close(self) -> None:
        self._outbox.put(None)

    def _put(self, framed: bytes) -> None:
        if not self.ended.done():
            self._outbox.put(framed)

    def _send(self) -> None:
        with self._socket, suppress(OSError):  # the receiving thread notices the error too
            frames: list[bytes | None] = []
            while None not in frames:
                frames = [self._outbox.get()]
                frames += [self._outbox.get() for _ in range(self._outbox.qsize())]
                self._socket.sendall(b"".join(filter(None, frames)))
            self._socket.shutdown(socket.SHUT_RDWR)

    def _receive(self) -> None:
        def read(length: int) -> bytes:
            if len(data := stream.read(length)) < length:
                raise ConnectionError("the connection was closed")
            return data

        with self._socket.makefile("rb") as stream:
            while True:
                self._deliver(*read_frame(read))

    def _deliver(self, number: int, value: object) -> None:
        self.received += 1
        if number == _NO_ANSWER:
            self._on_notice(value)
        elif answer := self._calls.get(number):
            with suppress(InvalidStateError):  # it was cancelled just now
                answer.set_result(value)

    def _fail_calls(self, ended: Future[None]) -> None:
        self.close()
        for answer in [*self._calls.values()]:
            with suppress(InvalidStateError):
                answer.set_exception(ConnectionError(str(ended.exception())))


def frame(value: object, number: int = _NO_ANSWER) -> bytes:
    """Encode a value as it is sent."""
    pickled = pickle.dumps(value)
    return _HEADER.pack(len(pickled), number) + pickled


def read_frame(read: Callable[[int], bytes]) -> tuple[int, Any]:
    """Return the next call's number and value. `read` gives as many bytes as it is asked for."""
    length, number = _HEADER.unpack(read(_HEADER.size))
    return number, pickle.loads(read(length))


def connect(endpoint: Endpoint, seconds: float = _CONNECT_SECONDS) -> socket.socket:
    """Returns a socket for a `Client`, or raises ConnectionError with the next step."""
    try:
        connected = socket.create_connection((endpoint.host, endpoint.port), seconds)
        _sockets.add(connected)
        _authenticate(connected, endpoint.secret, answer_challenge, deliver_challenge)
    except OSError as error:
        raise ConnectionError(
            f"cannot reach port {endpoint.port} of {endpoint.host} ({describe(error)}). If a "
            f"firewall is in the way, name ports that it lets through: {PORTS}=29600-29615"
        ) from None
    return connected


def allowed_ports() -> range:
    """Return the ports that the user has named. Port 0 stands for any."""
    if not (text := os.environ.get(PORTS, "").strip()):
        return range(1)
    if match := re.fullmatch(r"([0-9]{1,5})(?:\s*[-:]\s*([0-9]{1,5}))?", text):
        first, last = int(match[1]), int(match[2] or match[1])
        if 0 < first <= last < 1 << 16:
            return range(first, last + 1)
    raise CheckpointError(f"{PORTS}={text!r} must be a port, or a range such as 29600-29615")


def allow_connections_of(ranks: int) -> None:
    """Raise this process's limit of open files, if a server for so many ranks would pass it."""
    limit, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < limit < _DESCRIPTORS_A_RANK * ranks + _OTHER_DESCRIPTORS:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _bind(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in allowed_ports():
        try:
            return socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise CheckpointError(f"cannot listen on {host}: {describe(error)}") from None
    raise CheckpointError(
        f"every port of {PORTS}={os.environ.get(PORTS, '').strip()} is in use on {host}. Give a "
        "wider range: each job, or each open Checkpointer, may need three."
    )


def _authenticate(connected: socket.socket, secret: str, *steps: Callable[..., None]) -> None:
    def wait_at_most(seconds: int) -> None:  # `settimeout` does not apply to a bare descriptor
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))

    try:
        connected.setblocking(True)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        wait_at_most(_CONNECT_SECONDS)
        with multiprocessing.connection.Connection(os.dup(connected.fileno())) as framed:
            for step in steps:
                step(framed, secret.encode())
        wait_at_most(0)
    except Exception as error:
        connected.close()
        raise ConnectionError("the server at that port does not know this job's secret") from error
