"""`average`: the export of the last checkpoint, with each weight replaced by its mean over all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from orchestrator.errors import CheckpointError, format_names
from orchestrator.export.consolidation import Consolidation, ConsolidationRequest
from orchestrator.export.files import Export, WeightFile
from orchestrator.formats.containers.safetensors import read_header
from orchestrator.formats.detect import holds_checkpoint
from orchestrator.libraries.hf_names import set_of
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
    parts: Sequence[Readable]
    dtype: str

    @property
    def shape(self) -> Shape:
        return self.parts[0].shape

    def fill(self, box: Box, out: Array) -> None:
        first = read_numbers(self.parts[0], box).reshape(-1)
        total, is_frozen = first.astype(np.promote_types(first.dtype, np.float32)), True
        with np.errstate(over="ignore", invalid="ignore"):
            for part in self.parts[1:]:
                total += (values := read_numbers(part, box).reshape(-1))
                is_frozen = is_frozen and np.array_equal(values, first)
        total /= len(self.parts)
        # Summing would round a frozen weight, and overflow a mask of the lowest float.
        out[...] = dtypes.from_numbers(first if is_frozen else total, self.dtype).reshape(box.size)


class Averaging(Consolidation):
    def __init__(
        self, request: ConsolidationRequest, earlier: Sequence[tuple[Location, ...]]
    ) -> None:
        super().__init__(request, hold=True)  # a job may prune meanwhile
        unrounded = replace(request, options=replace(request.options, dtype=None))
        chains = (*earlier, request.path_chain)
        self.parts = [
            Consolidation(replace(unrounded, path_chain=each), hold=True) for each in chains
        ]
        self.sources += [source for part in self.parts for source in part.sources]
        self.notes = list(
            dict.fromkeys(self.notes + [n for each in self.parts for n in each.notes])
        )
        own, exports = _tensors_of(self.export), [_tensors_of(part.export) for part in self.parts]
        for part, tensors in zip(self.parts, exports, strict=True):
            self._check_alike(part, tensors, own)
        means = {key: self._mean(key[1], [each[key] for each in exports], own[key]) for key in own}
        files = [
            WeightFile(
                file.name,
                {name: means[_set(file.name), name] for name in file.tensors},
                {**file.metadata, _MARK: str(len(chains))},
            )
            for file in self.export.weights
        ]
        self.export = replace(self.export, weights=files)
        if any(".lora_" in name for _, name in own):
            self.notes.append(
                "LoRA's two factors were averaged each by itself. For the mean of the models, add "
                "--merge-adapter."
            )

    def _check_alike(self, part: Consolidation, tensors: Tensors, own: Tensors) -> None:
        one_sided = {name for _, name in tensors.keys() ^ own.keys()}
        reshaped = {key[1] for key in tensors.keys() & own if tensors[key].shape != own[key].shape}
        if one_sided or reshaped:
            fault = "only one has" if one_sided else "they differ in the shape of"
            raise CheckpointError(
                f"{part.request.path_chain[-1]} and {self.request.path_chain[-1]} are not of the "
                f"same model: {fault} {format_names(one_sided or reshaped)}"
            )

    def _mean(self, name: str, parts: Sequence[Readable], last: Readable) -> Readable:
        if all(part.dtype in dtypes.CASTABLE for part in parts):
            return Mean(parts, last.dtype)
        if last.dtype not in _COUNTERS and not all(have_same_bytes(p, last) for p in parts):
            raise CheckpointError(
                f"{name!r} is {dtypes.torch_name(last.dtype)} and differs between the checkpoints, "
                "so it has no mean. Average the weights before they are quantized."
            )
        return last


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
