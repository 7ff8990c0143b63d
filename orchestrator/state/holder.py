"""One of an optimizer's parameters, and how it is sharded."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor

from orchestrator.engines.plain import Weight
from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.shard import checksum
from orchestrator.libraries.wrappers import is_dtensor
from orchestrator.tensors.regions import Box, Span, strides_of


@dataclass
class Holder:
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
        """Its name, the same for ranks that hold the same pieces."""
        held = ((w.info.key, w.pieces or w.left_to_others) for w in self.weights)
        regions = [(key, [(*region,) for region, _ in pieces]) for key, pieces in held]
        return layout_name(regions, self.local.numel())

    @cached_property
    def has_even_rows(self) -> bool:
        """Whether it is a DTensor of which every rank has as many whole rows."""
        if not is_dtensor(self.tensor):
            return False
        placed = zip(self.tensor.placements, self.tensor.device_mesh.shape, strict=True)
        cuts = [(each, ranks) for each, ranks in placed if not each.is_replicate()]
        by_rows = all(each.is_shard(0) and not hasattr(each, "split_factor") for each, _ in cuts)
        return by_rows and not self.tensor.shape[0] % prod(ranks for _, ranks in cuts)

    def blocks(self, total: int) -> Span | None:
        """This rank's, of the `total` in the flattened weight. None if it cuts through one."""
        if not self.has_even_rows or not isinstance(box := self.weights[0].pieces[0][0], Box):
            return None
        rows = self.tensor.shape[0]
        count, rest = divmod(box.size[0] * total, rows)
        first = box.start[0] * total // rows
        return None if rest else Span(first, first + count)

    def distribute(self, local: Tensor, dims: Any = None, shape: Any = None) -> Any:
        """As the parameter is, or as `dims` say, which come from `describe_placement`."""
        from torch.distributed.tensor import DTensor

        tensor = self.tensor
        shape = tensor.shape if shape is None else torch.Size(shape)
        strides = tensor.stride() if shape == tensor.shape else strides_of(shape)
        placements = [_placement(dim) for dim in dims or ()]
        distributed = DTensor.from_local(
            local, tensor.device_mesh, placements or tensor.placements, shape=shape, stride=strides
        )
        return distributed.to(tensor.device)  # under CPU offload, that is not the mesh's


def layout_name(*facts: object) -> str:
    return f"layout-{checksum(repr(facts).encode())[:12]}"


def describe_placement(placement: Any) -> int | str | float | None:
    """None for a replica, a shard's axis, or a partial result's reduction or norm."""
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


def local_of(tensor: Any) -> Tensor:
    local: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local
