"""Other nodes' disks and memory as folders that can be read, through those nodes' agents."""

import errno
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.errors import DamageError, describe
from orchestrator.storage import locate
from orchestrator.storage.base import Location, ReadOnlyLocation
from orchestrator.tiers.agent import AgentError, AgentHandle, Agents
from orchestrator.tiers.memory import Extent, MemoryTier, SnapshotId, names_in
from orchestrator.util.shared_memory import Reference, SharedMemory

Holders = Mapping[str, tuple[str, ...]]  # for each file of a snapshot, the nodes that have it


def mount_agents(
    agents: Iterable[AgentHandle], timeout: float, folders: Mapping[str, str], elsewhere: str | None
) -> list[Location]:
    """With its first two arguments given, this is a `MountNodes`."""
    paths = ((agent, folders.get(agent.node, elsewhere)) for agent in agents)
    return [RemotePath(path, agent, timeout) for agent, path in paths if path]


@dataclass(frozen=True, repr=False)
class RemotePath(ReadOnlyLocation):
    """A path on one node's disk. On that node itself, it is read directly."""

    agent: AgentHandle
    timeout: float

    def __str__(self) -> str:
        return str(locate(self.path)) if self.is_local else f"{self.agent.node}:{self.path}"

    @property
    def is_local(self) -> bool:
        return self.agent.is_here

    def names(self) -> list[str]:
        return list(self._ask("names"))

    def is_folder(self) -> bool:
        return bool(self._ask("is_folder"))

    def size(self) -> int:
        return int(self._ask("size"))

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        return bytes(self._ask("read", offset, length))

    def read_into(self, offset: int, out: memoryview) -> None:
        if self.is_local:
            locate(self.path).read_into(offset, out)
        else:
            out[:] = self.read(offset, len(out))

    def _ask(self, method: str, *arguments: object) -> Any:
        if self.is_local:
            return on_disk(None, self.path, method, *arguments)
        answer = self.agent.submit(on_disk, self.path, method, *arguments)
        try:
            return answer.result(self.timeout)
        except TimeoutError:
            reason = f"The node has not answered for {self.timeout:g} s"
            raise OSError(errno.EIO, reason, str(self)) from None


def on_disk(memory: MemoryTier | None, path: str, method: str, *arguments: object) -> Any:
    return getattr(locate(path), method)(*arguments)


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
        nodes = self.holders.get(name, ())
        for node in [node for node in nodes if node == self._here] or nodes[:1]:
            if node not in self._extents:
                with _any_doubt_is_damage():
                    self._extents[node] = self._agents.ask(node, MemoryTier.extents, self._snapshot)
            if extent := self._extents[node].get(name):
                return extent
        raise FileNotFoundError(errno.ENOENT, "No node has this file in memory", name)

    def read_local(self, name: str, offset: int, out: memoryview) -> None:
        memory, start, _ = self.extent(name)
        with _any_doubt_is_damage():
            if memory not in self._opened:
                self._opened[memory] = SharedMemory.open(memory)
            self._opened[memory].read_into(start + offset, out)

    def read_remote(self, name: str, offset: int, length: int) -> bytes:
        node, wanted = self.holders[name][0], (self._snapshot, name, offset, length)
        with _any_doubt_is_damage():
            return bytes(self._agents.ask(node, MemoryTier.read, *wanted)) if length else b""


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

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        if self.is_local:
            return super().read(offset, length)
        length = self.size() - offset if length is None else length
        self._check_holds(offset + length)
        return self.files.read_remote(self._name, offset, length)

    def read_into(self, offset: int, out: memoryview) -> None:
        if self.is_local:
            self._check_holds(offset + len(out))
            self.files.read_local(self._name, offset, out)
        elif out:
            out[:] = self.read(offset, len(out))

    def _check_holds(self, size: int) -> None:
        if size > self.size():
            raise self._cut_short(size)

    @property
    def _name(self) -> str:
        return self.path.removeprefix(f"{self.root}/")


@contextmanager
def _any_doubt_is_damage() -> Iterator[None]:
    """Memory is only a cache, so a restore moves on where it would give up on storage."""
    try:
        yield
    except (AgentError, OSError) as error:
        raise DamageError(describe(error)) from error
