"""A rank's pieces, copied into reused memory that is laid out as the files to be written."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.engines.codec import Encoded
from orchestrator.engines.devices import (
    HostBuffer,
    copy_to_host,
    dtype_name,
    raw_array,
    torch_dtype,
)
from orchestrator.formats.catalog import FILE_KINDS, Info, slot_name
from orchestrator.formats.shard import (
    PAGE_BYTES,
    TABLE,
    Seal,
    block_sums,
    checksum,
    seal_of,
    shard_header,
)
from orchestrator.formats.tensor_file import Header
from orchestrator.pieces import bytes_of
from orchestrator.regions import Region
from orchestrator.storage.base import Bytes
from orchestrator.threads import in_background

_WRITE_BYTES = 32 << 20


class LivePiece(NamedTuple):
    info: Info
    region: Region
    view: Tensor


@dataclass
class FileImage:
    """A shard file in memory, but for its checksum table."""

    header: Header
    parts: Sequence[memoryview]  # the file's bytes in order
    tensors: Sequence[memoryview]  # each tensor's bytes, in the same order
    _table: bytes = b""

    def chunks(self) -> Iterator[Bytes]:
        """The whole file. The table comes last, so it is computed while the rest is written."""
        table = in_background(lambda: b"".join(s for t in self.tensors for s in block_sums(t)))
        for part in self.parts:
            for start in range(0, len(part), _WRITE_BYTES):
                yield part[start : start + _WRITE_BYTES]
        self._table = table.result()
        yield self._table

    def seal(self) -> Seal:
        return seal_of(self.header, self._table)


class Snapshot:
    def __init__(self) -> None:
        self.files: dict[str, FileImage] = {}  # by kind
        self._buffer: HostBuffer | None = None
        self._layout: list[tuple[Info, Region]] = []
        self._targets: list[Tensor] = []

    def take(self, pieces: Sequence[LivePiece]) -> None:
        layout = [(info, region) for info, region, _ in pieces]
        if layout != self._layout:
            self._lay_out(layout)
        copy_to_host([(target, p.view) for target, p in zip(self._targets, pieces, strict=True)])

    def _lay_out(self, layout: list[tuple[Info, Region]]) -> None:
        self.files, self._targets, self._layout = {}, [], []
        places = [(FILE_KINDS[i.role], slot_name(i.key, region, i.shape)) for i, region in layout]
        contents = defaultdict(list)
        for (kind, name), (info, region) in zip(places, layout, strict=True):
            contents[kind].append((name, info.dtype, region.size))
        headers = {kind: shard_header(tensors) for kind, tensors in contents.items()}
        starts, size = {}, 0
        for kind, header in headers.items():
            starts[kind] = size
            size += header.file_size + -header.file_size % PAGE_BYTES
        if self._buffer is None or self._buffer.size < size:
            self._buffer = None  # let go first, so that there are never two
            self._buffer = HostBuffer(size)

        for kind, header in headers.items():
            memory = self._buffer.view[starts[kind] :][: header.slots[TABLE].start]
            memory[: len(header.raw)] = header.raw
            tensors = [
                memory[s.start : s.stop] for name, s in header.slots.items() if name != TABLE
            ]
            self.files[kind] = FileImage(header, [memory], tensors)
        for kind, name in places:
            slot = headers[kind].slots[name]
            raw = self._buffer.bytes[starts[kind] + slot.start : starts[kind] + slot.stop]
            self._targets.append(raw.view(torch_dtype(slot.dtype)).view(slot.shape))
        self._layout = layout


def state_image(documents: Mapping[str, Encoded]) -> FileImage:
    """The state file: each document as bytes, and its tensors as `0:name`, `1:name` and so on."""
    tensors = {}
    for name, encoded in documents.items():
        tensors[name] = torch.frombuffer(bytearray(encoded.document), dtype=torch.uint8)
        tensors |= {f"{index}:{name}": tensor for index, tensor in enumerate(encoded.tensors)}
    header = shard_header(
        (name, dtype_name(t.dtype), tuple(t.shape)) for name, t in tensors.items()
    )
    data = list(_bytes(tensors[name] for name in header.slots if name != TABLE))
    return FileImage(header, [memoryview(header.raw), *data], data)


def digest(encoded: Encoded) -> str:
    return checksum(encoded.document, *_bytes(encoded.tensors))


def _bytes(tensors: Iterable[Tensor]) -> Iterator[memoryview]:
    return (bytes_of(raw_array(tensor)) for tensor in tensors)
