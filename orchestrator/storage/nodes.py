"""Folders on several nodes' disks, read as if they were one."""

import errno
from dataclasses import dataclass
from functools import cached_property
from operator import methodcaller
from typing import Any, Self

from orchestrator.storage.base import Location, ReadOnlyLocation
from orchestrator.util.threads import prefetch_map

_NODES_AT_ONCE = 16


@dataclass(frozen=True, repr=False)
class Pooled(ReadOnlyLocation):
    """A file of a checkpoint is the same on every node that has it, so any one will do."""

    members: tuple[Location, ...]

    def __str__(self) -> str:
        return str(next((member for member in self.members if member.is_local), self.members[0]))

    def _child(self, name: str) -> Self:
        return type(self)(tuple(member / name for member in self.members))

    @property
    def parent(self) -> Self:
        return type(self)(tuple(member.parent for member in self.members))

    @property
    def is_local(self) -> bool:
        return all(member.is_local for member in self.members)

    def names(self) -> list[str]:
        return sorted(set().union(*self._ask_all("names")))

    def is_folder(self) -> bool:
        return any(self._ask_all("is_folder"))

    def size(self) -> int:
        return self._home.size()

    def read_into(self, offset: int, out: memoryview) -> None:
        self._home.read_into(offset, out)

    @cached_property
    def _home(self) -> Location:
        for member in self.members:
            if member.is_local and member.is_file():
                return member
        for member, has_it in zip(self.members, self._ask_all("is_file"), strict=True):
            if has_it:
                return member
        raise FileNotFoundError(errno.ENOENT, "No node has this file", str(self))

    def _ask_all(self, question: str) -> list[Any]:
        workers = min(len(self.members), _NODES_AT_ONCE)
        return list(prefetch_map(methodcaller(question), self.members, workers))
