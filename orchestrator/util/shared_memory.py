"""Memory that another process of the machine can open, and then keep when its maker is killed.

It is a memfd. That is freed with its last holder, and does not count against /dev/shm, which is
small in containers.
"""

import ctypes
import errno
import os
import weakref
from typing import NamedTuple, Self

_MFD_CLOEXEC = 1
LIBC = ctypes.CDLL(None, use_errno=True)  # conda's builds of Python lack `os.memfd_create`


class Reference(NamedTuple):
    process: int
    descriptor: int
    inode: int  # the other two numbers are used again


class SharedMemory:
    def __init__(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.descriptor = descriptor
        self.reference = Reference(os.getpid(), descriptor, os.fstat(descriptor).st_ino)

    @classmethod
    def create(cls, size: int) -> Self:
        descriptor = LIBC.memfd_create(b"orchestrator-snapshot", _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.ftruncate(descriptor, size)
        return cls(descriptor)

    @classmethod
    def open(cls, reference: Reference) -> Self:
        """For reading."""
        path = f"/proc/{reference.process}/fd/{reference.descriptor}"
        memory = cls(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        if memory.reference.inode != reference.inode:
            raise FileNotFoundError(errno.ENOENT, "This memory has been freed", path)
        return memory

    def write(self, offset: int, data: bytes | memoryview) -> None:
        """It grows as needed."""
        left = memoryview(data)
        while left:
            count = os.pwrite(self.descriptor, left, offset)
            left, offset = left[count:], offset + count

    def read_into(self, offset: int, out: memoryview) -> None:
        while out:
            if not (count := os.preadv(self.descriptor, [out], offset)):
                raise OSError(errno.EIO, "This memory is cut short")
            out, offset = out[count:], offset + count
