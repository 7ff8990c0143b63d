"""Converts a parameter's optimizer state, its slots, to and from a flat dict of plain tensors.

State that has a meaning for the whole weight is stored so, and resumes under any sharding. Other
state of a sharded parameter is bound to the name of its layout, and resumes on that layout alone.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.engines.plain import Weight
from orchestrator.errors import CheckpointError
from orchestrator.libraries.wrappers import is_dtensor
from orchestrator.state import subclasses
from orchestrator.state.subclasses import KIND, is_composite, layout_name, local_of
from orchestrator.tensors.regions import Box, Shape, Span, strides_of

Slots = dict[Any, Any]

_NESTED = "::"  # joins the keys of dicts within a parameter's state
_BOUND = re.compile(r"layout-[0-9a-f]{12}")
_PLACED = "__placements__"


@dataclass
class Holder:
    """A tensor that an optimizer steps, the weights that lie in it, and how it is sharded."""

    tensor: Any
    group: int
    weights: list[Weight]  # that lie in it
    is_stepped: bool  # by this rank

    @property
    def name(self) -> str:
        return self.weights[0].info.name

    @property
    def is_whole(self) -> bool:
        return self.weights[0].holding.cut is self.weights[0].holding.cut_statistic

    @property
    def local(self) -> Tensor:
        return local_of(self.tensor)

    @cached_property
    def layout(self) -> str:
        """A name that is the same on all ranks that hold the same pieces."""
        held = ((w.info.key, w.pieces or w.left_to_others or ()) for w in self.weights)
        regions = [(key, [(*region,) for region, _ in pieces]) for key, pieces in held]
        return layout_name(regions, self.local.numel())

    @cached_property
    def has_even_rows(self) -> bool:
        """Whether the tensor is a DTensor of which every rank has equally many whole rows."""
        if not is_dtensor(self.tensor):
            return False
        placed = zip(self.tensor.placements, self.tensor.device_mesh.shape, strict=True)
        cuts = [(each, ranks) for each, ranks in placed if not each.is_replicate()]
        by_rows = all(each.is_shard(0) and not hasattr(each, "split_factor") for each, _ in cuts)
        return by_rows and not self.tensor.shape[0] % prod(ranks for _, ranks in cuts)

    def blocks(self, total: int) -> Span | None:
        """Find this rank's share of the weight's `total` blocks, or None if it cuts through one."""
        if not self.has_even_rows or not isinstance(box := self.weights[0].pieces[0][0], Box):
            return None
        rows = self.tensor.shape[0]
        count, rest = divmod(box.size[0] * total, rows)
        first = box.start[0] * total // rows
        return None if rest else Span(first, first + count)

    def distribute(self, local: Tensor, dims: Any = None, shape: Any = None) -> Any:
        """Make a DTensor that is placed like the parameter, or as the described `dims` say."""
        from torch.distributed.tensor import DTensor

        tensor = self.tensor
        shape = tensor.shape if shape is None else torch.Size(shape)
        strides = tensor.stride() if shape == tensor.shape else strides_of(shape)
        placements = [_placement(dim) for dim in dims or ()]
        distributed = DTensor.from_local(
            local, tensor.device_mesh, placements or tensor.placements, shape=shape, stride=strides
        )
        return distributed.to(tensor.device)  # under CPU offload, that is not the mesh's


def _describe_placement(placement: Any) -> int | str | float | None:
    """Give None for a replica, the axis for a shard, and the reduction or norm for a partial."""
    if placement.is_replicate():
        return None
    if placement.is_partial():
        norm = getattr(placement, "norm_type", None)
        return str(placement.reduce_op) if norm is None else float(norm)
    if hasattr(placement, "split_factor"):
        raise CheckpointError(f"an optimizer's state is placed as {placement}, unlike its weight")
    return int(placement.dim)


def _placement(described: Any) -> Any:
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor._ops._math_ops import _NormPartial

    if isinstance(described, float):
        return _NormPartial(norm_type=int(described) if described.is_integer() else described)
    if isinstance(described, str):
        return Partial(described)
    return Replicate() if described is None else Shard(described)


class _NotPortableError(Exception):
    pass


def is_packed(slot: object) -> bool:
    """Whether the slot is part of a nested value, which only `from_stored` can put together."""
    return _NESTED in str(slot)


def to_stored(holder: Holder, slots: Slots, is_quantized: bool) -> Slots:
    if holder.is_whole:
        return dict(_flatten(_opened(holder, slots)))
    try:
        # The size of a rank's share decides what is quantized, so uneven shares may disagree.
        if slots and is_quantized and not holder.has_even_rows:
            raise _NotPortableError
        return dict(_flatten(_portable(holder, slots)))
    except _NotPortableError:
        return dict(_flatten({holder.layout: _opened(holder, slots)}))


def from_stored(holder: Holder, stored: Slots, packages: Collection[str]) -> Slots:
    def closed(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(closed, value))
        if type(value) is not dict:
            return value
        parts = {key: closed(each) for key, each in value.items()}
        if _PLACED in parts:
            return holder.distribute(parts["local"], *parts[_PLACED])
        if KIND not in parts:
            return parts
        is_spread = any(map(is_dtensor, parts.values()))
        inner = {key: local_of(each) for key, each in parts.items()}
        tensor = subclasses.join(inner, holder.local.shape, packages)
        return holder.distribute(tensor) if is_spread else tensor

    slots = _unflatten(stored)
    joined: Slots = closed(slots if holder.is_whole else slots.get(holder.layout, slots))
    return joined


def is_bound(slot: object) -> bool:
    return isinstance(slot, str) and bool(_BOUND.fullmatch(slot.partition(_NESTED)[0]))


def unbound(slot: str) -> str:
    return slot.partition(_NESTED)[2] if is_bound(slot) else slot


def is_for(holder: Holder, slot: Any) -> bool:
    return not is_bound(slot) or slot.partition(_NESTED)[0] == holder.layout


def place_in_kind(slots: Mapping[Any, Any], slot: str) -> str | None:
    """Tell whether a slot that is part of a tensor subclass is "blockwise" or "constant"."""
    owner, _, part = slot.rpartition(_NESTED)
    kind = slots.get(f"{owner}{_NESTED}{KIND}") if owner and not is_bound(slot) else None
    if not kind or not (arrangement := subclasses.arrangement_of(kind)):
        return None
    return next((place for place, parts in arrangement._asdict().items() if part in parts), None)


def is_factor(holder: Holder, shape: Shape) -> bool:
    """Whether state of this shape is a factor like Adafactor's, which all ranks have whole."""
    whole = holder.tensor.shape
    is_matrix = is_dtensor(holder.tensor) and len(shape) == len(whole) > 1
    return is_matrix and all(n in (1, w) for n, w in zip(shape, whole, strict=True))


