"""Loads into a narrower dtype, where torch would turn a large number into an infinity."""

from functools import cache

import torch
from torch import Tensor

from orchestrator.errors import CheckpointError
from orchestrator.tensors.devices import load, load_into, torch_dtype
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.regions import Box


def load_checked(name: str, dtype: torch.dtype, target: Tensor, stored: Readable, box: Box) -> None:
    """`dtype` is the one that the values end up in, which may be narrower than the target's."""
    source = torch_dtype(stored.dtype)
    is_master = target.dtype is source and dtype is torch.bfloat16  # which has float32's range
    if is_master or not (bounds := _bounds(source, dtype)):
        load_into(target, stored, box)
        return
    values = load(stored, box)
    numbers = values if source.is_signed and source.itemsize > 1 else values.double()
    low, high = (each.item() for each in numbers.aminmax()) if values.numel() else (0, 0)
    if not bounds[0] <= low <= high <= bounds[1]:  # or some are not finite
        values = numbers.double()
        is_beyond = values.isfinite() & ((values < bounds[0]) | (values > bounds[1]))
        # A mask is filled with the extreme of its type, and gets that of the new type.
        is_refused = is_beyond & (values.abs() != _range_of(source)[1])
        if is_refused.any():
            raise CheckpointError(
                f"{name} holds {values[is_refused][0].item():.6g}, which overflows {dtype}. Build "
                f"the model in a wider dtype, such as {source}."
            )
        values = torch.where(is_beyond, values.clamp(*_range_of(dtype)), values)
    target.copy_(values)


@cache
def _bounds(source: torch.dtype, dtype: torch.dtype) -> tuple[float, float] | None:
    """Of the numbers that round to one of `dtype`. None if all of `source` do."""
    if any(each.is_complex or each is torch.bool for each in (source, dtype)) or source is dtype:
        return None
    slack = 1 + torch.finfo(dtype).eps / 4 if dtype.is_floating_point else 1
    (low, high), (least, most) = _range_of(dtype), _range_of(source)
    return None if low <= least and most <= high else (low * slack, high * slack)


def _range_of(dtype: torch.dtype) -> tuple[float, float]:
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max
