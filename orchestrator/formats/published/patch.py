"""A patch: the changes that turn a file into another of the same size.

The file is cut into frames, and read as 16-bit words. A change lists the gaps between the words
that differ, and by how much they do. Training moves few weights, each by a unit or two in the last
place, so the high bytes of both are nearly all zero. Each byte therefore has a plane of its own.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from orchestrator.errors import DamageError, parsing
from orchestrator.storage.base import Bytes
from orchestrator.tensors.dtypes import Array

FRAME_BYTES = 4 << 20
_ROW = np.dtype([("offset", "<u8"), ("length", "<u4"), ("words", "<u4"), ("size", "<u4")])
_COUNT_BYTES = 8
_GAP_PLANES, _PLANES = 3, 5
_MOST_CHANGES_IN_A_FRAME = 8


class Change(NamedTuple):
    """What has become of a range of the file, within one frame."""

    offset: int
    length: int
    words: int  # that differ. With 0, `data` is the range itself.
    data: Bytes


def ranges(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Cut part of a file into the ranges that `update` takes. An odd byte at an end is apart."""
    frames = range(start - start % FRAME_BYTES + FRAME_BYTES, stop, FRAME_BYTES)
    cuts = {start, start + start % 2, *frames, stop - stop % 2, stop}
    return pairwise(sorted(cut for cut in cuts if start <= cut <= stop))


def update(old: Array, new: Array, offset: int) -> Change | None:
    """Make the bytes `old` equal to `new`. The change may refer to `old`, which must then stay."""
    kind = "u1" if len(new) % 2 else "<u2"
    before, after = old.view(kind), new.view(kind)
    differs = before != after
    if not (count := np.count_nonzero(differs)):
        return None
    if count <= len(after) // 2:  # beyond that, coding takes long and saves little
        at = _where(differs, int(count))
        values = after.take(at)
        if len(data := _encode(at, values - before.take(at))) < len(new):
            before[at] = values
            return Change(offset, len(new), int(count), data)
    old[:] = new
    return Change(offset, len(new), 0, old.data)


def encode(changes: Sequence[Change]) -> list[Bytes]:
    """Give the chunks of a patch file: the number of changes, a row for each, and their data."""
    rows = np.array([(*change[:3], len(change.data)) for change in changes], _ROW)
    return [len(rows).to_bytes(_COUNT_BYTES, "little") + rows.tobytes(), *(c.data for c in changes)]


class Patch:
    """A patch file, which is not trusted. It is decoded a frame at a time, which bounds memory."""

    def __init__(self, name: str, data: bytes, file_size: int) -> None:
        self._name = name
        self._by_frame: dict[int, list[Change]] = {}
        with parsing(name):
            count = int.from_bytes(data[:_COUNT_BYTES], "little")
            if count > _MOST_CHANGES_IN_A_FRAME * -(-file_size // FRAME_BYTES):
                raise ValueError(f"it claims {count:,} changes")
            rows = np.frombuffer(data, _ROW, count, _COUNT_BYTES)
            done, at = 0, _COUNT_BYTES + rows.nbytes
            for offset, length, words, size in rows.tolist():
                frame = offset // FRAME_BYTES
                if (
                    not done
                    <= offset
                    < offset + length
                    <= min((frame + 1) * FRAME_BYTES, file_size)
                ):
                    raise ValueError("a change lies outside its frame, or out of order")
                if 2 * words > length or (not words and size != length):
                    raise ValueError("a change does not fit its range")
                change = Change(offset, length, words, memoryview(data)[at : at + size])
                self._by_frame.setdefault(frame, []).append(change)
                done, at = offset + length, at + size
            if at != len(data):
                raise ValueError(f"it holds {len(data):,} bytes instead of {at:,}")

    def apply(self, index: int, frame: Array) -> None:
        """Change the bytes of the frame at `index` in place."""
        for offset, length, words, data in self._by_frame.get(index, ()):
            target = frame[offset % FRAME_BYTES :][:length]
            with parsing(self._name):
                if words:
                    at, differences = _decode(data, words, self._name)
                    target.view("<u2")[at] += differences
                else:
                    target[:] = np.frombuffer(data, np.uint8)


def _where(flags: Array, count: int) -> Array:
    """Do `flatnonzero`, which is slow if under a tenth are set, on the groups that have any."""
    if len(flags) % 8 or 10 * count > len(flags):
        return np.flatnonzero(flags)
    groups = np.flatnonzero(flags.view(np.uint64) != 0)
    within = np.flatnonzero(flags.view(np.uint64).take(groups).view(bool))
    return groups.take(within >> 3) << 3 | within & 7


def _encode(at: Array, differences: Array) -> bytes:
    import zstandard  # only here, so that jobs which never publish can do without it

    gaps = (np.diff(at, prepend=-1) - 1).astype("<u4")
    signed = differences.view("<i2")
    zigzag = (signed << 1) ^ (signed >> 15)  # which makes a small negative number small
    # The planes are noise with skewed bytes, in which short matches cost more than they save.
    settings = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
    stream = zstandard.ZstdCompressor(compression_params=settings).compressobj(_PLANES * len(at))
    parts: list[bytes] = []
    for plane in (*_planes(gaps)[:_GAP_PLANES], *_planes(zigzag)):  # a block each, with its table
        parts += stream.compress(plane.tobytes()), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    return b"".join([*parts, stream.flush()])


def _decode(data: Bytes, words: int, name: str) -> tuple[Array, Array]:
    import zstandard

    try:
        if zstandard.frame_content_size(data) != _PLANES * words:  # which is what it allocates
            raise ValueError("a change claims the wrong size")
        raw = zstandard.ZstdDecompressor().decompress(data)
    except zstandard.ZstdError as error:
        raise DamageError(f"{name} is damaged: {error}") from None
    planes = np.frombuffer(raw, np.uint8).reshape(_PLANES, words)
    gaps, zigzag = _joined(planes[:_GAP_PLANES], "<u4"), _joined(planes[_GAP_PLANES:], "<u2")
    return np.cumsum(gaps + 1, dtype=np.int64) - 1, (zigzag >> 1) ^ -(zigzag & 1)


def _planes(numbers: Array) -> Array:
    return numbers.view(np.uint8).reshape(len(numbers), -1).T


def _joined(planes: Array, dtype: str) -> Array:
    numbers = np.zeros(planes.shape[1], dtype)
    _planes(numbers)[: len(planes)] = planes
    return numbers
