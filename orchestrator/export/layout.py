"""Decides which files an export has and which tensors go into each, and produces their bytes."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any, TypeVar

import numpy as np

from orchestrator.errors import CheckpointError, format_names, parsing
from orchestrator.export.adapters import adapters_of, merge_recipe_by_names
from orchestrator.export.merge import merge_adapters
from orchestrator.formats.containers.safetensors import build_header
from orchestrator.formats.source import Model, WeightSet, count_elements
from orchestrator.libraries.hf_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    MODEL_CARD,
    WEIGHTS,
    base_name,
    index_of,
    shard_of,
)
from orchestrator.libraries.recipe import RECIPE, Recipe
from orchestrator.storage.base import Bytes
from orchestrator.tensors import dtypes
from orchestrator.tensors.derived import cast, from_expression, names_in
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.info import PART
from orchestrator.tensors.pieces import (
    CHUNK_BYTES,
    Readable,
    byte_size,
    bytes_of,
    chunk_boxes,
    have_same_bytes,
)
from orchestrator.tensors.regions import Box
from orchestrator.util.threads import prefetch_map

METADATA = {"format": "pt", "writer": "orchestrator"}
MAY_BE_A_BASE = {"merged": "false"}  # further metadata, which lets an adapter be put beside it

T = TypeVar("T")

DEFAULT_SHARD_SIZE = 5 * 10**9
UNSHARDED = 1 << 62  # as a size of shards


@dataclass(frozen=True)
class WeightFile:
    name: str
    tensors: Mapping[str, Readable]
    metadata: Mapping[str, str] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(map(byte_size, self.tensors.values()))

    def chunks(self, workers: int) -> Iterator[Bytes]:
        """Yield the file's bytes in order. A chunk is valid until the next one is asked for."""
        entries = ((name, tensor.dtype, tensor.shape) for name, tensor in self.tensors.items())
        header = build_header(entries, {**self.metadata, **METADATA})
        yield header.raw
        tensors = (self.tensors[name] for name in header.slots)
        # Reused, because fresh memory costs a page fault for every 4 KiB.
        buffers = cycle([np.empty(CHUNK_BYTES, np.uint8) for _ in range(workers + 2)])
        wanted = ((tensor, box, next(buffers)) for tensor in tensors for box in chunk_boxes(tensor))
        yield from prefetch_map(lambda job: _read_into(*job), wanted, workers)


def _read_into(tensor: Readable, box: Box, buffer: Array) -> memoryview:
    out = np.ndarray(box.size, f"u{dtypes.size_of(tensor.dtype)}", buffer.data)
    tensor.fill(box, out)
    return bytes_of(out)


@dataclass(frozen=True)
class Export:
    weights: list[WeightFile]
    small_files: Mapping[str, Callable[[], bytes]]
    notes: Sequence[str] = ()
    merged_bases: Sequence[str] = ()  # where the adapters that it folds in have their base models

    @property
    def names(self) -> list[str]:
        return [*(file.name for file in self.weights), *self.small_files]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.weights)

    @property
    def main_file(self) -> WeightFile:
        """Of an unsharded export, the weights that a loader of the folder takes."""
        return min(self.weights, key=lambda file: file.name.count("/"))

    def share(self, index: int, writers: int, workers: int) -> dict[str, Iterable[Bytes]]:
        """Return the files of writer `index`. With more writers than files, some get none."""
        files: dict[str, Iterable[Bytes]] = {
            file.name: file.chunks(workers) for file in self.weights[index::writers]
        }
        if index == 0:
            files |= {name: [read()] for name, read in self.small_files.items()}
        return files


@dataclass(frozen=True)
class ExportOptions:
    dtype: str | None = None
    live_dtypes: bool = False  # without a dtype: as the model ran, not as its masters are stored
    merge: bool = False
    max_shard_size: int = DEFAULT_SHARD_SIZE
    present: tuple[str, ...] = ()  # the destination's shards, as one process has listed them


