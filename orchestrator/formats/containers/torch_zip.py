"""Files written by `torch.save`: a zip of one pickle and a record for each storage.

Before torch 1.6, and so on much of the Hub, a file was five pickles and then the storages.
"""

import io
import struct
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

from orchestrator.errors import CheckpointError, DamageError, format_names, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers import pickles
from orchestrator.formats.containers.crc import ZipRecord
from orchestrator.formats.containers.pickles import Stub
from orchestrator.storage import Location
from orchestrator.tensors import dtypes
from orchestrator.tensors.pieces import Piece, StoredTensor, read_numbers
from orchestrator.tensors.regions import Box, Region, Shape, Span, strides_of

_STORAGE_TYPES = {
    "Bool": "BOOL",
    "Byte": "U8",
    "Untyped": "U8",
    "Char": "I8",
    "Short": "I16",
    "Int": "I32",
    "Long": "I64",
    "BFloat16": "BF16",
    "Half": "F16",
    "Float": "F32",
    "Double": "F64",
    "ComplexFloat": "C64",
}
_BUILDERS = ("torch._utils._rebuild", "torch._tensor._rebuild")
_WRAP_A_TENSOR = {
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
}
_VALID_ELSEWHERE = {"torch.complex32", "torch.complex128", "torch.qint8", "torch.quint8"}
_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_COUNT_BYTES = 8  # before each storage, in the legacy format


@dataclass(frozen=True)
class ZipTensor:
    record: ZipRecord
    dtype: str
    offset: int  # in elements, like the strides
    shape: Shape
    strides: Shape

    def piece(self, skip: int = 0) -> Piece:
        start = (self.offset + skip) * dtypes.size_of(self.dtype)
        return Piece(lambda offset, out: self.record.read(start + offset, out), self.strides)

    def stored(self, name: str) -> StoredTensor:
        return StoredTensor.whole(name, self.dtype, self.shape, self.piece())

    def item(self) -> float:
        return float(read_numbers(self.stored("a scalar"), Box.whole(self.shape)).item())


class Concatenation:
    """Tensors seen as one flat sequence, such as the ranks' partitions of a buffer."""

    def __init__(self, parts: Sequence[ZipTensor]) -> None:
        for part in parts:
            dims = zip(part.shape, part.strides, strides_of(part.shape), strict=True)
            if part.dtype != parts[0].dtype or any(n > 1 and a != b for n, a, b in dims):
                raise ValueError("partitions differ in dtype or are not contiguous")
        self.dtype = parts[0].dtype
        self._parts = parts
        self._starts = [0, *accumulate(prod(part.shape) for part in parts)]
        self.size = self._starts[-1]

    def pieces(self, start: int, length: int, at: int = 0) -> list[tuple[Region, Piece]]:
        """Return up to `length` elements from `start`, as spans that begin at offset `at`."""
        pieces: list[tuple[Region, Piece]] = []
        for index in range(bisect_right(self._starts, start) - 1, len(self._parts)):
            low = max(start, self._starts[index])
            high = min(start + length, self._starts[index + 1])
            if low >= start + length:
                break
            read = self._parts[index].piece(low - self._starts[index]).read
            pieces.append((Span(at + low - start, at + high - start), Piece(read)))
        return pieces

    def stored(self, name: str, shape: Shape, start: int = 0) -> StoredTensor:
        return StoredTensor.of(name, self.dtype, shape, self.pieces(start, prod(shape)))


