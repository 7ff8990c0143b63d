"""Which nodes a job must do without, although Ray takes them for alive.

Ray needs a minute to give up a node that has lost power. It never notices that two workers cannot
reach each other, so the first rank of each node probes the job's other nodes.
"""

import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import ray

from orchestrator.actors.nodes import Node, draining_among, live_nodes, raylets
from orchestrator.control.liveness import NODE_TIMEOUT, HostPort, node_timeout, unreachable
from orchestrator.errors import format_list
from orchestrator.util.threads import spawn

_PAUSE_SECONDS = 0.5


class Partition(NamedTuple):
    """A node's report of others that it cannot reach."""

    reporter: Node
    lost: Mapping[Node, HostPort]
    reached: set[Node]  # the job's other nodes, and the reporter

    def divides(self, live: set[Node]) -> bool:
        return self.reporter in live and not live.isdisjoint(self.lost)

    def describe(self) -> str:
        return (
            f"{format_list([node.name for node in self.lost])} has been out of reach of "
            f"{self.reporter.name} for {node_timeout()} s. If such gaps are expected, set "
            f"{NODE_TIMEOUT} to more seconds."
        )


class UsableNodes:
    """The driver's view of the nodes, from its own probes and from the ranks' reports."""

    def __init__(self) -> None:
        self.avoided: set[Node] = set()  # as of the last `look`
        self.partition: Partition | None = None  # one that was reported since then
        self._partitions: dict[Any, Partition] = {}  # by the task that ends when it has healed
        self._looking = spawn(set[Node])

    def look(self) -> set[Node]:
        """Probe all nodes, and return those that can take ranks."""
        alive, live = raylets().keys(), live_nodes()
        self._track_partitions(live)
        reachable = live - self._cut_off(live)
        self.avoided, self._looking = alive - reachable, spawn(set[Node])
        return reachable - draining_among(reachable)

    def has_one_returned(self) -> bool:
        """Return whether a node that is avoided can be used again. This does not wait."""

        def look_again() -> set[Node]:
            time.sleep(_PAUSE_SECONDS)
            return (live := live_nodes(suspects=self.avoided)) - self._cut_off(live)

        if not (self.avoided and self._looking.done()):
            return False
        found, self._looking = self._looking, spawn(look_again)
        return not found.exception() and bool(found.result() & self.avoided)

    def close(self) -> None:
        self._track_partitions(set())

    def _track_partitions(self, live: set[Node]) -> None:
        """A partition counts only while the driver reaches both its sides."""
        new, self.partition = self.partition, None
        if new and new.divides(live):
            task = _WaitUntilHealed.options(scheduling_strategy=new.reporter.affinity())
            self._partitions[task.remote([*new.lost.values()])] = new
        for healing in [task for task, old in self._partitions.items() if not old.divides(live)]:
            ray.cancel(healing)
            del self._partitions[healing]

    def _cut_off(self, live: set[Node]) -> set[Node]:
        """Return the smaller side of each partition that has not healed."""
        cut_off: set[Node] = set()
        for healing, partition in [*self._partitions.items()]:
            if partition.divides(live) and not ray.wait([healing], timeout=0)[0]:
                cut_off |= min(live & partition.lost.keys(), live & partition.reached, key=len)
        return cut_off


def _wait_until_healed(lost: Collection[HostPort]) -> None:
    while len(unreachable(lost)) == len(lost):
        time.sleep(_PAUSE_SECONDS)


_options: Any = {"num_cpus": 0, "max_retries": 0, "enable_task_events": False}
_WaitUntilHealed: Any = ray.remote(**_options)(_wait_until_healed)