def lay_out(model: Model, options: ExportOptions) -> Export:
    recipe = read_recipe(model)
    if not options.merge and (adapters := adapters_of(model, recipe)):
        weights = [_cast_file(path, each, options) for path, each in adapters.items()]
        # The base model's config stays out: beside an adapter it would pass for a full model.
        base_files = [CONFIG] if model.file_name == ADAPTER_WEIGHTS else recipe.base_files
        left_out = {*adapters, *base_files, RECIPE}
        return Export(weights, {n: read for n, read in model.files.items() if n not in left_out})
    if options.merge and RECIPE not in model.files:
        recipe = merge_recipe_by_names(model)
    with parsing(RECIPE):
        return _lay_out_full(model, recipe, options)


def read_recipe(model: Model) -> Recipe:
    with parsing(RECIPE):
        return Recipe.decode(model.read_json(RECIPE)) if RECIPE in model.files else Recipe()


def _lay_out_full(model: Model, recipe: Recipe, options: ExportOptions) -> Export:
    if model.omitted:
        raise CheckpointError(
            "it was saved with save_frozen=False, so give `orchestrator consolidate` the model "
            f"that it was trained on with --base. It lacks {format_names(model.omitted)}."
        )
    if composite := {name.partition(PART)[0] for name in model.tensors if PART in name}:
        raise CheckpointError(
            f"only the model that saved them can put {format_names(composite)} together. "
            "Restore it, and use its own library to save the weights."
        )
    tensors, sources = dict(model.tensors), {name: name for name in model.tensors}
    if options.merge:
        tensors, sources = merge_adapters(model.tensors, recipe, options.dtype)
    total = count_elements(t for name, t in tensors.items() if sources[name] not in model.buffers)
    extra, notes = model.extra_state(), list(recipe.notes)
    tensors |= {base_name(n) if options.merge else n: t for n, t in extra.items() if t}
    if objects := [name for name, tensor in extra.items() if not tensor]:
        notes.append(f"left out these entries, which are not tensors: {format_names(objects)}")

    ties = {
        alias: owner for alias, owner in recipe.tied.items() if {alias, owner} <= tensors.keys()
    }
    tied = {alias for alias in ties if have_same_bytes(tensors[alias], tensors[ties[alias]])}
    changes: dict[str, Any] = {}
    if options.merge and len(tied) < len(ties):  # one flag stands for all ties
        tied, changes["tie_word_embeddings"] = set(), False
    live = model.live_dtypes if options.live_dtypes else {}
    for name in {*tied, *recipe.ignored} & tensors.keys():
        del tensors[name]
    for name in tensors.keys() - (recipe.uncast or {}).get(str(options.dtype), ()):
        dtype = options.dtype or live.get(sources.get(name, name))
        tensors[name] = cast(tensors[name], dtype, name)
    if not tensors:
        raise CheckpointError("the model has no tensors to export")

    files = {name: read for name, read in model.files.items() if name != RECIPE}
    parts = dict(model.parts)
    if options.merge or not (model.file_name or recipe.files):  # a folder keeps its own adapter
        files, parts = _without_adapters(files, options.merge), {}
    if CONFIG in files and (changes or options.dtype):
        files[CONFIG] = partial(_changed_config, model, changes, options.dtype)
    weights = [_cast_file(path, read(), options) for path, read in parts.items()]
    unmarked = {key: value for key, value in model.metadata.items() if key not in MAY_BE_A_BASE}
    metadata = unmarked if options.merge else unmarked | MAY_BE_A_BASE
    if recipe.files:
        for path, names in recipe.files.items():
            weights.append(WeightFile(path, {n: tensors[s] for n, s in names.items()}, metadata))
        return Export(weights, files, notes)
    path = recipe.weights_file or model.file_name or WEIGHTS
    shards = _split(path, _converted(tensors, recipe), metadata, options)
    if len(shards) > 1:
        files[index_of(path)] = partial(_index, shards, total)
    return Export(shards + weights, files, notes, _bases_of(model) if options.merge else [])


