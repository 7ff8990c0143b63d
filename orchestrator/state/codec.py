"""State dicts as JSON plus tensors, so that nothing is pickled.

JSON's own values stand for themselves. Anything else is an object with one key, its tag.
"""

import base64
import json
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, Flag
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.errors import CheckpointError
from orchestrator.formats import limits
from orchestrator.tensors.devices import check_holds_values, dtype_name, to_host, torch_dtype

_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered_dict": OrderedDict, "dict": dict}
_COLLECTIONS: dict[str, Any] = {
    "size": torch.Size,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}


@dataclass(frozen=True)
class Encoded:
    document: bytes
    tensors: list[Tensor]  # private copies on the host


def encode(state: Any, path: str) -> Encoded:
    encoder = _Encoder()
    document = encoder.encode(state, path, 0)
    return Encoded(json.dumps(document, separators=(",", ":")).encode(), encoder.tensors)


class _Encoder:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []

    def encode(self, value: Any, path: str, depth: int) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if depth > limits.NESTING:
            raise CheckpointError(f"{path[:200]} contains itself, or nests too deeply")

        def items(values: Any) -> list[Any]:
            return [self.encode(v, f"{path}[{i}]", depth + 1) for i, v in enumerate(values)]

        kind = type(value)
        match value:
            case Enum():
                member = value.value if isinstance(value, Flag) else value.name
                return {"enum": [kind.__module__, kind.__qualname__, member]}
            case Tensor():
                check_holds_values(path, value)
                self.tensors.append(to_host(value))
                return {"tensor": len(self.tensors) - 1}
            case np.ndarray() | np.generic() if not value.dtype.hasobject and not value.dtype.names:
                self.tensors.append(torch.from_numpy(np.frombuffer(value.tobytes(), "u1").copy()))
                tag = "array" if isinstance(value, np.ndarray) else "scalar"
                return {tag: [len(self.tensors) - 1, value.dtype.str, value.shape]}
            case bytes():
                return {"bytes": base64.b64encode(value).decode()}
            case complex():
                return {"complex": items([value.real, value.imag])}
            case PurePath():
                return {"path": str(value)}
            case torch.dtype():
                return {"dtype": dtype_name(value)}
            case list():
                return items(value)
            case deque():
                return {"deque": [items(value), value.maxlen]}
            case tuple() if hasattr(kind, "_fields"):
                return {"namedtuple": [kind.__module__, kind.__qualname__, items(value)]}
            case tuple() | set() | frozenset():
                tag = next(tag for tag, base in _COLLECTIONS.items() if isinstance(value, base))
                # Sorted, so that equal sets give equal bytes on every rank.
                return {tag: items(value if isinstance(value, tuple) else sorted(value, key=repr))}
            case dict():
                tag = next(tag for tag, base in _MAPPINGS.items() if isinstance(value, base))
                values = [self.encode(v, f"{path}[{k!r}]", depth + 1) for k, v in value.items()]
                return {tag: [items(value), values]}
        raise CheckpointError(
            f"{path} is a {kind.__qualname__}, which cannot be saved without pickle. Have "
            "state_dict() return numbers, text, containers, enums, arrays or tensors."
        )


def decode(document: bytes, tensor: Callable[[int], Tensor]) -> Any:
    def rebuild(node: dict[str, Any]) -> Any:
        ((tag, body),) = node.items()
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(zip(*body, strict=True)))
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](body)
        match tag:
            case "float":
                return float(body)
            case "enum":
                kind = _known_class(Enum, *body[:2])
                return kind(body[2]) if issubclass(kind, Flag) else _member(kind, body[2])
            case "tensor":
                return tensor(body)
            case "array" | "scalar":
                array = np.frombuffer(tensor(body[0]).numpy(), body[1]).reshape(body[2])
                return array if tag == "array" else array[()]
            case "bytes":
                return base64.b64decode(body)
            case "complex":
                return complex(*body)
            case "path":
                return Path(body)
            case "dtype":
                return torch_dtype(body)
            case "deque":
                return deque(*body)
            case "namedtuple":
                return tuple.__new__(_known_class(tuple, *body[:2]), body[2])
        raise ValueError(f"unknown tag {tag!r}")

    return json.loads(document, object_hook=rebuild)


def _known_class(base: type, module: str, name: str) -> Any:
    """A class that this process has already defined. A checkpoint never causes an import."""
    named = [kind for kind in _descendants(base) if kind.__qualname__ == name]
    if not named:
        raise CheckpointError(f"the saved state needs {module}.{name}; import it before restore()")
    # A script's classes move between modules when it is imported instead of run.
    return ([kind for kind in named if kind.__module__ == module] or named)[-1]


def _member(kind: type[Enum], name: str) -> Enum:
    if name not in kind.__members__:
        raise CheckpointError(f"the saved state holds {kind.__name__}.{name}, which is gone")
    return kind[name]


def _descendants(base: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(base)
    for kind in children:
        yield kind
        yield from _descendants(kind)