class Archive:
    """One `torch.save` file, or the byte range of a DCP file that holds one chunk."""

    def __init__(
        self, file: Location, unverified: set[ZipRecord], start: int = 0, size: int | None = None
    ) -> None:
        self.file = file
        self._unverified = unverified
        self._start = start
        self._size = file.size() if size is None else size
        self._records: dict[str, ZipRecord] = {}
        self._entries: dict[str, zipfile.ZipInfo] = {}
        self.has_crcs = False  # torch can be told to omit them, and its old format has none
        with parsing(file):
            is_old = size is None and is_legacy(file)
            self.root: Any = self._open_legacy() if is_old else self._open_zip()

    def _open_zip(self) -> Any:
        try:
            entries = zipfile.ZipFile(_Window(self.file, self._start, self._size)).infolist()
        except (zipfile.BadZipFile, NotImplementedError) as error:
            raise DamageError(
                f"{self.file} is cut short, damaged or not from torch.save ({error})"
            ) from None
        self._entries = {entry.filename.partition("/")[2]: entry for entry in entries}
        if "constants.pkl" in self._entries:
            raise CheckpointError(f"{self.file} is TorchScript; save the model's state_dict()")
        if "byteorder" in self._entries and self._read("byteorder") != b"little":
            raise CheckpointError(f"{self.file} is big-endian, which is not supported")
        self.has_crcs = bool(self._entries["data.pkl"].CRC)
        return pickles.parse(self._read("data.pkl"))

    def _open_legacy(self) -> Any:
        root, storages = _read_legacy(self.file)
        for key, (start, size) in storages.items():
            record = ZipRecord(self.file, key, partial(int, start), size, 0, self._unverified)
            self._records["data/" + key] = record
        return root

    def tensor(self, node: Any) -> ZipTensor | None:
        """Return the tensor that a node of `root` describes, or None if the node is no tensor."""
        if not isinstance(node, Stub) or not node.name.startswith(_BUILDERS):
            return None
        builder, arguments = node.name.rpartition(".")[2], node.arguments
        if builder in _WRAP_A_TENSOR:
            return self.tensor(arguments[0])
        if kind := wrapped_kind(node):
            raise CheckpointError(
                f"{self.file} holds a {kind}, of which a file has only one rank's part or a packed "
                "form. Name the folder of all ranks' files, or save plain tensors."
            )
        if builder == "_rebuild_from_type_v2":
            return self.tensor(Stub(arguments[0].name, arguments[2]))
        if builder not in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            raise CheckpointError(
                f"{self.file} holds a kind of tensor that we cannot read: {builder}"
            )
        storage, offset, shape, strides = arguments[:4]
        _, kind, key, *_ = storage.arguments
        dtype = dtype_of(arguments[6]) if builder.endswith("v3") else _stored_as(kind)
        (offset,) = limits.integers([offset])
        shape, strides = limits.shape(shape), limits.integers(strides)
        record = self._record("data/" + key)
        last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        if prod(shape) and (last + 1) * dtypes.size_of(dtype) > record.size:
            raise ValueError(f"a tensor of shape {list(shape)} overruns its storage")
        limits.check_expansion(prod(shape), record.size)
        return ZipTensor(record, dtype, offset, shape, strides)

    def require(self, node: Any) -> ZipTensor:
        if tensor := self.tensor(node):
            return tensor
        raise ValueError("expected a tensor")

    def verify(self) -> None:
        with parsing(self.file):
            for name in self._entries:
                self._record(name).verify_reads()

    def _read(self, name: str) -> bytes:
        record = self._record(name)
        if record.size > limits.METADATA_BYTES:
            raise ValueError(f"{name} is past the limit of {limits.METADATA_BYTES >> 20} MiB")
        data = bytearray(record.size)
        record.read(0, memoryview(data))
        record.verify_reads()
        return bytes(data)

    def _record(self, name: str) -> ZipRecord:
        if name not in self._records:
            entry = self._entries[name]
            if entry.compress_type != zipfile.ZIP_STORED:
                raise ValueError(f"{name!r} is compressed, which torch.save never does")
            if not 0 <= entry.header_offset <= self._size - _LOCAL_HEADER.size:
                raise ValueError(f"the record {name!r} lies outside the file")
            start = partial(self._find_start, name)
            record = ZipRecord(self.file, name, start, entry.file_size, entry.CRC, self._unverified)
            self._records.setdefault(name, record)
        return self._records[name]

    def _find_start(self, name: str) -> int:
        entry = self._entries[name]
        header = self.file.read(self._start + entry.header_offset, _LOCAL_HEADER.size)
        magic, *lengths = _LOCAL_HEADER.unpack(header)
        start = entry.header_offset + len(header) + sum(lengths)
        if magic != _MAGIC or start + entry.file_size > self._size:
            raise DamageError(
                f"{self.file} is malformed: the record {name!r} is not where the directory says"
            )
        return self._start + int(start)


class Archives:
    """The `torch.save` files that one source has opened, which are verified together."""

    def __init__(self) -> None:
        self._opened: list[Archive] = []
        self._unverified: set[ZipRecord] = set()

    def open(self, file: Location, start: int = 0, size: int | None = None) -> Archive:
        if size is None:
            limits.check_is_file(file)
        self._opened.append(archive := Archive(file, self._unverified, start, size))
        return archive

    def verify_reads(self) -> None:
        for record in list(self._unverified):
            record.verify_reads()

    def verify(self) -> None:
        for archive in self._opened:
            archive.verify()

    def unchecked(self) -> list[str]:
        names = {archive.file.name for archive in self._opened if not archive.has_crcs}
        return [_describe_without_crcs(names)] if names else []


