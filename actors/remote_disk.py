"""A node's own disk, read from other nodes through Ray tasks."""

import errno
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from orchestrator.actors.nodes import Node, live_nodes
from orchestrator.storage import Location
from orchestrator.storage.nodes import RemotePath


def mount_nodes(folders: Mapping[str, str], elsewhere: str | None) -> list[Location]:
    """Nodes without ranks count too: an earlier attempt may have run there."""
    paths = ((node, folders.get(node.name, elsewhere)) for node in sorted(live_nodes()))
    return [RemotePath(path, _RayNode(node)) for node, path in paths if path]


@dataclass(frozen=True)
class _RayNode:
    node: Node

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def is_here(self) -> bool:
        return bool(ray.get_runtime_context().get_node_id() == self.node.id)

    def run(self, work: Callable[[], Any]) -> Any:
        """The plan's own deadline bounds the wait."""
        task = _read_remote_disk.options(scheduling_strategy=self.node.affinity())
        try:
            return ray.get(task.remote(work))
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            reason = f"The node {self.name} is lost ({type(error).__name__})"
            raise OSError(errno.EIO, reason) from None


def _read_disk(work: Callable[[], Any]) -> Any:
    return work()


# A missing file is an ordinary answer, and should not show as a failed task in the dashboard.
_options: Any = {"num_cpus": 0, "enable_task_events": False}
_read_remote_disk: Any = ray.remote(**_options)(_read_disk)
