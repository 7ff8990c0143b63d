"""Other nodes' disks and memory as folders that can be read, through those nodes' agents."""

import errno
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar, cast

from orchestrator.errors import DamageError, describe
from orchestrator.storage import locate
from orchestrator.storage.base import Location, ReadOnlyLocation
from orchestrator.storage.local import LocalPath
from orchestrator.tiers.agent import ANSWER_SECONDS, AgentError, AgentHandle, Agents
from orchestrator.tiers.memory import Extent, MemoryTier, SnapshotId, names_in
from orchestrator.tiers.streams import Patience, Read, SilenceError
from orchestrator.util.shared_memory import Reference, SharedMemory

R = TypeVar("R")
Holders = Mapping[str, tuple[str, ...]]  # for each file of a snapshot, the nodes that have it


def mount_agents(
    agents: Iterable[AgentHandle], timeout: float, folders: Mapping[str, str], elsewhere: str | None
) -> list[Location]:
    """With its first two arguments given, this is a `MountNodes`."""
    paths = ((agent, folders.get(agent.node, elsewhere)) for agent in agents)
    patience = Patience(timeout, counts_as_progress=False)
    return [RemotePath(path, agent, patience) for agent, path in paths if path]


@dataclass(frozen=True, repr=False)
class RemotePath(ReadOnlyLocation):
    """A path on one node's disk. On that node itself, it is read directly."""

    agent: AgentHandle
    patience: Patience

    def __str__(self) -> str:
        return str(locate(self.path)) if self.is_local else f"{self.agent.node}:{self.path}"

    @property
    def is_local(self) -> bool:
        return self.agent.is_here

    def names(self) -> list[str]:
        return self.call(LocalPath.names)

    def is_folder(self) -> bool:
        return self.call(LocalPath.is_folder)

    def size(self) -> int:
        return self.call(LocalPath.size)

    def read_into(self, offset: int, out: memoryview) -> None:
        if self.is_local:
            locate(self.path).read_into(offset, out)
            return
        read = Read(partial(on_disk, path=self.path), offset, len(out))
        with self._giving_up():
            self.agent.read_into(read, out, self.patience)

    def call(self, function: Callable[[LocalPath], R]) -> R:
        """Call a function on this path, on its node. It goes there by name."""
        if self.is_local:
            return call_on_disk(None, self.path, function)
        answer = self.agent.submit(call_on_disk, self.path, function)
        with self._giving_up():
            self.patience.wait([answer])
        return answer.result()

    @contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except SilenceError as silence:
            self.agent.restart()  # it holds nothing that the disk lacks
            raise OSError(errno.EIO, f"The node {silence}", str(self)) from None


def on_disk(memory: MemoryTier | None, path: str) -> LocalPath:
    return cast(LocalPath, locate(path))


def call_on_disk(memory: MemoryTier | None, path: str, function: Callable[[LocalPath], R]) -> R:
    return function(on_disk(memory, path))


def call_at(place: Location, function: Callable[[LocalPath], R]) -> R:
    """Call a function on a path of any node's disk, on that node."""
    if isinstance(place, RemotePath):
        return place.call(function)
    return function(cast(LocalPath, place))


def with_short_timeout(place: Location) -> Location:
    """Return the same place, for a call that goes on without it if its agent is silent."""
    if isinstance(place, RemotePath):
        return replace(place, patience=Patience(ANSWER_SECONDS))
    return place


class SnapshotFiles:
    """Reads each file from this node's memory if it is there, and else from another node's."""

    def __init__(
        self, agents: Agents, snapshot: SnapshotId, holders: Holders, here: str | None = None
    ) -> None:
        # Many ranks may queue at an agent that has the last copy.
        self._agents = replace(agents, restarts_silent=False)
        self._snapshot, self.holders, self._here = snapshot, holders, here
        self._extents: dict[str, Mapping[str, Extent]] = {}  # by node
        self._opened: dict[Reference, SharedMemory] = {}

    @property
    def are_local(self) -> bool:
        return all(map(self.is_local, self.holders))

    def is_local(self, name: str) -> bool:
        return self._here in self.holders.get(name, ())

    def extent(self, name: str) -> Extent:
        node = self._holder(name)
        if node not in self._extents:
            with any_doubt_is_damage():
                self._extents[node] = self._agents.ask(node, MemoryTier.extents, self._snapshot)
        if extent := self._extents[node].get(name):
            return extent
        raise _missing(name)

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        agent = self._agents.handles[self._holder(name)]
        with any_doubt_is_damage():
            if self.is_local(name) and (memory := (extent := self.extent(name)).memory):
                if memory not in self._opened:
                    self._opened[memory] = SharedMemory.open(memory)
                self._opened[memory].read_into(extent.offset + offset, out)
            else:
                find = partial(MemoryTier.file, snapshot=self._snapshot, name=name)
                agent.read_into(Read(find, offset, len(out)), out, Patience(self._agents.timeout))

    def _holder(self, name: str) -> str:
        if not (nodes := self.holders.get(name)):
            raise _missing(name)
        return self._here if self._here and self._here in nodes else nodes[0]


@dataclass(frozen=True, repr=False)
class SnapshotPath(ReadOnlyLocation):
    """A snapshot's folder or one of its files, wherever the agents have them."""

    root: str
    files: SnapshotFiles = field(compare=False)

    @classmethod
    def of(cls, files: SnapshotFiles, root: str = "memory") -> "SnapshotPath":
        return cls(root, root, files)

    @property
    def is_local(self) -> bool:
        return self.files.are_local if self.path == self.root else self.files.is_local(self._name)

    def names(self) -> list[str]:
        return names_in(self.path, self.root, self.files.holders)

    def size(self) -> int:
        return self.files.extent(self._name).size

    def read_into(self, offset: int, out: memoryview) -> None:
        if self.is_local:  # otherwise, the agent checks
            self.check_holds(offset + len(out))
        self.files.read_into(self._name, offset, out)

    @property
    def _name(self) -> str:
        return self.path.removeprefix(f"{self.root}/")


@contextmanager
def any_doubt_is_damage() -> Iterator[None]:
    """Snapshots are only a cache, so a restore moves on where it would give up on storage."""
    try:
        yield
    except SilenceError as silence:
        raise DamageError(f"an agent {silence}") from None
    except (AgentError, OSError) as error:
        raise DamageError(describe(error)) from error


def _missing(name: str) -> OSError:
    return FileNotFoundError(errno.ENOENT, "No node has this file in memory", name)
