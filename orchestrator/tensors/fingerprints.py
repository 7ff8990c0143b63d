"""Condenses tensors on their own devices, to compare them without moving them.

A fingerprint tells whether two tensors are the same, and a sketch how far apart they are. Each is a
product with random numbers, which reads a tensor once and writes next to nothing.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from orchestrator.tensors.devices import flat_parts, raw_array
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.host_memory import to_host_together
from orchestrator.tensors.pieces import CHUNK_BYTES, bytes_of
from orchestrator.tensors.regions import Shape

_PART_BYTES = 64 << 20  # of a strided tensor, so much is copied on its device at a time
# A changed row keeps all eight sums by a chance of 2^-64. No sum is too large for float32.
_ROW_BYTES, _SUMS = 1024, 8
_ROWS, _ALIGNMENT = 32, 16  # cuBLAS needs multiples of these, of rows and of addresses
_FEWEST_BLOCKS, _SHORTEST_BLOCK, _LONGEST_BLOCK = 256, 16, 4096  # in a sketch


def fingerprints(tensors: Sequence[Tensor]) -> list[bytes]:
    """Hash each tensor to eight bytes. A large one has another hash on a GPU than on the host."""
    on_devices = iter(_condense([each for each in tensors if not each.is_cpu], _sums_of_bytes))
    return [_hash(_host_parts(t) if t.is_cpu else next(on_devices)) for t in tensors]


class Sketch(NamedTuple):
    """One weighted sum for each block of a tensor, about as large as the block's values."""

    fingerprint: bytes  # of the sums, so it may miss a difference that they round away
    parts: Sequence[Tensor] = ()  # none for a tensor that is to be compared exactly

    def values(self) -> Array:
        if not self.parts:
            return np.frombuffer(self.fingerprint, np.uint8)
        return torch.cat([*self.parts]).double().numpy()


def sketches(tensors: Sequence[Tensor]) -> list[Sketch]:
    """Sketch tensors of 16, 32 or 64-bit floats."""
    return [Sketch(_hash(parts), parts) for parts in _condense(tensors, _sums_of_values)]


def sample_view(tensor: Tensor) -> Tensor:
    """View a few values from all over a tensor."""
    return tensor.detach().as_strided(*_sample_layout(tensor.shape, tensor.stride()))


@lru_cache(maxsize=4096)
def _sample_layout(shape: Shape, strides: Shape) -> tuple[list[int], list[int]]:
    steps = [size // (16 if len(shape) == 1 else 4) + 1 for size in shape]
    sizes = [-(-size // step) for size, step in zip(shape, steps, strict=True)]
    return sizes, [stride * step for stride, step in zip(strides, steps, strict=True)]


def _host_parts(tensor: Tensor) -> Iterable[Tensor]:
    return flat_parts(tensor, CHUNK_BYTES) if tensor.ndim else [tensor]


def _hash(parts: Iterable[Tensor]) -> bytes:
    state = xxhash.xxh3_64()
    for part in parts:
        state.update(bytes_of(raw_array(part)))
    return state.digest()


def _condense(
    tensors: Sequence[Tensor], sums: Callable[[Tensor], Iterator[Tensor]]
) -> list[list[Tensor]]:
    """Queue the work for all tensors, and only then wait for the results."""
    with torch._C._DisableAutocast():  # the caller may be inside `autocast`, on any device
        found = [[*sums(tensor)] for tensor in tensors]
    on_host = iter(to_host_together([*chain(*found)]))
    return [[*islice(on_host, len(own))] for own in found]


def _parts(tensor: Tensor, unit: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the elements in parts. Each is a multiple of `unit` to use at once, and a rest."""
    for part in flat_parts(tensor, CHUNK_BYTES if tensor.is_cpu else _PART_BYTES):
        cut = len(part) - len(part) % unit
        # A view would hold on to the buffer that a strided tensor was copied into.
        yield part[:cut], part[cut:] if tensor.is_contiguous() else part[cut:].clone()


def _sums_of_bytes(tensor: Tensor) -> Iterator[Tensor]:
    for whole, rest in _parts(tensor, _ROWS * _ROW_BYTES // tensor.element_size()):
        if len(whole):
            rows = whole.view(torch.int8).view(-1, _ROW_BYTES)
            rows = rows.clone() if rows.data_ptr() % _ALIGNMENT else rows
            yield from _sums_of_bytes(_multiply(rows))
        if len(rest):
            yield rest


def _multiply(rows: Tensor) -> Tensor:
    """Multiply in integers if the device can, and else get the same sums in floats."""
    keys, has_integers = _keys(rows.device)
    with suppress(RuntimeError):  # cuBLAS has no kernel for some shapes on some GPUs
        if has_integers:
            return torch._int_mm(rows, keys)
    return _multiply_in_floats(rows, keys)


def _multiply_in_floats(rows: Tensor, keys: Tensor) -> Tensor:
    pieces = rows.split(CHUNK_BYTES // _ROW_BYTES)
    return torch.cat([(piece.float() @ keys.float()).int() for piece in pieces])


@cache
def _keys(device: torch.device) -> tuple[Tensor, bool]:
    """Draw the matrix that rows are multiplied by, and try the device's integer product on it."""
    random = np.random.default_rng(0).integers(-128, 128, (_SUMS + _ROWS, _ROW_BYTES), np.int8)
    keys, rows = torch.from_numpy(random).to(device).split([_SUMS, _ROWS])
    with suppress(RuntimeError):
        return keys.T, torch._int_mm(rows, keys.T).equal(_multiply_in_floats(rows, keys.T))
    return keys.T, False


def _sums_of_values(tensor: Tensor) -> Iterator[Tensor]:
    length = min(_LONGEST_BLOCK, 1 << (tensor.numel() // _FEWEST_BLOCKS).bit_length() >> 1)
    if length < _SHORTEST_BLOCK:
        yield from flat_parts(tensor, _PART_BYTES)
        return
    for whole, rest in _parts(tensor, length):
        if len(whole):
            yield whole.view(-1, length) @ _weights(length, tensor.dtype, tensor.device)
        if len(rest):
            yield rest


@cache
def _weights(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Draw a block's weights. None is near zero, so each value counts, and so does its place."""
    random = np.random.default_rng(0)
    weights = random.uniform(0.5, 1.5, length) * random.choice([-1, 1], length) / length**0.5
    weights += (1 - weights.sum()) / length  # or a shift of all values might cancel out
    return torch.from_numpy(weights).to(dtype).to(device)
