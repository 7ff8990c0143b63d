"""The node agents as Ray actors. Ray only starts them and tells where they listen."""

from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import ray
from ray.exceptions import RayError

from orchestrator.actors.cluster import DriverContext, driver_context
from orchestrator.actors.dashboard import hidden_task
from orchestrator.actors.nodes import Node, live_nodes
from orchestrator.control.rpc import Endpoint
from orchestrator.errors import describe
from orchestrator.storage import Location
from orchestrator.tiers.agent import Agent, AgentHandle, Agents, peers, ping
from orchestrator.tiers.remote import mount_agents

_OUT_OF_MEMORY = 0.05  # Ray kills workers once less than this share of a node's memory is free
_DISK_SECONDS = 600

_actors: dict[str, Any] = {}  # by name. An actor ends with the last handle in its maker.


def free_memory() -> int:
    """The free memory of this node, or of its container. Ray has no public way to ask."""
    total = ray._common.utils.get_system_memory()
    return int(ray._private.utils.estimate_available_memory() - _OUT_OF_MEMORY * total)


class NodeAgent:
    def __init__(self, job: str, driver: DriverContext) -> None:
        driver.apply()  # an emergency save needs the ranks' credentials
        self._job = job
        self._agent = Agent(free_memory)
        self._endpoint: Endpoint | None = None

    def __repr__(self) -> str:
        return f"{self._job} agent"

    @hidden_task
    def endpoint(self) -> Endpoint:
        self._endpoint = self._endpoint or self._agent.rpc.listen(Node.here().address)
        return self._endpoint


# One that is killed comes back empty, and the next snapshot fills it.
_options: Any = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": 2}
_AgentActor: Any = ray.remote(**_options)(NodeAgent)


@dataclass(frozen=True)
class RayAgent(AgentHandle):
    place: Node
    name: str  # of the actor
    starts_on_demand: bool = field(default=False, compare=False)

    @property
    def is_here(self) -> bool:
        return bool(ray.get_runtime_context().get_node_id() == self.place.id)

    def start(self, job: str, driver: DriverContext) -> None:
        """The actor ends with this process, however that ends."""
        where = {"name": self.name, "scheduling_strategy": self.place.affinity()}
        _actors[self.name] = _AgentActor.options(get_if_exists=True, **where).remote(job, driver)

    def stop(self) -> None:
        ray.kill(_actors.pop(self.name))

    def endpoint(self) -> Endpoint:
        if not ray.is_initialized():  # any of Ray's calls would start a cluster
            raise ConnectionError("this process has left the cluster")
        try:
            if self.starts_on_demand:
                self.start("disk", driver_context())
            return cast(Endpoint, ray.get(ray.get_actor(self.name).endpoint.remote()))
        except (RayError, ValueError) as error:
            cause = getattr(error, "cause", None)
            raise ConnectionError(describe(cause) if cause else type(error).__name__) from None

    def restart(self) -> None:
        with suppress(ValueError):  # it has ended for good
            ray.kill(ray.get_actor(self.name), no_restart=False)


def mount_nodes(folders: Mapping[str, str], elsewhere: str | None) -> list[Location]:
    """Nodes without ranks count too, since an earlier attempt may have run there.

    The ranks start these agents themselves, because they may have no driver of ours.
    """
    prefix = f"disks-{ray.get_runtime_context().get_job_id()}"
    agents = (RayAgent(n.name, n, _name(prefix, n), True) for n in sorted(live_nodes()))
    return mount_agents(agents, _DISK_SECONDS, folders, elsewhere)


class AgentPool:
    """The driver's agents, which hold snapshots. None starts until a rank has asked for them."""

    def __init__(self, job: str, prefix: str, driver: DriverContext) -> None:
        self.is_in_use = False
        self.home = Node.here()
        self._job, self._prefix, self._driver = job, prefix, driver
        self._handles: dict[Node, RayAgent] = {}
        self._starting: dict[Node, Future[None]] = {}

    @property
    def nodes(self) -> set[Node]:
        return set(self._handles)

    def on(self, nodes: Iterable[Node]) -> Agents:
        """The agents that those nodes have already."""
        return Agents({node.name: self._handles[node] for node in nodes if node in self._handles})

    def start(self, rank_nodes: Collection[Node]) -> Agents | None:
        """Call it until it returns the agents, which is once they can answer."""
        self.is_in_use, needed = True, self._needed(rank_nodes)
        for node in needed - self.nodes:
            self._handles[node] = handle = RayAgent(node.name, node, _name(self._prefix, node))
            handle.start(self._job, self._driver)
            self._starting[node] = handle.submit(ping)
        return self.on(needed) if all(self._starting[node].done() for node in needed) else None

    def retire_all_but(self, rank_nodes: Collection[Node]) -> None:
        self.retire(self.nodes - self._needed(rank_nodes))

    def retire(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._handles.pop(node).stop()

    def _needed(self, rank_nodes: Collection[Node]) -> set[Node]:
        copies = peers([node.name for node in rank_nodes], self.home.name).values()
        return {*rank_nodes, *([self.home] if self.home.name in copies else [])}


def _name(prefix: str, node: Node) -> str:
    return f"{prefix}/agent-{node.id[:8]}"
