"""Tensors that are cast, cut or joined from stored ones while they are read.

Cuts and joins can be written as JSON expressions. What a library does to a weight can then be done
again without the library.
"""

import operator
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from orchestrator.tensors import dtypes
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.pieces import Piece, Readable, StoredTensor, read_numbers
from orchestrator.tensors.regions import Box, Shape, Span, boxes_of, fits, overlap


@dataclass(frozen=True, eq=False)
class Cast:
    source: Readable
    dtype: str
    name: str | None

    @property
    def shape(self) -> Shape:
        return self.source.shape

    def fill(self, box: Box, out: Array) -> None:
        values = read_numbers(self.source, box).reshape(-1)
        if self.name is None:
            raw = dtypes.from_numbers(values, self.dtype)
        else:
            raw = dtypes.round_to(values, self.dtype, self.name, [self.source.dtype])
        out[...] = raw.reshape(box.size)


def cast(tensor: Readable, dtype: str | None, name: str | None = None) -> Readable:
    """Cast a tensor of floats. Integers, booleans and float8 stay as they are.

    Given the tensor's `name`, reading a value that overflows is an error. Without it, the value
    becomes infinite as in torch, which serves to compare with a cast that torch has made.
    """
    if dtype in (None, tensor.dtype) or tensor.dtype not in dtypes.CASTABLE:
        return tensor
    return Cast(tensor, str(dtype), name)


@dataclass(frozen=True, eq=False)
class WeightedSum:
    """A weighted sum of tensors of one shape, computed in double precision."""

    name: str
    parts: Sequence[Readable]
    weights: Sequence[float]
    dtype: str

    @property
    def shape(self) -> Shape:
        return self.parts[0].shape

    def fill(self, box: Box, out: Array) -> None:
        total = np.zeros(prod(box.size))
        for part, weight in zip(self.parts, self.weights, strict=True):
            total += np.multiply(read_numbers(part, box).reshape(-1), weight, dtype=np.float64)
        out[...] = dtypes.round_to(total, self.dtype, self.name).reshape(box.size)


@dataclass(frozen=True, eq=False)
class Part:
    """A box of another tensor, with the dimensions `dims` kept, in that order."""

    source: Readable
    box: Box
    dims: tuple[int, ...]

    def __post_init__(self) -> None:
        kept = {dim for dim, size in enumerate(self.box.size) if size != 1 or dim in self.dims}
        if not fits(self.box, self.source.shape) or sorted(self.dims) != sorted(kept):
            raise ValueError(f"{self.box} is not a part of the shape {list(self.source.shape)}")

    @property
    def dtype(self) -> str:
        return self.source.dtype

    @cached_property
    def shape(self) -> Shape:
        return tuple(self.box.size[dim] for dim in self.dims)

    def fill(self, box: Box, out: Array) -> None:
        wanted = self.box
        for dim, start, size in zip(self.dims, *box, strict=True):
            wanted = wanted.narrow(dim, start, size)
        dropped = [dim for dim in range(len(wanted.size)) if dim not in self.dims]
        self.source.fill(wanted, np.expand_dims(out.transpose(np.argsort(self.dims)), dropped))


def narrow(tensor: Readable, dim: int, start: int, length: int) -> Readable:
    dims = tuple(range(len(tensor.shape)))
    return Part(tensor, Box.whole(tensor.shape).narrow(dim, start, length), dims)


def permute(tensor: Readable, dims: Sequence[int]) -> Readable:
    return Part(tensor, Box.whole(tensor.shape), tuple(dims))


