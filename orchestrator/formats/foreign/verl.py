"""verl's FSDP checkpoints: each rank's `state_dict()` in a file of its own.

Each file holds that rank's part of every DTensor or ShardedTensor, as a pickle.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

from orchestrator.errors import CheckpointError, DamageError, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers.pickles import Stub, fields_of
from orchestrator.formats.containers.torch_zip import (
    Archive,
    Archives,
    ZipTensor,
    dtype_of,
    wrapped_kind,
)
from orchestrator.formats.containers.values import value_of
from orchestrator.formats.foreign import torch_save, trees
from orchestrator.formats.limits import visible_names
from orchestrator.formats.source import OTHER_STEPS, Source, plain_model
from orchestrator.storage import Location
from orchestrator.tensors.derived import Concat, Reshape, narrow
from orchestrator.tensors.pieces import Readable, StoredTensor
from orchestrator.tensors.regions import Box, Shape

FORMAT = "verl"
MODEL_FILES = "huggingface"  # a folder, with the config and tokenizer
_FILE = re.compile(r"(model|optim|extra_state)_world_size_([0-9]{1,8})_rank_([0-9]{1,8})\.pt")
_STEP = re.compile(r"global_step_([0-9]{1,18})")
_LAYER = re.compile(r".*?\.[0-9]+\.")

_REPLICATED, _STRIDED = "Replicate", "_StridedShard"


class Shard(NamedTuple):
    """One rank's part of a tensor. A DTensor's box needs the mesh's size, and so all ranks."""

    dtype: str
    shape: Shape
    pieces: tuple[tuple[Shape | None, ZipTensor], ...]  # each with its start, if that is known
    coordinate: Shape = ()
    placements: tuple[tuple[str, int], ...] = ()  # for each axis of the mesh: kind and dimension


def recognises(names: Sequence[str]) -> bool:
    return any(map(_FILE.fullmatch, names))


def read(folder: Location) -> Source:
    found = [match for name in visible_names(folder) if (match := _FILE.fullmatch(name))]
    names, size = {match[0] for match in found}, int(found[0][2])
    for match in found:
        if int(match[2]) != size or int(match[3]) >= size:
            raise DamageError(
                f"{folder / match[0]} and {found[0][0]} belong to different saves. Remove the "
                "stale one's files."
            )
    archives = Archives()

    def files(kind: str) -> list[Location]:
        wanted = [f"{kind}_world_size_{size}_rank_{r}.pt" for r in range(min(size, len(names) + 1))]
        if missing := [name for name in wanted if name not in names]:
            raise DamageError(f"{folder / missing[0]} is missing")
        return [folder / name for name in wanted]

    ranks = [_load(file, archives) for file in files("model")]
    with parsing(folder):
        _check_same_keys(files("model"), ranks)
        limits.check_count(len(ranks[0]))
        joined = {name: _joined(name, [rank[name] for rank in ranks]) for name in ranks[0]}
        model = plain_model({name: t for name, t in joined.items() if trees.is_tensor(t)})
        sharded = {name: each for name, each in ranks[0].items() if isinstance(each, Shard)}
        shapes = {name: each.shape for name, each in sharded.items()}
        holders = next((_first_replica([rank[name] for rank in ranks]) for name in sharded), [0])

    @cache
    def extra(rank: int) -> Any:
        return torch_save.load(files("extra_state")[rank], archives)

    def extra_entry(rank: int, name: str) -> Any:
        return extra(rank).get(name)

    @cache
    def optimizer() -> Any:
        saved = [_load(file, archives) for file in files("optim")]
        with parsing(folder):
            return _optimizer(files("optim"), saved, holders, shapes)

    kinds = {match[1] for match in found}
    state: dict[str, Any] = {"optimizer": optimizer} if "optim" in kinds else {}
    random_states: list[Callable[[], Any]] = []
    if "extra_state" in kinds:
        state["lr_scheduler"] = partial(extra_entry, 0, "lr_scheduler")
        random_states = [partial(extra_entry, rank, "rng") for rank in range(size)]

    def read_rest() -> None:
        if "optim" in kinds:
            optimizer()
        for rank in range(len(random_states)):
            extra(rank)

    step = _STEP.fullmatch(folder.parent.name) or _STEP.fullmatch(folder.name)
    return Source(
        format=FORMAT,
        folder=folder,
        tensors=model.tensors,
        models={"": model},
        step=int(step[1]) if step else None,
        ranks=size,
        own_files={*names, MODEL_FILES, "fsdp_config.json"},
        state=state,
        random_states=random_states,
        archives=archives,
        undetectable=[OTHER_STEPS] if size > 1 else [],
        read_rest=read_rest,
    )


def _load(file: Location, archives: Archives) -> Any:
    archive = archives.open(file)
    root, archive.root = archive.root, None  # of many ranks, those would not fit into memory
    return value_of(archive, root, partial(_shard_in, archive))


def _check_same_keys(files: Sequence[Location], ranks: Sequence[Any]) -> None:
    for file, rank in zip(files, ranks, strict=True):
        if rank.keys() != ranks[0].keys():
            raise DamageError(f"{file} holds other tensors than {files[0].name}")


