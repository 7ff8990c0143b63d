"""Moves tensors between their device and host memory. Nothing else knows about devices."""

import mmap
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from math import prod

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from orchestrator.errors import CheckpointError, CheckpointWarning
from orchestrator.tensors import dtypes
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.pieces import CHUNK_BYTES, Readable, bytes_of
from orchestrator.tensors.regions import Box, Region, Span, boxes_of, chunks_of
from orchestrator.util.shared_memory import SharedMemory
from orchestrator.util.threads import spawn
from orchestrator.util.units import format_size

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU
_FOLD_BYTES = 64 << 20  # it takes up to three times as much of the device's memory
_ROW_WORDS = 4096
_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)  # odd, so that they lose no bits
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@cache
def dtype_name(dtype: torch.dtype) -> str:
    if name := dtypes.BY_TORCH_NAME.get(str(dtype).removeprefix("torch.")):
        return name
    raise CheckpointError(f"safetensors cannot hold {dtype}")


@cache
def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, dtypes.torch_name(name))
    return dtype


def placeholder(shape: tuple[int, ...], dtype: str) -> Tensor:
    return torch.empty(shape, dtype=torch_dtype(dtype), device="meta")


def check_holds_values(name: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise CheckpointError(f"{name} is a placeholder on the meta device, with no values")
    is_subclass = type(tensor) not in (Tensor, nn.Parameter) and (
        type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    )
    if is_subclass or tensor.layout is not torch.strided:
        kind = type(tensor).__name__ if is_subclass else tensor.layout
        raise CheckpointError(f"{name} is a {kind}; only dense tensors can be saved")


def raw_array(tensor: Tensor) -> Array:
    """Return a NumPy view of a host tensor's raw elements."""
    size = tensor.element_size()
    return tensor.view(_INTEGERS[size]).numpy().view(f"u{size}")  # integers need no detaching


def to_host(tensor: Tensor) -> Tensor:
    """Return a private, contiguous copy in host memory."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


class HostBuffer:
    """Page-aligned memory, which direct I/O can write and a GPU can copy into without staging."""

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
        self.size = size
        self.view = memoryview(memory)
        self.bytes = torch.from_numpy(np.frombuffer(memory, np.uint8))
        # CUDA keeps a failure for the thread's next kernel, so pinning has a thread of its own.
        if (gpu := current_gpu()) and (failure := spawn(partial(self._pin, memory, gpu)).result()):
            note = (
                f"{format_size(size)} of host memory could not be pinned ({failure}), so saves "
                "stall for longer. Raise the limit on locked memory, or set memory_budget."
            )
            warnings.warn(note, CheckpointWarning, stacklevel=1)

    def _pin(self, memory: mmap.mmap, gpu: torch.device) -> str | None:
        """Pin the memory, or return why not. torch's allocator rounds up to a power of two."""
        runtime, address = torch.cuda.cudart(), self.bytes.data_ptr()
        torch.cuda.set_device(gpu)
        if error := int(result := runtime.cudaHostRegister(address, len(memory), _PORTABLE)):
            return f"{runtime.cudaGetErrorString(result)}, CUDA error {error}"
        unpin = weakref.finalize(self, lambda held: runtime.cudaHostUnregister(address), memory)
        unpin.atexit = False
        return None


class StreamFence:
    """A point in the training stream of each GPU. Make it on the training thread."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._streams = [_side_stream(gpu) for gpu in {t.device for t in tensors if t.is_cuda}]
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream(stream.device))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """On any thread, queue work after the fence, and wait for that work on leaving."""
        with torch.no_grad(), ExitStack() as stack:
            for stream in self._streams:
                stack.callback(stream.synchronize)
                # Or leaving the stream would create a context on this thread's default, GPU 0.
                stack.enter_context(torch.cuda.device(stream.device))
                stack.enter_context(torch.cuda.stream(stream))
            yield


@cache
def _side_stream(gpu: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)


def current_gpu() -> torch.device | None:
    return (
        torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None
    )


def wait_for_gpus(tensors: Iterable[Tensor]) -> None:
    for gpu in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(gpu)


def copy_to_host(host: Tensor, live: Tensor) -> None:
    """Copy `live` into `host`. A GPU only queues that, so call it inside `StreamFence.reading`."""
    host.copy_(live, non_blocking=live.is_cuda)


def is_on_device(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def fingerprint(tensor: Tensor) -> bytes:
    """Hash a tensor to eight bytes on its own device, to compare tensors without moving them."""
    state, on_device = xxhash.xxh3_64(), is_on_device(tensor)
    for part in flat_parts(tensor, _FOLD_BYTES if on_device else CHUNK_BYTES):
        state.update(bytes_of(raw_array(_fold(part).cpu() if on_device else part)))
    return state.digest()


def flat_parts(tensor: Tensor, size: int) -> Iterator[Tensor]:
    """Yield the elements in order, `size` bytes at a time. A part is valid until the next one.

    The parts of a strided tensor share one buffer, since malloc would hold on to many fresh ones.
    """
    tensor, total, length = tensor.detach(), tensor.numel(), size // tensor.element_size()
    if tensor.is_contiguous():
        flat = tensor.as_strided((total,), (1,))  # `view` keeps the stride of a single element
        yield from (flat[start : start + length] for start in range(0, total, length))
        return
    whole, buffer = Box.whole(tuple(tensor.shape)), tensor.new_empty(min(length, total))
    for start in range(0, total, length):
        span = Span(start, min(start + length, total))
        part = buffer[: span.stop - start]
        for box, at in boxes_of(span, whole.size):
            part[at : at + prod(box.size)].view(box.size).copy_(tensor[box.slices_in(whole)])
        yield part


def _fold(part: Tensor) -> Tensor:
    """Hash each row of 64-bit words, in torch's own operations.

    Each word is scrambled with its column before the sum. Plain sums of bits would miss a change
    of all signs, or two values that trade places.
    """
    data = part.view(torch.uint8)
    if len(data) % (8 * _ROW_WORDS) or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % (8 * _ROW_WORDS))])
    words = data.view(torch.int64).view(-1, _ROW_WORDS) + _column_keys(part.device)
    for multiplier in _MULTIPLIERS:
        words ^= words >> 32
        words *= multiplier
    words ^= words >> 32
    return words.sum(1)


@cache
def _column_keys(device: torch.device) -> Tensor:
    keys = np.random.default_rng(0).integers(-(1 << 63), 1 << 63, _ROW_WORDS)
    return torch.from_numpy(keys).to(device)


def boxed(region: Region, tensor: Tensor, shape: tuple[int, ...]) -> Iterator[tuple[Box, Tensor]]:
    """Cut a live piece into boxes small enough to load one at a time, each with its view."""
    if isinstance(region, Box) and 0 < tensor.nbytes <= CHUNK_BYTES:
        yield region, tensor.detach()
        return
    for box, position in boxes_of(region, shape):
        view = tensor.detach()
        if isinstance(region, Span):
            view = view[position : position + prod(box.size)].view(box.size)
        for chunk in chunks_of(box, CHUNK_BYTES // tensor.element_size()):
            yield chunk, view if chunk == box else view[chunk.slices_in(box)]


def load_into(target: Tensor, stored: Readable, box: Box) -> None:
    if target.is_cpu and target.dtype == torch_dtype(stored.dtype):
        stored.fill(box, raw_array(target))
    else:
        target.copy_(load(stored, box))


def load(stored: Readable, box: Box) -> Tensor:
    tensor = torch.empty(box.size, dtype=torch_dtype(stored.dtype), device="cpu")
    stored.fill(box, raw_array(tensor))
    return tensor
