"""DeepSpeed's own checkpoints, with ZeRO, pipelines or experts.

Trainable weights come from the optimizer's fp32 masters, where it has those by name. The other
tensors come from `*_model_states.pt`, or from a file for each layer or expert.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from orchestrator.errors import CheckpointError, DamageError, format_ranks, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers.pickles import Stub
from orchestrator.formats.containers.torch_zip import Archive, Archives, Concatenation
from orchestrator.formats.containers.values import value_of
from orchestrator.formats.foreign import torch_save, trees, zero
from orchestrator.formats.foreign.zero import Buffer, Universal, inner_state, zero_state
from orchestrator.formats.limits import visible_names
from orchestrator.formats.source import MASTER, OTHER_STEPS, Model, Source, plain_model
from orchestrator.storage import Location
from orchestrator.tensors.derived import cast
from orchestrator.tensors.pieces import Readable, read_raw
from orchestrator.tensors.regions import Box, chunks_of

_OPTIMIZER = re.compile(r"(bf16_)?zero_pp_rank_([0-9]+)_mp_rank_([0-9]+)_optim_states\.pt")
_MODEL = re.compile(r"(zero_pp_rank_[0-9]+_)?mp_rank_[0-9]+_model_states\.pt")
_UNSHARDED_MODEL = "mp_rank_{:02}_model_states.pt"
_SHARDED_MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_SLICED = re.compile(
    r"layer_[0-9]+-model_(?!00-)[0-9]+-.*|(zero_pp_rank|layer)_.*_mp_rank_(?!00_)[0-9]+_model_.*"
)
_OF_THE_MODULE = re.compile(r"module|optimizer|buffer_names|shared_params|(frozen_)?param_\w+")

_LAYER = re.compile(r"layer_([0-9]+)(?:-model_00)?-model_states\.pt")
_TIED = re.compile(r"(tied_modules\.[^.]+\.)(.+)")
_SAMPLE = 1024  # elements

Tensors = dict[str, Readable]


def recognises(names: Sequence[str]) -> bool:
    return any(name.endswith(("model_states.pt", "_optim_states.pt")) for name in names)


def read(folder: Location) -> Source:
    with parsing(folder):
        return _Reader(folder).as_source()


class _Reader:
    def __init__(self, folder: Location) -> None:
        self.folder, self.archives = folder, Archives()
        self.names = [name for name in visible_names(folder) if name.endswith("_states.pt")]
        self.open = cache(lambda name: self.archives.open(folder / name))
        self.is_universal = (folder / zero.UNIVERSAL_FOLDER).is_folder()
        first_ranks = self._open_optimizers(0)
        is_sharded = any(name.startswith("zero_") and _MODEL.fullmatch(name) for name in self.names)
        self.is_stage_3 = is_sharded or any(
            "fp32_flat_groups" in zero_state(each) for each in first_ranks[:1]
        )
        self.main = self.open((_SHARDED_MODEL if self.is_stage_3 else _UNSHARDED_MODEL).format(0))
        with parsing(self.main.file):
            self.is_pipeline = self.main.root["module"] is None
            self.models = self._open_models(len(first_ranks))
        self.stages = self.models if self.is_pipeline else [self.main]
        self.optimizers = [first_ranks, *map(self._open_optimizers, range(1, len(self.stages)))]
        self.shapes = [zero.shapes_by_buffer(stage.root) for stage in self.stages]
        self.universal = (
            Universal(folder, self.shapes, self.archives) if self.is_universal else None
        )
        self.buffers = [] if self.universal else self._find_buffers()

    def as_source(self) -> Source:
        _check_one_step(self.models, [model.root.get("global_steps") for model in self.models])
        dated = [_check_optimizer_steps(ranks) for ranks in self.optimizers]
        counted = all(dated) and not (self.is_pipeline or self.main.root.get("num_experts"))
        model, step = self._model(), self.main.root.get("global_steps")
        stage = "3" if self.is_stage_3 else "1/2" if self.buffers else "0"
        return Source(
            format="DeepSpeed universal" if self.universal else f"DeepSpeed ZeRO-{stage}",
            folder=self.folder,
            tensors=model.tensors,
            models={"": model},
            step=step if type(step) is int else None,
            ranks=sum(map(len, self.optimizers)) or None,
            own_files=[*self.names, zero.UNIVERSAL_FOLDER],
            state=self._state(),
            archives=self.archives,
            undetectable=[] if counted else [OTHER_STEPS],
            read_rest=self._open_rest,
        )

    def _open_models(self, ranks: int) -> list[Archive]:
        root = self.main.root
        (size,) = limits.integers([root.get("mp_world_size", 1)])
        stages = root.get("checkpoint_parallel_dimensions", {}).get("pp_degree", size)
        has_slices = any(map(_SLICED.fullmatch, self.names))
        is_sliced = size > (stages if self.is_pipeline else 1) or has_slices
        is_whole = self.is_universal and not root.get("frozen_param_shapes")
        if (is_sliced and not is_whole) or root.get("ds_autoep_layers"):
            raise CheckpointError(
                f"{self.folder} is from tensor parallelism or AutoEP, whose files do not say how "
                "the weights were cut. Convert it with DeepSpeed's ds_to_universal first."
            )
        (ranks,) = limits.integers([ranks or root.get("dp_world_size", 1)])
        pattern, count = (_SHARDED_MODEL, ranks) if self.is_stage_3 else (_UNSHARDED_MODEL, size)
        limits.check_count(count)
        present = [n for n in self.names if _MODEL.fullmatch(n) and not _SLICED.fullmatch(n)]
        return self._open_exactly([pattern.format(index) for index in range(count)], present)

    def _open_optimizers(self, stage: int) -> list[Archive]:
        found = [m for m in map(_OPTIMIZER.fullmatch, self.names) if m and int(m[3]) == stage]
        if not found:
            return []
        first = min(found, key=lambda match: int(match[2]))
        size = _world_size(self.open(first[0]))
        name = f"{first[1] or ''}zero_pp_rank_{{}}_mp_rank_{stage:02}_optim_states.pt"
        archives = self._open_exactly([*map(name.format, range(size))], [m[0] for m in found])
        for archive in archives:
            if _world_size(archive) != size:
                raise DamageError(
                    f"{archive.file} is stale: it is from a run on another number of ranks"
                )
        return archives

    def _open_exactly(self, wanted: Sequence[str], present: Sequence[str]) -> list[Archive]:
        if missing := sorted(set(wanted) - set(present)):
            raise DamageError(f"{self.folder / missing[0]} is missing")
        if stale := sorted(set(present) - set(wanted)):
            raise DamageError(
                f"{self.folder / stale[0]} is stale: it belongs to another save. Remove it."
            )
        return [self.open(name) for name in wanted]

    def _find_buffers(self) -> list[Buffer]:
        found: list[Buffer] = []
        config = self.main.root.get("ds_config") or {}
        is_data_first = bool(config.get("use_data_before_expert_parallelism"))
        for stage, (shapes, ranks) in enumerate(zip(self.shapes, self.optimizers, strict=True)):
            if shapes and not ranks:
                raise DamageError(
                    f"{self.folder} lacks its *_mp_rank_{stage:02}_optim_states.pt files, which "
                    "hold the weights"
                )
            if self.is_stage_3:
                found += zero.stage_3_buffers(shapes, ranks)
            elif ranks:
                found += zero.flat_buffers(shapes, ranks, is_data_first)
        return found

    def _model(self) -> Model:
        root = self.main.root
        masters = self.universal.masters() if self.universal else {}
        for buffer in reversed(self.buffers):  # a tie's first stage prevails
            masters |= buffer.cut(buffer.masters)
        tensors = _module_tensors(self.models if self.is_stage_3 else [self.main], self.is_stage_3)
        if self.is_pipeline and not self.universal:
            tensors = _layer_tensors(self.folder, self.names, masters, self.archives)
            if not masters:
                _check_layers_are_there(self.folder, self.stages, tensors)
        for name in _expert_files(self.main):
            tensors |= torch_save.load_state_dict(self.folder / name, self.archives)
        # A tie has its master under one name alone.
        replaced = {id(tensors[name]): each for name, each in masters.items() if name in tensors}
        tensors = {name: replaced.get(id(each), each) for name, each in tensors.items()} | masters
        for alias, owner in (root.get("shared_params") or {}).items():
            if (tied := tensors.get(owner)) and tensors.get(alias, tied).shape == tied.shape:
                tensors[alias] = tied
        buffers = [name for stage in self.stages for name in stage.root["buffer_names"]]
        for name, node in (root["module"] or {}).items():
            if name not in tensors and self.main.tensor(node):
                raise DamageError(f"{self.main.file} holds only a placeholder for {name!r}")
        if self.is_pipeline and self.universal and buffers:
            raise DamageError(f"{self.folder} lacks the buffer {buffers[0]!r}; name the original")
        order = [*(root["module"] or ()), *tensors]
        return plain_model({name: tensors[name] for name in order if name in tensors}, buffers)

    def _state(self) -> dict[str, Callable[[], Any]]:
        """Return the engine's counters, its scheduler, its optimizer and the `client_state`."""
        state: dict[str, Callable[[], Any]] = {
            name: partial(value_of, self.main, node)
            for name, node in self.main.root.items()
            if isinstance(name, str) and node is not None and not _OF_THE_MODULE.fullmatch(name)
        }
        if self.buffers or self.universal or self.main.root.get("optimizer"):
            state["optimizer"] = cache(self._optimizer)
        scaler = zero_state(self.optimizers[0][0]).get("loss_scaler") if self.buffers else None
        if isinstance(scaler, Stub) and scaler.state.get("dynamic"):
            state["loss_scaler"] = partial(value_of, self.optimizers[0][0], scaler.state)
        return state

    def _optimizer(self) -> dict[str, Any]:
        with parsing(self.folder):
            if self.universal:
                return self.universal.optimizer()
            if self.buffers:
                return zero.optimizer_of(self.buffers)
            if self.is_pipeline or self.main.root.get("num_experts"):
                raise CheckpointError(
                    f"without ZeRO, {self.folder} numbers its optimizer state on each stage or "
                    "expert rank, and does not say which weight each number is"
                )
            saved = value_of(self.main, self.main.root["optimizer"])
            optimizer = saved.get("optimizer_state_dict", saved)  # wrapped, in half precision
            groups, fp32_groups = optimizer["param_groups"], saved.get("fp32_groups", ())
            for group, masters in zip(groups, fp32_groups, strict=False):
                for index, master in zip(group["params"], masters, strict=True):
                    optimizer["state"].setdefault(index, {})[MASTER] = master
            return dict(optimizer)

    def _open_rest(self) -> None:
        if self.universal:
            self._optimizer()
        for name in self.names:
            if name.startswith("expp_rank_"):
                self.open(name)