def _joined(name: str, ranks: Sequence[Any]) -> Any:
    return _join_shards(name, ranks) if isinstance(ranks[0], Shard) else ranks[0]


def _first_replica(shards: Sequence[Shard]) -> list[int]:
    """Return the ranks that together hold one copy of the model."""
    axes = [axis for axis, (kind, _) in enumerate(shards[0].placements) if kind == _REPLICATED]
    return [rank for rank, s in enumerate(shards) if not any(s.coordinate[axis] for axis in axes)]


def _optimizer(
    files: Sequence[Location], ranks: Sequence[Any], holders: list[int], shapes: Mapping[str, Shape]
) -> dict[str, Any]:
    if ranks[0].keys() != {"state", "param_groups"}:
        raise CheckpointError(f"{files[0]} is not laid out as the state dict of an optimizer")
    for file, rank in zip(files, ranks, strict=True):
        if [g["lr"] for g in rank["param_groups"]] != [g["lr"] for g in ranks[0]["param_groups"]]:
            raise DamageError(f"{file} is from another step than {files[0].name}")
    slots: dict[Any, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for number, rank in enumerate(ranks):
        for index, own in rank["state"].items():
            for slot, value in own.items():
                if isinstance(value, Shard) or number in holders:
                    slots[index][slot].append(value)
    state = {
        index: {slot: _joined_slot(f"{index}.{slot}", values) for slot, values in own.items()}
        for index, own in slots.items()
    }
    groups = ranks[0]["param_groups"]
    if len(groups) == 1 and (named := _by_unit(state, groups[0]["params"], shapes, len(holders))):
        return {"state": named, "param_groups": [groups[0] | {"params": list(named)}]}
    return {"state": state, "param_groups": groups}


def _joined_slot(name: str, ranks: Sequence[Any]) -> Any:
    """Join one slot of optimizer state. FSDP1 gives each rank a flat range, as a plain tensor."""
    is_flat = trees.is_tensor(ranks[0]) and len(ranks[0].shape) == 1
    return Concat(ranks, 0) if is_flat else _joined(name, ranks)


def _by_unit(
    state: Mapping[Any, Any], indices: Sequence[Any], shapes: Mapping[str, Shape], ranks: int
) -> dict[str, Any] | None:
    """Split the flat buffers that FSDP1 steps without `use_orig_params` into named state.

    The first buffer holds what is in no layer, and each further one a layer. Nothing records that,
    so it is believed only if every buffer has exactly the size that follows.
    """
    units: dict[str, list[str]] = {"": []}
    for name in shapes:
        units.setdefault(layer[0] if (layer := _LAYER.match(name)) else "", []).append(name)
    rest, *layers = units.values()
    for root in (rest, [name for name in rest if name != "lm_head.weight"]):  # if that is tied
        sizes = [sum(prod(shapes[name]) for name in unit) for unit in (root, *layers)]
        found = [{t.shape for t in state.get(i, {}).values() if _is_moment(t)} for i in indices]
        if found == [{(size + -size % ranks,)} for size in sizes]:
            return {
                name: own
                for index, unit in zip(indices, (root, *layers), strict=True)
                for name, own in _cut(state[index], {name: shapes[name] for name in unit}).items()
            }
    return None


def _is_moment(value: Any) -> bool:
    return trees.is_tensor(value) and bool(value.shape)


def _cut(slots: Mapping[str, Readable], shapes: Mapping[str, Shape]) -> dict[str, Any]:
    found, start = {}, 0
    for name, shape in shapes.items():
        found[name] = dict(slots)
        for slot in (slot for slot in slots if _is_moment(slots[slot])):
            found[name][slot] = Reshape(narrow(slots[slot], 0, start, prod(shape)), shape)
        start += prod(shape)
    return found


def _shard_in(archive: Archive, node: Stub) -> Shard | None:
    if (kind := wrapped_kind(node)) not in ("DTensor", "ShardedTensor"):
        return None
    _, _, (_, dtype, shape, *_), state = node.arguments
    whole = dtype_of(dtype), limits.shape(shape)
    if kind == "ShardedTensor":
        pieces = []
        for each in map(fields_of, state[0]):
            start = limits.integers(fields_of(each["metadata"])["shard_offsets"])
            pieces.append((start, archive.require(each["tensor"])))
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


def _join_shards(name: str, shards: Sequence[Shard]) -> StoredTensor:
    """Join the shards of all ranks into one tensor. Of several replicas, the first is read."""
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
    """Return a shard's box. Each axis cuts as `torch.chunk` does, and FSDP's strided axis last."""
    box, axes = Box.whole(shard.shape), zip(shard.placements, shard.coordinate, mesh, strict=True)
    for (kind, dim), index, size in sorted(axes, key=lambda axis: axis[0][0] == _STRIDED):
        if kind != _REPLICATED:
            length = -(-box.size[dim] // size)
            start = min(index * length, box.size[dim])
            box = box.narrow(dim, start, min(length, box.size[dim] - start))
    return box
