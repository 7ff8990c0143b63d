"""The storage interface. It asks for no seeks in a write, and no overwriting."""

import errno
import posixpath
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NoReturn, Self

from orchestrator.errors import DamageError
from orchestrator.util.threads import prefetch_map
from orchestrator.util.waiting import track_progress

Bytes = bytes | memoryview

# Network mounts cache the absence of a file, for up to a minute by default.
_VISIBILITY_SECONDS = 65.0
COPY_BYTES = 8 << 20
COPY_READERS = 2


@dataclass(frozen=True, repr=False)
class Location(ABC):
    """A file or folder. A missing one raises FileNotFoundError, other trouble OSError."""

    path: str

    is_node_local: ClassVar[bool] = False  # whether another node may see other files at this path

    # What a back end supplies.

    @abstractmethod
    def names(self) -> list[str]:
        """Return the sorted entries of this folder, or none if it is not a folder."""

    @abstractmethod
    def size(self) -> int:
        """Return this file's size in bytes."""

    @abstractmethod
    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill all of `out`, or raise DamageError if the file ends first."""

    @abstractmethod
    def write(self, chunks: Iterable[Bytes]) -> None:
        """Write a new file, and any folders above it. Its contents are durable on return."""

    @abstractmethod
    def claim(self) -> bool:
        """Create this file, unless it exists. Only one of several callers gets True."""

    @abstractmethod
    def remove(self) -> None:
        """Delete this file, or this folder and all in it. It need not exist."""

    # What a back end may refine. As they stand, these suit a store in which a folder is only a
    # prefix, and a file shows only once it is whole.

    @property
    def is_local(self) -> bool:
        """Whether reads stay on this machine, and do not each cross the network."""
        return False

    @property
    def has_slow_requests(self) -> bool:
        """Whether a request costs more than a copy of a few MiB."""
        return False

    def is_folder(self) -> bool:
        return bool(self.names())

    def is_same(self, other: "Location") -> bool:
        """Return whether both name the same place, however they spell it."""
        return self == other

    def is_link(self) -> bool:
        """Return whether this is a link to something that lies elsewhere."""
        return False

    def has_other_names(self) -> bool:
        """Return whether this file has hard links."""
        return False

    def opening(self, most: int) -> bytes:
        """Return the first `most` bytes of this file, or all of a shorter one."""
        return self.read(0, min(self.size(), most))

    def modified(self) -> float | None:
        """Return this file's modification time in seconds, if known. It is only a hint."""
        return None

    def sizes(self) -> dict[str, int]:
        """Return the file sizes that one listing of this folder gives. It may omit any."""
        return {}

    def owner_of(self, name: str) -> str:
        """Return the file whose unfinished write has left the entry `name`, or else `name`."""
        return name

    def remove_files(self, names: Sequence[str]) -> None:
        """Delete these files of this folder, in any order."""
        for name in names:
            (self / name).remove()

    def write_from(self, source: "Location", size: int) -> None:
        """Write a new file of the first `size` bytes of `source`."""

        def read(offset: int) -> bytes:
            return source.read(offset, min(COPY_BYTES, size - offset))

        self.write(track_progress(prefetch_map(read, range(0, size, COPY_BYTES), COPY_READERS)))

    def send_to(self, connected: socket.socket, offset: int, length: int) -> None:
        """Send a range of this file over a blocking socket."""
        connected.sendall(self.read(offset, length))

    def write_atomic(self, data: bytes) -> None:
        """Write a small file that is either absent or complete after a crash."""
        self.write([data])

    def rename(self, target: Self) -> bool:
        """Move this file or folder in one step. Return False if the storage cannot."""
        return False

    def move_to(self, target: Self) -> None:
        """Move this file, replacing `target`."""
        if not self.rename(target):  # such storage shows a file only once it is closed
            target.remove()
            target.write(track_progress(self.chunks()))
            self.remove()

    def link_to(self, target: Self) -> None:
        """Make `target` a file of the same bytes, without writing them again."""
        raise OSError(errno.ENOTSUP, "This storage cannot link files", str(self))

    def holding(self, names: Iterable[str]) -> "Location":
        """Return this folder with `names` held open if possible, so they survive deletion."""
        return self

    def make_folder(self) -> None:  # noqa: B027
        """Make this folder and those above it, for code that writes its own files there."""

    def sync(self) -> None:  # noqa: B027
        """Make this folder's entries durable."""

    def check_mount(self) -> None:  # noqa: B027
        """Refuse a mount whose options would keep one job from seeing another."""

    def can_stage_beside(self) -> bool:
        """Return whether files can be made next to this folder and then moved into it."""
        return False  # credentials are often good for one prefix only

    # What follows from the above.

    def __truediv__(self, name: str) -> Self:
        """Return a place in this folder. Names come from checkpoints, so none may lead out."""
        if not name or "\0" in name or "\\" in name or {"", ".", ".."} & set(name.split("/")):
            raise DamageError(f"the file name {name!r} leads out of {self}")
        return replace(self, path=posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return str(self)

    @property
    def parent(self) -> Self:
        return replace(self, path=posixpath.dirname(self.path) or self.path)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    def readers(self, cores: int) -> int:
        """Return how many requests should be under way at once."""
        return cores if self.is_local else max(cores, 16)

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

    def is_listed(self) -> bool:
        """Return whether its folder lists this. A mount may cache any other answer for a minute."""
        return self.parent != self and self.name in self.parent.names()

    def is_still_file(self) -> bool:
        """Return `is_file`, for a file that another host may have deleted. It costs a listing."""
        return self.is_file() and (not self.is_local or self.is_listed())

    def wait_until_visible(self, timeout: float = _VISIBILITY_SECONDS) -> bool:
        """Wait for a file that another rank has just written. Return whether it showed up."""
        deadline, pause = time.monotonic() + min(timeout, _VISIBILITY_SECONDS), 0.01
        while not self.is_file():
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(2 * pause, 1)
        return True

    def chunks(self) -> Iterator[bytes]:
        size = self.size()
        for offset in range(0, size, COPY_BYTES):
            yield self.read(offset, min(COPY_BYTES, size - offset))

    def check_holds(self, size: int) -> None:
        if size > self.size():
            raise self._cut_short(size)

    def _cut_short(self, needed: int) -> DamageError:
        return DamageError(f"{self} is cut short: it should hold at least {needed:,} bytes")


class ReadOnlyLocation(Location):
    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise OSError(errno.EROFS, "This place can only be read", str(self))

    write = claim = remove = _refuse
