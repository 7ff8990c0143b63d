"""A node's own disk, read from other nodes through Ray tasks."""

import errno
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import RayError, RayTaskError

from orchestrator.actors.nodes import Node, live_nodes
from orchestrator.storage import Location, locate
from orchestrator.storage.base import ReadOnlyLocation

Answer = TypeVar("Answer")


def mount_nodes(folders: Mapping[str, str], elsewhere: str | None) -> list[Location]:
    """Nodes without ranks count too: an earlier attempt may have run there."""
    paths = ((node, folders.get(node.name, elsewhere)) for node in sorted(live_nodes()))
    return [RemotePath(path, node) for node, path in paths if path]


@dataclass(frozen=True, repr=False)
class RemotePath(ReadOnlyLocation):
    node: Node

    def __str__(self) -> str:
        return str(locate(self.path)) if self.is_local else f"{self.node.name}:{self.path}"

    @property
    def is_local(self) -> bool:
        return bool(ray.get_runtime_context().get_node_id() == self.node.id)

    def names(self) -> list[str]:
        return self._ask(lambda place: place.names())

    def is_folder(self) -> bool:
        return self._ask(lambda place: place.is_folder())

    def size(self) -> int:
        return self._ask(lambda place: place.size())

    def read_into(self, offset: int, out: memoryview) -> None:
        if self.is_local:
            locate(self.path).read_into(offset, out)
        else:
            out[:] = self._ask(partial(Location.read, offset=offset, length=len(out)))

    def _ask(self, question: Callable[[Location], Answer]) -> Answer:
        """The plan's own deadline bounds the wait."""
        if self.is_local:
            return _read_disk(self.path, question)
        task = _read_remote_disk.options(scheduling_strategy=self.node.affinity())
        try:
            return cast(Answer, ray.get(task.remote(self.path, question)))
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            reason = f"The node {self.node.name} is lost ({type(error).__name__})"
            raise OSError(errno.EIO, reason, self.path) from None


def _read_disk(path: str, question: Callable[[Location], Answer]) -> Answer:
    return question(locate(path))


# A missing file is an ordinary answer, and should not show as a failed task in the dashboard.
_options: Any = {"num_cpus": 0, "enable_task_events": False}
_read_remote_disk: Any = ray.remote(**_options)(_read_disk)
