"""`average`: the export of the last checkpoint, with each weight replaced by its mean over all."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from orchestrator.errors import CheckpointError, format_names, parsing
from orchestrator.export.adapter_mean import Adapter, adapter_tensors, stack
from orchestrator.export.consolidation import Consolidation, ConsolidationRequest
from orchestrator.export.files import Export, WeightFile
from orchestrator.export.layout import json_bytes
from orchestrator.formats import limits
from orchestrator.formats.containers.safetensors import read_header
from orchestrator.formats.detect import holds_checkpoint
from orchestrator.libraries.hf_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, set_of
from orchestrator.storage import Location
from orchestrator.tensors import dtypes
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.pieces import Readable, have_same_bytes, read_numbers
from orchestrator.tensors.regions import Box, Shape

_COUNTERS = ("I64", "BOOL")  # and masks; other types may be quantized weights

_MARK = "mean_of"  # in the metadata of the files

Tensors = dict[tuple[str, str], Readable]  # by the name of their file, were it not sharded


@dataclass(frozen=True, eq=False)
class Mean:
    name: str
    parts: Sequence[Readable]
    dtype: str

    @property
    def shape(self) -> Shape:
        return self.parts[0].shape

    def fill(self, box: Box, out: Array) -> None:
        try:
            mean = self._mean(box, np.float32, over="raise")
        except FloatingPointError:  # of the sum, as a mask of the lowest float causes
            mean = self._mean(box, np.float64, over="ignore")
        sources = {part.dtype for part in self.parts}
        out[...] = dtypes.round_to(mean, self.dtype, self.name, sources).reshape(box.size)

    def _mean(self, box: Box, least: type, over: Literal["raise", "ignore"]) -> Array:
        first = read_numbers(self.parts[0], box).reshape(-1)
        total, is_frozen = first.astype(np.promote_types(first.dtype, least)), True
        with np.errstate(over=over, invalid="ignore"):
            for part in self.parts[1:]:
                total += (values := read_numbers(part, box).reshape(-1))
                is_frozen = is_frozen and np.array_equal(values, first)
        total /= len(self.parts)
        return first if is_frozen else total  # summing would round a frozen weight


class Averaging(Consolidation):
    def __init__(
        self, request: ConsolidationRequest, earlier: Sequence[tuple[Location, ...]]
    ) -> None:
        super().__init__(request, hold=True)  # a job may prune meanwhile
        own = _tensors_of(self.export)
        # A merge into 16 bits would round each model before the mean is taken.
        is_widened = request.options.merge and all(t.dtype != "F64" for t in own.values())
        options = replace(request.options, dtype="F32" if is_widened else None)
        self.parts = [
            Consolidation(replace(request, path_chain=each, options=options), hold=True)
            for each in (*earlier, request.path_chain)
        ]
        self.sources += [source for part in self.parts for source in part.sources]
        self.notes = list(
            dict.fromkeys(self.notes + [n for each in self.parts for n in each.notes])
        )
        exports = [_tensors_of(part.export) for part in self.parts]
        for part, tensors in zip(self.parts, exports, strict=True):
            self._check_alike(part, "only one has", tensors.keys() ^ own.keys())
        means, configs = self._stack_adapters(exports)
        for part, tensors in zip(self.parts, exports, strict=True):
            reshaped = [key for key in own.keys() - means if tensors[key].shape != own[key].shape]
            self._check_alike(part, "they differ in the shape of", reshaped)
        for key in own.keys() - means:
            means[key] = self._mean(key[1], [each[key] for each in exports], own[key])
        files = [
            WeightFile(
                file.name,
                {name: means[_set(file.name), name] for name in file.tensors},
                {**file.metadata, _MARK: str(len(self.parts))},
            )
            for file in self.export.weights
        ]
        small_files = {**self.export.small_files, **configs}
        self.export = replace(self.export, weights=files, small_files=small_files)

    def _stack_adapters(
        self, exports: Sequence[Tensors]
    ) -> tuple[Tensors, dict[str, Callable[[], bytes]]]:
        """The tensors of adapters that are no plain means, and the configs that go with them."""
        stacked: Tensors = {}
        configs = {}
        for path in dict.fromkeys(path for path, _ in exports[-1]):
            held = [{n: t for (at, n), t in each.items() if at == path} for each in exports]
            config = path.removesuffix(ADAPTER_WEIGHTS) + ADAPTER_CONFIG
            if not all(config in part.export.small_files for part in self.parts):
                _check_has_no_trained_adapter(held)
                continue
            with parsing(config):
                read = [limits.parse_json(each.export.small_files[config]()) for each in self.parts]
            mean = stack([*map(Adapter, read, held)], self.request.options.dtype)
            stacked |= {(path, name): tensor for name, tensor in mean.tensors.items()}
            configs[config] = json_bytes(mean.config).__bytes__
        return stacked, configs

    def _check_alike(
        self, part: Consolidation, fault: str, keys: Collection[tuple[str, str]]
    ) -> None:
        if keys:
            raise CheckpointError(
                f"{part.request.path_chain[-1]} and {self.request.path_chain[-1]} are not of the "
                f"same model: {fault} {format_names({name for _, name in keys})}"
            )

    def _mean(self, name: str, parts: Sequence[Readable], last: Readable) -> Readable:
        if all(part.dtype in dtypes.CASTABLE for part in parts):
            return Mean(name, parts, last.dtype)
        if last.dtype not in _COUNTERS and not all(have_same_bytes(p, last) for p in parts):
            raise CheckpointError(
                f"{name!r} is {dtypes.torch_name(last.dtype)} and differs between the checkpoints, "
                "so it has no mean. Average the weights before they are quantized."
            )
        return last


def _check_has_no_trained_adapter(models: Sequence[Mapping[str, Readable]]) -> None:
    for name in adapter_tensors(list(models[-1])):
        if not all(have_same_bytes(each[name], models[-1][name]) for each in models):
            raise CheckpointError(
                f"{name!r} belongs to an adapter that has no {ADAPTER_CONFIG} here, and the mean "
                "of its factors is not that of the models. Merge each adapter into its model first."
            )


def check_is_no_checkpoint(destination: Location) -> None:
    """After `average checkpoint-*`, the last of them would be taken for the destination."""
    files = [destination / name for name in destination.names() if name.endswith(".safetensors")]
    is_a_mean = any(_MARK in read_header(file).metadata for file in files)
    if holds_checkpoint(destination) and not is_a_mean:
        raise CheckpointError(f"{destination} holds a checkpoint; name a new folder as DST")


def _tensors_of(export: Export) -> Tensors:
    return {(_set(f.name), name): t for f in export.weights for name, t in f.tensors.items()}


def _set(path: str) -> str:
    return set_of(path) or path
