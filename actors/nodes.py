"""The cluster's nodes, which of them a job can count on, and waits that notice a lost one."""

import socket
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.control.liveness import HostPort, node_timeout, unreachable, wait_for_loss
from orchestrator.errors import CheckpointError, UnusableAccelerator, format_list
from orchestrator.util.threads import abort, spawn
from orchestrator.util.waiting import wait_with_notices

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


def raylets() -> dict[Node, HostPort]:
    """Return where each node listens that Ray takes for alive."""
    alive = (node for node in ray.nodes() if node["Alive"])
    return {Node.of(node): (node["NodeManagerAddress"], node["NodeManagerPort"]) for node in alive}


def head_server() -> HostPort:
    """Return the head's address as this node knows it, resolved so that probes need no DNS."""
    host, _, port = ray.get_runtime_context().gcs_address.rpartition(":")
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda each: each[0])[4][0]), int(port)  # IPv4 first


def end_with_the_head() -> None:
    """End this process once it has lost Ray's head, which Ray itself would take minutes to do."""

    def watch() -> None:
        wait_for_loss([head_server()], node_timeout())
        abort(format_lost_head())

    spawn(watch, is_endless=True)


def format_lost_head() -> str:
    return (
        f"this node has not reached Ray's head for {node_timeout()} s, so the job's processes on "
        "it exit. If the head itself is lost, start the cluster anew and submit the job again."
    )


def live_nodes(suspects: Collection[Node] | None = None, probes: int = 2) -> set[Node]:
    """Ray takes a minute to give a node up, so the suspects are probed. By default, all are."""
    alive = raylets()
    failed = {alive[node] for node in alive if suspects is None or node in suspects}
    for _ in range(probes):
        failed = unreachable(failed)
    return {node for node, raylet in alive.items() if raylet not in failed}


def draining_among(nodes: Collection[Node]) -> set[Node]:
    draining = ray._private.state.state.get_draining_nodes()  # Ray has no public way to ask
    return {node for node in nodes if node.id in draining}


class NodeLost(CheckpointError):
    """Before any of the job's own code has run."""


def get_while_starting(
    calls: list[Any],
    who: Callable[[list[int]], str],
    nodes: Collection[Node],
    timeout: float,
    meanwhile: Callable[[], object] = lambda: None,
) -> list[Any]:
    """Like `ray.get`, which would wait for ever for an actor on a node that is lost meanwhile.

    `who` names those behind some of the calls, by their indices. `meanwhile` is called each
    second, and may raise.
    """

    def check_nodes() -> None:
        if lost := set(nodes) - live_nodes(suspects=nodes):
            raise NodeLost(f"{format_list([n.name for n in lost])} was lost as the ranks started")

    def is_done(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with suppress(GetTimeoutError):
                ray.get(calls, timeout=_LOOK_SECONDS)  # unlike `wait`, it ends at a failure
                return True
            check_nodes()
            meanwhile()
        return False

    def late() -> str:
        _, pending = ray.wait(calls, num_returns=len(calls), timeout=0)
        return who([calls.index(call) for call in pending])

    try:
        if wait_with_notices(is_done, lambda: f"{late()} to start", timeout):
            return list(ray.get(calls))
    except RayError as error:
        check_nodes()
        cause = getattr(error, "cause", None)
        reason = cause if isinstance(cause, CheckpointError) else error  # ours need no traceback
        kind = UnusableAccelerator if isinstance(cause, UnusableAccelerator) else CheckpointError
        raise kind(f"the ranks could not start: {reason}") from None
    raise CheckpointError(f"the ranks could not start: {late()} took over {timeout:g} s")