def is_scalar(slot: object, value: object) -> bool:
    """Whether an object holds alike for every shard of its parameter."""
    if isinstance(slot, str) and slot.endswith(KIND):
        return subclasses.arrangement_of(value) is not None
    is_empty = isinstance(value, dict) and not value
    return value is None or is_empty or isinstance(value, str | bool | int | float | np.generic)


def _opened(holder: Holder, value: Any) -> Any:
    if type(value) is dict:
        return {key: _opened(holder, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_opened(holder, each) for each in value)
    if is_dtensor(value):
        return {"local": _opened(holder, local_of(value)), _PLACED: _placing(holder, value)}
    if is_composite(value) and value.shape == holder.local.shape:
        return _opened(holder, subclasses.split(value))
    return value


def _placing(holder: Holder, value: Any) -> tuple[Any, Any]:
    if not is_dtensor(holder.tensor) or value.device_mesh != holder.tensor.device_mesh:
        raise CheckpointError(f"the state of {holder.name!r} is on another mesh than itself")
    if value.placements == holder.tensor.placements:
        return None, tuple(value.shape)
    return [*map(_describe_placement, value.placements)], tuple(value.shape)


def _portable(holder: Holder, value: Any) -> Any:
    if type(value) is dict and all(map(_is_name, value)):
        return {key: _portable(holder, each) for key, each in value.items()}
    if not isinstance(value, Tensor):
        if is_scalar(None, value):
            return value
    elif is_composite(local := local_of(value)):
        parts = subclasses.split(local)
        if (layout := subclasses.arrangement_of(parts[KIND])) and holder.has_even_rows:
            spread = parts.keys() - {KIND, *layout.blockwise, *layout.constant}
            return parts | {name: holder.distribute(parts[name]) for name in spread}
    elif value.shape == holder.tensor.shape or (value.numel() == 1 and not is_dtensor(value)):
        return value
    elif _is_replicated(value) and is_factor(holder, tuple(value.shape)):
        return local
    raise _NotPortableError


def _is_replicated(value: Any) -> bool:
    return is_dtensor(value) and all(each.is_replicate() for each in value.placements)


def _is_name(key: object) -> bool:
    return type(key) is str and "/" not in key and _NESTED not in key


def _flatten(slots: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[Any, Any]]:
    """Flatten nested dicts. A key that cannot be part of a tensor's name is wrapped in a tuple."""
    for key, value in slots.items():
        if not _is_name(key):
            yield (key,), value
        elif type(value) is dict and value and all(map(_is_name, value)):
            yield from _flatten(value, f"{prefix}{key}{_NESTED}")
        else:
            yield prefix + key, value


def _unflatten(flat: Mapping[Any, Any]) -> Slots:
    slots: Slots = {}
    for slot, value in flat.items():
        *path, key = slot.split(_NESTED) if isinstance(slot, str) else slot
        place = slots
        for part in path:
            place = place.setdefault(part, {})
        place[key] = value
    return slots
