"""The cluster's nodes, and which of them a job can count on."""

import socket
from collections.abc import Collection
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.util.threads import prefetch_map

_CONNECT_SECONDS = 1.0
_PROBES_AT_ONCE = 32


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
