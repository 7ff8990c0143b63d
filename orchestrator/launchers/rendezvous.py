"""How the ranks of a process group find each other on its store, under a name that is new.

torchrun keeps its store across restarts, and its nodes need not agree on the restart count. So
rank 0 draws the name, and a rank trusts it only once its own fresh nonce has come back under it.
"""

import json
import os
import socket
import time
from collections import Counter
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil

from orchestrator.errors import CheckpointError, describe, format_ranks
from orchestrator.storage import new_token
from orchestrator.util.threads import spawn
from orchestrator.util.waiting import wait_with_notices

_LATEST = "orchestrator/latest"
_LONGEST_PAUSE = 0.2


class Member(NamedTuple):
    nonce: str
    host: str
    agent: str  # torchrun's number for the node. One host may run several.
    pid: int
    started_at: float  # with the pid, it tells a process from one in another container
    ray_node: str = ""  # its id, if the process is a Ray actor

    @classmethod
    def here(cls) -> "Member":
        agent, started_at = os.environ.get("GROUP_RANK", ""), psutil.Process().create_time()
        return cls(new_token(), socket.gethostname(), agent, os.getpid(), started_at)


@dataclass(frozen=True)
class Meeting:
    name: str
    members: tuple[Member, ...]  # by rank

    @property
    def nodes(self) -> tuple[str, ...]:
        agents = Counter(host for host, _ in {(m.host, m.agent) for m in self.members})
        return tuple(m.host if agents[m.host] == 1 else f"{m.host}/{m.agent}" for m in self.members)


def peek(store: Any, key: str) -> bytes:
    """Empty if it is not set, where `get` would wait."""
    return bytes(store.compare_set(key, "", ""))


def meet(store: Any, rank: int, size: int, own: Member, timeout: float) -> Meeting:
    rendezvous = _Rendezvous(store, size, own)
    # On a thread, since a store whose host is frozen holds every call.
    meeting = spawn(rendezvous.host if rank == 0 else lambda: rendezvous.attend(rank))

    def absent() -> str:
        return format_ranks(rendezvous.absent)

    try:
        if wait_with_notices(
            lambda seconds: wait([meeting], seconds).done,
            lambda: f"{absent()} to open a Checkpointer",
            timeout,
        ):
            return meeting.result()
    except RuntimeError as error:
        raise CheckpointError(
            f"could not open the Checkpointer: {absent()} did not come, and torch.distributed's "
            f"store, on rank 0's node, has failed ({describe(error).splitlines()[0]})"
        ) from error
    finally:
        rendezvous.is_over = True
    raise CheckpointError(
        f"{absent()} did not open a Checkpointer within {timeout:g} s. Every rank must; "
        "to wait longer, raise Checkpointer(timeout=...)."
    )


class _Rendezvous:
    def __init__(self, store: Any, size: int, own: Member) -> None:
        self.absent = [0]
        self.is_over = False
        self._store, self._size, self._own = store, size, own
        self._pause = 0.002

    def host(self) -> Meeting:
        store, name = self._store, f"orchestrator/{self._own.nonce}"
        self.absent = others = list(range(1, self._size))
        store.set(_LATEST, name)
        while absent := [rank for rank in self.absent if not store.check([f"{name}/{rank}"])]:
            self.absent = absent
            store.set(f"{name}/absent", json.dumps(absent))
            self._rest()
        greetings = store.multi_get([f"{name}/{rank}" for rank in others])
        members = (self._own, *(Member(*json.loads(greeting)) for greeting in greetings))
        store.set(f"{name}/members", json.dumps(members))
        return Meeting(name, members)

    def attend(self, rank: int) -> Meeting:
        store, greeted = self._store, ""
        while True:
            if (name := peek(store, _LATEST).decode()) != greeted:
                store.set(f"{name}/{rank}", json.dumps(self._own))
                greeted = name
            listed = json.loads(peek(store, f"{name}/members") or "[]")
            if self._own in (members := tuple(Member(*each) for each in listed)):
                return Meeting(name, members)
            absent = [] if members else json.loads(peek(store, f"{name}/absent") or "[]")
            self.absent = [other for other in absent if other != rank] or [0]
            self._rest()

    def _rest(self) -> None:
        time.sleep(self._pause)
        self._pause = min(1.5 * self._pause, _LONGEST_PAUSE)
        if self.is_over:
            raise TimeoutError
