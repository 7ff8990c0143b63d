"""DeepSpeed's own checkpoints. Trainable weights come from the optimizer's fp32 masters."""

import re
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from orchestrator.errors import CheckpointError, DamageError, format_ranks, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers.torch_zip import Archive, Archives, Concatenation
from orchestrator.formats.foreign.naming import plain_model, visible_names
from orchestrator.formats.source import OTHER_STEPS, Source
from orchestrator.storage import Location
from orchestrator.tensors.pieces import StoredTensor
from orchestrator.tensors.regions import Shape

_OPTIMIZER = re.compile(r"(bf16_)?zero_pp_rank_([0-9]+)_mp_rank_00_optim_states\.pt")
_UNSHARDED_MODEL = "mp_rank_00_model_states.pt"
_SHARDED_MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_OTHER_PARALLELISM = re.compile(r".*mp_rank_(?!00_)[0-9]+_.*|layer_[0-9]+.*|expp_rank_.*")


def recognises(names: Sequence[str]) -> bool:
    return any(name.endswith(("_model_states.pt", "_optim_states.pt")) for name in names)


def read(folder: Location) -> Source:
    names = [name for name in visible_names(folder) if name.endswith("_states.pt")]
    if other := next(filter(_OTHER_PARALLELISM.fullmatch, names), None):
        raise CheckpointError(
            f"{folder / other} is from tensor, pipeline or expert parallelism, which is not "
            "supported. Convert it with DeepSpeed's own tools first."
        )
    optimizers = _open_optimizers(folder, names)
    with parsing(folder):
        is_stage_3 = bool(optimizers) and "fp32_flat_groups" in _zero_state(optimizers[0])
    wanted = (
        [_SHARDED_MODEL.format(r) for r in range(len(optimizers))]
        if is_stage_3
        else [_UNSHARDED_MODEL]
    )
    models = _open_exactly(folder, wanted, [name for name in names if "_model_" in name])
    with parsing(models[0].file):
        main = models[0].root
        if main.get("param_shapes") and not optimizers:
            raise DamageError(f"{folder} lacks its *_optim_states.pt files, which hold the weights")
        _check_one_step(models, [model.root.get("global_steps") for model in models])
        counted = _check_optimizer_steps(optimizers)
        masters = _stage_3_masters if is_stage_3 else _flat_masters
        tensors = dict(_module_tensors(models, is_stage_3))
        tensors |= masters(_groups(main), optimizers) if optimizers else {}
        for alias, owner in (main.get("shared_params") or {}).items():
            if owner in tensors and (
                alias not in tensors or tensors[alias].shape == tensors[owner].shape
            ):
                tensors[alias] = tensors[owner]
        # What is left of `module` at stage 3 are placeholders of shape (0,).
        for name, node in main["module"].items():
            if name not in tensors and models[0].tensor(node):
                raise DamageError(f"{models[0].file} holds only a placeholder for {name!r}")
        order = [*main["module"], *tensors]
        model = plain_model(
            {name: tensors[name] for name in order if name in tensors}, main["buffer_names"]
        )
        step = main.get("global_steps")
    archives = Archives([*models, *optimizers])
    return Source(
        format=f"DeepSpeed ZeRO-{'3' if is_stage_3 else '1/2' if optimizers else '0'}",
        folder=folder,
        tensors=model.tensors,
        models={"": model},
        step=step if type(step) is int else None,
        ranks=len(optimizers) or None,
        own_files=names,
        unchecked=lambda: ([] if counted else [OTHER_STEPS]) + archives.unchecked(),
        verify_reads=archives.verify_reads,
        verify_rest=archives.verify,
    )


def _open_optimizers(folder: Location, names: Sequence[str]) -> list[Archive]:
    found = [match for name in names if (match := _OPTIMIZER.fullmatch(name))]
    if not found:
        return []
    first = Archive(folder / min(found, key=lambda match: int(match[2]))[0])
    size, prefix = _world_size(first), "bf16_" if first.file.name.startswith("bf16_") else ""
    wanted = [f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(size)]
    archives = _open_exactly(folder, wanted, [match[0] for match in found], first)
    for archive in archives:
        if _world_size(archive) != size:
            raise DamageError(
                f"{archive.file} is stale: it is from a run on another number of ranks"
            )
    return archives


def _open_exactly(
    folder: Location, wanted: Sequence[str], present: Sequence[str], first: Archive | None = None
) -> list[Archive]:
    if missing := sorted(set(wanted) - set(present)):
        raise DamageError(f"{folder / missing[0]} is missing")
    if stale := sorted(set(present) - set(wanted)):
        raise DamageError(f"{folder / stale[0]} is stale: it belongs to another save. Remove it.")
    return [
        first if first and name == first.file.name else Archive(folder / name) for name in wanted
    ]


def _zero_state(archive: Archive) -> dict[str, Any]:
    return dict(archive.root["optimizer_state_dict"])