def _world_size(archive: Archive) -> int:
    with parsing(archive.file):
        count = zero_state(archive)["partition_count"]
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
    """Check that ranks agree on steps and learning rates. Return whether steps were recorded."""
    marks = []
    for archive in optimizers:
        with parsing(archive.file):
            inner = inner_state(zero_state(archive)) or {"state": {}, "param_groups": []}
            groups = inner["param_groups"]
            counting = (each for each in (*inner["state"].values(), *groups) if "step" in each)
            steps = [_number(archive, each["step"]) for each in counting]
            marks.append((steps, [_number(archive, group.get("lr")) for group in groups]))
    if marks:
        _check_one_step(optimizers, marks)
    return len(marks) < 2 or bool(marks[0][0])


def _number(archive: Archive, node: Any) -> float | None:
    if tensor := archive.tensor(node):
        return tensor.item() if prod(tensor.shape) == 1 else None
    return node if isinstance(node, int | float) else None


def _module_tensors(models: Sequence[Archive], is_stage_3: bool) -> Tensors:
    """Return the module's own tensors. At stage 3, only buffers and frozen weights are there."""
    main, found = models[0], Tensors()
    buffers = set(main.root["buffer_names"])
    for name, tensor in (value_of(main, main.root["module"]) or {}).items():
        # What is left of a parameter at stage 3 is a placeholder.
        may_be_placeholder = is_stage_3 and name not in buffers
        if trees.is_tensor(tensor) and not (may_be_placeholder and tensor.shape == (0,)):
            found[name] = tensor
    for name, shape in (main.root.get("frozen_param_shapes") or {}).items():
        parts = [model.require(model.root["frozen_param_fragments"][name]) for model in models]
        if is_stage_3:
            found[name] = Concatenation(parts).stored(name, limits.shape(shape))
        else:
            found.setdefault(name, parts[0].stored(name))
    return found


