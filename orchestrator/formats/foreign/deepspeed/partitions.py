"""ZeRO's flat partitions, cut into the fp32 master and the optimizer state of each weight."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

from orchestrator.errors import CheckpointError, DamageError, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers.torch_zip import Archive, Concatenation, ZipTensor
from orchestrator.formats.containers.values import Opaque, value_of
from orchestrator.tensors.pieces import StoredTensor
from orchestrator.tensors.regions import Shape

Shapes = dict[str, Shape]
EXPERT = re.compile(r"(.*deepspeed_moe\.experts\.deepspeed_experts\.)([0-9]+)(\..+)")


@dataclass(frozen=True)
class Buffer:
    """A group's weights, or at stage 3 a sub-group's, as one flat tensor across some ranks."""

    index: int
    ranks: Sequence[Archive]
    masters: Sequence[ZipTensor]  # each rank's partition
    # By weight, from one partition for each rank: the masters, or any state that is laid out alike.
    cut: Callable[[Sequence[ZipTensor]], dict[str, StoredTensor]]


def zero_state(archive: Archive) -> dict[str, Any]:
    return dict(archive.root["optimizer_state_dict"])


def inner_state(zero: Mapping[str, Any]) -> dict[str, Any] | None:
    """That of the optimizer that ZeRO wraps."""
    inner = zero.get("base_optimizer_state") or zero.get("optimizer_state_dict")
    return inner if isinstance(inner, dict) else None


def shapes_by_buffer(main: Mapping[str, Any]) -> list[Shapes]:
    groups = main.get("param_shapes") or []
    groups = [groups] if isinstance(groups, dict) else groups
    limits.check_count(sum(map(len, groups)))
    return [{name: limits.shape(shape) for name, shape in group.items()} for group in groups]


def stage_3_buffers(groups: Sequence[Shapes], ranks: Sequence[Archive]) -> Iterator[Buffer]:
    """Each rank holds an equal part of each weight, one after another."""
    masters = [_partitions(archive, "fp32_flat_groups") for archive in ranks]
    left = {name: shape for group in groups for name, shape in group.items()}
    for archive, own in zip(ranks, masters, strict=True):
        if [(t.dtype, t.shape) for t in own] != [(t.dtype, t.shape) for t in masters[0]]:
            raise _misfit(archive)
    names = iter(left)
    for index, partitions in enumerate(zip(*masters, strict=True)):
        # Older versions list the shapes by group, so the sub-groups are told by their sizes.
        shapes, room = {}, prod(partitions[0].shape)
        while room > 0 and (name := next(names, None)) is not None:
            shapes[name] = left[name]
            room -= -(-prod(left[name]) // len(ranks))
        if room:
            raise _misfit(ranks[0])
        yield Buffer(index, ranks, partitions, partial(_cut_evenly, shapes))
    if any(prod(left[name]) for name in names):
        raise _misfit(ranks[0])


def _cut_evenly(shapes: Shapes, partitions: Sequence[ZipTensor]) -> dict[str, StoredTensor]:
    flats, found, offset = [Concatenation([each]) for each in partitions], {}, 0
    for name, shape in shapes.items():
        part = -(-prod(shape) // len(flats))
        pieces = [
            piece
            for rank, flat in enumerate(flats)
            for piece in flat.pieces(offset, min(part, prod(shape) - rank * part), rank * part)
        ]
        found[name] = StoredTensor.of(name, flats[0].dtype, shape, pieces)
        offset += part
    return found


def flat_buffers(
    groups: Sequence[Shapes], ranks: Sequence[Archive], is_data_first: bool
) -> Iterator[Buffer]:
    """Stages 1 and 2. A group of experts is one buffer for each set of ranks that share those."""
    zero = zero_state(ranks[0])
    masters = [_partitions(archive, "single_partition_of_fp32_groups") for archive in ranks]
    paddings, counts = zero.get("param_alignment_paddings"), zero["partition_count"]
    local_experts: dict[str, int] = defaultdict(int)
    for match in filter(None, (EXPERT.fullmatch(name) for group in groups for name in group)):
        local_experts[match[1]] = max(local_experts[match[1]], int(match[2]) + 1)
    for index, group in enumerate(groups):
        gaps = limits.integers(paddings[index]) if paddings else (0,) * len(group)
        count = counts[index] if isinstance(counts, list) else counts
        for share in range(shares := len(ranks) // count):
            own = (
                slice(share * count, (share + 1) * count)
                if is_data_first
                else slice(share, None, shares)
            )
            shapes = {_global_name(name, share, local_experts): s for name, s in group.items()}
            partitions = [each[index] for each in masters[own]]
            used = sum(map(prod, shapes.values())) + sum(gaps)
            if sum(prod(each.shape) for each in partitions) - used >= 2 * count:  # past any padding
                raise _misfit(ranks[own][0])
            yield Buffer(index, ranks[own], partitions, partial(_cut_in_a_row, shapes, gaps))


def _cut_in_a_row(
    shapes: Shapes, gaps: Sequence[int], partitions: Sequence[ZipTensor]
) -> dict[str, StoredTensor]:
    flat, found, offset = Concatenation(partitions), {}, 0
    for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
        found[name] = flat.stored(name, shape, offset)
        offset += prod(shape) + gap
    return found


def _global_name(name: str, share: int, local_experts: Mapping[str, int]) -> str:
    match = EXPERT.fullmatch(name)
    return (
        f"{match[1]}{share * local_experts[match[1]] + int(match[2])}{match[3]}" if match else name
    )


def _partitions(archive: Archive, key: str) -> list[ZipTensor]:
    with parsing(archive.file):
        return [archive.require(node) for node in zero_state(archive)[key]]


def _misfit(archive: Archive) -> DamageError:
    return DamageError(f"{archive.file} does not hold the weights that the model lists")


def optimizer_of(buffers: Sequence[Buffer]) -> dict[str, Any]:
    """As torch's `get_state_dict` would give it: whole tensors, by name."""
    state: dict[str, dict[str, Any]] = {}
    groups: dict[int, dict[str, Any]] = {}
    for buffer in buffers:
        first = buffer.ranks[0]
        with parsing(first.file):
            inners = [inner_state(zero_state(archive)) for archive in buffer.ranks]
            if not inners[0]:
                raise CheckpointError(
                    f"{first.file} has its optimizer in the layout of `elastic_checkpoint`, which "
                    "is not supported"
                )
            key, number = place_of(listed := inners[0]["param_groups"], buffer.index)
            names = list(buffer.cut(buffer.masters))
            group = groups.setdefault(number, value_of(first, listed[number]) | {"params": []})
            group["params"] += names
            slots = [(inner or {})["state"].get(key, {}) for inner in inners]
            for slot in slots[0]:
                for name, value in _slot(buffer, names, [own[slot] for own in slots]).items():
                    state.setdefault(name, {})[slot] = value
    return {"state": state, "param_groups": [groups[n] for n in sorted(groups)]}


def place_of(groups: Sequence[Any], buffer: int) -> tuple[Any, int]:
    """A buffer's key in the optimizer's state, and the number of its group."""
    listed = [(key, number) for number, group in enumerate(groups) for key in group["params"]]
    return listed[buffer] if listed or len(groups) > 1 else (buffer, 0)


def _slot(buffer: Buffer, names: Sequence[str], nodes: Sequence[Any]) -> Mapping[str, Any]:
    tensors = [archive.tensor(node) for archive, node in zip(buffer.ranks, nodes, strict=True)]
    if not tensors[0] or not tensors[0].shape:
        return dict.fromkeys(names, value_of(buffer.ranks[0], nodes[0]))
    sizes, longest = {each and each.shape for each in tensors}, prod(buffer.masters[0].shape)
    # Unlike the masters, the state keeps its padding.
    if len(sizes) == 1 and 0 <= prod(tensors[0].shape) - longest < 2 * len(tensors):
        return buffer.cut([each for each in tensors if each])
    return dict.fromkeys(names, Opaque("a statistic of ZeRO's flat buffer"))