def _world_size(archive: Archive) -> int:
    with parsing(archive.file):
        count = _zero_state(archive)["partition_count"]
        size = max(limits.integers(count if isinstance(count, list) else [count]))
        limits.check_count(size)
        return max(size, 1)


def _check_one_step(archives: Sequence[Archive], marks: Sequence[Any]) -> None:
    usual = max(marks, key=marks.count)
    for archive, mark in zip(archives, marks, strict=True):
        if mark != usual:
            others = format_ranks(rank for rank, other in enumerate(marks) if other == usual)
            first = archives[marks.index(usual)].file.name
            raise DamageError(f"{archive.file} is from another step than {first} ({others})")


def _check_optimizer_steps(optimizers: Sequence[Archive]) -> bool:
    """Whether the optimizer counts its steps. Those and the learning rates must agree."""
    marks = []
    for archive in optimizers:
        with parsing(archive.file):
            zero = _zero_state(archive)
            inner = zero.get("base_optimizer_state") or zero.get("optimizer_state_dict")
            inner = inner if isinstance(inner, dict) else {"state": {}, "param_groups": []}
            groups = inner["param_groups"]
            steps = [
                holder["step"] for holder in (*inner["state"].values(), *groups) if "step" in holder
            ]
            values = (
                [_number(archive, n) for n in nodes]
                for nodes in (steps, (g.get("lr") for g in groups))
            )
            marks.append(tuple(values))
    if marks:
        _check_one_step(optimizers, marks)
    return len(marks) < 2 or bool(marks[0][0])


def _number(archive: Archive, node: Any) -> float | None:
    if tensor := archive.tensor(node):
        return tensor.item() if prod(tensor.shape) == 1 else None
    return node if isinstance(node, int | float) else None


def _groups(main: dict[str, Any]) -> list[dict[str, Shape]]:
    groups = main["param_shapes"]
    groups = [groups] if isinstance(groups, dict) else groups
    limits.check_count(sum(map(len, groups)))
    return [{name: limits.shape(shape) for name, shape in group.items()} for group in groups]


def _module_tensors(
    models: Sequence[Archive], is_stage_3: bool
) -> Iterator[tuple[str, StoredTensor]]:
    """Buffers and frozen weights."""
    main, buffers = models[0], set(models[0].root["buffer_names"])
    for name, node in main.root["module"].items():
        if (tensor := main.tensor(node)) and (
            not is_stage_3 or name in buffers or tensor.shape != (0,)
        ):
            yield name, tensor.stored(name)
    for name, shape in (main.root.get("frozen_param_shapes") or {}).items():
        fragments = [model.require(model.root["frozen_param_fragments"][name]) for model in models]
        if is_stage_3:
            yield name, Concatenation(fragments).stored(name, limits.shape(shape))
        else:
            yield name, fragments[0].stored(name)


def _stage_3_masters(
    groups: list[dict[str, Shape]], optimizers: Sequence[Archive]
) -> dict[str, StoredTensor]:
    """Each rank holds an equal part of each weight, one after another, across sub-groups."""
    shapes = {name: shape for group in groups for name, shape in group.items()}
    parts = {name: -(-prod(shape) // len(optimizers)) for name, shape in shapes.items()}
    flats = []
    for archive in optimizers:
        with parsing(archive.file):
            flats.append(
                Concatenation(list(map(archive.require, _zero_state(archive)["fp32_flat_groups"])))
            )
            if (flats[-1].size, flats[-1].dtype) != (sum(parts.values()), flats[0].dtype):
                raise DamageError(f"{archive.file} does not hold the weights that the model lists")
    masters, offset = {}, 0
    for name, part in parts.items():
        pieces = [
            piece
            for rank, flat in enumerate(flats)
            for piece in flat.pieces(
                offset, min(part, prod(shapes[name]) - rank * part), rank * part
            )
        ]
        masters[name] = StoredTensor.of(name, flats[0].dtype, shapes[name], pieces)
        offset += part
    return masters


def _flat_masters(
    groups: list[dict[str, Shape]], optimizers: Sequence[Archive]
) -> dict[str, StoredTensor]:
    """Stages 1 and 2: each group is one flat buffer, cut into a partition for each rank."""
    paddings = _zero_state(optimizers[0]).get("param_alignment_paddings")
    masters = {}
    for index, group in enumerate(groups):
        partitions = []
        for archive in optimizers:
            with parsing(archive.file):
                partitions.append(
                    archive.require(_zero_state(archive)["single_partition_of_fp32_groups"][index])
                )
        flat, offset = Concatenation(partitions), 0
        gaps = limits.integers(paddings[index]) if paddings else [0] * len(group)
        for (name, shape), gap in zip(group.items(), gaps, strict=True):
            masters[name] = flat.stored(name, shape, offset)
            offset += prod(shape) + gap
        if flat.size - offset >= 2 * len(optimizers):  # more than the padding of the whole buffer
            raise DamageError(
                f"{optimizers[0].file} does not hold the weights that the model lists"
            )
    return masters
