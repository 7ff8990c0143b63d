"""The node agent, which holds its node's snapshots and serves its disk, and how to call one."""

import errno
import os
import pickle
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from orchestrator.control.liveness import keep_alive, node_timeout
from orchestrator.control.rendezvous import this_node
from orchestrator.control.rpc import Client, Connection, Endpoint, Server, background_loop, connect
from orchestrator.control.world import World
from orchestrator.errors import CheckpointError, describe
from orchestrator.tiers.memory import MemoryTier
from orchestrator.tiers.streams import IdleConnections, Patience, Read, SilenceError, fetch, serve
from orchestrator.util.threads import spawn

P = ParamSpec("P")
R = TypeVar("R")
# A function that an agent runs. It goes there by name, so it must lie at the top of a module.
Request = Callable[Concatenate[MemoryTier, P], R]

ANSWER_SECONDS = 20.0
_CONNECT_SECONDS = 5  # so that all tries end, and name the port, before the wait for an answer does
_LOST_SECONDS = 30
_START_SECONDS = 120.0
_PING_SECONDS = 2.0
_TRIES = 3  # of a call, since an agent that dies may come back

_clients: dict["AgentHandle", tuple[Client, Endpoint]] = {}
_connecting: dict["AgentHandle", threading.Lock] = {}
_idle = IdleConnections()
os.register_at_fork(after_in_child=_idle.clear)
os.register_at_fork(after_in_child=_clients.clear)
os.register_at_fork(after_in_child=_connecting.clear)


class AgentError(CheckpointError):
    """An agent is gone, is silent, or has refused."""


class Agent:
    """Each request gets a thread, so one that waits for a disk or another agent holds up none."""

    def __init__(self, free_memory: Callable[[], int] = lambda: 0) -> None:
        self.memory = MemoryTier(free_memory)
        self.rpc = Server(background_loop(), self._receive)

    def _receive(self, connection: Connection, number: int, request: Any) -> None:
        def answer() -> None:
            function, arguments, keywords = request
            try:
                pickled = pickle.dumps((function(self.memory, *arguments, **keywords), None))
            except Exception as error:
                pickled = pickle.dumps((None, _plain(error)))
            self.rpc.loop.call_soon_threadsafe(connection.write, pickled, number)

        if isinstance(request, Read):
            connected = _watched(connection.detach())
            spawn(partial(serve, connected, request, self.memory, _plain), is_endless=True)
        else:
            spawn(answer, is_endless=True)


