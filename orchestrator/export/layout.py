"""Decides which files an export has, and which tensors go into each."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from orchestrator.errors import CheckpointError, parsing
from orchestrator.export.adapters import adapters_of, foreign_merge_recipe
from orchestrator.export.derived import Part, cast
from orchestrator.export.merge import merge_lora
from orchestrator.formats import limits
from orchestrator.formats.containers.safetensors import build_header
from orchestrator.formats.source import Model, count_elements
from orchestrator.libraries.hf_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    INDEX,
    RECIPE,
    WEIGHTS,
)
from orchestrator.storage.base import Bytes
from orchestrator.tensors import dtypes
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.pieces import CHUNK_BYTES, Readable, byte_size, bytes_of, chunk_boxes
from orchestrator.tensors.regions import Box
from orchestrator.util.threads import prefetch_map

METADATA = {"format": "pt", "writer": "orchestrator"}
DEFAULT_SHARD_SIZE = 5 * 10**9


@dataclass(frozen=True)
class ExportOptions:
    dtype: str | None = None
    live_dtypes: bool = False  # without a dtype: as the model ran, not as its masters are stored
    merge: bool = False
    max_shard_size: int = DEFAULT_SHARD_SIZE


@dataclass(frozen=True)
class WeightFile:
    name: str
    tensors: Mapping[str, Readable]

    @property
    def size(self) -> int:
        return sum(map(byte_size, self.tensors.values()))

    def chunks(self, workers: int) -> Iterator[Bytes]:
        """The file's bytes in order. A chunk is valid until the next one is asked for."""
        entries = ((name, tensor.dtype, tensor.shape) for name, tensor in self.tensors.items())
        header = build_header(entries, METADATA)
        yield header.raw
        tensors = (self.tensors[name] for name in header.slots)
        # Reused, because fresh memory costs a page fault for every 4 KiB.
        rooms = cycle([np.empty(CHUNK_BYTES, np.uint8) for _ in range(workers + 2)])
        wanted = ((tensor, box, next(rooms)) for tensor in tensors for box in chunk_boxes(tensor))
        yield from prefetch_map(lambda job: _read_into(*job), wanted, workers)


def _read_into(tensor: Readable, box: Box, room: Array) -> memoryview:
    out = np.ndarray(box.size, f"u{dtypes.size_of(tensor.dtype)}", room.data)
    tensor.fill(box, out)
    return bytes_of(out)


@dataclass(frozen=True)
class Export:
    weights: list[WeightFile]
    small_files: Mapping[str, Callable[[], bytes]]

    @property
    def names(self) -> list[str]:
        return [*(file.name for file in self.weights), *self.small_files]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.weights)

    def share(self, index: int, writers: int, workers: int) -> dict[str, Iterable[Bytes]]:
        """The files of one writer. With more writers than files, some get none."""
        files: dict[str, Iterable[Bytes]] = {
            file.name: file.chunks(workers) for file in self.weights[index::writers]
        }
        if index == 0:
            files |= {name: [read()] for name, read in self.small_files.items()}
        return files


def lay_out(model: Model, options: ExportOptions) -> Export:
    if not options.merge and (adapters := adapters_of(model)):
        return _adapter_export(model, adapters, options)
    recipe = model.read_json(RECIPE) if RECIPE in model.files else {}
    tensors, sources = dict(model.tensors), {name: name for name in model.tensors}
    if options.merge:
        tensors, sources = merge_lora(model, recipe or foreign_merge_recipe(model))
    total = count_elements(t for name, t in tensors.items() if sources[name] not in model.buffers)

    with parsing(RECIPE):
        tied = {alias: owner for alias, owner in recipe.get("tied", {}).items() if alias in tensors}
        # A merge that changed only one side of a tie has undone it.
        untied = {alias for alias, owner in tied.items() if tensors[alias] is not tensors[owner]}
        live = model.live_dtypes if options.live_dtypes else {}
        tensors = {
            name: cast(tensor, options.dtype or live.get(sources[name]))
            for name, tensor in tensors.items()
            if name not in tied or name in untied
        }
        tensors = dict(_under_disk_names(tensors, recipe.get("disk_names", {})))
    if not tensors:
        raise CheckpointError("the model has no tensors to export")

    files = {name: read for name, read in model.files.items() if not _is_peft_or_recipe(name)}
    changes: dict[str, Any] = {"tie_word_embeddings": False} if untied else {}
    if options.dtype:
        changes["dtype"] = dtypes.torch_name(options.dtype)
    if changes and CONFIG in files:
        files[CONFIG] = partial(_changed_config, model, changes)
    weights = _split(tensors, options.max_shard_size)
    if len(weights) > 1:
        files[INDEX] = partial(_index, weights, total)
    return Export(weights, files)


def _adapter_export(
    model: Model, adapters: Mapping[str, Mapping[str, Readable]], options: ExportOptions
) -> Export:
    weights = [
        WeightFile(file, {name: cast(tensor, options.dtype) for name, tensor in tensors.items()})
        for file, tensors in adapters.items()
    ]
    # The base model's config stays out: beside an adapter it would pass for a full model.
    left_out = {*adapters, CONFIG, "generation_config.json", RECIPE}
    return Export(
        weights, {name: read for name, read in model.files.items() if name not in left_out}
    )


def _is_peft_or_recipe(name: str) -> bool:
    return name.rpartition("/")[2] in (ADAPTER_CONFIG, ADAPTER_WEIGHTS, RECIPE)


def _under_disk_names(
    tensors: Mapping[str, Readable], disk_names: Mapping[str, Any]
) -> Iterable[tuple[str, Readable]]:
    for name, tensor in tensors.items():
        if name not in disk_names:
            yield name, tensor
        for disk_name, start, size, dims in disk_names.get(name, ()):
            box = Box(limits.integers(start), limits.integers(size))
            ends = zip(*box, tensor.shape, strict=True)
            if any(at + length > whole for at, length, whole in ends):
                raise ValueError(f"{disk_name!r} lies outside {name!r}")
            yield disk_name, Part(tensor, box, limits.integers(dims))


def _changed_config(model: Model, changes: dict[str, Any]) -> bytes:
    config = model.read_json(CONFIG)
    if "dtype" in changes and "torch_dtype" in config:  # the name before transformers 5
        config["torch_dtype"] = changes["dtype"]
    return _json_bytes(config | changes)


def _split(tensors: Mapping[str, Readable], limit: int) -> list[WeightFile]:
    """A tensor above the limit gets a file to itself."""
    groups: list[dict[str, Readable]] = []
    room = 0
    for name, tensor in tensors.items():
        if not groups or byte_size(tensor) > room:
            groups.append({})
            room = limit
        groups[-1][name] = tensor
        room -= byte_size(tensor)
    if len(groups) == 1:
        return [WeightFile(WEIGHTS, groups[0])]
    return [
        WeightFile(f"model-{number:05}-of-{len(groups):05}.safetensors", group)
        for number, group in enumerate(groups, 1)
    ]


def _index(weights: list[WeightFile], parameters: int) -> bytes:
    size = sum(file.size for file in weights)
    return _json_bytes(
        {
            "metadata": {"total_parameters": parameters, "total_size": size},
            "weight_map": {name: file.name for file in weights for name in file.tensors},
        }
    )


def _json_bytes(document: Any) -> bytes:
    return (json.dumps(document, indent=2, sort_keys=True) + "\n").encode()
