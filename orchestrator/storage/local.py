"""Local and mounted file systems."""

import errno
import fcntl
import os
import resource
import shutil
import stat
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from orchestrator.storage.base import Bytes, Location

_DIRECT = getattr(os, "O_DIRECT", 0)
_DIRECT_ALIGNMENT = 4096
# Starting write-back early keeps the final sync short, so a slow disk keeps showing progress.
_WRITE_BACK_EVERY = 64 << 20
# How mounts of object stores say that they lack an operation.
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV}


@dataclass(frozen=True, repr=False)
class LocalPath(Location):
    is_node_local = True

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return []

    @property
    def is_local(self) -> bool:
        return True

    def is_folder(self) -> bool:
        return Path(self.path).is_dir()  # unlike os.path, it raises for a disk that fails

    def is_link(self) -> bool:
        return Path(self.path).is_symlink()

    def size(self) -> int:
        status = os.stat(self.path)
        if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device might never end
            raise IsADirectoryError(errno.EISDIR, "Not a regular file", str(self))
        return status.st_size

    def modified(self) -> float:
        return os.stat(self.path).st_mtime

    def read_into(self, offset: int, out: memoryview) -> None:
        with self._open(os.O_RDONLY | os.O_NONBLOCK) as file:
            done = 0
            while done < len(out):
                count = os.preadv(file, [out[done:]], offset + done)
                if not count:
                    raise self._cut_short(offset + len(out))
                done += count

    def write(self, chunks: Iterable[Bytes]) -> None:
        self.parent._make_folder()
        with self._open(os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
            writer = _Writer(file)
            for chunk in chunks:
                writer.write(memoryview(chunk))
            os.fsync(file)

    def write_atomic(self, data: bytes) -> None:
        partial = self.parent / f"{self.name}.partial"
        partial.remove()
        partial.write([data])
        partial.move_to(self)
        self.parent.sync()

    def claim(self) -> bool:
        try:
            self.write([])
        except FileExistsError:
            return False
        self.parent.sync()
        return True

    def move_to(self, target: Self) -> None:
        target.parent._make_folder()
        try:
            os.replace(self.path, target.path)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            # Mounts that cannot rename show a file only once it is closed, which serves as well.
            super().move_to(target)

    def link_to(self, target: Self) -> None:
        target.parent._make_folder()
        os.link(self.path, target.path)

    def holding(self, names: Iterable[str]) -> Location:
        return _OpenFolder(self.path, files=_OpenFiles((self / name).path for name in names))

    def sync(self) -> None:
        try:
            with self._open(os.O_RDONLY) as folder:
                os.fsync(folder)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            if self.is_folder() and not self.is_link():
                shutil.rmtree(self.path, onerror=_unless_it_is_a_prefix)
            else:
                os.unlink(self.path)

    def can_stage_beside(self) -> bool:
        if not self.is_folder():
            return True
        return not os.path.ismount(self.path) and os.access(self.parent.path, os.W_OK)

    def _make_folder(self) -> None:
        if not self.is_folder():
            self.parent._make_folder()
            Path(self.path).mkdir(exist_ok=True)
            self.parent.sync()

    def _descriptor(self, flags: int) -> int:
        return os.open(self.path, flags, 0o666)

    @contextmanager
    def _open(self, flags: int) -> Iterator[int]:
        descriptor = self._descriptor(flags)
        try:
            yield descriptor
        except OSError as error:
            error.filename = error.filename or str(self)  # calls on a descriptor name no file
            raise
        finally:
            os.close(descriptor)


def _unless_it_is_a_prefix(call: object, path: str, failure: Any) -> None:
    """Ignore that Mountpoint for S3 refuses to delete a folder, which goes with its last file."""
    error = failure[1]
    if call is not os.rmdir or error.errno != errno.EPERM:
        raise error


class _OpenFiles:
    """Files held open until the last reference goes, using at most half of the descriptors."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self.descriptors: dict[str, int] = {}
        weakref.finalize(self, _close_all, self.descriptors)
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        for path in paths:
            with suppress(OSError):  # whoever reads it will say so
                if os.path.isfile(path):
                    self.descriptors[path] = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            if self.descriptors.get(path, 0) > limit // 2 > 0:
                os.close(self.descriptors.pop(path))
                break

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _OpenFiles, ()  # descriptors mean nothing to another process


def _close_all(descriptors: dict[str, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)


@dataclass(frozen=True, repr=False)
class _OpenFolder(LocalPath):
    files: _OpenFiles = field(default_factory=_OpenFiles, compare=False)

    def size(self) -> int:
        held = self.files.descriptors.get(self.path)
        return super().size() if held is None else os.fstat(held).st_size

    def _descriptor(self, flags: int) -> int:
        held = self.files.descriptors.get(self.path)
        return super()._descriptor(flags) if held is None else os.dup(held)


class _Writer:
    """Appends to a file, bypassing the page cache for as long as the chunks are aligned.

    That is faster, costs almost no CPU, and does not evict the training data.
    """

    def __init__(self, file: int) -> None:
        self._file = file
        self._unsynced = 0
        self._direct = bool(_DIRECT)
        if self._direct:
            try:
                fcntl.fcntl(file, fcntl.F_SETFL, _DIRECT)
            except OSError:
                self._direct = False

    def write(self, chunk: memoryview) -> None:
        while chunk:
            length = len(chunk)
            if self._direct:
                address = np.frombuffer(chunk, np.uint8).ctypes.data
                if address % _DIRECT_ALIGNMENT or length < _DIRECT_ALIGNMENT:
                    self._use_page_cache()
                else:
                    length -= length % _DIRECT_ALIGNMENT
            try:
                count = os.write(self._file, chunk[:length])
            except OSError as error:
                if not self._direct or error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                self._use_page_cache()
                continue
            chunk = chunk[count:]
            self._unsynced += 0 if self._direct else count
        if self._unsynced >= _WRITE_BACK_EVERY:
            # Mounts of object stores end the upload at a sync, so only hint at write-back.
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(self._file, 0, 0, os.POSIX_FADV_DONTNEED)
            self._unsynced = 0

    def _use_page_cache(self) -> None:
        fcntl.fcntl(self._file, fcntl.F_SETFL, 0)
        self._direct = False
