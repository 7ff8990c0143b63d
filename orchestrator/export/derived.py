"""Tensors that are computed from stored ones while they are read."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.tensors import dtypes
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.pieces import Readable, read_numbers
from orchestrator.tensors.regions import Box, Shape


@dataclass(frozen=True, eq=False)
class Cast:
    source: Readable
    dtype: str

    @property
    def shape(self) -> Shape:
        return self.source.shape

    def fill(self, box: Box, out: Array) -> None:
        values = read_numbers(self.source, box).reshape(-1)
        out[...] = dtypes.from_numbers(values, self.dtype).reshape(box.size)


def cast(tensor: Readable, dtype: str | None) -> Readable:
    """Floats change type. Integers, booleans and float8 stay as they are."""
    if dtype in (None, tensor.dtype) or tensor.dtype not in dtypes.CASTABLE:
        return tensor
    return Cast(tensor, str(dtype))


@dataclass(frozen=True, eq=False)
class Part:
    """A box of another tensor, with the dimensions `dims` kept, in that order."""

    source: Readable
    box: Box
    dims: tuple[int, ...]

    @property
    def dtype(self) -> str:
        return self.source.dtype

    @property
    def shape(self) -> Shape:
        return tuple(self.box.size[dim] for dim in self.dims)

    def fill(self, box: Box, out: Array) -> None:
        wanted = self.box
        for dim, start, size in zip(self.dims, *box, strict=True):
            wanted = wanted.narrow(dim, start, size)
        dropped = [dim for dim in range(len(wanted.size)) if dim not in self.dims]
        self.source.fill(wanted, np.expand_dims(out.transpose(np.argsort(self.dims)), dropped))


@dataclass(frozen=True, eq=False)
class PlusProduct:
    """`base + scale * left @ right`."""

    base: Readable
    left: Readable
    right: Readable
    scale: float

    @property
    def dtype(self) -> str:
        return self.base.dtype

    @property
    def shape(self) -> Shape:
        return self.base.shape

    def fill(self, box: Box, out: Array) -> None:
        (row, column), (rows, columns) = box
        inner = self.left.shape[1]
        wide: Any = np.float64 if self.dtype == "F64" else np.float32
        left = read_numbers(self.left, Box((row, 0), (rows, inner))).astype(wide)
        right = read_numbers(self.right, Box((0, column), (inner, columns))).astype(wide)
        total = read_numbers(self.base, box) + (left @ right) * wide(self.scale)
        out[...] = dtypes.from_numbers(total, self.dtype)


def transposed(matrix: Readable) -> Readable:
    return Part(matrix, Box.whole(matrix.shape), (1, 0))
