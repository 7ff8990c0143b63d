"""Pinned host memory, which a GPU copies to and from without holding up the host."""

import ctypes
import mmap
import os
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from orchestrator.errors import CheckpointWarning
from orchestrator.tensors.devices import flat_parts, to_host
from orchestrator.tensors.streams import accelerators_of, copy_to_host, current_stream, has_streams
from orchestrator.util.shared_memory import LIBC, SharedMemory
from orchestrator.util.threads import spawn
from orchestrator.util.units import format_size

STAGING_BYTES = 32 << 20
_POPULATE_BYTES = 8 << 20  # training's own calls of mmap wait for each
_MADV_POPULATE_WRITE = 23
_ALIGNMENT = 16
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU
_RELAXED = 2  # cudaStreamCaptureModeRelaxed

_spare_staging: list["HostBuffer"] = []


def gpu_to_pin_for(tensors: Iterable[Tensor]) -> torch.device | None:
    """Only CUDA and ROCm can pin memory that torch has not allocated."""
    return next((device for device in accelerators_of(tensors) if device.type == "cuda"), None)


class HostBuffer:
    """Page-aligned memory, which direct I/O can write and a GPU can copy into without staging.

    torch's own pinned memory would be rounded up to a power of two, and could not be shared.
    """

    def __init__(self, size: int, is_shared: bool = False) -> None:
        # Private memory gets huge pages, which makes the first copy into it faster.
        self.shared = SharedMemory.create(max(size, 1)) if is_shared else None
        if self.shared:
            memory = mmap.mmap(self.shared.descriptor, max(size, 1))
        else:
            memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # Data loader workers fork. Without DONTFORK each save would then fault in a second copy.
        for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
            with suppress(AttributeError, OSError):
                memory.madvise(getattr(mmap, advice))
        self.size, self._memory = size, memory
        self.view = memoryview(memory)
        with torch.inference_mode(False):  # it is written again after the caller has left that mode
            self.bytes = torch.from_numpy(np.frombuffer(memory, np.uint8))
        self._pinning: Future[str | None] | None = None  # gives the reason, if it has failed
        self._has_warned = False

    def prepare_in_background(self, gpu: torch.device | None) -> None:
        """Begin to make the pages, and pin them for `gpu`. It ends early if this is dropped."""
        preparing = spawn(partial(_prepare, weakref.ref(self), self.size, gpu))
        self._pinning = preparing if gpu else None

    def trim(self, size: int) -> None:
        """Give back the pages past `size`, unless they are pinned."""
        start = size + -size % mmap.PAGESIZE
        if not self._pinning and start < self.size:
            with suppress(OSError):  # locked memory stays, and so does a memfd's under gVisor
                self._memory.madvise(mmap.MADV_REMOVE if self.shared else mmap.MADV_DONTNEED, start)
                self.size = size

    def pin(self, gpu: torch.device) -> None:
        """Return once the memory is pinned, or warn that it cannot be."""
        # CUDA keeps a failure for the thread's next kernel, so pinning has a thread of its own.
        self._pinning = self._pinning or spawn(partial(_pin, self, gpu))
        if (failure := self._pinning.result()) and not self._has_warned:
            self._has_warned = True
            note = (
                f"{format_size(self.size)} of host memory could not be pinned ({failure}), so "
                "copies take longer. Raise the limit on locked memory, or set memory_budget."
            )
            warnings.warn(note, CheckpointWarning, stacklevel=1)


def _prepare(buffer: weakref.ref[HostBuffer], size: int, gpu: torch.device | None) -> str | None:
    """Make the pages first, which is most of the work. The driver would hold up kernels for it."""
    for start in range(0, size, _POPULATE_BYTES):
        if not (held := buffer()) or start >= held.size:
            return None
        # Unlike `mmap.madvise`, this lets go of the GIL. It leaves the contents as they are.
        address, length = held.bytes.data_ptr() + start, min(_POPULATE_BYTES, held.size - start)
        LIBC.madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), _MADV_POPULATE_WRITE)
        del held
    return _pin(held, gpu) if gpu and (held := buffer()) else None


def _pin(buffer: HostBuffer, gpu: torch.device) -> str | None:
    runtime, address = torch.cuda.cudart(), buffer.bytes.data_ptr()
    torch.cuda.set_device(gpu)
    _allow_graph_captures()
    if error := int(result := runtime.cudaHostRegister(address, buffer.size or 1, _PORTABLE)):
        return f"{runtime.cudaGetErrorString(result)}, CUDA error {error}"
    weakref.finalize(buffer, _unpin, buffer.bytes, gpu, os.getpid()).atexit = False
    return None


def _unpin(memory: Tensor, gpu: torch.device, process: int) -> None:
    if os.getpid() == process:  # a forked child cannot use CUDA
        with torch.cuda.device(gpu):
            torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def _allow_graph_captures() -> None:
    """Keep this thread's calls from spoiling a CUDA graph that training is recording."""
    name = f"{'hip' if torch.version.hip else 'cuda'}ThreadExchangeStreamCaptureMode"
    # torch does not offer the call, but is linked to the runtime that has it.
    if exchange := getattr(ctypes.CDLL(torch._C.__file__), name, None):
        exchange(ctypes.byref(ctypes.c_int(_RELAXED)))


@contextmanager
def staging(device: torch.device) -> Iterator[Tensor]:
    """Lend `STAGING_BYTES` of pinned memory. Wait for all copies that use it before leaving."""
    if device.type != "cuda":
        yield torch.empty(STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        return
    try:
        buffer = _spare_staging.pop()
    except IndexError:
        buffer = HostBuffer(STAGING_BYTES)
    buffer.pin(device)
    yield buffer.bytes
    _spare_staging.append(buffer)  # not after an error, which may leave copies queued


def prepare_staging(gpu: torch.device) -> None:
    if not _spare_staging:
        (buffer := HostBuffer(STAGING_BYTES)).prepare_in_background(gpu)
        _spare_staging.append(buffer)


def to_host_together(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Do `to_host` for each, but wait for a GPU only once for every `STAGING_BYTES`."""
    copies: dict[int, Tensor] = {}
    for device in filter(has_streams, accelerators_of(tensors)):
        own = {index: each for index, each in enumerate(tensors) if each.device == device}
        if len(own) > 1:
            copies |= zip(own, _through_staging(own.values(), device), strict=True)
    return [copies[i] if i in copies else to_host(each) for i, each in enumerate(tensors)]


def _through_staging(tensors: Iterable[Tensor], device: torch.device) -> list[Tensor]:
    copies: list[Tensor] = []
    queued: list[tuple[Tensor, Tensor]] = []

    def collect() -> None:
        current_stream(device).synchronize()
        for target, slot in queued:
            target.copy_(slot)
        queued.clear()

    with staging(device) as memory, torch.no_grad():
        used = 0
        for tensor in tensors:
            copies.append(copy := torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
            parts = (flat_parts(each, STAGING_BYTES) for each in (tensor, copy))
            for part, target in zip(*parts, strict=True):
                if used + part.nbytes > STAGING_BYTES:
                    collect()
                    used = 0
                slot = memory[used : used + part.nbytes].view(part.dtype)
                copy_to_host(slot, part)
                queued.append((target, slot))
                used += part.nbytes + -part.nbytes % _ALIGNMENT
        collect()
    return copies