@dataclass(frozen=True)
class AgentHandle(ABC):
    """How a launcher finds one node's agent. It can be pickled and sent to any process."""

    node: str

    @property
    @abstractmethod
    def is_here(self) -> bool: ...

    @abstractmethod
    def endpoint(self) -> Endpoint:
        """Where the agent listens now. Raises ConnectionError if it is gone."""

    def restart(self) -> None:  # noqa: B027
        """Replace an agent that is stuck with an empty one, if the launcher can."""

    def submit(self, request: Request[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Have the agent call `request(memory, *args)`."""
        return spawn(partial(self._call, (request, args, kwargs)), is_endless=True)

    def read_into(self, read: Read, out: memoryview, patience: Patience) -> None:
        """Have the agent send bytes straight into `out`."""
        tries = 0
        while tries < _TRIES:
            tries += not (connected := _idle.take(self))  # an idle one may be of an earlier agent
            try:
                with ExitStack() as on_failure:
                    if not connected:  # on a thread, since a frozen agent holds up even this
                        patience.wait([connecting := spawn(self._connect_again, is_endless=True)])
                        connected = connecting.result()
                    failure = fetch(on_failure.enter_context(connected), read, out, patience)
                    on_failure.pop_all()
            except ConnectionError as error:
                reason = str(error)
                continue
            _idle.put(self, connected)
            if failure:
                raise failure
            return
        raise self._lost(reason)

    def _call(self, request: object) -> Any:
        for _ in range(_TRIES):
            try:
                value, failure = self._client()[0].call(request).result()
            except ConnectionError as error:
                reason = str(error)
                continue
            if failure:
                raise failure
            return value
        raise self._lost(reason)

    def _lost(self, reason: str) -> OSError:
        return OSError(errno.EIO, f"The node {self.node} is lost: {reason}")

    def _connect_again(self) -> socket.socket:
        return _connect(self._client()[1])

    def _client(self) -> tuple[Client, Endpoint]:
        """Return the connection for calls, and where it leads, which holds while it is open."""
        with _connecting.setdefault(self, threading.Lock()):
            if not (known := _clients.get(self)) or known[0].ended.done():
                for ended in [key for key, each in [*_clients.items()] if each[0].ended.done()]:
                    _clients.pop(ended, None)
                known = _clients[self] = Client(_connect(endpoint := self.endpoint())), endpoint
            return known


@dataclass(frozen=True)
class KnownAgent(AgentHandle):
    """An agent whose address is known, so that it takes no launcher to find it."""

    address: Endpoint
    place: tuple[str, str] | None = None  # as `this_node` gives it, if its disk is read directly

    @property
    def is_here(self) -> bool:
        return self.place == this_node()

    def endpoint(self) -> Endpoint:
        return self.address


@dataclass(frozen=True)
class Agents:
    """Several nodes' agents, none of which is ever waited for without end."""

    handles: Mapping[str, AgentHandle]  # by node
    timeout: float = ANSWER_SECONDS
    restarts_silent: bool = True

    def allowing(self, size: int, bytes_a_second: float) -> "Agents":
        """The same agents, for requests that take as long as there are bytes."""
        return replace(self, timeout=self.timeout + size / bytes_a_second)

    def only(self, nodes: Iterable[str]) -> "Agents":
        return replace(self, handles={n: self.handles[n] for n in nodes if n in self.handles})

    def ask(self, node: str, request: Request[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        if node not in self.handles:
            raise AgentError(f"{node} has no agent")
        return self.collect({node: self.handles[node].submit(request, *args, **kwargs)})[node]

    def ask_patiently(
        self, node: str, request: Request[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Wait for as long as the agent answers others. The request must bound its own waits."""
        if node not in self.handles:
            raise AgentError(f"{node} has no agent")
        answer = self.handles[node].submit(request, *args, **kwargs)
        while not _wait([answer], _PING_SECONDS):
            self.ask(node, ping)
        return self.collect({node: answer})[node]

    def ask_all(self, request: Request[P, R], /, *args: P.args, **kwargs: P.kwargs) -> dict[str, R]:
        """The answers of those that give one, by node."""
        asked = {node: each.submit(request, *args, **kwargs) for node, each in self.handles.items()}
        self._wait(asked)
        return {node: f.result() for node, f in asked.items() if f.done() and not f.exception()}

    def collect(self, asked: Mapping[str, Future[R]]) -> dict[str, R]:
        """All the answers, by node. Raises AgentError if one is missing."""
        self._wait(asked)
        for node, future in asked.items():
            if not future.done():
                raise AgentError(f"the agent on {node} has not answered for {self.timeout:.0f} s")
            if error := future.exception():
                raise AgentError(f"the agent on {node} failed: {describe(error)}") from error
        return {node: future.result() for node, future in asked.items()}

    def _wait(self, asked: Mapping[str, Future[Any]]) -> None:
        _wait(asked.values(), self.timeout)
        for node in (node for node, future in asked.items() if not future.done()):
            if self.restarts_silent:
                self.handles[node].restart()


@dataclass
class AgentService:
    """What a launcher gives each rank if its agents outlive the ranks. They start on demand."""

    attempt: int
    home: str  # the node whose loss ends the job anyway
    running: Agents | None  # None if the job has never taken a snapshot
    request: Callable[[], Future[Agents]]  # one on each node of this attempt, and on their peers
    free_memory: Callable[[], int]  # of this node
    closed_runs: set[str] = field(default_factory=set)
    _started: Agents | None = None

    def started(self) -> Agents:
        if not self._started:
            starting = self.request()
            _wait([starting], _START_SECONDS)
            if not starting.done():
                raise AgentError(f"the node agents have not started within {_START_SECONDS:g} s")
            if starting.exception() or not starting.result():
                raise AgentError("the node agents could not be started")
            self._started = self.running = starting.result()
        return self._started


def ping(memory: MemoryTier) -> None:
    """A request that only shows that the agent is alive."""


def peers(world: World, home: str) -> dict[str, str]:
    """For each node, the one that holds its copies: the next in a ring, or else the job's home.

    A driver's node is often small, so it is in the ring only if workers run there.
    """
    ring = list(dict.fromkeys(world.nodes[1:] if world.workers else world.nodes))
    if len(ring) == 1:
        found = {} if ring == [home] else {ring[0]: home}
    else:
        found = dict(zip(ring, [*ring[1:], ring[0]], strict=True))
    return found if world.nodes[0] in ring else found | {world.nodes[0]: ring[0]}


def _plain(error: Exception) -> Exception:
    """Return an error that survives pickling, which a storage client's own may not."""
    return error if isinstance(error, OSError | CheckpointError) else AgentError(describe(error))


def _connect(endpoint: Endpoint) -> socket.socket:
    return _watched(connect(endpoint, _CONNECT_SECONDS))


def _watched(connected: socket.socket) -> socket.socket:
    """Have the kernel notice a node that has lost power, which closes no socket."""
    keep_alive(connected)
    # This also holds while data is under way, and a busy agent may read none for a while.
    seconds = max(_LOST_SECONDS, node_timeout())
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * seconds)
    return connected


def _wait(futures: Collection[Future[Any]], timeout: float) -> bool:
    with suppress(SilenceError):
        Patience(timeout).wait(futures)
        return True
    return False
