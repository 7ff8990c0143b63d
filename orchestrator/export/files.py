"""The files of an export, and their bytes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle

import numpy as np

from orchestrator.formats.containers.safetensors import build_header
from orchestrator.storage.base import Bytes
from orchestrator.tensors import dtypes
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.pieces import CHUNK_BYTES, Readable, byte_size, bytes_of, chunk_boxes
from orchestrator.tensors.regions import Box
from orchestrator.util.threads import prefetch_map

METADATA = {"format": "pt", "writer": "orchestrator"}
MAY_BE_A_BASE = {"merged": "false"}  # further metadata, which lets an adapter be put beside it


@dataclass(frozen=True)
class WeightFile:
    name: str
    tensors: Mapping[str, Readable]
    metadata: Mapping[str, str] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(map(byte_size, self.tensors.values()))

    def chunks(self, workers: int) -> Iterator[Bytes]:
        """The file's bytes in order. A chunk is valid until the next one is asked for."""
        entries = ((name, tensor.dtype, tensor.shape) for name, tensor in self.tensors.items())
        header = build_header(entries, {**self.metadata, **METADATA})
        yield header.raw
        tensors = (self.tensors[name] for name in header.slots)
        # Reused, because fresh memory costs a page fault for every 4 KiB.
        rooms = cycle([np.empty(CHUNK_BYTES, np.uint8) for _ in range(workers + 2)])
        wanted = ((tensor, box, next(rooms)) for tensor in tensors for box in chunk_boxes(tensor))
        yield from prefetch_map(lambda job: _read_into(*job), wanted, workers)


def _read_into(tensor: Readable, box: Box, room: Array) -> memoryview:
    out = np.ndarray(box.size, f"u{dtypes.size_of(tensor.dtype)}", room.data)
    tensor.fill(box, out)
    return bytes_of(out)


@dataclass(frozen=True)
class Export:
    weights: list[WeightFile]
    small_files: Mapping[str, Callable[[], bytes]]
    notes: Sequence[str] = ()
    merged_bases: Sequence[str] = ()  # where the adapters that it folds in have their base models

    @property
    def names(self) -> list[str]:
        return [*(file.name for file in self.weights), *self.small_files]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.weights)

    def share(self, index: int, writers: int, workers: int) -> dict[str, Iterable[Bytes]]:
        """The files of one writer. With more writers than files, some get none."""
        files: dict[str, Iterable[Bytes]] = {
            file.name: file.chunks(workers) for file in self.weights[index::writers]
        }
        if index == 0:
            files |= {name: [read()] for name, read in self.small_files.items()}
        return files
