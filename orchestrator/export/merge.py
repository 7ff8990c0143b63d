"""Folds LoRA, DoRA and trained tokens into the base model's weights, a box at a time."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from orchestrator.errors import CheckpointError
from orchestrator.libraries.hf_names import base_name, base_names
from orchestrator.libraries.recipe import NARROW, Recipe
from orchestrator.tensors import dtypes
from orchestrator.tensors.derived import Concat, cast, narrow
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.pieces import Readable, chunk_boxes, read_numbers
from orchestrator.tensors.regions import Box, Shape


def merge_adapters(
    stored: Mapping[str, Readable], recipe: Recipe, dtype: str | None
) -> tuple[dict[str, Readable], dict[str, str]]:
    """Return the merged tensors under the base model's names, and the name each had in PEFT.

    A sum into a 16-bit weight is rounded straight to `dtype`, if the export has one.
    """
    recipe.check_mergeable()
    sources = base_names(stored, recipe.active_adapters)
    tensors = {name: stored[source] for name, source in sources.items()}
    for layer, folds in (recipe.folds or {}).items():
        for adapter, scale, is_transposed, parameter, rows in folds:
            name = base_name(f"{layer}.{parameter}")
            if rows:
                values = stored[f"{layer}.trainable_tokens_delta.{adapter}"]
                table = cast(tensors[name], _sum_type(tensors[name], dtype), name)
                tensors[name] = _with_rows(table, rows, cast(values, table.dtype, name))
                continue
            down, up = (_factor(stored, layer, side, adapter) for side in "AB")
            delta = _Delta(up, down, float(scale), is_transposed, tensors[name].shape)
            if not delta.fits() or tensors[name].dtype not in dtypes.CASTABLE:
                raise CheckpointError(f"cannot merge: the adapter does not fit {name!r}")
            magnitude = stored.get(f"{layer}.lora_magnitude_vector.{adapter}.weight")
            dora = _Rescaling(stored[sources[name]], delta, magnitude) if magnitude else None
            tensors[name] = _Folded(name, tensors[name], dtype, delta, dora)
            if bias := stored.get(f"{layer}.lora_B.{adapter}.bias"):
                name = base_name(f"{layer}.bias")
                if name not in tensors:
                    raise CheckpointError(f"cannot merge: LoRA has a bias, but {layer!r} has none")
                tensors[name] = _Folded(name, tensors[name], dtype, _Scaled(bias, float(scale)))
    return tensors, sources


def _sum_type(base: Readable, wanted: str | None) -> str:
    return wanted if wanted and base.dtype in NARROW else base.dtype


def _factor(stored: Mapping[str, Readable], layer: str, side: str, adapter: str) -> Readable:
    linear = stored.get(f"{layer}.lora_{side}.{adapter}.weight")
    return linear or stored[f"{layer}.lora_embedding_{side}.{adapter}"]


def _with_rows(table: Readable, rows: Sequence[int], values: Readable) -> Readable:
    parts, done = [], 0
    for row, index in sorted((row % table.shape[0], index) for index, row in enumerate(rows)):
        parts += [narrow(table, 0, done, row - done), narrow(values, 0, index, 1)]
        done = row + 1
    return Concat([*parts, narrow(table, 0, done, table.shape[0] - done)], 0)


@lru_cache(maxsize=6)
def _whole(small: Readable) -> Array:
    """Read and cache a whole factor. Factors are small, and every box of a weight needs them."""
    values = read_numbers(small, Box.whole(small.shape))
    return values.astype(np.result_type(values, np.float32))


@dataclass(frozen=True)
class _Scaled:
    values: Readable
    scale: float

    def at(self, box: Box) -> Array:
        return _whole(self.values)[box.slices_in(Box.whole(self.values.shape))] * self.scale


@dataclass(frozen=True)
class _Delta:
    """`scale * up @ down`, for a matrix, a convolution's kernel or a stack of experts."""

    up: Readable
    down: Readable
    scale: float
    is_transposed: bool
    shape: Shape

    @property
    def has_experts(self) -> bool:
        return len(self.shape) > len(self.down.shape)

    def fits(self) -> bool:
        product = (self.up.shape[0], *self.down.shape[1:])
        expected = self.shape[self.has_experts :]
        has_rank = prod(self.up.shape[1:]) == self.down.shape[0]
        return has_rank and expected == (product[::-1] if self.is_transposed else product)

    def at(self, box: Box) -> Array:
        up, down = _whole(self.up), _whole(self.down)
        where = box.slices_in(Box.whole(self.shape))
        if self.has_experts:  # PEFT lays the experts' factors side by side
            experts, rows, columns = where
            left = up.reshape(len(up), -1, self.shape[0]).transpose(2, 0, 1)[experts]
            right = down.reshape(self.shape[0], -1, down.shape[1])[experts]
            if self.is_transposed:
                left, right = right.transpose(0, 2, 1), left.transpose(0, 2, 1)
            product: Array = np.ascontiguousarray(left[:, rows]) @ right[:, :, columns]
        else:
            left, right = (down.T, up.T) if self.is_transposed else (up.reshape(len(up), -1), down)
            product = np.tensordot(left[where[0]], right[(slice(None), *where[1:])], 1)
        return product * self.scale


@dataclass
class _Rescaling:
    """DoRA's scaling of each output to a trained length. Finding the old lengths takes a pass."""

    base: Readable
    delta: _Delta
    magnitude: Readable
    _factors: Array | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def at(self, box: Box) -> Array:
        axis = int(self.delta.is_transposed)
        others = tuple(dim for dim in range(len(box.size)) if dim != axis)
        with self._lock:
            if self._factors is None:
                squares = np.zeros(self.base.shape[axis])
                for each in chunk_boxes(self.base):
                    values = read_numbers(self.base, each) + self.delta.at(each)
                    squares[_span(each, axis)] += np.square(values).sum(others, np.float64)
                magnitude = _whole(self.magnitude).reshape(-1)
                self._factors = (magnitude / np.sqrt(squares)).astype(magnitude.dtype)
        return np.expand_dims(self._factors[_span(box, axis)], others)


def _span(box: Box, axis: int) -> slice:
    return slice(box.start[axis], box.start[axis] + box.size[axis])


@dataclass(frozen=True, eq=False)
class _Folded:
    name: str
    base: Readable
    wanted: str | None
    delta: _Delta | _Scaled
    rescaling: _Rescaling | None = None

    @property
    def dtype(self) -> str:
        return _sum_type(self.base, self.wanted)

    @property
    def shape(self) -> Shape:
        return self.base.shape

    def fill(self, box: Box, out: Array) -> None:
        total: Any = read_numbers(self.base, box) + self.delta.at(box)
        total = total * self.rescaling.at(box) if self.rescaling else total
        out[...] = dtypes.round_to(total, self.dtype, self.name)
