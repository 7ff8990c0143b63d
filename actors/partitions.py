"""Which nodes a job must do without, although Ray takes them for alive.

Ray needs a minute to give up a node that has lost power. It never notices that two workers cannot
reach each other, so the first rank of each node probes the job's other nodes.
"""

import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import ray

from orchestrator.actors.nodes import Node, draining_among, live_nodes, raylets
from orchestrator.control.liveness import (
    NODE_TIMEOUT,
    HostPort,
    node_timeout,
    unreachable,
    wait_for_loss,
)
from orchestrator.errors import format_list
from orchestrator.util.threads import spawn

_PAUSE_SECONDS = 0.5


class Partition(NamedTuple):
    """A node's report of others that it cannot reach."""

    reporter: Node
    lost: Mapping[Node, HostPort]

    def describe(self) -> str:
        return (
            f"{format_list([node.name for node in self.lost])} has been out of reach of "
            f"{self.reporter.name} for {node_timeout()} s. If such gaps are expected, set "
            f"{NODE_TIMEOUT} to more seconds."
        )


def wait_for_partition(here: Node, others: Mapping[Node, HostPort]) -> Partition:
    failed = wait_for_loss([*others.values()], node_timeout())
    return Partition(here, {node: raylet for node, raylet in others.items() if raylet in failed})


class UsableNodes:
    def __init__(self) -> None:
        self.avoided: set[Node] = set()  # as of the last `look`
        self._partitions: dict[Any, Partition] = {}  # by the task that ends when it has healed
        self._looking = spawn(set[Node])

    def look(self) -> set[Node]:
        """Probe all nodes, and return those that can take ranks."""
        alive, reachable = raylets().keys(), self.reachable()
        self.avoided, self._looking = alive - reachable, spawn(set[Node])
        return reachable - draining_among(reachable)

    def reachable(self) -> set[Node]:
        """Return the nodes that the driver reaches, without the smaller side of each partition."""
        live, cut_off = live_nodes(), set[Node]()
        for healing, (reporter, lost) in [*self._partitions.items()]:
            sides = reporter in live and live & lost.keys()
            if sides and not ray.wait([healing], timeout=0)[0]:
                cut_off |= sides if len(sides) == 1 else {reporter}
        return live - cut_off

    def has_one_returned(self) -> bool:
        """Return whether a node that is avoided can be used again. This does not wait."""

        def look_again() -> set[Node]:
            time.sleep(_PAUSE_SECONDS)
            return self.reachable()

        if not (self.avoided and self._looking.done()):
            return False
        found, self._looking = self._looking, spawn(look_again)
        return not found.exception() and bool(found.result() & self.avoided)

    def note(self, partition: Partition) -> None:
        task = _WaitUntilHealed.options(scheduling_strategy=partition.reporter.affinity())
        self._partitions[task.remote([*partition.lost.values()])] = partition

    def close(self) -> None:
        while self._partitions:
            ray.cancel(self._partitions.popitem()[0])


def _wait_until_healed(lost: Collection[HostPort]) -> None:
    while len(unreachable(lost)) == len(lost):
        time.sleep(_PAUSE_SECONDS)


_options: Any = {"num_cpus": 0, "max_retries": 0, "enable_task_events": False}
_WaitUntilHealed: Any = ray.remote(**_options)(_wait_until_healed)
