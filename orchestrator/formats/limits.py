"""Checks on untrusted files, and bounds on what a checkpoint may claim.

All bounds lie far above real use. A number that is past one raises ValueError.
"""

import json
from collections.abc import Iterable
from math import prod
from typing import Any

from orchestrator.errors import DamageError, parsing
from orchestrator.storage import Location
from orchestrator.tensors.regions import Shape

METADATA_BYTES = 256 << 20
TENSORS = 2_000_000
DIMENSIONS = 16
ELEMENTS = 1 << 48
EXPANDED_ELEMENTS = 1 << 28
NESTING = 100

_USUAL_BYTES = 1 << 20


def visible_names(folder: Location) -> list[str]:
    """List a folder without the `._NAME` files that macOS leaves on another system's disk."""
    return [name for name in folder.names() if not name.startswith("._")]


def read_small(file: Location) -> bytes:
    """Read a file that will be parsed in memory. Most cost an object store one request."""
    if len(opening := file.opening(_USUAL_BYTES)) < _USUAL_BYTES:
        return opening
    if (size := file.size()) > METADATA_BYTES:
        raise DamageError(f"{file} is larger than the limit of {METADATA_BYTES >> 20} MiB")
    return file.read(0, size)


def read_json(file: Location) -> Any:
    with parsing(file):
        return parse_json(read_small(file))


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
    """Refuse a huge tensor that strides of zero make out of a few bytes."""
    if elements > max(stored_bytes, EXPANDED_ELEMENTS):
        raise ValueError(f"a tensor repeats {stored_bytes} bytes into {elements:,} elements")


def check_not_lfs_pointer(file: Location) -> None:
    if file.is_file() and file.size() < 1024 and file.read().startswith(b"version https://git-lfs"):
        raise DamageError(
            f"{file} is a git-lfs pointer, and not the file itself. Run `git lfs pull` there."
        )


def check_is_file(file: Location) -> None:
    if not file.is_file():
        raise DamageError(f"{file} is {'a link to nothing' if file.is_link() else 'missing'}")