def _expert_files(main: Archive) -> list[str]:
    counts = main.root.get("num_experts") or []
    counts = limits.integers(counts if isinstance(counts, list) else [counts])
    limits.check_count(sum(counts))
    return [
        f"layer_{layer}_expert_{expert}_mp_rank_00_model_states.pt"
        for layer, count in enumerate(counts)
        for expert in range(count)
    ]


def _layer_tensors(
    folder: Location, names: Sequence[str], masters: Mapping[str, Readable], archives: Archives
) -> Tensors:
    """Return a pipeline's tensors. Ties are found by value, since layer files do not mark them."""
    files = {int(match[1]): match[0] for match in map(_LAYER.fullmatch, names) if match}
    trained = {int(first) for name in masters if (first := name.partition(".")[0]).isdigit()}
    if missing := trained - files.keys():
        raise DamageError(f"{folder}/layer_{min(missing):02}-model_states.pt is missing")
    tied = [match for match in map(_TIED.fullmatch, masters) if match]
    found = Tensors()
    for index, name in sorted(files.items()):
        own = torch_save.load_state_dict(folder / name, archives)
        copies = (m[1] for m in tied if m[2] in own and _is_copy(own[m[2]], masters[m[0]]))
        prefix = f"{index}." if index in trained else next(copies, f"{index}.")
        found |= {prefix + key: tensor for key, tensor in own.items()}
    return found


def _check_layers_are_there(folder: Location, stages: Sequence[Archive], tensors: Tensors) -> None:
    """Check a pipeline's layers against its optimizers' shapes, as only ZeRO lists the layers."""
    trained = set()
    for stage in stages:
        saved = value_of(stage, stage.root.get("optimizer")) or {}
        for slots in saved.get("optimizer_state_dict", saved).get("state", {}).values():
            for moment in filter(None, map(slots.get, ("exp_avg", "momentum_buffer"))):
                trained.add((moment.shape, _sample(moment).tobytes()))  # a tie's are equal
    lacking = Counter(shape for shape, _ in trained) - Counter(t.shape for t in tensors.values())
    if lacking or not tensors:
        raise DamageError(
            f"{folder} lacks a layer_*-model_states.pt: it has fewer weights than were trained"
        )


def _is_copy(tensor: Readable, master: Readable) -> bool:
    rounded = cast(master, tensor.dtype)
    return tensor.shape == master.shape and np.array_equal(_sample(tensor), _sample(rounded))


def _sample(tensor: Readable) -> np.ndarray:
    whole = Box.whole(tensor.shape)
    return read_raw(tensor, next(chunks_of(whole, _SAMPLE)) if prod(tensor.shape) else whole)
