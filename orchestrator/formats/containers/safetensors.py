"""Headers of safetensors files.

The safetensors library reads and writes whole tensors through a framework. We stream byte ranges,
so we handle the header ourselves; the tests open our files with the library.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

from orchestrator.errors import CheckpointError, DamageError, parsing
from orchestrator.formats import limits
from orchestrator.storage import Location
from orchestrator.tensors import dtypes
from orchestrator.tensors.pieces import Piece, StoredTensor
from orchestrator.tensors.regions import Shape

_LENGTH_BYTES = 8
_OPENING_BYTES = 32 << 10  # enough for most headers, which then take one read


class Slot(NamedTuple):
    dtype: str
    shape: Shape
    start: int  # bytes from the beginning of the file
    stop: int


@dataclass(frozen=True)
class Header:
    raw: bytes
    slots: dict[str, Slot]  # in the order of their data
    metadata: Mapping[str, str]

    @cached_property
    def file_size(self) -> int:
        return max((slot.stop for slot in self.slots.values()), default=len(self.raw))


def build_header(
    tensors: Iterable[tuple[str, str, Shape]], metadata: Mapping[str, str], alignment: int = 8
) -> Header:
    """Lay out (name, dtype, shape) triples, widest elements first so that all are aligned."""
    entries: dict[str, Any] = {"__metadata__": dict(metadata)}
    position = 0
    for name, dtype, shape in sorted(tensors, key=lambda tensor: -dtypes.size_of(tensor[1])):
        stop = position + prod(shape) * dtypes.size_of(dtype)
        if bits := dtypes.PACKED_BITS.get(dtype):
            shape = (*shape[:-1], shape[-1] * 8 // bits)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (position, stop)}
        position = stop
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % alignment)
    return _header(len(text).to_bytes(_LENGTH_BYTES, "little") + text, entries)


def read_header(file: Location, start: int = 0) -> Header:
    """Read and check a header that begins at byte `start`. Its slots count from there."""
    size = file.size() - start
    opening = file.read(start, min(max(size, 0), _OPENING_BYTES))

    def read(at: int, length: int) -> bytes:
        is_there = at + length <= len(opening)
        return opening[at : at + length] if is_there else file.read(start + at, length)

    return _parse(str(file), size, read)


def _parse(file: str, size: int, read: Callable[[int, int], bytes]) -> Header:
    prefix = read(0, _LENGTH_BYTES)
    length = int.from_bytes(prefix, "little")
    if length > min(size - _LENGTH_BYTES, limits.METADATA_BYTES):
        raise DamageError(
            f"{file} is cut short or not a safetensors file: its header claims {length:,} bytes"
        )
    text = read(_LENGTH_BYTES, length)
    with parsing(f"the header of {file}"):
        header = _header(prefix + text, limits.parse_json(text))
        position = len(header.raw)
        for name, slot in header.slots.items():
            length = prod(slot.shape) * dtypes.size_of(slot.dtype)
            if (slot.start, slot.stop) != (position, position + length):
                raise ValueError(f"the bytes of {name!r} do not fit its shape and place")
            position = slot.stop
    if size != position:
        fault = "is cut short" if size < position else "has extra bytes"
        raise DamageError(f"{file} {fault}: it holds {size:,} bytes instead of {position:,}")
    return header


def piece_in(file: Location, slot: Slot, start: int = 0) -> Piece:
    return Piece(lambda offset, out: file.read_into(start + slot.start + offset, out))


def tensors_in(name: str, data: bytes) -> dict[str, StoredTensor]:
    """Return the tensors of a small file that is already in memory."""

    def read(start: int, offset: int, out: memoryview) -> None:
        out[:] = memoryview(data)[start + offset : start + offset + len(out)]

    header = _parse(name, len(data), lambda offset, length: data[offset : offset + length])
    return {
        key: StoredTensor.whole(key, slot.dtype, slot.shape, Piece(partial(read, slot.start)))
        for key, slot in header.slots.items()
    }


def _header(raw: bytes, entries: dict[str, Any]) -> Header:
    metadata = dict(entries.pop("__metadata__", None) or {})
    limits.check_count(len(entries))
    slots = {}
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        start, stop = limits.integers(entry["data_offsets"])
        shape = _in_elements(name, entry["dtype"], limits.shape(entry["shape"]))
        slots[name] = Slot(entry["dtype"], shape, len(raw) + start, len(raw) + stop)
    return Header(raw, slots, metadata)


def _in_elements(name: str, dtype: str, shape: Shape) -> Shape:
    """Convert the shape of a packed tensor from values, as a header counts, to bytes."""
    if not (bits := dtypes.PACKED_BITS.get(dtype)):
        return shape
    if shape[-1] * bits % 8:
        raise CheckpointError(f"{name!r} has rows that end within a byte, which is not supported")
    return (*shape[:-1], shape[-1] * bits // 8)
