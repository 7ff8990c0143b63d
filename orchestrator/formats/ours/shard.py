"""Our shard files: safetensors whose last tensor holds a checksum for each block of the others."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from math import prod
from typing import NamedTuple

import xxhash

from orchestrator.errors import DamageError
from orchestrator.formats.containers.safetensors import Header, Slot, build_header, read_header
from orchestrator.storage import Location
from orchestrator.storage.base import Bytes
from orchestrator.storage.pooled import from_any_copy
from orchestrator.tensors import dtypes
from orchestrator.tensors.pieces import CHUNK_BYTES
from orchestrator.tensors.regions import Shape

BLOCK_BYTES = 256 << 10
PAGE_BYTES = 4096
TABLE = "__checksums__"
_SUM_BYTES = 8
SMALL_BYTES = 32 << 10
_WINDOW_BYTES = 256 << 10
_WINDOWS = 128


class FileDigest(NamedTuple):
    """What the manifest records of a file."""

    size: int
    checksum: str


def checksum(*parts: Bytes) -> str:
    state = xxhash.xxh3_64()
    for part in parts:
        state.update(part)
    return state.hexdigest()


def shard_header(tensors: Iterable[tuple[str, str, Shape]]) -> Header:
    """Lay out a shard file. Small tensors lie together, so that one read serves many."""
    sized = [(prod(tensor[2]) * dtypes.size_of(tensor[1]), tensor) for tensor in tensors]
    sized.sort(key=lambda each: each[0] <= SMALL_BYTES)
    table = (TABLE, "U8", (sum(_blocks(size) for size, _ in sized), _SUM_BYTES))
    return build_header([*(tensor for _, tensor in sized), table], {"format": "pt"}, PAGE_BYTES)


def block_sums(data: memoryview) -> Iterator[bytes]:
    """Yield the checksum table's rows for one tensor."""
    for start in range(0, len(data), BLOCK_BYTES):
        yield xxhash.xxh3_64_digest(data[start : start + BLOCK_BYTES])


def digest_of(header: Header, table: bytes) -> FileDigest:
    return FileDigest(header.file_size, checksum(header.raw, table))


def _blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES)


class Windows:
    """Caches the file ranges that small tensors were read from, to serve their neighbours."""

    def __init__(self) -> None:
        self.at = lru_cache(_WINDOWS)(_read_window)


def _read_window(file: "_File", index: int) -> memoryview:
    """Read a window. It overlaps the next, so it holds all of a small tensor that starts in it."""
    start = index * _WINDOW_BYTES
    return memoryview(file.place.read(start, min(_WINDOW_BYTES + SMALL_BYTES, file.size - start)))


@dataclass(frozen=True, eq=False)
class _File:
    place: Location
    size: int


class ShardReader:
    """Reads any range of any tensor, and returns no byte unverified."""

    def __init__(self, file: Location, digest: FileDigest, windows: Windows | None = None) -> None:
        self.file, self._windows = file, windows or Windows()
        self.header = read_header(file)
        self._sized = _File(file, self.header.file_size)
        table = self.header.slots.get(TABLE)
        self._table = bytes(self._bytes_of(table)) if table else b""
        if digest_of(self.header, self._table) != digest:
            raise DamageError(
                f"{file} is not the file that was committed: its header or checksum table differs"
            )
        self.slots = {name: slot for name, slot in self.header.slots.items() if name != TABLE}

    @cached_property
    def _first_rows(self) -> dict[str, int]:
        rows, row = {}, 0
        for name, slot in self.slots.items():
            rows[name] = row
            row += _blocks(slot.stop - slot.start)
        return rows

    def slot(self, name: str) -> Slot:
        if name not in self.slots:
            raise DamageError(f"{self.file} lacks the tensor {name!r}")
        return self.slots[name]

    def read(self, name: str, offset: int, out: memoryview) -> None:
        slot = self.slots[name]
        size, stop = slot.stop - slot.start, offset + len(out)
        if size <= SMALL_BYTES:
            self.check(name, 0, data := self._bytes_of(slot))
            out[:] = data[offset:stop]
            return
        inner_start = min(_blocks(offset) * BLOCK_BYTES, size)
        inner_stop = size if stop == size else stop - stop % BLOCK_BYTES
        # Whole blocks go straight to `out`; one that sticks out at either end takes a detour.
        # On an object store, a detour for all costs less than further requests.
        is_aligned = (inner_start, inner_stop) == (offset, stop)
        if inner_start < inner_stop and (is_aligned or not self.file.has_slow_requests):
            self._read_blocks(name, inner_start, out[inner_start - offset : inner_stop - offset])
            ends = [(offset, inner_start), (inner_stop, stop)]
        else:
            ends = [(offset, stop)]
        for start, end in ends:
            if start < end:
                first = start - start % BLOCK_BYTES
                scratch = memoryview(bytearray(min(_blocks(end) * BLOCK_BYTES, size) - first))
                self._read_blocks(name, first, scratch)
                out[start - offset : end - offset] = scratch[start - first : end - first]

    def verify(self, track: Callable[[range], Iterable[int]] = iter) -> None:
        """Read and check every tensor. `track` wraps the loop over each tensor's chunks."""
        scratch = memoryview(bytearray(CHUNK_BYTES))
        for name, slot in self.slots.items():
            size = slot.stop - slot.start
            for offset in track(range(0, size, CHUNK_BYTES)):
                self.read(name, offset, scratch[: size - offset])

    def chunks(self) -> Iterator[Bytes]:
        """Yield the whole file, checked, each chunk in memory of its own."""
        yield self.header.raw
        for name, slot in self.slots.items():
            size = slot.stop - slot.start
            for offset in range(0, size, CHUNK_BYTES):
                self.read(
                    name, offset, out := memoryview(bytearray(min(CHUNK_BYTES, size - offset)))
                )
                yield out
        yield self._table

    def _bytes_of(self, slot: Slot) -> memoryview:
        """Return a slot's bytes without checking them."""
        if (size := slot.stop - slot.start) > SMALL_BYTES:
            return memoryview(self.file.read(slot.start, size))
        index, start = divmod(slot.start, _WINDOW_BYTES)
        return self._windows.at(self._sized, index)[start : start + size]

    def _read_blocks(self, name: str, offset: int, out: memoryview) -> None:
        self.file.read_into(self.slots[name].start + offset, out)
        self.check(name, offset, out)

    def check(self, name: str, offset: int, data: memoryview) -> None:
        first = (self._first_rows[name] + offset // BLOCK_BYTES) * _SUM_BYTES
        sums = b"".join(block_sums(data))
        if sums != self._table[first : first + len(sums)]:
            raise DamageError(f"{self.file} is damaged: tensor {name!r} fails its checksum")


class PooledShardReader(ShardReader):
    """Reads a shard that several nodes may have. It turns to another copy where one fails."""

    def __init__(self, file: Location, digest: FileDigest, windows: Windows) -> None:
        self._copies, self._open = file, cache(partial(ShardReader, digest=digest, windows=windows))
        self._sound = from_any_copy(file, self._open)
        self.file, self.slots = self._sound.file, self._sound.slots

    def read(self, name: str, offset: int, out: memoryview) -> None:
        def read_from(copy: Location) -> None:
            self._open(copy).read(name, offset, out)
            self._sound = self._open(copy)

        try:
            self._sound.read(name, offset, out)
        except (DamageError, OSError):
            from_any_copy(self._copies, read_from)
