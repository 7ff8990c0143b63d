"""The node agents as Ray actors. Ray only starts them and tells where they listen."""

import time
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import ray
from ray.exceptions import RayError

from orchestrator.actors.cluster import DriverContext, driver_context
from orchestrator.actors.dashboard import hidden_task
from orchestrator.actors.head_watch import HeadWatch
from orchestrator.actors.nodes import Node, head_server, raylets
from orchestrator.control.liveness import HostPort
from orchestrator.control.rpc import Endpoint
from orchestrator.control.world import World
from orchestrator.errors import describe
from orchestrator.tiers.agent import Agent, AgentHandle, Agents, peers, ping
from orchestrator.util import memory

_OUT_OF_MEMORY = 0.05  # Ray kills workers once less than this share of a node's memory is free
_LOOK_SECONDS = 2.0

_actors: dict[str, Any] = {}  # by name. An actor ends with the last handle in its maker.


def free_memory() -> int:
    total, free = memory.total_and_free()
    return int(free - _OUT_OF_MEMORY * total)


class NodeAgent:
    def __init__(self, job: str, driver: DriverContext) -> None:
        driver.apply()  # an emergency save needs the ranks' credentials
        self._job = job
        self._agent = Agent(free_memory)
        self._endpoint: Endpoint | None = None
        self._head_watch: HeadWatch | None = None

    def __repr__(self) -> str:
        return f"{self._job} agent"

    @hidden_task
    def endpoint(self) -> Endpoint:
        self._endpoint = self._endpoint or self._agent.rpc.listen(Node.here().address)
        return self._endpoint

    @hidden_task
    def introduce(self, home: HostPort, agents: Mapping[str, Endpoint]) -> None:
        """Learn where the job's agents listen, which Ray cannot tell once its head is lost."""
        self._head_watch = self._head_watch or HeadWatch(Node.here().name, [head_server(), home])
        self._head_watch.agents = agents


# One that is killed comes back empty, and the next snapshot fills it.
_options: Any = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": 2}
_ONCE = {"max_task_retries": 0}  # for calls that are repeated anyway. Ray logs each retry.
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
            raise ConnectionError("this process has disconnected from Ray")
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


class AgentPool:
    """The driver's agents, which hold snapshots. None starts until a rank has asked for them."""

    def __init__(self, job: str, prefix: str, driver: DriverContext) -> None:
        self.is_in_use = False
        self.home = Node.here()
        self._job, self._prefix, self._driver = job, prefix, driver
        self._handles: dict[Node, RayAgent] = {}
        self._starting: dict[Node, Future[None]] = {}
        self._home_raylet = raylets()[self.home]
        self._asked: dict[Node, Any] = {}  # each agent's answer to where it listens
        self._endpoints: dict[str, Endpoint] = {}
        self._look_at = 0.0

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
            self._handles[node] = handle = RayAgent(node.name, node, agent_name(self._prefix, node))
            handle.start(self._job, self._driver)
            self._starting[node], self._look_at = handle.submit(ping), 0
        return self.on(needed) if all(self._starting[node].done() for node in needed) else None

    def tend(self) -> None:
        """Keep the agents told of one another, without waiting. One that restarts has moved."""
        actors = {node: _actors[handle.name] for node, handle in self._handles.items()}
        found = {n.name: self._endpoints[n.name] for n in actors if n.name in self._endpoints}
        asked = [*self._asked.values()]
        answered = ray.wait(asked, num_returns=len(asked), timeout=0)[0] if asked else ()
        for node in [node for node, answer in self._asked.items() if answer in answered]:
            with suppress(RayError):
                found[node.name] = ray.get(self._asked.pop(node))
        if found != self._endpoints:
            self._endpoints = found
            for actor in actors.values():
                actor.introduce.options(**_ONCE).remote(self._home_raylet, found)
        if time.monotonic() > self._look_at:
            self._look_at = time.monotonic() + _LOOK_SECONDS
            self._asked |= {
                n: actors[n].endpoint.options(**_ONCE).remote() for n in actors.keys() - self._asked
            }

    def retire_all_but(self, rank_nodes: Collection[Node]) -> None:
        self.retire(self.nodes - self._needed(rank_nodes))

    def retire(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._handles.pop(node).stop()
            self._asked.pop(node, None)

    def _needed(self, rank_nodes: Collection[Node]) -> set[Node]:
        copies = peers(World(tuple(node.name for node in rank_nodes)), self.home.name).values()
        return {*rank_nodes, *([self.home] if self.home.name in copies else [])}


def agent_name(prefix: str, node: Node) -> str:
    return f"{prefix}/agent-{node.id[:8]}"
