"""Reused memory for a rank's pieces, laid out as the files to be written."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from orchestrator.formats.containers.safetensors import Header
from orchestrator.formats.ours.catalog import FILE_KINDS, slot_name
from orchestrator.formats.ours.shard import PAGE_BYTES, TABLE, shard_header
from orchestrator.save.files import TURNS, BufferedShard, ShardFile, StreamedShard
from orchestrator.save.holders import PieceId
from orchestrator.tensors.devices import torch_dtype
from orchestrator.tensors.host_memory import HostBuffer, gpu_to_pin_for
from orchestrator.tensors.info import TensorInfo
from orchestrator.tensors.regions import Region
from orchestrator.util.lease import Leased

T = TypeVar("T")


class LivePiece(NamedTuple):
    info: TensorInfo
    region: Region
    view: Tensor


class SnapshotBuffer:
    """Files are by kind. Those that do not fit the budget get no memory, and are streamed."""

    def __init__(self, budget: int | None, is_shared: bool) -> None:
        self.is_shared = is_shared
        self.host: HostBuffer | None = None
        self.fingerprints: dict[PieceId, bytes] = {}  # of frozen pieces that lie here
        self._turn = 0
        self._budget = budget
        # Weak, so that a snapshot that nobody can ask for any more is not kept.
        self._lent: Callable[[], Leased[Any] | None] = lambda: None
        self.pieces: list[LivePiece] = []  # as they lie here
        self._layout: list[tuple[TensorInfo, Region]] = []
        self._places: list[tuple[str, str]] = []  # of each piece: its file, and its name there
        self._headers: dict[str, Header] = {}
        self._memory: dict[str, memoryview] = {}
        self._starts: dict[str, int] = {}
        self._targets: list[Tensor | None] = []

    def reclaim(self) -> bool:
        """Whether the last snapshot that lay here has no reader, and now never will."""
        previous = self._lent()
        return not previous or previous.reclaim()

    def allocate(self, pieces: Sequence[LivePiece]) -> list[tuple[Tensor, LivePiece]]:
        """Where to copy each piece that is held."""
        layout = [piece[:2] for piece in pieces]
        if self.host is None or layout != self._layout:
            self._lay_out(layout)
        if self.host and (gpu := gpu_to_pin_for(piece.view for piece in pieces)):
            self.host.pin(gpu)
        for kind, memory in self._memory.items():  # each time, or damage to one would last
            memory[: len(self._headers[kind].raw)] = self._headers[kind].raw
        pairs = zip(self._targets, pieces, strict=True)
        return [(target, piece) for target, piece in pairs if target is not None]

    def take_fingerprints(self) -> dict[PieceId, bytes]:
        """Leave some out in turn, or damage to their pieces would last."""
        known, self.fingerprints, self._turn = self.fingerprints, {}, (self._turn + 1) % TURNS
        return {
            piece: known[piece]
            for n, piece in enumerate(sorted(known, key=itemgetter(0)))
            if n % TURNS != self._turn
        }

    def lend(self, snapshot: T) -> Leased[T]:
        """`snapshot` lies in this memory, which the next one takes over unless it is leased."""
        leased = Leased(snapshot)
        self._lent = weakref.ref(leased)
        return leased

    def buffered(self) -> dict[str, ShardFile]:
        return {
            kind: BufferedShard(self._headers[kind], data, self._starts[kind])
            for kind, data in self._memory.items()
        }

    def streamed(self, pieces: Sequence[LivePiece]) -> dict[str, ShardFile]:
        if self._memory.keys() == self._headers.keys():
            return {}
        views = {name: piece.view for (_, name), piece in zip(self._places, pieces, strict=True)}
        return {
            kind: StreamedShard(header, views)
            for kind, header in self._headers.items()
            if kind not in self._memory
        }

    @torch.inference_mode(False)  # later saves write these tensors outside that mode
    def _lay_out(self, layout: list[tuple[TensorInfo, Region]]) -> None:
        self._memory, self._targets, self._layout, self.fingerprints = {}, [], [], {}
        self.pieces = []
        self._places = [(FILE_KINDS[i.role], slot_name(i.key, r, i.shape)) for i, r in layout]
        contents = defaultdict(list)
        for (kind, name), (info, region) in zip(self._places, layout, strict=True):
            contents[kind].append((name, info.dtype, region.size))
        self._headers = {kind: shard_header(tensors) for kind, tensors in contents.items()}
        starts, size = {}, 0
        # Frozen weights come last: streaming them costs only a comparison with the last save.
        for kind in sorted(
            self._headers, key=lambda k: (k == "frozen", -self._headers[k].file_size)
        ):
            length = self._headers[kind].file_size
            length += -length % PAGE_BYTES
            if self._budget is None or size + length <= self._budget:
                starts[kind] = size
                size += length
        if self.host is None or self.host.size < size:
            self.host = None  # let go first, so that there are never two
            self.host = HostBuffer(size, self.is_shared)
        elif not self._starts:  # it was made on an estimate
            self.host.trim(size)

        for kind, start in starts.items():
            self._memory[kind] = self.host.view[start:][: self._headers[kind].slots[TABLE].start]
        for (kind, name), piece in zip(self._places, layout, strict=True):
            slot, target = self._headers[kind].slots[name], None
            if kind in starts:
                raw = self.host.bytes[starts[kind] + slot.start : starts[kind] + slot.stop]
                target = raw.view(torch_dtype(slot.dtype)).view(slot.shape)
                self.pieces.append(LivePiece(*piece, target))
            self._targets.append(target)
        self._layout, self._starts = layout, starts


class BufferPool:
    """One buffer, and a further one for each snapshot that is still leased when the next comes."""

    def __init__(self, budget: int | None) -> None:
        self.budget = budget
        self._buffers: list[SnapshotBuffer] = []
        self._reserved_for: tuple[bool, torch.device | None] | None = None
        self.is_in_use = False

    @property
    def size(self) -> int:
        return sum(buffer.host.size for buffer in self._buffers if buffer.host)

    def all_leased(self, count: int) -> bool:
        """Return whether there are that many buffers, and the next snapshot would need one more."""
        return len(self._buffers) >= count and not any(each.reclaim() for each in self._buffers)

    def reserve(self, count: int, size: int, is_shared: bool, gpu: torch.device | None) -> None:
        """Make `count` buffers ready in the background. Call it before the first snapshot."""
        size = size if self.budget is None else min(size, self.budget)
        if size and (self.size < count * size or self._reserved_for != (is_shared, gpu)):
            self._reserved_for = is_shared, gpu
            self._buffers = [SnapshotBuffer(self.budget, is_shared) for _ in range(count)]
            for buffer in self._buffers:
                buffer.host = HostBuffer(size, is_shared)
                buffer.host.prepare_in_background(gpu)

    def take(self, is_shared: bool) -> SnapshotBuffer:
        """`is_shared` asks for memory that a node agent can hold."""
        self.is_in_use = True
        for buffer in self._buffers:
            if buffer.reclaim():
                if buffer.is_shared or not is_shared:
                    return buffer
                self._buffers.remove(buffer)
                return self.take(is_shared)
        self._buffers.append(SnapshotBuffer(self.budget, is_shared))
        return self._buffers[-1]
