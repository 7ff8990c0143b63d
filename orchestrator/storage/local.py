"""Local and mounted file systems. Comments say where a mount differs from a disk."""

import errno
import fcntl
import os
import re
import resource
import shutil
import socket
import stat
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import psutil

from orchestrator.errors import CheckpointError
from orchestrator.storage.base import COPY_BYTES, COPY_READERS, Bytes, Location
from orchestrator.util.memory import private_memory
from orchestrator.util.threads import prefetch_map
from orchestrator.util.waiting import track_progress

T = TypeVar("T")

_DIRECT = getattr(os, "O_DIRECT", 0)
_DIRECT_ALIGNMENT = 4096
# Starting write-back early keeps the final sync short, so a slow disk keeps showing progress.
_WRITE_BACK_EVERY = 64 << 20
# How mounts of object stores say that they lack an operation.
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV}
# How a mount may answer for a file that another host has just made, replaced or deleted.
_PERHAPS_STALE = {errno.ENOENT, errno.ESTALE, errno.EIO}
# What NFS and libfuse rename a deleted file to, for as long as it is open.
_DELETED = re.compile(r"\.(nfs|fuse_hidden)[0-9A-Fa-f]+")
_ABSENT = os.strerror(errno.ENOENT)
_READ = os.O_RDONLY | os.O_NONBLOCK
_UPLOAD_PAUSES = (0.05, 0.2, 0.75, 2, 7)  # seconds