@dataclass(frozen=True, eq=False)
class Reshape:
    source: Readable
    shape: Shape

    def __post_init__(self) -> None:
        if prod(self.shape) != prod(self.source.shape):
            raise ValueError(f"a shape {list(self.source.shape)} cannot be {list(self.shape)}")

    @property
    def dtype(self) -> str:
        return self.source.dtype

    def fill(self, box: Box, out: Array) -> None:
        ours, theirs = _longer_than_one(self.shape), _longer_than_one(self.source.shape)
        if list(ours.values()) != list(theirs.values()):
            StoredTensor.whole("", self.dtype, self.shape, Piece(self._read_flat)).fill(box, out)
            return
        wanted = Box.whole(self.source.shape)
        for our, their in zip(ours, theirs, strict=True):
            wanted = wanted.narrow(their, box.start[our], box.size[our])
        added = [dim for dim in range(len(wanted.size)) if dim not in theirs]
        squeezed = out.squeeze(tuple(dim for dim in range(out.ndim) if dim not in ours))
        self.source.fill(wanted, np.expand_dims(squeezed, added))

    def _read_flat(self, offset: int, out: memoryview) -> None:
        flat = np.frombuffer(out, f"u{dtypes.size_of(self.dtype)}")
        first = offset // flat.itemsize
        for box, at in boxes_of(Span(first, first + len(flat)), self.source.shape):
            self.source.fill(box, flat[at : at + prod(box.size)].reshape(box.size))


def _longer_than_one(shape: Shape) -> dict[int, int]:
    return {dim: length for dim, length in enumerate(shape) if length != 1}


class Concat:
    def __init__(self, parts: Sequence[Readable], dim: int) -> None:
        self.dtype = max((part.dtype for part in parts), key=dtypes.size_of)
        self.parts, self.dim = [cast(part, self.dtype) for part in parts], dim
        self._starts = [0, *accumulate(part.shape[dim] for part in parts)]
        shapes = {Box.whole(part.shape).narrow(dim, 0, self._starts[-1]).size for part in parts}
        if len(shapes) > 1 or any(part.dtype != self.dtype for part in self.parts):
            raise ValueError("tensors of different shapes or types cannot be joined")
        (self.shape,) = shapes

    def fill(self, box: Box, out: Array) -> None:
        first = bisect_right(self._starts, box.start[self.dim]) - 1
        for part, start in zip(self.parts[first:], self._starts[first:], strict=False):
            if start >= box.start[self.dim] + box.size[self.dim]:
                break
            place = Box.whole(self.shape).narrow(self.dim, start, part.shape[self.dim])
            if common := overlap(place, box):
                within = common.narrow(self.dim, -start, common.size[self.dim])
                part.fill(within, out[common.slices_in(box)])


@dataclass(frozen=True, eq=False)
class Named:
    """A tensor's name, type and shape, without its values."""

    name: str
    dtype: str
    shape: Shape

    def fill(self, box: Box, out: Array) -> None:
        raise LookupError(f"{self.name!r} has no values")


def to_expression(tensor: Readable) -> Any:
    """Encode cuts and joins of `Named` tensors as JSON. Anything else raises LookupError."""
    match tensor:
        case Named():
            return tensor.name
        case Part():
            return ["part", to_expression(tensor.source), *tensor.box, tensor.dims]
        case Reshape():
            return ["reshape", to_expression(tensor.source), tensor.shape]
        case Concat():
            return ["concat", [to_expression(part) for part in tensor.parts], tensor.dim]
    raise LookupError(f"no expression for a {type(tensor).__name__}")


def from_expression(expression: Any, find: Callable[[str], Readable]) -> Readable:
    match expression:
        case str():
            return find(expression)
        case ["part", source, start, size, dims]:
            return Part(
                from_expression(source, find), Box(_sizes(start), _sizes(size)), _sizes(dims)
            )
        case ["reshape", source, shape]:
            return Reshape(from_expression(source, find), _sizes(shape))
        case ["concat", parts, dim]:
            return Concat([from_expression(part, find) for part in parts], *_sizes([dim]))
    raise ValueError("unknown expression")


def names_in(expression: Any) -> set[str]:
    if isinstance(expression, str):
        return {expression}
    sources = expression[1] if expression[0] == "concat" else [expression[1]]
    return set().union(*map(names_in, sources))


def _sizes(values: Any) -> Shape:
    sizes = tuple(map(operator.index, values))
    if min(sizes, default=0) < 0:
        raise ValueError("a size is negative")
    return sizes
