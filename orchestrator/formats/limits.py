"""Bounds on what a checkpoint may claim. All lie far above real use, and raise ValueError."""

import json
from collections.abc import Iterable
from math import prod
from typing import Any

from orchestrator.errors import DamageError
from orchestrator.storage import Location
from orchestrator.tensors.regions import Shape

METADATA_BYTES = 256 << 20
TENSORS = 2_000_000
DIMENSIONS = 16
ELEMENTS = 1 << 48
EXPANDED_ELEMENTS = 1 << 28
NESTING = 100

_USUAL_BYTES = 1 << 20


def read_small(file: Location) -> bytes:
    """A file that is parsed in memory. Most take an object store one request."""
    if len(opening := file.opening(_USUAL_BYTES)) < _USUAL_BYTES:
        return opening
    if (size := file.size()) > METADATA_BYTES:
        raise DamageError(f"{file} is larger than the limit of {METADATA_BYTES >> 20} MiB")
    return file.read(0, size)


def parse_json(text: bytes | str) -> Any:
    return json.loads(text, object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise ValueError("a name appears twice")
    return mapping


def check_count(count: int) -> None:
    if count > TENSORS:
        raise ValueError(f"more than the limit of {TENSORS:,} tensors")


def integers(values: Iterable[Any]) -> tuple[int, ...]:
    checked = tuple(values)
    for value in checked:
        if type(value) is not int or not 0 <= value < 1 << 63:
            raise ValueError("expected whole numbers from 0 up")
    return checked


def shape(values: Iterable[Any]) -> Shape:
    sizes = integers(values)
    if len(sizes) > DIMENSIONS or prod(filter(None, sizes)) > ELEMENTS:
        raise ValueError(f"a shape is past the limit of {DIMENSIONS} dimensions or 2^48 elements")
    return sizes


def check_expansion(elements: int, stored_bytes: int) -> None:
    """Strides of zero let a few bytes stand for a tensor of any size."""
    if elements > max(stored_bytes, EXPANDED_ELEMENTS):
        raise ValueError(f"a tensor repeats {stored_bytes} bytes into {elements:,} elements")
