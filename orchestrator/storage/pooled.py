"""The same folder on several nodes' disks, read as if it were one."""

import errno
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, TypeVar

from orchestrator.errors import DamageError, describe, printable
from orchestrator.storage import locate
from orchestrator.storage.base import Location, ReadOnlyLocation
from orchestrator.util.threads import prefetch_map

T = TypeVar("T")

log = logging.getLogger("orchestrator")

# Gives a folder on each of the named nodes, and the second argument on every other node.
MountNodes = Callable[[Mapping[str, str], str | None], Sequence[Location]]

_NODES_AT_ONCE = 16


def mount_this_machine(folders: Mapping[str, str], elsewhere: str | None) -> list[Location]:
    return [locate(path) for path in (*folders.values(), elsewhere) if path]


class Writers:
    """Remembers which nodes' own disks a run was last saved to. This one has no place for that."""

    def record(self, run: Location, generation: int, nodes: Collection[str]) -> None:
        """Note that a job is about to commit on these nodes."""

    def record_snapshots(self, folder: str, disks: Collection[Location]) -> None:
        """Note the only disks on which the next job need look for a run's snapshots."""

    def missing(self, run: Location, generation: int) -> list[str]:
        """List the nodes of a commit after that generation, if none of them answers.

        Each node has the manifest, so one is enough to tell that the commit exists.
        """
        return []


@dataclass(frozen=True)
class Disks:
    """A job's storage: shared by all nodes or, with `mount`, a disk on each."""

    mount: MountNodes | None = None
    writers: Writers = field(default_factory=Writers)

    def pool(
        self, here: Location, folders: Mapping[str, str], elsewhere: str | None = None
    ) -> Location:
        """Return `here` for reading or, with node-local disks, all nodes' copies as one."""
        if self.mount and here.is_node_local:
            return Pooled(here.path, tuple(self.mount(folders, elsewhere)))
        return here

    def format_path(self, location: Location) -> str:
        """Format a path for the text of a call, which must be the same on every rank."""
        return "<node-local path>" if self.mount else repr(str(location))


@dataclass(frozen=True, repr=False)
class Pooled(ReadOnlyLocation):
    """The same folder on several nodes. A file is read from any node that has it."""

    members: tuple[Location, ...]

    def names(self) -> list[str]:
        return sorted(set().union(*self.ask_all(lambda member: member.names())))

    def size(self) -> int:
        return self._holder.size()

    def read_into(self, offset: int, out: memoryview) -> None:
        self._holder.read_into(offset, out)

    @property
    def is_local(self) -> bool:
        return all(member.is_local for member in self.members)

    def is_folder(self) -> bool:
        return any(self.ask_all(lambda member: member.is_folder()))

    def __truediv__(self, name: str) -> Self:
        return replace(super().__truediv__(name), members=tuple(m / name for m in self.members))

    def __str__(self) -> str:
        return str(next((member for member in self.members if member.is_local), self.members[0]))

    @property
    def parent(self) -> Self:
        return replace(super().parent, members=tuple(m.parent for m in self.members))

    @cached_property
    def _holder(self) -> Location:
        for member in self.members:
            if member.is_local and member.is_file():
                return member
        for member, has_it in zip(self.members, self.ask_all(Location.is_file), strict=True):
            if has_it:
                return member
        raise FileNotFoundError(errno.ENOENT, "No node has this file", str(self))

    def copies(self) -> Iterator[Location]:
        """Yield this file on every node: first here, and then on those that have it."""

        def is_missing(member: Location) -> bool:
            with suppress(OSError):
                return not member.is_file()
            return False

        yield from (member for member in self.members if member.is_local)
        missing = dict(zip(self.members, self.ask_all(is_missing), strict=True))
        yield from sorted((m for m in self.members if not m.is_local), key=missing.__getitem__)

    def ask_all(self, question: Callable[[Location], T]) -> list[T]:
        return list(prefetch_map(question, self.members, min(len(self.members), _NODES_AT_ONCE)))


def from_any_copy(place: Location, read: Callable[[Location], T]) -> T:
    """Call `read` on each node's copy of a file, until one is sound."""
    if not isinstance(place, Pooled):
        return read(place)
    errors: list[Exception] = []
    missing: list[Exception] = []
    for copy in place.copies():
        try:
            result = read(copy)
        except FileNotFoundError as error:
            missing.append(error)
        except (DamageError, OSError) as error:
            errors.append(error)
        else:
            if errors:
                log.warning("%s", printable(f"{describe(errors[0])}; reading {copy} instead"))
            return result
    # A copy that could not be read may be sound, so its error comes before any damage.
    raise min(errors or missing, key=lambda error: isinstance(error, DamageError))
