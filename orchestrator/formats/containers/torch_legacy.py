"""What `torch.save` wrote before 1.6, as on much of the Hub: five pickles, then the storages."""

import io
from collections.abc import Callable
from typing import Any

from orchestrator.errors import CheckpointError, DamageError
from orchestrator.formats import limits
from orchestrator.formats.containers import pickles
from orchestrator.storage import Location

_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_COUNT_BYTES = 8  # before each storage


def is_legacy(file: Location) -> bool:
    return _MAGIC in file.read(0, min(file.size(), 32))


def read(
    file: Location, item_size: Callable[[pickles.Stub], int]
) -> tuple[Any, dict[str, tuple[int, int]]]:
    """What was saved, and each storage's start and size, by its key."""
    ids: list[Any] = []
    (_, _, system, root, keys), position = _read_pickles(file, ids)
    if not system["little_endian"]:
        raise CheckpointError(f"{file} is big-endian, which is not supported")
    sizes = {}
    for _, kind, key, _, count, view in (each for each in ids if each[0] == "storage"):
        if view is not None:
            raise CheckpointError(f"{file} is from before torch 0.4; load it and save it again")
        sizes[key] = limits.integers([count])[0] * item_size(kind)
    storages = {}
    for key in keys:
        storages[key] = (position + _COUNT_BYTES, sizes[key])
        position += _COUNT_BYTES + sizes[key]
    if position > file.size():
        raise DamageError(f"{file} is cut short: it holds {file.size():,} bytes of {position:,}")
    return root, storages


def _read_pickles(file: Location, ids: list[Any]) -> tuple[list[Any], int]:
    """Nothing says where they end, so this tries ever longer heads of the file."""
    most, length = min(file.size(), limits.METADATA_BYTES), 1 << 18
    while True:
        head = io.BytesIO(file.read(0, min(length, most)))
        try:
            return [pickles.parse(head, ids) for _ in range(5)], head.tell()
        except ValueError:
            if length >= most or head.read(1):
                raise
            length *= 8
