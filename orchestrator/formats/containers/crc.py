"""Checks a zip record's CRC-32 from reads that come in any order, so that it is read only once."""

import zlib
from collections.abc import Callable
from functools import lru_cache

from orchestrator.errors import DamageError
from orchestrator.storage import Location
from orchestrator.tensors.pieces import CHUNK_BYTES

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # polynomials are stored with their bits reversed


class ZipRecord:
    """A stretch of a file with a known CRC. No read counts until `verify_reads` passes."""

    def __init__(
        self,
        file: Location,
        name: str,
        find_start: Callable[[], int],
        size: int,
        crc: int,
        unverified: set["ZipRecord"],
    ) -> None:
        """The record stays in the set `unverified` from each read until it is checked."""
        self.size = size
        self._file = file
        self._name = name
        self._find_start, self._start = find_start, -1
        self._crc = crc  # 0 if there is none; see `Archive.has_crcs`
        self._passed: tuple[int, float | None] | None = None  # the file's size and time then
        self._unverified = unverified
        self._seen: dict[int, tuple[int, int]] = {}  # by offset: length and CRC

    def read(self, offset: int, out: memoryview) -> None:
        if offset + len(out) > self.size:
            raise DamageError(f"{self._file} is malformed: a tensor overruns {self._name!r}")
        self._file.read_into(self._located() + offset, out)
        if out and self._crc:
            if not self._passed:
                self._seen[offset] = (len(out), zlib.crc32(out))
            self._unverified.add(self)

    def verify_reads(self) -> None:
        """Check the CRC once, and later that the file was not rewritten, as `last.ckpt` is."""
        try:
            if self._passed and self._passed != self._stamp():
                raise DamageError(f"{self._file} has changed since it was opened; open it again")
            if self._crc and not self._passed and self._whole_crc() != self._crc:
                self._seen.clear()
                raise DamageError(
                    f"{self._file} is damaged: its record {self._name!r} fails its CRC"
                )
            self._passed = self._stamp()
        finally:
            self._unverified.discard(self)

    def _stamp(self) -> tuple[int, float | None]:
        return (self._file.size(), self._file.modified()) if self._file.is_local else (0, None)

    def _located(self) -> int:
        if self._start < 0:
            self._start = self._find_start()  # which costs a read
        return self._start

    def _whole_crc(self) -> int:
        position = crc = 0
        for stop in (*sorted(self._seen), self.size):
            while position < stop or position in self._seen:
                if position in self._seen:
                    length, part = self._seen[position]
                else:
                    length = min(stop - position, CHUNK_BYTES)
                    part = zlib.crc32(self._file.read(self._located() + position, length))
                crc = _multiply(crc, _shift(length)) ^ part
                position += length
        return crc


@lru_cache(maxsize=4096)
def _shift(length: int) -> int:
    """Return x ** (8 * length), by which appending `length` bytes multiplies a CRC."""
    if length <= 1:
        return _ONE >> 8 * length
    half = _shift(length // 2)
    return _multiply(_multiply(half, half), _shift(length % 2))


def _multiply(first: int, second: int) -> int:
    product = 0
    while first:
        if first & _ONE:
            product ^= second
        first = (first << 1) & 0xFFFFFFFF
        second = (second >> 1) ^ (_POLYNOMIAL if second & 1 else 0)
    return product
