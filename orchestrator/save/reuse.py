"""Stores a file, or links the last checkpoint's if that has the very same bytes."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from orchestrator.control.progress import track_progress
from orchestrator.errors import DamageError
from orchestrator.save.files import ShardFile, SmallFile
from orchestrator.storage import Location
from orchestrator.storage.base import Bytes
from orchestrator.tensors.pieces import CHUNK_BYTES

# Damage to a shared file hits every checkpoint that has it, which is not worth a small saving.
_MIN_LINK_BYTES = 256 << 10


def store(source: ShardFile | SmallFile, file: Location, earlier: Location | None) -> bool:
    """Returns whether `earlier` was linked, in place of writing."""
    # The earlier file may be pruned just now, and not all storage can link.
    with suppress(OSError, DamageError):
        is_worth_it = earlier and source.size >= _MIN_LINK_BYTES and earlier.size() == source.size
        if earlier and is_worth_it and _has_same_bytes(earlier, track_progress(source.chunks())):
            earlier.link_to(file)
            return True
    file.write(track_progress(source.chunks()))
    return False


def _has_same_bytes(file: Location, chunks: Iterable[Bytes]) -> bool:
    """By its bytes and not by its checksums, so that a file that has rotted is not passed on."""
    scratch = np.empty(CHUNK_BYTES, np.uint8)
    offset, length = 0, _MIN_LINK_BYTES  # a changed file usually shows it in its first bytes
    for chunk in chunks:
        left = np.frombuffer(chunk, np.uint8)
        while len(left):
            part, left = left[:length], left[length:]
            stored = scratch[: len(part)]
            file.read_into(offset, stored.data)
            if not np.array_equal(part, stored):
                return False
            offset += len(part)
            length = min(2 * length, CHUNK_BYTES)
    return True