def _bases_of(model: Model) -> list[str]:
    configs = (model.read_json(name) for name in model.files if name.endswith(ADAPTER_CONFIG))
    return [str(base) for config in configs if (base := config.get("base_model_name_or_path"))]


def _cast_file(path: str, weights: WeightSet, options: ExportOptions) -> WeightFile:
    tensors = {name: cast(tensor, options.dtype, name) for name, tensor in weights.tensors.items()}
    return WeightFile(path, tensors, weights.metadata)


def _without_adapters(files: Mapping[str, T], is_merged: bool) -> dict[str, T]:
    folders = tuple(
        n.removesuffix(ADAPTER_CONFIG) for n in files if n.endswith(f"/{ADAPTER_CONFIG}")
    )
    theirs = {ADAPTER_CONFIG, ADAPTER_WEIGHTS, *([MODEL_CARD] if is_merged else [])}
    return {n: read for n, read in files.items() if n not in theirs and not n.startswith(folders)}


def _converted(tensors: Mapping[str, Readable], recipe: Recipe) -> dict[str, Readable]:
    """Return the tensors under their names on disk, each in the place of its first source."""
    made: dict[str, dict[str, Readable]] = {}
    for name, expression in recipe.converted.items():
        if (sources := names_in(expression)) <= tensors.keys():
            for source in sources:
                made.setdefault(source, {})
            made[min(sources)][name] = from_expression(expression, tensors.__getitem__)
    return {n: t for name in tensors for n, t in made.get(name, {name: tensors[name]}).items()}


def _changed_config(model: Model, changes: dict[str, Any], dtype: str | None) -> bytes:
    config = model.read_json(CONFIG)
    if dtype and "_class_name" not in config:  # diffusers keeps none
        config.setdefault("dtype", None)
        for part in (config, *(value for value in config.values() if isinstance(value, dict))):
            if "model_type" in part or part is config:
                for key in part.keys() & {"dtype", "torch_dtype"}:  # the latter is the old name
                    part[key] = dtypes.torch_name(dtype)
    return json_bytes(config | changes)


def _split(
    path: str, tensors: Mapping[str, Readable], metadata: Mapping[str, str], options: ExportOptions
) -> list[WeightFile]:
    """Split the tensors into files. A tensor above the size limit gets a file to itself."""
    groups: list[dict[str, Readable]] = []
    space = 0
    for name, tensor in tensors.items():
        if not groups or byte_size(tensor) > space:
            groups.append({})
            space = options.max_shard_size
        groups[-1][name] = tensor
        space -= byte_size(tensor)
    # Under the old shards' names, a load that spans the swap would take some shards of each.
    if shard_of(path, 1, len(groups)) in options.present:
        groups = _with_one_more(groups)
    if len(groups) == 1:
        return [WeightFile(path, groups[0], metadata)]
    return [
        WeightFile(shard_of(path, n, len(groups)), g, metadata) for n, g in enumerate(groups, 1)
    ]


def _with_one_more(groups: list[dict[str, Readable]]) -> list[dict[str, Readable]]:
    at = max(range(len(groups)), key=lambda index: len(groups[index]))
    items = list(groups[at].items())
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    return [*groups[:at], *(dict(half) for half in halves if half), *groups[at + 1 :]]


def _index(weights: list[WeightFile], parameters: int) -> bytes:
    metadata = {"total_parameters": parameters, "total_size": sum(file.size for file in weights)}
    weight_map = {name: file.name for file in weights for name in file.tensors}
    return json_bytes({"metadata": metadata, "weight_map": weight_map})


def json_bytes(document: Any) -> bytes:
    return (json.dumps(document, indent=2, sort_keys=True) + "\n").encode()
