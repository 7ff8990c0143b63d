"""Stores a file, or links an earlier checkpoint's if that has the same contents."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from orchestrator.control.progress import track_progress
from orchestrator.errors import DamageError
from orchestrator.formats.ours.shard import PAGE_BYTES, TABLE
from orchestrator.save.files import ShardFile, SmallFile
from orchestrator.storage import Location
from orchestrator.storage.base import Bytes
from orchestrator.tensors.pieces import CHUNK_BYTES

# Damage to a shared file hits every checkpoint that has it, which is not worth a small saving.
_MIN_LINK_BYTES = 256 << 10
# Each save reads back one of so many parts of a linked shard, so rot is passed on no more often.
TURNS = 8

Stretch = tuple[int, int]


def store(
    source: ShardFile | SmallFile, file: Location, earlier: Location | None, turn: int
) -> bool:
    """Returns whether `earlier` was linked, in place of writing. `turn` counts its links."""
    # The earlier file may be pruned just now, and not all storage can link.
    with suppress(OSError, DamageError):
        is_worth_it = earlier and source.size >= _MIN_LINK_BYTES and earlier.size() == source.size
        chunks = track_progress(source.chunks())
        if earlier and is_worth_it and _agree(earlier, chunks, _to_compare(source, turn)):
            earlier.link_to(file)
            return True
    file.write(track_progress(source.chunks()))
    return False


def _to_compare(source: ShardFile | SmallFile, turn: int) -> list[Stretch]:
    """A shard's table has the hashes of the live bytes, and so stands for them all."""
    if isinstance(source, SmallFile):
        return [(0, source.size)]
    start, stop = len(source.header.raw), source.header.slots[TABLE].start
    low, high = (start + (stop - start) * (turn % TURNS + n) // TURNS for n in (0, 1))
    # A changed file usually shows it in its first bytes, before anything is hashed.
    return [(0, start + PAGE_BYTES), (low, high), (stop, source.size)]


def _agree(file: Location, chunks: Iterable[Bytes], stretches: Sequence[Stretch]) -> bool:
    scratch, offset = np.empty(CHUNK_BYTES, np.uint8), 0
    for chunk in chunks:
        live = np.frombuffer(chunk, np.uint8)
        for start, stop in stretches:
            low, high = max(start - offset, 0), min(stop - offset, len(live))
            for at in range(low, high, CHUNK_BYTES):
                part = live[at : min(at + CHUNK_BYTES, high)]
                file.read_into(offset + at, (stored := scratch[: len(part)]).data)
                if not np.array_equal(part, stored):
                    return False
        offset += len(live)
    return True
