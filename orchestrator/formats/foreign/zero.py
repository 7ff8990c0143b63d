"""Each weight's fp32 master and optimizer state, from ZeRO's partitions or the universal layout."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

from orchestrator.errors import CheckpointError, DamageError, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers.torch_zip import Archive, Archives, Concatenation, ZipTensor
from orchestrator.formats.containers.values import Opaque, value_of
from orchestrator.formats.foreign import torch_save, trees
from orchestrator.formats.limits import visible_names
from orchestrator.storage import Location
from orchestrator.tensors.derived import Reshape
from orchestrator.tensors.pieces import Readable, StoredTensor
from orchestrator.tensors.regions import Shape

Shapes = dict[str, Shape]
_EXPERT = re.compile(r"(.*deepspeed_moe\.experts\.deepspeed_experts\.)([0-9]+)(\..+)")

UNIVERSAL_FOLDER = "zero"
_MASTER = "fp32.pt"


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
    """Return the state dict of the optimizer that ZeRO wraps."""
    inner = zero.get("base_optimizer_state") or zero.get("optimizer_state_dict")
    return inner if isinstance(inner, dict) else None


def shapes_by_buffer(main: Mapping[str, Any]) -> list[Shapes]:
    groups = main.get("param_shapes") or []
    groups = [groups] if isinstance(groups, dict) else groups
    limits.check_count(sum(map(len, groups)))
    return [{name: limits.shape(shape) for name, shape in group.items()} for group in groups]


def stage_3_buffers(groups: Sequence[Shapes], ranks: Sequence[Archive]) -> Iterator[Buffer]:
    """Yield the buffers of stage 3, in which each rank holds an equal part of each weight."""
    masters = [_partitions(archive, "fp32_flat_groups") for archive in ranks]
    left = {name: shape for group in groups for name, shape in group.items()}
    for archive, own in zip(ranks, masters, strict=True):
        if [(t.dtype, t.shape) for t in own] != [(t.dtype, t.shape) for t in masters[0]]:
            raise _misfit(archive)
    names = iter(left)
    for index, partitions in enumerate(zip(*masters, strict=True)):
        # Older versions list the shapes by group, so the sub-groups are told by their sizes.
        shapes, space = {}, prod(partitions[0].shape)
        while space > 0 and (name := next(names, None)) is not None:
            shapes[name] = left[name]
            space -= -(-prod(left[name]) // len(ranks))
        if space:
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
    """Yield the buffers of stages 1 and 2. Experts have one for each set of ranks sharing them."""
    zero = zero_state(ranks[0])
    masters = [_partitions(archive, "single_partition_of_fp32_groups") for archive in ranks]
    paddings, counts = zero.get("param_alignment_paddings"), zero["partition_count"]
    local_experts: dict[str, int] = defaultdict(int)
    for match in filter(None, (_EXPERT.fullmatch(name) for group in groups for name in group)):
        local_experts[match[1]] = max(local_experts[match[1]], int(match[2]) + 1)
    for index, group in enumerate(groups):
        gaps = limits.integers(paddings[index]) if paddings else (0,) * len(group)
        count = counts[index] if isinstance(counts, list) else counts
        for share in range(shares := len(ranks) // count):
            adjacent = slice(share * count, (share + 1) * count)
            own = adjacent if is_data_first else slice(share, None, shares)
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
    if not (match := _EXPERT.fullmatch(name)):
        return name
    return f"{match[1]}{share * local_experts[match[1]] + int(match[2])}{match[3]}"


def _partitions(archive: Archive, key: str) -> list[ZipTensor]:
    with parsing(archive.file):
        return [archive.require(node) for node in zero_state(archive)[key]]


def _misfit(archive: Archive) -> DamageError:
    return DamageError(f"{archive.file} does not hold the weights that the model lists")


def optimizer_of(buffers: Sequence[Buffer]) -> dict[str, Any]:
    """Return the optimizer as torch's `get_state_dict` would: whole tensors, by name."""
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
            key, number = _place_of(listed := inners[0]["param_groups"], buffer.index)
            names = list(buffer.cut(buffer.masters))
            group = groups.setdefault(number, value_of(first, listed[number]) | {"params": []})
            group["params"] += names
            slots = [(inner or {})["state"].get(key, {}) for inner in inners]
            for slot in slots[0]:
                for name, value in _slot(buffer, names, [own[slot] for own in slots]).items():
                    state.setdefault(name, {})[slot] = value
    return {"state": state, "param_groups": [groups[n] for n in sorted(groups)]}


def _place_of(groups: Sequence[Any], buffer: int) -> tuple[Any, int]:
    """Return a buffer's key in the optimizer's state, and the number of its group."""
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


class Universal:
    """The output of `ds_to_universal`: under `zero/`, a folder of whole tensors for each weight."""

    def __init__(
        self, folder: Location, stages: Sequence[Sequence[Shapes]], archives: Archives
    ) -> None:
        """`stages` has the shapes in each buffer, for each pipeline stage."""
        self._folder, self._stages, self._archives = folder / UNIVERSAL_FOLDER, stages, archives
        self._shapes = {n: shape for stage in stages for each in stage for n, shape in each.items()}
        if any("/" in name or name.startswith(".") for name in self._shapes):
            raise DamageError(f"the name of a weight leads out of {self._folder}")

    def masters(self) -> dict[str, Readable]:
        return {name: self._read(name, _MASTER, shape) for name, shape in self._shapes.items()}

    def optimizer(self) -> dict[str, Any]:
        """Return the optimizer's state dict, with whole tensors by name."""
        with parsing(file := self._folder / "optimizer_state.pt"):
            common = dict(torch_save.load(file, self._archives))
        inner = inner_state(common) or {"state": {}, "param_groups": common["param_groups"]}
        files = {f for name in self._shapes for f in visible_names(self._folder / name)} - {_MASTER}
        state, groups = {}, [group | {"params": []} for group in inner["param_groups"]]
        for index, shapes in (each for stage in self._stages for each in enumerate(stage)):
            key, number = _place_of(inner["param_groups"], index)
            groups[number]["params"] += shapes
            # At stage 3, the step is only in the first rank's flat state.
            step = {k: v for k, v in inner["state"].get(key, {}).items() if k == "step"}
            for name, shape in shapes.items():
                own = {f.removesuffix(".pt"): self._read(name, f, shape) for f in files}
                state[name] = step | own
        return {"state": state, "param_groups": groups}

    def _read(self, name: str, file_name: str, shape: Shape) -> Any:
        with parsing(file := self._folder / name / file_name):
            value = torch_save.load(file, self._archives)
            if isinstance(value, dict):
                return value["param"]  # whole, whereas `shape` may be one tensor parallel rank's
            is_flat = trees.is_tensor(value) and value.shape == (prod(shape),)
            if file_name == _MASTER and not is_flat:
                raise DamageError(f"{file} does not hold the weight that the model lists")
            return Reshape(value, shape) if is_flat and file_name != "step.pt" else value