def is_zip(file: Location, start: int = 0) -> bool:
    return file.read(start, len(_MAGIC)) == _MAGIC


def check_zip(file: Location) -> list[str]:
    """Check the CRCs of a zip whose contents are not needed. Return what could not be checked."""
    with parsing(file):
        try:
            archive = zipfile.ZipFile(_Window(file, 0, file.size()))
            if any(entry.file_size and not entry.CRC for entry in archive.infolist()):
                return [_describe_without_crcs([file.name])]
            record = archive.testzip()
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise DamageError(f"{file} is cut short or damaged ({error})") from None
    if record:
        raise DamageError(f"{file} is damaged: its record {record!r} fails its CRC")
    return []


def _describe_without_crcs(names: Iterable[str]) -> str:
    return (
        f"flipped bytes in {format_names(names)}, which torch.save wrote with CRCs turned off, or "
        "in its old format"
    )


def wrapped_kind(node: Stub) -> str | None:
    """Return the class name of a tensor that has no storage of its own, such as `DTensor`."""
    is_typed = node.name.endswith("._rebuild_from_type_v2") and node.arguments
    if is_typed and node.arguments[0].name.endswith("._rebuild_wrapper_subclass"):
        return str(node.arguments[1].name.rpartition(".")[2])
    return None


def _stored_as(kind: Stub) -> str:
    """Return the dtype that a storage class, such as `FloatStorage`, holds."""
    name = kind.name.rpartition(".")[2].removesuffix("Storage")
    if name not in _STORAGE_TYPES:
        raise CheckpointError(f"it has a {kind.name}, which safetensors cannot hold")
    return _STORAGE_TYPES[name]


def dtype_of(node: Stub) -> str:
    if dtype := dtypes.BY_TORCH_NAME.get(node.name.removeprefix("torch.")):
        return dtype
    if node.name in _VALID_ELSEWHERE:
        raise CheckpointError(f"it has a tensor of {node.name}, which safetensors cannot hold")
    raise ValueError(f"{node.name} is no dtype")


class _Window(io.RawIOBase):
    def __init__(self, file: Location, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (0, self._position, self._size)[whence]
        self._position = min(max(origin + offset, 0), self._size)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = self._size - self._position
        size = left if size is None or size < 0 else min(size, left)
        if size > limits.METADATA_BYTES:
            raise ValueError(
                f"its directory is past the limit of {limits.METADATA_BYTES >> 20} MiB"
            )
        self._position += size
        return self._file.read(self._start + self._position - size, size)


def is_legacy(file: Location) -> bool:
    return _LEGACY_MAGIC in file.read(0, min(file.size(), 32))


def _read_legacy(file: Location) -> tuple[Any, dict[str, tuple[int, int]]]:
    """Return the saved value of a legacy file, and each storage's start and size by its key."""
    ids: list[Any] = []
    (_, _, system, root, keys), position = _read_pickles(file, ids)
    if not system["little_endian"]:
        raise CheckpointError(f"{file} is big-endian, which is not supported")
    sizes = {}
    for _, kind, key, _, count, view in (each for each in ids if each[0] == "storage"):
        if view is not None:
            raise CheckpointError(f"{file} is from before torch 0.4; load it and save it again")
        sizes[key] = limits.integers([count])[0] * dtypes.size_of(_stored_as(kind))
    storages = {}
    for key in keys:
        storages[key] = (position + _COUNT_BYTES, sizes[key])
        position += _COUNT_BYTES + sizes[key]
    if position > file.size():
        raise DamageError(f"{file} is cut short: it holds {file.size():,} bytes of {position:,}")
    return root, storages


def _read_pickles(file: Location, ids: list[Any]) -> tuple[list[Any], int]:
    """Parse the five pickles. Their length is not stored, so this reads ever more of the file."""
    most, length = min(file.size(), limits.METADATA_BYTES), 1 << 18
    while True:
        head = io.BytesIO(file.read(0, min(length, most)))
        try:
            return [pickles.parse(head, ids) for _ in range(5)], head.tell()
        except ValueError:
            if length >= most or head.read(1):
                raise
            length *= 8
