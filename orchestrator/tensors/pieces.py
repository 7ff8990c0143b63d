"""Stored tensors, and the one way to read them: fill a box from the pieces that overlap it.

A tensor's digest is a sum of one share for each piece, so it is the same however they are cut.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from orchestrator.errors import DamageError
from orchestrator.tensors import dtypes
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.regions import (
    Box,
    Region,
    Shape,
    boxes_of,
    chunks_of,
    overlap,
    strides_of,
    tiling_error,
)

# How much of a tensor is handled at a time, which bounds the memory of every reader.
CHUNK_BYTES = 4 << 20

ReadAt = Callable[[int, memoryview], None]

Shares = Mapping[Region, int]
Omitted = Mapping[str, tuple[Shape, Shares]]  # one rank's pieces of some tensors, by name


class Piece(NamedTuple):
    """The bytes of one region. `read(offset, out)` fills `out` from `offset` bytes into them."""

    read: ReadAt
    strides: Shape | None = None  # in elements, for a box that is not stored in row order


class Readable(Protocol):
    """A tensor that is stored, or computed from stored ones."""

    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> Shape: ...

    def fill(self, box: Box, out: Array) -> None:
        """Put the raw elements of `box` into `out`, which has its size."""

    def __hash__(self) -> int: ...


class Tiling:
    """Regions that cover a shape exactly. Tensors that are sharded alike share one."""

    def __init__(self, name: str, shape: Shape, regions: Sequence[Region]) -> None:
        if fault := tiling_error(shape, regions):
            raise DamageError(f"tensor {name!r} is not whole: {fault}")
        self.shape = shape
        self.regions = regions
        self._last_search: tuple[Box | None, list[tuple[int, Box, int, Box]]] = (None, [])

    @cached_property
    def _index(self) -> "_Index":
        boxes = [
            (index, box, position)
            for index, region in enumerate(self.regions)
            for box, position in boxes_of(region, self.shape)
        ]
        return _Index(boxes, len(self.shape))

    def has(self, region: Region) -> bool:
        return region in self._as_set

    @cached_property
    def _as_set(self) -> set[Region]:
        return set(self.regions)

    def search(self, wanted: Box) -> list[tuple[int, Box, int, Box]]:
        """List each overlap as a piece's index, its box, the box's position, and the overlap."""
        searched, found = self._last_search
        if searched != wanted:  # a rank wants the same box of every tensor that is sharded alike
            found = [
                (index, box, position, common)
                for index, box, position in self._index.near(wanted)
                if (common := overlap(box, wanted)) is not None
            ]
            self._last_search = (wanted, found)
        return found


class _Index:
    """Boxes in their order along the dimension that is cut the most, so that a search bisects."""

    def __init__(self, boxes: list[tuple[int, Box, int]], dimensions: int) -> None:
        self._boxes, self._dim = boxes, None
        if len(boxes) > 1:
            cuts = [len({box.start[dim] for _, box, _ in boxes}) for dim in range(dimensions)]
            self._dim = dim = cuts.index(max(cuts))
            boxes.sort(key=lambda entry: entry[1].start[dim])
            self._starts = [box.start[dim] for _, box, _ in boxes]
            self._reach = list(accumulate((b.start[dim] + b.size[dim] for _, b, _ in boxes), max))

    def near(self, wanted: Box) -> list[tuple[int, Box, int]]:
        """Return all the boxes that overlap `wanted`, and perhaps others."""
        if self._dim is None:
            return self._boxes
        start, stop = wanted.start[self._dim], wanted.start[self._dim] + wanted.size[self._dim]
        return self._boxes[bisect_right(self._reach, start) : bisect_left(self._starts, stop)]


@dataclass(frozen=True, eq=False)
class StoredTensor:
    dtype: str
    tiling: Tiling
    piece: Callable[[int], Piece]  # by index, on demand: opening one may cost a read

    @classmethod
    def of(
        cls, name: str, dtype: str, shape: Shape, pieces: Sequence[tuple[Region, Piece]]
    ) -> "StoredTensor":
        tiling = Tiling(name, shape, [region for region, _ in pieces])
        return cls(dtype, tiling, lambda index: pieces[index][1])

    @classmethod
    def whole(cls, name: str, dtype: str, shape: Shape, piece: Piece) -> "StoredTensor":
        return cls.of(name, dtype, shape, [(Box.whole(shape), piece)])

    @property
    def shape(self) -> Shape:
        return self.tiling.shape

    def fill(self, box: Box, out: Array) -> None:
        for index, held, position, common in self.tiling.search(box):
            piece = self.piece(index)
            has_whole_rows = common == box and held.size[1:] == box.size[1:]
            if has_whole_rows and not piece.strides and out.flags.c_contiguous:
                before = (box.start[0] - held.start[0]) * prod(box.size[1:]) if box.size else 0
                piece.read((position + before) * out.itemsize, bytes_of(out))
                return
            strides = piece.strides or strides_of(held.size)
            within = common.slices_in(held)
            first = position + sum(s.start * n for s, n in zip(within, strides, strict=True))
            place: Any = (*common.slices_in(box), ...)  # the dots keep a 0-d result an array
            _read_strided(piece.read, first, strides, out[place])


def _read_strided(read: ReadAt, first: int, strides: Shape, out: Array) -> None:
    """Fill `out` with the elements at `first + index * strides` of a piece."""
    dims = [dim for dim, size in enumerate(out.shape) if size > 1]
    in_order = strides_of(out.shape)
    if out.flags.c_contiguous and all(strides[dim] == in_order[dim] for dim in dims):
        read(first * out.itemsize, bytes_of(out))
        return
    reach = 1 + sum((out.shape[dim] - 1) * strides[dim] for dim in dims)
    if reach * out.itemsize > CHUNK_BYTES:
        widest = max(dims, key=strides.__getitem__)
        half = out.shape[widest] // 2
        head, tail = np.split(out, [half], axis=widest)
        _read_strided(read, first, strides, head)
        _read_strided(read, first + half * strides[widest], strides, tail)
        return
    scratch = np.empty(reach, out.dtype)
    read(first * out.itemsize, bytes_of(scratch))
    steps = [stride * out.itemsize if dim in dims else 0 for dim, stride in enumerate(strides)]
    out[...] = np.ndarray(out.shape, out.dtype, scratch.data, strides=steps)


def from_array(array: Array) -> StoredTensor:
    """Wrap an array of booleans, 64-bit integers or doubles as a stored tensor."""
    data, dtype = array.tobytes(), {"b": "BOOL", "i": "I64", "f": "F64"}[array.dtype.kind]

    def read(offset: int, out: memoryview) -> None:
        out[:] = data[offset : offset + len(out)]

    return StoredTensor.whole("an array", dtype, array.shape, Piece(read))


def zeros(dtype: str, shape: Shape) -> StoredTensor:
    return StoredTensor.whole("zeros", dtype, shape, Piece(lambda _, out: np.asarray(out).fill(0)))


def bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def byte_size(tensor: Readable) -> int:
    return prod(tensor.shape) * dtypes.size_of(tensor.dtype)


def chunk_boxes(tensor: Readable) -> Iterator[Box]:
    return chunks_of(Box.whole(tensor.shape), CHUNK_BYTES // dtypes.size_of(tensor.dtype))


def read_raw(tensor: Readable, box: Box) -> Array:
    out = np.empty(box.size, f"u{dtypes.size_of(tensor.dtype)}")
    tensor.fill(box, out)
    return out


def have_same_bytes(first: Readable, second: Readable) -> bool:
    return first is second or (
        (first.dtype, first.shape) == (second.dtype, second.shape)
        and all(np.array_equal(read_raw(first, b), read_raw(second, b)) for b in chunk_boxes(first))
    )


def read_numbers(tensor: Readable, box: Box) -> Array:
    flat = read_raw(tensor, box).reshape(-1)  # NumPy turns 0-d results into scalars
    return dtypes.to_numbers(flat, tensor.dtype).reshape(box.size)


def share_of(box: Box, bits: Array) -> int:
    """Sum each element's bits, times an odd number for each of its indices, modulo 2**64."""
    total = _mix(bits.astype(np.uint64).reshape(*box.size, 1))[..., 0]
    for axis in reversed(range(len(box.size))):
        indices = np.arange(box.start[axis], box.start[axis] + box.size[axis], dtype=np.uint64)
        total = total @ (_mix(indices + np.uint64((axis + 1) << 48)) | np.uint64(1))
    return int(total)


def digests_of(ranks: Iterable[Omitted]) -> dict[str, str]:
    """Add up each tensor's shares. Equal replicas count once, and unequal ones spoil the digest."""
    pieces: dict[tuple[str, Shape], set[tuple[Region, int]]] = defaultdict(set)
    for omitted in ranks:
        for name, (shape, shares) in omitted.items():
            pieces[name, shape].update(shares.items())
    return {
        name: f"{'x'.join(map(str, shape))}:{sum(share for _, share in own) % (1 << 64):016x}"
        for (name, shape), own in sorted(pieces.items(), key=lambda item: item[0])
    }


def digest_of(tensor: Readable) -> str:
    shares: Shares = {box: share_of(box, read_raw(tensor, box)) for box in chunk_boxes(tensor)}
    return digests_of([{"": (tensor.shape, shares)}])[""]


def _mix(values: Array) -> Array:
    values *= np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> np.uint64(32)
    return values
