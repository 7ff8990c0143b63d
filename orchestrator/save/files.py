"""A checkpoint's files on their way to storage, where an unchanged one is linked."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from orchestrator.formats.containers.safetensors import Header
from orchestrator.formats.ours.shard import (
    PAGE_BYTES,
    TABLE,
    FileDigest,
    ShardReader,
    block_sums,
    checksum,
    digest_of,
    shard_header,
)
from orchestrator.state.codec import Encoded
from orchestrator.storage import Location
from orchestrator.storage.base import Bytes
from orchestrator.tensors.devices import dtype_name, flat_parts, raw_array
from orchestrator.tensors.pieces import CHUNK_BYTES, bytes_of
from orchestrator.tiers.memory import Extent
from orchestrator.util.shared_memory import SharedMemory
from orchestrator.util.threads import spawn
from orchestrator.util.waiting import shortcut, track_progress

# Both are multiples of the checksums' block size.
_WRITE_BYTES = 32 << 20
_STREAM_BYTES = 8 << 20

# Damage to a shared file hits every checkpoint that has it, which is not worth a small saving.
_MIN_LINK_BYTES = 256 << 10
# Each save reads back one of so many parts of a linked shard, so rot is passed on no more often.
TURNS = 8

Stretch = tuple[int, int]


@dataclass(frozen=True)
class SmallFile:
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def chunks(self) -> Iterator[Bytes]:
        yield self.data

    def digest(self) -> FileDigest:
        return FileDigest(self.size, checksum(self.data))


@dataclass(frozen=True)
class Packed:
    """Whole files in memory that the node's agent can open."""

    memory: SharedMemory
    offsets: Mapping[str, int]
    digests: dict[str, FileDigest]

    @classmethod
    def of(cls, files: Mapping[str, SmallFile]) -> "Packed":
        memory, offsets, end = SharedMemory.create(0), {}, 0
        for name, file in files.items():
            memory.write(end, file.data)
            offsets[name], end = end, end + file.size
        return cls(memory, offsets, {name: file.digest() for name, file in files.items()})

    @property
    def extents(self) -> dict[str, Extent]:
        memory, offsets = self.memory.reference, self.offsets.items()
        return {name: Extent(memory, offset, self.digests[name].size) for name, offset in offsets}


class ShardFile(ABC):
    def __init__(self, header: Header) -> None:
        self.header = header

    @property
    def size(self) -> int:
        return self.header.file_size

    @abstractmethod
    def chunks(self) -> Iterator[Bytes]: ...

    @abstractmethod
    def digest(self) -> FileDigest: ...

    def put(self, memory: SharedMemory, end: int) -> int:
        """Have the whole file lie in `memory`, which is free from `end` on. Returns where."""
        memory.write(end, b"".join(self.chunks()))
        return end


class BufferedShard(ShardFile):
    """The file lies in memory, but for its checksum table."""

    def __init__(self, header: Header, memory: memoryview, offset: int) -> None:
        super().__init__(header)
        self._memory = memory.toreadonly()
        self._offset = offset  # of `memory` in its buffer, which has room for the table too

    def chunks(self) -> Iterator[Bytes]:
        table = self._table  # it comes last, so it is computed while the rest is written
        for start in range(0, len(self._memory), _WRITE_BYTES):
            yield self._memory[start : start + _WRITE_BYTES]
        yield table.result()

    def digest(self) -> FileDigest:
        return digest_of(self.header, self._table.result())

    def put(self, memory: SharedMemory, end: int) -> int:
        memory.write(self._offset + len(self._memory), self._table.result())
        return self._offset

    @cached_property
    def _table(self) -> Future[bytes]:
        slots = [slot for name, slot in self.header.slots.items() if name != TABLE]
        tensors = [self._memory[slot.start : slot.stop] for slot in slots]
        return spawn(lambda: b"".join(row for t in tensors for row in block_sums(t)))


class StreamedShard(ShardFile):
    """The file is made from the tensors as it is written, a few megabytes at a time."""

    def __init__(self, header: Header, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(header)
        self._tensors = [tensors[name].detach() for name in header.slots if name != TABLE]
        self._table: bytes | None = None

    def chunks(self) -> Iterator[Bytes]:
        rows: list[bytes] = []
        yield self.header.raw
        for tensor in self._tensors:
            for part in flat_parts(tensor, _STREAM_BYTES):
                data = bytes_of(raw_array(part.cpu()))
                rows += block_sums(data)
                yield data
        self._table = b"".join(rows)
        yield self._table

    def digest(self) -> FileDigest:
        if self._table is None:  # a pass of its own, unless the file has been written
            self._table = bytes(deque(self.chunks(), maxlen=1)[0])
        return digest_of(self.header, self._table)


class WrittenShard(ShardFile):
    """The file lies on the node's disk, and is checked as it is read from there."""

    def __init__(self, file: Location, digest: FileDigest) -> None:
        self._reader, self._digest = ShardReader(file, digest), digest
        super().__init__(self._reader.header)

    def chunks(self) -> Iterator[Bytes]:
        return self._reader.chunks()

    def digest(self) -> FileDigest:
        return self._digest


def state_shard(states: Mapping[str, Encoded]) -> ShardFile:
    """The state file: each entry as bytes, and its tensors as `0:name`, `1:name` and so on."""
    tensors = {}
    for name, encoded in states.items():
        tensors[name] = torch.frombuffer(bytearray(encoded.text), dtype=torch.uint8)
        tensors |= {f"{index}:{name}": tensor for index, tensor in enumerate(encoded.tensors)}
    entries = ((name, dtype_name(t.dtype), tuple(t.shape)) for name, t in tensors.items())
    return StreamedShard(shard_header(entries), tensors)


def store(
    source: ShardFile | SmallFile, file: Location, earlier: Location | None, turn: int
) -> bool:
    """Returns whether `earlier` was linked, in place of writing. `turn` counts its links."""
    # The earlier file may be pruned or archived by now, and not all storage can link.
    with shortcut():
        is_worth_it = earlier and source.size >= _MIN_LINK_BYTES and earlier.size() == source.size
        chunks = track_progress(source.chunks())
        if earlier and is_worth_it and _agree(earlier, chunks, _to_compare(source, turn)):
            earlier.link_to(file)
            return True
    file.write(track_progress(source.chunks()))
    return False


def _to_compare(source: ShardFile | SmallFile, turn: int) -> list[Stretch]:
    """A shard's table has the hashes of the live bytes, and so stands for them all."""
    if isinstance(source, SmallFile):
        return [(0, source.size)]
    start, stop = len(source.header.raw), source.header.slots[TABLE].start
    low, high = (start + (stop - start) * (turn % TURNS + n) // TURNS for n in (0, 1))
    # A changed file usually shows it in its first bytes, before anything is hashed.
    return [(0, start + PAGE_BYTES), (low, high), (stop, source.size)]


def _agree(file: Location, chunks: Iterable[Bytes], stretches: Sequence[Stretch]) -> bool:
    scratch, offset = np.empty(CHUNK_BYTES, np.uint8), 0
    for chunk in chunks:
        live = np.frombuffer(chunk, np.uint8)
        for start, stop in stretches:
            low, high = max(start - offset, 0), min(stop - offset, len(live))
            for at in range(low, high, CHUNK_BYTES):
                part = live[at : min(at + CHUNK_BYTES, high)]
                file.read_into(offset + at, (stored := scratch[: len(part)]).data)
                if not np.array_equal(part, stored):
                    return False
        offset += len(live)
    return True
