"""How the ranks of a process group find each other on its store, under a name that is new.

torchrun keeps its store across restarts, and its nodes need not agree on the restart count. So
rank 0 draws the name, and a rank trusts it only once its own fresh nonce has come back under it.
"""

import json
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any, NamedTuple, TypeVar

import psutil

from orchestrator.control.liveness import is_loopback
from orchestrator.errors import WAIT_LONGER, CheckpointError, describe, format_ranks
from orchestrator.storage import new_token
from orchestrator.util.threads import spawn
from orchestrator.util.waiting import wait_with_notices

T = TypeVar("T")

_LATEST = "orchestrator/latest"
_LONGEST_PAUSE = 0.2


class Member(NamedTuple):
    nonce: str
    host: str
    group_rank: str  # torchrun's number for the node. One host may run several.
    pid: int
    started_at: float  # process ids are used again
    address: str  # from which it reaches the store. It is empty on loopback, like the next.
    store_address: str
    ray_node: str = ""  # its id, if the process is a Ray actor

    @classmethod
    def here(cls, store: Any) -> "Member":
        started_at = psutil.Process().create_time()
        return cls(new_token(), *this_node(), os.getpid(), started_at, *_route_to(store))


def this_node() -> tuple[str, str]:
    return socket.gethostname(), os.environ.get("GROUP_RANK", "")


class Rendezvous:
    """A meeting of all ranks on their store. Making one waits until every rank has come."""

    def __init__(self, store: Any, rank: int, size: int, own: Member, timeout: float) -> None:
        self.rank = rank
        self._store, self._size, self._own, self._timeout = store, size, own, timeout
        self._absent, self._is_over, self._pause = [0], False, 0.0
        self.name, self.members = self._wait_for(self._attend if rank else self._host)
        on_host = Counter(host for host, _ in {(m.host, m.group_rank) for m in self.members})
        self.nodes = tuple(
            m.host if on_host[m.host] == 1 else f"{m.host}/{m.group_rank}" for m in self.members
        )

    @property
    def address(self) -> str:
        """The address at which the other ranks can reach this one."""
        if len({member.address for member in self.members}) == 1:
            return "127.0.0.1"
        # On the store's own host, its name may stand for a loopback address.
        return self._own.address or next(m.store_address for m in self.members if m.address)

    def exchange(self, senders: Sequence[int], value: Any) -> list[Any]:
        """Returns the JSON values of those ranks. It can be called once."""
        store, keys = self._store, {rank: f"{self.name}/value-{rank}" for rank in senders}

        def exchange() -> list[Any]:
            if self.rank in keys:
                store.set(keys[self.rank], json.dumps(value))
            self._absent = [rank for rank in senders if rank != self.rank]
            while not store.check([*keys.values()]):
                self._rest()
            return [*map(json.loads, store.multi_get([*keys.values()]))]

        return self._wait_for(exchange)

    def _wait_for(self, work: Callable[[], T]) -> T:
        def absent() -> str:
            return format_ranks(self._absent)

        self._is_over, self._pause = False, 0.002
        done = spawn(work)  # on a thread, since a store whose host is frozen holds every call
        try:
            if wait_with_notices(
                lambda seconds: wait([done], seconds).done,
                lambda: f"{absent()} to open a Checkpointer",
                self._timeout,
            ):
                return done.result()
        except RuntimeError as error:
            raise CheckpointError(
                f"could not open the Checkpointer: {absent()} did not open it, and "
                "torch.distributed's store, on rank 0's node, has failed "
                f"({describe(error).splitlines()[0]})"
            ) from error
        finally:
            self._is_over = True
        raise CheckpointError(
            f"{absent()} did not open a Checkpointer within {self._timeout:g} s. Every rank must "
            f"open it. {WAIT_LONGER}"
        )

    def _host(self) -> tuple[str, tuple[Member, ...]]:
        store, name = self._store, f"orchestrator/{self._own.nonce}"
        self._absent = others = list(range(1, self._size))
        store.set(_LATEST, name)
        while absent := [rank for rank in self._absent if not store.check([f"{name}/{rank}"])]:
            self._absent = absent
            store.set(f"{name}/absent", json.dumps(absent))
            self._rest()
        greetings = store.multi_get([f"{name}/{rank}" for rank in others])
        members = (self._own, *(Member(*json.loads(greeting)) for greeting in greetings))
        store.set(f"{name}/members", json.dumps(members))
        return name, members

    def _attend(self) -> tuple[str, tuple[Member, ...]]:
        greeted = ""
        while True:
            if (name := self._peek(_LATEST)) != greeted:
                self._store.set(f"{name}/{self.rank}", json.dumps(self._own))
                greeted = name
            listed = json.loads(self._peek(f"{name}/members") or "[]")
            if self._own in (members := tuple(Member(*each) for each in listed)):
                return name, members
            absent = [] if members else json.loads(self._peek(f"{name}/absent") or "[]")
            self._absent = [other for other in absent if other != self.rank] or [0]
            self._rest()

    def _peek(self, key: str) -> str:
        """Empty if the key is not set, where `get` would wait."""
        return bytes(self._store.compare_set(key, "", "")).decode()

    def _rest(self) -> None:
        time.sleep(self._pause)
        self._pause = min(1.5 * self._pause, _LONGEST_PAUSE)
        if self._is_over:
            raise TimeoutError


def _route_to(store: Any) -> tuple[str, str]:
    """This host's address on the way to the store, and the store's own."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if not hasattr(store, "host"):  # a file. gloo goes by the host's name then, too.
        return socket.gethostname(), ""
    found = socket.getaddrinfo(store.host, store.port, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda each: each[0])  # IPv4 first
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # this only looks up the route
        own = probe.getsockname()[0]
    return ("", "") if is_loopback(own) else (own, str(address[0]))
