"""The keepers as Ray actors. The driver owns them, so they end with it, however it ends."""

from collections.abc import Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, cast

import ray

from orchestrator.actors.dashboard import hidden_task
from orchestrator.actors.driver import DriverContext
from orchestrator.actors.nodes import Node
from orchestrator.control.keepers import Keepers, P, Question, R, peers
from orchestrator.storage.keeper import Keeper as Store

_OUT_OF_MEMORY = 0.05  # Ray kills workers once less than this share of a node's memory is free


def free_memory() -> int:
    """Of this node, or of its container. Ray has no public way to ask."""
    total = ray._common.utils.get_system_memory()
    return int(ray._private.utils.estimate_available_memory() - _OUT_OF_MEMORY * total)


class Keeper:
    def __init__(self, job: str, driver: DriverContext) -> None:
        driver.apply()  # a last word needs the ranks' credentials
        self._job = job
        self._store = Store(free_memory)

    def __repr__(self) -> str:
        return f"{self._job} keeper"

    @hidden_task
    def answer(self, question: Question[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return question(self._store, *args, **kwargs)


# One that is killed comes back empty, and the next snapshot fills it.
_options: Any = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": 2}
_KeeperActor: Any = ray.remote(**_options)(Keeper)


@dataclass(frozen=True)
class RayKeeperLink:
    actor: Any

    def submit(self, question: Question[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        return cast(Future[R], self.actor.answer.remote(question, *args, **kwargs).future())

    def restart(self) -> None:
        ray.kill(self.actor, no_restart=False)


class KeeperPool:
    """The driver's side. It starts none until a rank has asked for them."""

    def __init__(self, job: str, prefix: str, driver: DriverContext) -> None:
        self.is_in_use = False
        self.home = Node.here()
        self._job, self._prefix, self._driver = job, prefix, driver
        self._links: dict[Node, RayKeeperLink] = {}
        self._starting: dict[Node, Future[Any]] = {}

    @property
    def nodes(self) -> set[Node]:
        return set(self._links)

    def on(self, nodes: Iterable[Node]) -> Keepers:
        """Those that are there already."""
        return Keepers({node.name: self._links[node] for node in nodes if node in self._links})

    def start(self, rank_nodes: Collection[Node]) -> Keepers | None:
        """Call it until it returns them, which is once they can answer."""
        self.is_in_use, needed = True, self._needed(rank_nodes)
        for node in needed - self.nodes:
            name = f"{self._prefix}/keeper-{node.id[:8]}"
            options = _KeeperActor.options(name=name, scheduling_strategy=node.affinity())
            self._links[node] = RayKeeperLink(options.remote(self._job, self._driver))
            self._starting[node] = self._links[node].submit(Store.holdings)
        return self.on(needed) if all(self._starting[node].done() for node in needed) else None

    def retire_all_but(self, rank_nodes: Collection[Node]) -> None:
        self.retire(self.nodes - self._needed(rank_nodes))

    def retire(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            ray.kill(self._links.pop(node).actor)

    def _needed(self, rank_nodes: Collection[Node]) -> set[Node]:
        copies = peers([node.name for node in rank_nodes], self.home.name).values()
        return {*rank_nodes, *([self.home] if self.home.name in copies else [])}
