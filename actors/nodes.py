"""The cluster's nodes, which of them a job can count on, and waits that notice a lost one."""

import socket
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.errors import CheckpointError, format_list
from orchestrator.util.threads import prefetch_map
from orchestrator.util.waiting import wait_with_notices

_CONNECT_SECONDS = 1.0
_PROBES_AT_ONCE = 32

_LOOK_SECONDS = 1.0


class Node(NamedTuple):
    address: str
    id: str

    @classmethod
    def here(cls) -> "Node":
        return cls(ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id())

    @classmethod
    def of(cls, described: dict[str, Any]) -> "Node":
        """From an entry of `ray.nodes()`."""
        return cls(described["NodeManagerAddress"], described["NodeID"])

    @property
    def name(self) -> str:
        """Nodes may share an address, so Ray's id tells them apart."""
        return f"{self.address}/{self.id[:8]}"

    def affinity(self) -> NodeAffinitySchedulingStrategy:
        """Hard, since Ray ignores a soft one for an actor that takes no resources."""
        return NodeAffinitySchedulingStrategy(self.id, soft=False)


def live_nodes(suspects: Collection[Node] = ()) -> set[Node]:
    """Ray takes up to a minute to give a node up, so the suspects' raylets are tried at once."""
    alive = {Node.of(node): node["NodeManagerPort"] for node in ray.nodes() if node["Alive"]}
    tried = [node for node in alive if node in suspects]

    def is_listening(node: Node) -> bool:
        try:
            socket.create_connection((node.address, alive[node]), _CONNECT_SECONDS).close()
        except OSError:
            return False
        return True

    answers = prefetch_map(is_listening, tried, min(len(tried), _PROBES_AT_ONCE))
    return alive.keys() - {node for node, answer in zip(tried, answers, strict=True) if not answer}


def draining_among(nodes: Collection[Node]) -> set[Node]:
    draining = ray._private.state.state.get_draining_nodes()  # Ray has no public way to ask
    return {node for node in nodes if node.id in draining}


def usable_nodes(suspects: Collection[Node] = ()) -> set[Node]:
    live = live_nodes(suspects)
    return live - draining_among(live)


class NodeLost(CheckpointError):
    """Before any of the job's own code has run."""


def get_while_starting(
    calls: list[Any], who: Callable[[list[int]], str], nodes: Collection[Node], timeout: float
) -> list[Any]:
    """Like `ray.get`, which would wait for ever for an actor on a node that is lost meanwhile.

    `who` names those behind some of the calls, by their indices.
    """

    def check_nodes(suspects: Collection[Node]) -> None:
        if lost := set(nodes) - live_nodes(suspects):
            raise NodeLost(f"{format_list([n.name for n in lost])} was lost as the ranks started")

    def is_done(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with suppress(GetTimeoutError):
                ray.get(calls, timeout=_LOOK_SECONDS)  # unlike `wait`, it ends at a failure
                return True
            check_nodes(suspects=())
        return False

    def late() -> str:
        _, pending = ray.wait(calls, num_returns=len(calls), timeout=0)
        return who([calls.index(call) for call in pending])

    try:
        if wait_with_notices(is_done, lambda: f"{late()} to start", timeout):
            return list(ray.get(calls))
    except RayError as error:
        check_nodes(suspects=nodes)
        cause = getattr(error, "cause", None)
        reason = cause if isinstance(cause, CheckpointError) else error  # ours need no traceback
        raise CheckpointError(f"the ranks could not start: {reason}") from None
    raise CheckpointError(f"the ranks could not start: {late()} took over {timeout:g} s")
