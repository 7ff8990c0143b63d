"""Views of live tensors as bytes, parts and boxes, and plain copies to and from the host."""

from collections.abc import Iterator
from functools import cache
from math import prod

import torch
from torch import Tensor, nn

from orchestrator.errors import CheckpointError
from orchestrator.tensors import dtypes
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.pieces import CHUNK_BYTES, Piece, Readable, StoredTensor, bytes_of
from orchestrator.tensors.regions import Box, Region, Span, boxes_of, chunks_of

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


def as_stored(tensor: Tensor) -> Readable:
    """Wrap a tensor on the host, so that boxes of it can be loaded like any stored ones."""
    data = bytes_of(raw_array(tensor.detach().contiguous()))

    def read(offset: int, out: memoryview) -> None:
        out[:] = data[offset : offset + len(out)]

    return StoredTensor.whole("a tensor", dtype_name(tensor.dtype), (*tensor.shape,), Piece(read))


def load(stored: Readable, box: Box) -> Tensor:
    tensor = torch.empty(box.size, dtype=torch_dtype(stored.dtype), device="cpu")
    stored.fill(box, raw_array(tensor))
    return tensor
