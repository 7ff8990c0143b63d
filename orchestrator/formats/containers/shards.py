"""A DTensor or ShardedTensor that each rank has pickled its own part of."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from orchestrator.errors import CheckpointError
from orchestrator.formats import limits
from orchestrator.formats.containers.pickles import Stub, fields_of
from orchestrator.formats.containers.torch_zip import Archive, ZipTensor, dtype_of, wrapped_kind
from orchestrator.tensors.pieces import StoredTensor
from orchestrator.tensors.regions import Box, Shape

_REPLICATED, _STRIDED = "Replicate", "_StridedShard"


class Shard(NamedTuple):
    """One rank's. A DTensor's box follows from the mesh, whose size only all ranks tell."""

    dtype: str
    shape: Shape
    pieces: tuple[tuple[Shape | None, ZipTensor], ...]  # each with its start, if that is known
    coordinate: Shape = ()
    placements: tuple[tuple[str, int], ...] = ()  # for each axis of the mesh: kind and dimension


def shard_in(archive: Archive, node: Stub) -> Shard | None:
    if (kind := wrapped_kind(node)) not in ("DTensor", "ShardedTensor"):
        return None
    _, _, (_, dtype, shape, *_), state = node.arguments
    whole = dtype_of(dtype), limits.shape(shape)
    if kind == "ShardedTensor":
        pieces = (
            (
                limits.integers(fields_of(each["metadata"])["shard_offsets"]),
                archive.require(each["tensor"]),
            )
            for each in map(fields_of, state[0])
        )
        return Shard(*whole, tuple(pieces))
    fields = state[1] if isinstance(state, list) else state
    spec = fields_of(fields["_spec"])
    coordinate = limits.integers(fields_of(spec["mesh"])["_coordinate_on_dim"])
    local = archive.require(fields["_local_tensor"])
    return Shard(*whole, ((None, local),), coordinate, tuple(map(_placement, spec["placements"])))


def _placement(node: Any) -> tuple[str, int]:
    kind = node.name.rpartition(".")[2]
    if kind not in (_REPLICATED, _STRIDED, "Shard"):
        raise CheckpointError(f"it has a DTensor that is placed as {kind}, which is not supported")
    return kind, 0 if kind == _REPLICATED else fields_of(node)["dim"]


def join(name: str, shards: Sequence[Shard]) -> StoredTensor:
    """From the shards of all ranks. Of replicas, the first counts."""
    first = shards[0]
    if any((each.dtype, each.shape) != (first.dtype, first.shape) for each in shards):
        raise ValueError(f"the ranks disagree about the shape or dtype of {name!r}")
    mesh = [max(axis) + 1 for axis in zip(*(each.coordinate for each in shards), strict=True)]
    pieces: dict[Box, ZipTensor] = {}
    for shard in shards:
        for start, local in shard.pieces:
            box = _box_on_mesh(shard, mesh) if start is None else Box(start, local.shape)
            if prod(box.size) or prod(local.shape):
                if (local.dtype, local.shape) != (first.dtype, box.size):
                    raise ValueError(f"a shard of {name!r} is not as its placements say")
                pieces.setdefault(box, local)
    found = [(box, local.piece()) for box, local in pieces.items()]
    return StoredTensor.of(name, first.dtype, first.shape, found)


def _box_on_mesh(shard: Shard, mesh: Sequence[int]) -> Box:
    """Each axis cuts as `torch.chunk` does. FSDP's strided one cuts what the others have left."""
    box, axes = Box.whole(shard.shape), zip(shard.placements, shard.coordinate, mesh, strict=True)
    for (kind, dim), index, size in sorted(axes, key=lambda axis: axis[0][0] == _STRIDED):
        if kind != _REPLICATED:
            length = -(-box.size[dim] // size)
            start = min(index * length, box.size[dim])
            box = box.narrow(dim, start, min(length, box.size[dim] - start))
    return box
