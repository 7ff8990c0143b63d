"""Compares two models, a few megabytes at a time."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from orchestrator.export.completion import ask
from orchestrator.export.layout import ExportOptions, lay_out
from orchestrator.formats.source import Model, plain_model
from orchestrator.tensors.pieces import Readable, chunk_boxes, read_numbers
from orchestrator.tensors.regions import Shape


@dataclass
class Differences:
    compared: int = 0
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    shapes: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    dtypes: dict[str, tuple[str, str]] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)  # the largest difference in each

    def __bool__(self) -> bool:
        return any((self.only_in_a, self.only_in_b, self.shapes, self.dtypes, self.values))


def compare(first: Model, second: Model) -> Differences:
    a, b = first.tensors, second.tensors
    has_parts = any(model.file_name and model.parts for model in (first, second))
    if a.keys() != b.keys() or has_parts:  # an export has other names and ties
        a, b = _as_exported(first), _as_exported(second)
    found = Differences(
        only_in_a=sorted(a.keys() - b.keys()), only_in_b=sorted(b.keys() - a.keys())
    )
    for name in (name for name in a if name in b):
        found.compared += 1
        if a[name].dtype != b[name].dtype:
            found.dtypes[name] = (a[name].dtype, b[name].dtype)
        if a[name].shape != b[name].shape:
            found.shapes[name] = (a[name].shape, b[name].shape)
        elif (gap := _largest_difference(a[name], b[name])) is not None:
            found.values[name] = gap
    return found


def _as_exported(model: Model) -> Mapping[str, Readable]:
    export = lay_out(ask(model, ExportOptions()).apply(model), ExportOptions())
    tensors = {
        posixpath.join(posixpath.dirname(file.name), name): tensor
        for file in export.weights
        for name, tensor in file.tensors.items()
    }
    return plain_model(tensors).tensors  # a reader of the export would drop a leading `module.`


def _largest_difference(first: Readable, second: Readable) -> float | None:
    """Return the largest difference, or None if equal. NaN equals NaN, and is far from all else."""
    largest = None
    for box in chunk_boxes(first):
        a, b = (read_numbers(tensor, box).reshape(-1) for tensor in (first, second))
        differs = (a != b) & ((a == a) | (b == b))
        if differs.any():
            wide = np.result_type(a, b, np.float64)
            with np.errstate(invalid="ignore", over="ignore"):
                gap = float(np.abs(a[differs].astype(wide) - b[differs].astype(wide)).max())
            largest = max(largest or 0.0, np.inf if np.isnan(gap) else gap)
    return largest
