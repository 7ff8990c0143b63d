"""What the rest of the code may ask of storage: no seeks in a write, and no overwriting."""

import errno
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any, Self

from orchestrator.errors import DamageError

Bytes = bytes | memoryview

# Network mounts cache the absence of a file, for up to a minute by default.
LATE_SECONDS = 65.0


class Location(ABC):
    """A file or folder. A missing one raises FileNotFoundError, other trouble OSError."""

    is_node_local = False  # whether another node may see other files under the same path

    @property
    def is_local(self) -> bool:
        """False if each read crosses the network."""
        return True

    def readers(self, cores: int) -> int:
        """How many reads should be under way at once."""
        return cores if self.is_local else max(cores, 8)

    def __truediv__(self, name: str) -> Self:
        """A place inside this folder. Names come from checkpoints, so none may lead out."""
        if not name or "\0" in name or "\\" in name or {"", ".", ".."} & set(name.split("/")):
            raise DamageError(f"the file name {name!r} leads out of {self}")
        return self._child(name)

    def __repr__(self) -> str:
        return str(self)

    @property
    def name(self) -> str:
        return PurePosixPath(str(self)).name

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        out = bytearray(self.size() - offset if length is None else length)
        self.read_into(offset, memoryview(out))
        return bytes(out)

    def is_file(self) -> bool:
        try:
            self.size()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return False
        return True

    def wait_until_visible(self, timeout: float = LATE_SECONDS) -> bool:
        """Whether a file that another rank has just written is here, given time to show up."""
        deadline, pause = time.monotonic() + min(timeout, LATE_SECONDS), 0.01
        while not self.is_file():
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(2 * pause, 1)
            self.parent.names()  # makes NFS and FUSE clients look again
        return True

    def _cut_short(self, needed: int) -> DamageError:
        return DamageError(f"{self} is cut short: it should hold at least {needed:,} bytes")

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def _child(self, name: str) -> Self: ...

    @property
    @abstractmethod
    def parent(self) -> Self: ...

    @abstractmethod
    def names(self) -> list[str]:
        """The sorted entries of this folder; none if it is not a folder."""

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill all of `out`, or raise DamageError if the file ends first."""

    @abstractmethod
    def make_folder(self) -> None: ...

    @abstractmethod
    def write(self, chunks: Iterable[Bytes]) -> None:
        """Write a new file front to back. Its contents are durable on return."""

    @abstractmethod
    def write_atomic(self, data: bytes) -> None:
        """Write a small file that is either absent or complete after a crash."""

    @abstractmethod
    def claim(self) -> bool:
        """Create an empty file, unless it exists. Only one of several callers gets True."""

    @abstractmethod
    def move_to(self, target: Self) -> None:
        """Move this file, replacing `target`."""

    @abstractmethod
    def link_to(self, target: Self) -> None:
        """Make `target` a file of the same bytes, without writing them again."""

    @abstractmethod
    def sync(self) -> None:
        """Make this folder's entries durable."""

    @abstractmethod
    def remove(self) -> None:
        """Delete this file, or this folder and all in it. It need not exist."""

    @abstractmethod
    def can_stage_beside(self) -> bool:
        """Whether files can be made next to this folder and then moved into it."""


class ReadOnlyLocation(Location):
    def _refuse(self, *arguments: Any, **keywords: Any) -> Any:
        raise OSError(errno.EROFS, "Only a node's own ranks write to its disk", str(self))

    make_folder = write = write_atomic = claim = move_to = link_to = _refuse
    sync = remove = can_stage_beside = _refuse
