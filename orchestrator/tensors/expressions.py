"""Derived tensors as JSON, so that what a library does to a weight can be done again without it."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orchestrator.tensors.derived import Concat, Part, Reshape
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.regions import Box, Shape


@dataclass(frozen=True, eq=False)
class Named:
    """Stands for a tensor that is not at hand."""

    name: str
    dtype: str
    shape: Shape

    def fill(self, box: Box, out: Array) -> None:
        raise LookupError(f"{self.name!r} has no values")


def encode(tensor: Readable) -> Any:
    """Raises LookupError for one that is not cut and joined from `Named` tensors alone."""
    match tensor:
        case Named():
            return tensor.name
        case Part():
            return ["part", encode(tensor.source), *tensor.box, tensor.dims]
        case Reshape():
            return ["reshape", encode(tensor.source), tensor.shape]
        case Concat():
            return ["concat", [encode(part) for part in tensor.parts], tensor.dim]
    raise LookupError(f"no expression for a {type(tensor).__name__}")


def decode(expression: Any, find: Callable[[str], Readable]) -> Readable:
    match expression:
        case str():
            return find(expression)
        case ["part", source, start, size, dims]:
            return Part(decode(source, find), Box(_sizes(start), _sizes(size)), _sizes(dims))
        case ["reshape", source, shape]:
            return Reshape(decode(source, find), _sizes(shape))
        case ["concat", parts, dim]:
            return Concat([decode(part, find) for part in parts], *_sizes([dim]))
    raise ValueError("unknown expression")


def names_in(expression: Any) -> set[str]:
    if isinstance(expression, str):
        return {expression}
    sources = expression[1] if expression[0] == "concat" else [expression[1]]
    return set().union(*map(names_in, sources))


def _sizes(values: Any) -> Shape:
    sizes = tuple(map(operator.index, values))
    if min(sizes, default=0) < 0:
        raise ValueError("a size is negative")
    return sizes
