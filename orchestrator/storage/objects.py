"""Files and folders in an object store, by the calls that every fsspec client has."""

import errno
import posixpath
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Self, TypeVar

from orchestrator.errors import CheckpointError
from orchestrator.storage.base import Bytes, Location
from orchestrator.storage.clients import EXTRAS, STREAMS
from orchestrator.storage.retries import request
from orchestrator.util.threads import prefetch_map
from orchestrator.util.waiting import retrying_for, shortcut, track_progress

# S3 takes 10,000 parts of at least 5 MiB, so parts grow as a file does.
PART_BYTES = 8 << 20
_PARTS_IN_A_FILE = 1500

T = TypeVar("T")
Entry = tuple[str, int | None]  # a name, and its size unless it is a folder


def part_size(offset: int) -> int:
    return max(PART_BYTES, offset // _PARTS_IN_A_FILE)


def _parts_of(chunks: Iterable[Bytes]) -> Iterator[bytes]:
    """Regroup chunks into upload parts. They are copied, since a chunk's memory may be reused."""
    held: list[bytes] = []
    offset, space = 0, part_size(0)
    for chunk in (memoryview(each) for each in chunks):
        while chunk:
            held.append(bytes(chunk[:space]))
            chunk, offset, space = chunk[space:], offset + len(held[-1]), space - len(held[-1])
            if not space:
                part, held, space = b"".join(held), [], part_size(offset)
                yield part
    if held:
        yield b"".join(held)


@dataclass(frozen=True, repr=False)
class ObjectPath(Location):
    """A file or folder in an object store. `path` is all of its URI after the scheme."""

    protocol: str

    def __str__(self) -> str:
        return f"{self.protocol}://{self.path}"

    @property
    def has_slow_requests(self) -> bool:
        return True

    def is_same(self, other: Location) -> bool:
        if not isinstance(other, type(self)) or other.name != self.name:
            return False
        return self == other or self._identity() == other._identity()

    def names(self) -> list[str]:
        return sorted({name for name, _ in self._entries() if name})

    def sizes(self) -> dict[str, int]:
        return {name: size for name, size in self._entries() if name and size is not None}

    def size(self) -> int:
        info = self._ask(lambda store, path: store.info(path))
        if info["type"] != "file":
            raise IsADirectoryError(errno.EISDIR, "Not a file", str(self))
        return int(info["size"])

    def opening(self, most: int) -> bytes:
        return self._range(0, most)

    def read_into(self, offset: int, out: memoryview) -> None:
        data = self._range(offset, stop := offset + len(out)) if out else b""
        if len(data) < len(out):
            raise self._cut_short(stop)
        out[:] = data

    def write(self, chunks: Iterable[Bytes]) -> None:
        parts = _parts_of(chunks)
        opening = [*islice(parts, 2)]
        if len(opening) < 2:
            self.write_atomic(b"".join(opening))
        else:  # popped, so that they are not held to the end
            self._upload(chain((opening.pop(0) for _ in range(2)), parts))

    def write_atomic(self, data: bytes) -> None:
        self._ask(lambda store, path: store.pipe_file(path, data), is_writing=True)

    def claim(self) -> bool:
        """Create the object, and raise unless the store then refuses to create it again."""
        own = secrets.token_hex(16).encode()  # by which a retry knows its own lost write
        if not self._create(own):
            return self.read() == own
        if self._create(own) and self._create(own):  # twice, as another job may just delete it
            raise self._cannot_fence("it overwrote the file")
        return True

    def move_to(self, target: Self) -> None:
        is_copied = False
        with shortcut():
            self.link_to(target)
            is_copied = True
        if not is_copied:
            target.write(track_progress(self.chunks()))
        self._remove_object()

    def link_to(self, target: Self) -> None:
        self._ask(lambda store, path: store.cp_file(path, store._strip_protocol(str(target))))

    def remove(self) -> None:
        entries = [entry for entry in self._entries() if entry[0]]
        self.remove_files([name for name, size in entries if size is not None])
        folders = (self._child(name) for name, size in entries if size is None)
        deque(prefetch_map(type(self).remove, folders, STREAMS), 0)
        self._remove_object()

    def remove_files(self, names: Sequence[str]) -> None:
        # Not by the clients' own `rm`, which takes brackets and stars for patterns.
        deque(prefetch_map(ObjectPath._remove_object, map(self._child, names), STREAMS), 0)

    def _ask(self, call: Callable[[Any, str], T], is_writing: bool = False) -> T:
        """Call with the client and this path as the client spells it, until the store answers."""
        return request(str(self), call, is_writing)

    def _identity(self) -> object:
        """Return what all spellings of this place have in common, as far as that is known."""
        return self.path if self.protocol in EXTRAS else str(self)

    def _child(self, name: str) -> Self:
        return replace(self, path=f"{self.path}/{name}")

    def _entries(self) -> list[Entry]:
        """List this folder. An entry without a name stands for the folder itself."""
        with suppress(FileNotFoundError):
            own, found = self._ask(lambda store, path: (path, store.ls(path, detail=True)))
            return [
                (posixpath.basename(name), int(info["size"]) if info["type"] == "file" else None)
                for info in found
                if (name := info["name"].strip("/")) != own.strip("/")
            ]
        return []

    def _create(self, data: bytes) -> bool:
        try:
            self._ask(lambda store, path: store.pipe_file(path, data, mode="create"), True)
        except FileExistsError:
            return False
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            raise self._cannot_fence(error.strerror) from error
        return True

    def _cannot_fence(self, evidence: object) -> CheckpointError:
        return CheckpointError(
            f"conditional writes (If-None-Match) do not work for {self}: {evidence}. Without them, "
            "one job could overwrite another's checkpoints. Upgrade the store or its client (for "
            "S3, to botocore 1.35.20 or later), or use other storage."
        )

    def _range(self, start: int, stop: int) -> bytes:
        """Return as much of the byte range as the file has."""
        try:
            return bytes(self._ask(lambda store, path: store.cat_file(path, start=start, end=stop)))
        except OSError:
            if start < self.size():  # a range that starts past the end is refused, not cut
                raise
        return b""

    def _remove_object(self) -> None:
        with suppress(FileNotFoundError):
            self._ask(lambda store, path: store.rm_file(path))

    def _upload(self, parts: Iterable[bytes]) -> None:
        """Upload the parts in one stream, which is all that fsspec offers for every store."""
        file = self._ask(lambda store, path: store.open(path, "wb", block_size=PART_BYTES), True)
        try:
            with retrying_for(0):  # a stream would take a part twice
                for part in parts:
                    self._ask(lambda *_: file.write(part), is_writing=True)  # noqa: B023
                self._ask(lambda *_: file.close(), is_writing=True)
        except BaseException:
            # Closing, even by the garbage collector, would publish the part that was written.
            with suppress(Exception):
                file.discard()
            with suppress(AttributeError):
                file.closed = True
            raise