@dataclass(frozen=True, repr=False)
class LocalPath(Location):
    is_node_local = True

    def names(self) -> list[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            return sorted(name for name in self._fresh(os.listdir) if not _DELETED.fullmatch(name))
        return []

    @property
    def is_local(self) -> bool:
        return True

    def is_folder(self) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):  # a disk that fails must raise
            return stat.S_ISDIR(self._fresh(os.stat).st_mode)
        return False

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def link_target(self) -> str:
        return os.readlink(self.path)

    def make_link(self, target: str) -> None:
        """Make this a symbolic link."""
        os.symlink(target, self.path)

    @contextmanager
    def try_lock(self) -> Iterator[bool]:
        """Yield whether this process has the file's lock, which its death would release."""
        with open(self.path, "a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_ours = True
            except BlockingIOError:
                is_ours = False
            yield is_ours

    def _status(self) -> os.stat_result:
        """Return this file's attributes. NFS asks its server for them only on an `open`."""
        cached = self._fresh(os.stat)
        if not stat.S_ISREG(cached.st_mode):  # reading a pipe or a device might never end
            raise IsADirectoryError(errno.EISDIR, "Not a regular file", str(self))
        with suppress(PermissionError):  # whoever reads it will say so
            return self._with_file(os.fstat)
        return cached

    def size(self) -> int:
        return self._status().st_size

    def modified(self) -> float:
        return self._status().st_mtime

    def has_other_names(self) -> bool:
        return self._status().st_nlink > 1

    def read_into(self, offset: int, out: memoryview) -> None:
        self._with_file(partial(self._fill, offset, out))

    def chunks(self) -> Iterator[bytes]:
        size = self.size()
        with self._open(_READ) as file:  # once, since a mount reads ahead for each descriptor
            for offset in range(0, size, COPY_BYTES):
                self._fill(
                    offset, out := memoryview(bytearray(min(COPY_BYTES, size - offset))), file
                )
                yield bytes(out)

    def write(self, chunks: Iterable[Bytes]) -> None:
        with self._open(os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
            writer = _Writer(file)
            for chunk in chunks:
                writer.write(memoryview(chunk))
            os.fsync(file)

    def write_from(self, source: Location, size: int) -> None:
        """Go through a few aligned buffers, which suit direct I/O and spare fresh pages."""
        turns = COPY_READERS + 1
        ring = memoryview(private_memory(min(size, turns * COPY_BYTES)))

        def read(offset: int) -> memoryview:
            out = ring[offset % (turns * COPY_BYTES) :][: min(COPY_BYTES, size - offset)]
            source.read_into(offset, out)
            return out

        with closing(prefetch_map(read, range(0, size, COPY_BYTES), COPY_READERS)) as chunks:
            self.write(track_progress(chunks))

    def send_to(self, connected: socket.socket, offset: int, length: int) -> None:
        with self._open(_READ) as file:
            send_file(connected, file, offset, length)

    def write_atomic(self, data: bytes) -> None:
        unfinished = self.parent / f"{self.name}.partial"
        unfinished.remove()
        unfinished.write([data])
        unfinished.move_to(self)
        self.parent.sync()

    def claim(self) -> bool:
        try:
            self.write([])
        except OSError as error:
            # gcsfuse tells the host that has lost only when that closes the file.
            if error.errno != errno.EEXIST and not (
                error.errno == errno.ESTALE and self.is_listed()
            ):
                raise
            return False
        self.parent.sync()
        return True

    def rename(self, target: Self) -> bool:
        try:
            target._create(partial(os.replace, self.path))
        except OSError as error:
            if error.errno not in {*_UNSUPPORTED, errno.EMFILE}:  # gcsfuse's answer for a folder
                raise
            return False
        return True

    def link_to(self, target: Self) -> None:
        target._create(partial(os.link, self.path))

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
            if stat.S_ISDIR(self._fresh(os.lstat).st_mode):
                shutil.rmtree(self.path, onerror=_unless_it_goes_by_itself)
            else:
                os.unlink(self.path)

    def check_mount(self) -> None:
        if (mount := self.mount()) and "nocto" in mount.opts.split(","):
            raise CheckpointError(
                f"{mount.mountpoint} is mounted with nocto, so a job would not notice a newer one "
                "that takes over its run. Mount it without that option."
            )

    def mount(self) -> Any:
        """Return psutil's description of the file system that this lies on, if it has one."""
        mounts = {f"{m.mountpoint.rstrip('/')}/": m for m in psutil.disk_partitions(all=True)}
        return mounts.get(max(filter(f"{self.path}/".startswith, mounts), key=len, default=""))

    def can_stage_beside(self) -> bool:
        if not self.is_folder():
            return True
        return not os.path.ismount(self.path) and os.access(self.parent.path, os.W_OK)

    def make_folder(self) -> None:
        try:
            self._create(os.mkdir)
        except FileExistsError:
            if not self.is_folder():
                raise
        self.parent.sync()

    def _create(self, call: Callable[[str], T]) -> T:
        """Make this entry by `call`, and the folders above it if that misses them."""
        with suppress(FileNotFoundError):
            return call(self.path)
        self.parent.make_folder()
        return call(self.path)

    def _fresh(self, call: Callable[[str], T]) -> T:
        """Call it on this path. If that fails, a listing makes a mount ask its server again."""
        try:
            return call(self.path)
        except OSError as error:
            if error.errno not in _PERHAPS_STALE:
                raise
            with suppress(PermissionError):  # a folder that may be entered, but not listed
                if not self.is_listed():
                    raise FileNotFoundError(errno.ENOENT, _ABSENT, self.path) from error
        return call(self.path)

    def _with_file(self, call: Callable[[int], T]) -> T:
        def attempt(_: str) -> T:
            with self._open(_READ) as file:
                return call(file)

        return self._fresh(attempt)

    def _fill(self, offset: int, out: memoryview, file: int) -> None:
        done = 0
        while done < len(out):
            count = os.preadv(file, [out[done:]], offset + done)
            if not count:
                raise self._cut_short(offset + len(out))
            done += count

    def _descriptor(self, flags: int) -> int:
        if flags & os.O_CREAT:
            return self._create(lambda path: os.open(path, flags, 0o666))
        for pause in _UPLOAD_PAUSES if flags == _READ else ():
            try:
                return os.open(self.path, flags)
            except PermissionError as error:
                if error.errno != errno.EPERM:  # as Mountpoint says while this host uploads it
                    raise
            time.sleep(pause)
        return os.open(self.path, flags)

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


def send_file(connected: socket.socket, file: int, offset: int, length: int) -> None:
    """Send a range of an open file, without a copy."""
    stop = offset + length
    while offset < stop:
        if not (count := os.sendfile(connected.fileno(), file, offset, stop - offset)):
            raise OSError(errno.EIO, "The file was cut short while it was sent")
        offset += count


def _unless_it_goes_by_itself(call: object, path: str, failure: Any) -> None:
    """NFS keeps an open file, and so its folder. On Mountpoint, a folder is only a prefix."""
    error = failure[1]
    is_deferred = call is os.rmdir and error.errno in (errno.EPERM, errno.ENOTEMPTY)
    is_gone = error.errno in (errno.ENOENT, errno.ESTALE)
    if not (is_deferred or is_gone or _DELETED.fullmatch(os.path.basename(path))):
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
                    self.descriptors[path] = os.open(path, _READ)
            if self.descriptors.get(path, 0) > limit // 2 > 0:
                os.close(self.descriptors.pop(path))
                break

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _OpenFiles, ()  # descriptors mean nothing to another process


def _close_all(descriptors: dict[str, int]) -> None:
    for descriptor in descriptors.values():
        with suppress(OSError):  # a mount that has gone says so here too
            os.close(descriptor)


@dataclass(frozen=True, repr=False)
class _OpenFolder(LocalPath):
    files: _OpenFiles = field(default_factory=_OpenFiles, compare=False)

    def _status(self) -> os.stat_result:
        return (
            self._with_file(os.fstat) if self.path in self.files.descriptors else super()._status()
        )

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
