"""The files of a checkpoint, on their way to storage."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from orchestrator.formats.containers.safetensors import Header
from orchestrator.formats.ours.shard import (
    PAGE_BYTES,
    TABLE,
    FileDigest,
    block_sums,
    checksum,
    digest_of,
    shard_header,
)
from orchestrator.save.reports import StoredFiles
from orchestrator.state.codec import Encoded
from orchestrator.storage.base import Bytes
from orchestrator.storage.keeper import Extent, Extents
from orchestrator.tensors.devices import dtype_name, flat_parts, raw_array
from orchestrator.tensors.pieces import bytes_of
from orchestrator.util.shared_memory import SharedMemory
from orchestrator.util.threads import spawn

# Both are multiples of the checksums' block size.
_WRITE_BYTES = 32 << 20
_STREAM_BYTES = 8 << 20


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
    """Whole files in memory that a keeper can open."""

    memory: SharedMemory
    files: Extents

    @property
    def stored(self) -> StoredFiles:
        return StoredFiles({n: FileDigest(e.size, e.checksum) for n, e in self.files.items()})

    def ranges(self) -> list[tuple[int, int]]:
        """Those that the files take. Neighbours make one, to save on messages."""
        ranges: list[tuple[int, int]] = []
        for offset, size, _ in sorted(self.files.values()):
            is_near = ranges and offset - ranges[-1][1] < PAGE_BYTES
            ranges.append((ranges.pop()[0] if is_near else offset, offset + size))
        return ranges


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

    def put(self, memory: SharedMemory, end: int) -> Extent:
        """Have the whole file lie in `memory`, which is free from `end` on."""
        memory.write(end, b"".join(self.chunks()))
        return Extent(end, *self.digest())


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

    def put(self, memory: SharedMemory, end: int) -> Extent:
        memory.write(self._offset + len(self._memory), self._table.result())
        return Extent(self._offset, *self.digest())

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


def state_shard(documents: Mapping[str, Encoded]) -> ShardFile:
    """The state file: each document as bytes, and its tensors as `0:name`, `1:name` and so on."""
    tensors = {}
    for name, encoded in documents.items():
        tensors[name] = torch.frombuffer(bytearray(encoded.document), dtype=torch.uint8)
        tensors |= {f"{index}:{name}": tensor for index, tensor in enumerate(encoded.tensors)}
    entries = ((name, dtype_name(t.dtype), tuple(t.shape)) for name, t in tensors.items())
    return StreamedShard(shard_header(entries), tensors)
