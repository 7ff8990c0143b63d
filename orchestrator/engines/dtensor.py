"""Defines the engine for FSDP2, HSDP, tensor parallelism, and whatever else is a DTensor."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Placement

from orchestrator.engines.plain import Engine, Holding
from orchestrator.errors import CheckpointError
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.live import Pieces
from orchestrator.tensors.regions import Box, Shape


class DTensorEngine(Engine):
    is_sharded = True

    def members(self, module: nn.Module) -> Iterator[tuple[str, Any, str]]:
        if isinstance(module, FSDPModule):
            # After a forward with no backward, gathered copies stand in for the real parameters.
            module.reshard()
        return super().members(module)

    def hold(self, tensor: Any) -> Holding:
        if isinstance(tensor, DTensor):
            return Holding(tuple(tensor.shape), tensor, cut_dtensor, tensor.dtype)
        return super().hold(tensor)

    def holds_gradients(self) -> bool:
        """Whether FSDP2 holds unreduced gradients, after `set_requires_gradient_sync(False)`."""
        return any(
            parameter.unsharded_accumulated_grad is not None
            or getattr(getattr(parameter, "_unsharded_param", None), "grad", None) is not None
            for part in self.parts
            for parameter in _fsdp_parameters(part)
        )


def _fsdp_parameters(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            yield from (each for group in filter(None, groups) for each in group.fsdp_params)


def cut_dtensor(tensor: Tensor) -> Pieces:
    if not isinstance(tensor, DTensor):
        raise CheckpointError("it is not a DTensor, although its parameter is")
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return []
    local = tensor.to_local()
    local_shape, boxes = _local_boxes(
        tuple(tensor.shape), tuple(tensor.placements), tuple(mesh.shape), tuple(coordinate)
    )
    if not boxes and not local.numel():
        return []
    if local.shape != local_shape:
        raise CheckpointError(
            f"its local shard has shape {list(local.shape)}, but {tensor.placements} "
            f"implies {list(local_shape)}"
        )
    return [(box, local if len(boxes) == 1 else local[where]) for box, where in boxes]


@lru_cache(maxsize=4096)
def _local_boxes(
    shape: Shape, placements: tuple[Placement, ...], mesh: Shape, coordinate: Shape
) -> tuple[Shape, list[tuple[Box, tuple[slice, ...]]]]:
    """Compute the local shard's shape, and each box that it holds with that box's place in it."""
    indices = [np.arange(length) for length in shape]
    for placement, count, mine in zip(placements, mesh, coordinate, strict=True):
        if placement.is_replicate():
            continue
        dim = getattr(placement, "dim", None)
        if dim is None:
            raise CheckpointError(f"its placement {placement} is neither sharded nor replicated")
        # The private _StridedShard, made by FSDP2 over tensor parallelism, shards each of
        # `split_factor` stripes on its own.
        stripes = getattr(placement, "split_factor", 1)
        indices[dim] = np.concatenate(
            [_chunk(_chunk(indices[dim], stripes, i), count, mine) for i in range(stripes)]
        )
    boxes = []
    for runs in product(*map(_runs, indices)):
        box = Box(tuple(run[0] for run in runs), tuple(run[2] for run in runs))
        boxes.append((box, tuple(slice(at, at + length) for _, at, length in runs)))
    return tuple(map(len, indices)), boxes


def _chunk(indices: Array, count: int, which: int) -> Array:
    size = -(-len(indices) // count)
    return indices[which * size : (which + 1) * size]


def _runs(indices: Array) -> list[tuple[int, int, int]]:
    """Find the stretches of consecutive indices, as (first index, position, length)."""
    starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
    lengths = np.diff(starts, append=len(indices))
    return list(zip(indices[starts].tolist(), starts.tolist(), lengths.tolist(), strict=True))
