"""The files of a version as places to read from: patched as they are read, or held in memory."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np

from orchestrator.errors import DamageError, parsing, reading
from orchestrator.formats.ours.shard import FileDigest, checksum
from orchestrator.formats.published.patch import FRAME_BYTES, Patch
from orchestrator.storage import Location
from orchestrator.storage.base import ReadOnlyLocation
from orchestrator.tensors.dtypes import Array
from orchestrator.util.threads import prefetch_map

_RECENT_FRAMES = 4  # of each file. A reader goes through its large and small tensors side by side.


@dataclass(frozen=True, repr=False, eq=False)
class Folder(ReadOnlyLocation):
    """Files that lie in several places, as one folder."""

    files: Mapping[str, Location]

    def names(self) -> list[str]:
        return sorted(self.files)

    def size(self) -> int:
        raise IsADirectoryError(self.path)

    def read_into(self, offset: int, out: memoryview) -> None:
        raise IsADirectoryError(self.path)

    def __truediv__(self, name: str) -> Any:
        if name not in self.files:
            raise DamageError(f"the manifest of {self} does not list {name!r}")
        return self.files[name]


@dataclass(frozen=True, repr=False, eq=False)
class InMemory(ReadOnlyLocation):
    data: Array

    def names(self) -> list[str]:
        return []

    def size(self) -> int:
        return len(self.data)

    def read_into(self, offset: int, out: memoryview) -> None:
        self.check_holds(offset + len(out))
        np.asarray(out)[:] = self.data[offset : offset + len(out)]  # which lets go of the GIL

    @property
    def is_local(self) -> bool:
        return True


class Patching:
    """Makes a file's frames from its base and the patches on that, oldest first."""

    def __init__(
        self, base: Location, patches: Sequence[tuple[Location, FileDigest]], size: int
    ) -> None:
        self.base, self._stored, self._listed_size = base, patches, size
        self._lock, self._patches = threading.Lock(), list[Patch]()

    @cached_property
    def size(self) -> int:
        """It is that of a real file, so no manifest or patch can claim more memory."""
        with reading():
            if (size := self.base.size()) != self._listed_size:
                raise DamageError(
                    f"{self.base} is damaged: it holds {size:,} bytes instead of "
                    f"{self._listed_size:,}"
                )
        return size

    def fetch(self) -> list[Patch]:
        with self._lock, reading():
            if self.size and not self._patches:
                fetched = prefetch_map(self._read, self._stored, self._stored_readers())
                self._patches = [*fetched]
            return self._patches

    def fill(self, index: int, frame: Array) -> None:
        with reading():
            self.base.read_into(index * FRAME_BYTES, frame.data)
        for patch in self.fetch():
            patch.apply(index, frame)

    def _stored_readers(self) -> int:
        return self._stored[0][0].readers(1) if len(self._stored) > 1 else 1

    def _read(self, stored: tuple[Location, FileDigest]) -> Patch:
        file, digest = stored
        with parsing(file):
            if not 0 < digest.size <= self.size:
                raise DamageError(f"{file} is larger than {self.base}, which it is to patch")
            data = file.read(0, digest.size)
        if checksum(data) != digest.checksum:
            raise DamageError(f"{file} is damaged: it fails its checksum")
        return Patch(str(file), data, self.size)


@dataclass(frozen=True, repr=False, eq=False)
class Patched(ReadOnlyLocation):
    """It has the path of its base, which is at fault if sound patches give a wrong result."""

    patching: Patching

    def names(self) -> list[str]:
        return []

    def size(self) -> int:
        return self.patching.size

    def read_into(self, offset: int, out: memoryview) -> None:
        self.check_holds(offset + len(out))
        while out:
            index, start = divmod(offset, FRAME_BYTES)
            part = self._frame(index)[start : start + len(out)]
            np.asarray(out)[: len(part)] = part
            offset, out = offset + len(part), out[len(part) :]

    def _frame(self, index: int) -> Array:
        lock, make = self._recent(index)
        with lock:  # or each thread that wants it would fetch it
            return make()

    @cached_property
    def _recent(self) -> Callable[[int], tuple[threading.Lock, Callable[[], Array]]]:
        make = partial(_make_frame, self.patching)
        return lru_cache(_RECENT_FRAMES)(lambda at: (threading.Lock(), cache(partial(make, at))))


def _make_frame(patching: Patching, index: int) -> Array:
    frame = np.empty(min(FRAME_BYTES, patching.size - index * FRAME_BYTES), np.uint8)
    patching.fill(index, frame)
    return frame
