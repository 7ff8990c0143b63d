"""What sharing a node's own disk with other jobs takes: locks, and the room that is left."""

import fcntl
import os
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from orchestrator.storage.local import LocalPath
from orchestrator.util import memory


class FolderLock:
    """Shows that a folder is in use. The kernel releases it however its process ends."""

    def __init__(self, folder: LocalPath) -> None:
        self._descriptor = os.open(folder.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False

    @classmethod
    def make(cls, folder: LocalPath) -> Self:
        """Make a folder that only this user can read, and take a shared lock on it."""
        while True:
            folder.parent.make_folder()
            with suppress(FileExistsError):
                os.mkdir(folder.path, 0o700)
            with suppress(FileNotFoundError):  # another job has just found it unused
                lock = cls(folder)
                fcntl.flock(lock._descriptor, fcntl.LOCK_SH)
                if os.path.samestat(os.fstat(lock._descriptor), os.stat(folder.path)):
                    return lock

    @contextmanager
    def exclusive(self) -> Iterator[bool]:
        """Give whether nobody else uses the folder. If so, nobody begins to within the block."""
        is_alone = False
        with suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_alone = True
        try:
            yield is_alone
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def release(self) -> None:
        if self._close.alive:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # a forked child has the descriptor too
            self._close()


def free_space(folder: LocalPath) -> int:
    """Return the bytes that fit. A file system in memory may promise more than the node has."""
    free = shutil.disk_usage(folder.path).free
    is_memory = (mount := folder.mount()) and mount.fstype == "tmpfs"
    return min(free, memory.total_and_free()[1]) if is_memory else free


def used_space(folder: LocalPath) -> int:
    """Return the bytes of the files below a folder. A file with several names counts once."""
    sizes = {}
    for parent, _, names in os.walk(folder.path):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.lstat(os.path.join(parent, name))
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def remove_if_empty(folder: LocalPath) -> None:
    with suppress(OSError):
        os.rmdir(folder.path)
