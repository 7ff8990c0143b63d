"""Geometry: the parts of a tensor that a rank or a file can hold."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]

# Checking a tiling doubles in cost with each dimension that a box is cut along.
_MAX_CUT_DIMENSIONS = 8


class Box(NamedTuple):
    """A rectangular block, as DTensor and XLA shard."""

    start: Shape
    size: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    def slices_in(self, outer: "Box") -> tuple[slice, ...]:
        """Return where this box lies in an array that holds `outer`."""
        return tuple(
            slice(start - origin, start - origin + size)
            for start, size, origin in zip(self.start, self.size, outer.start, strict=True)
        )

    def narrow(self, dim: int, offset: int, length: int) -> "Box":
        start, size = list(self.start), list(self.size)
        start[dim] += offset
        size[dim] = length
        return Box(tuple(start), tuple(size))


class Span(NamedTuple):
    """A range of the flattened tensor, as ZeRO and flat FSDP shard."""

    start: int
    stop: int

    @property
    def size(self) -> Shape:
        return (self.stop - self.start,)


Region = Box | Span


@lru_cache(maxsize=1024)
def strides_of(shape: Shape) -> Shape:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


def index_at(position: int, shape: Shape) -> Shape:
    """Return the index of the element at `position` of the flattened tensor."""
    return tuple(position // s % n for s, n in zip(strides_of(shape), shape, strict=True))


def overlap(first: Box, second: Box) -> Box | None:
    start, size = [], []
    for a, a_size, b, b_size in zip(*first, *second, strict=True):
        low, high = max(a, b), min(a + a_size, b + b_size)
        if low >= high:
            return None
        start.append(low)
        size.append(high - low)
    return Box(tuple(start), tuple(size))


def boxes_of(region: Region, shape: Shape) -> Iterator[tuple[Box, int]]:
    """Cut `region` into non-empty boxes, each with its first element's position in the region."""
    if isinstance(region, Box):
        if prod(region.size):
            yield region, 0
        return
    if not shape:
        if region.start < region.stop:
            yield Box((), ()), 0
        return
    strides = strides_of(shape)
    position = region.start
    while position < region.stop:
        index, left = index_at(position, shape), region.stop - position
        # The outermost dimension along which whole blocks can be taken from here.
        dim = next(
            d for d, stride in enumerate(strides) if not position % stride and stride <= left
        )
        blocks = min(left // strides[dim], shape[dim] - index[dim])
        yield Box(index, (1,) * dim + (blocks, *shape[dim + 1 :])), position - region.start
        position += blocks * strides[dim]


def chunks_of(box: Box, limit: int) -> Iterator[Box]:
    """Cut `box` into boxes of at most `limit` elements that follow each other in row order."""
    count = prod(box.size)
    if count <= limit:
        if count:
            yield box
        return
    dim = next(d for d, size in enumerate(box.size) if size > 1)
    length = box.size[dim]
    rows = max(1, limit // (count // length))
    for offset in range(0, length, rows):
        yield from chunks_of(box.narrow(dim, offset, min(rows, length - offset)), limit)


def tiling_error(shape: Shape, regions: Sequence[Region]) -> str | None:
    """Say why `regions` do not cover each element of `shape` exactly once, or None if they do."""
    for region in regions:
        if not fits(region, shape):
            return f"a piece at {region} lies outside its shape {list(shape)}"
    if not prod(shape):
        return None
    if all(isinstance(region, Span) for region in regions):
        boxes = [Box((s.start,), s.size) for s in regions if isinstance(s, Span) and s.size[0]]
        shape = (prod(shape),)
    else:
        boxes = [box for region in regions for box, _ in boxes_of(region, shape)]
    if _are_slices(shape, boxes):
        return None

    # A box adds 1 from its first corner on, and takes it back past each of its far faces. The
    # cover is exact when all such corners cancel, but for the origin.
    corners: Counter[Shape] = Counter({(0,) * len(shape): -1})
    for box in boxes:
        edges = [
            [(start, 1), (start + size, -1)] if start + size < length else [(start, 1)]
            for start, size, length in zip(*box, shape, strict=True)
        ]
        if sum(len(edge) > 1 for edge in edges) > _MAX_CUT_DIMENSIONS:
            return f"it is cut along more than {_MAX_CUT_DIMENSIONS} dimensions"
        for corner in product(*edges):
            corners[tuple(at for at, _ in corner)] += prod(sign for _, sign in corner)
    first = min((corner for corner, count in corners.items() if count), default=None)
    if first is None:
        return None
    fault = "no piece covers" if corners[first] < 0 else "pieces overlap at"
    return f"{fault} element {list(first)} of {list(shape)}"


def _are_slices(shape: Shape, boxes: Sequence[Box]) -> bool:
    """Test quickly for the usual cover: as large as the whole, and apart along one axis."""
    if sum(prod(box.size) for box in boxes) != prod(shape):
        return False
    axis = next((dim for dim, size in enumerate(boxes[0].size) if size != shape[dim]), None)
    if axis is None:
        return True
    edges = sorted((box.start[axis], box.size[axis]) for box in boxes)
    return all(start + size <= following for (start, size), (following, _) in pairwise(edges))


def fits(region: Region, shape: Shape) -> bool:
    if isinstance(region, Span):
        return 0 <= region.start <= region.stop <= prod(shape)
    if not len(region.start) == len(region.size) == len(shape):
        return False
    for start, size, length in zip(*region, shape, strict=True):
        if start < 0 or size < 0 or (size and start + size > length):
            return False
    return True
