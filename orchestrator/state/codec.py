"""Encodes non-tensor state as JSON plus the tensors inside it, so that nothing is pickled.

JSON's own values stand for themselves. Anything else is an object with one key, its tag.
"""

import base64
import json
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, Flag
from functools import cache
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.errors import CheckpointError
from orchestrator.formats import limits
from orchestrator.formats.ours.shard import checksum
from orchestrator.libraries import tensordict
from orchestrator.libraries.wrappers import is_sharded
from orchestrator.state import instances
from orchestrator.state.instances import class_name, find_class
from orchestrator.state.placement import Placement
from orchestrator.tensors.devices import (
    check_holds_values,
    dtype_name,
    raw_array,
    torch_dtype,
)
from orchestrator.tensors.host_memory import to_host_together
from orchestrator.tensors.pieces import bytes_of
from orchestrator.tensors.streams import is_accelerator

_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered_dict": OrderedDict, "dict": dict}
_COLLECTIONS: dict[str, Any] = {
    "size": torch.Size,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
_FROM_TEXT: dict[str, Any] = {"path": Path, "pure_path": PurePosixPath, "device": torch.device}
_TAGS = {kind: tag for tag, kind in (_MAPPINGS | _COLLECTIONS | _FROM_TEXT).items()}
_TAGS[PosixPath] = "path"

_FACTORIES: dict[str | None, Any] = {None: None} | {
    kind.__name__: kind
    for kind in (bool, int, float, str, list, tuple, set, dict, Counter, OrderedDict, deque)
}


@dataclass(frozen=True)
class Sharded:
    """Stands for a tensor that lies in the catalog, since each rank holds only pieces of it."""

    key: str


@dataclass(frozen=True)
class Encoded:
    text: bytes  # JSON
    tensors: list[Tensor]  # private copies on the host

    def digest(self) -> str:
        return checksum(self.text, *(bytes_of(raw_array(tensor)) for tensor in self.tensors))


def encode(
    state: Any, path: str, packages: Collection[str] = (), gpus: Sequence[torch.device] = ()
) -> Encoded:
    """Encode `state`, called `path` in errors. Plain objects must be of a class in `packages`.

    A GPU is stored as its position in `gpus`, so that ranks on different GPUs give the same bytes.
    """
    encoder = _Encoder(packages, gpus)
    tree = encoder.encode(state, path, 0)
    text = json.dumps(tree, separators=(",", ":")).encode()
    return Encoded(text, to_host_together(encoder.tensors))


def are_equal(states: Iterable[Any], path: str) -> bool:
    """Whether all the states would be stored as the same bytes."""
    return len({encode(state, path).digest() for state in states}) == 1


class _Encoder:
    """Encodes values by their exact types, so that nothing comes back as its base class."""

    def __init__(self, packages: Collection[str], gpus: Sequence[torch.device]) -> None:
        self.tensors: list[Tensor] = []
        self._packages = packages
        self._positions = {gpu: position for position, gpu in enumerate(gpus)}

    def encode(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if depth > limits.NESTING:
            raise CheckpointError(f"{path[:200]} contains itself, or nests too deeply")

        def one(inner: Any) -> Any:
            return self.encode(inner, path, depth + 1)

        def items(values: Any) -> list[Any]:
            return [self.encode(v, f"{path}[{i}]", depth + 1) for i, v in enumerate(values)]

        def pairs(mapping: Any) -> list[Any]:
            values = [self.encode(v, f"{path}[{k!r}]", depth + 1) for k, v in mapping.items()]
            return [items(mapping), values]

        # A module's state dict is an OrderedDict with an attribute.
        tag = None if getattr(kind, "__dictoffset__", 0) and vars(value) else _TAGS.get(kind)
        if tag in _MAPPINGS:
            return {tag: pairs(value)}
        if tag in _COLLECTIONS:
            # Sorted, so that equal sets give equal bytes on every rank.
            return {tag: items(value if isinstance(value, tuple) else sorted(value, key=repr))}
        if kind is torch.device and value in self._positions:
            return {"gpu": self._positions[value]}
        if tag in _FROM_TEXT:
            return {tag: str(value)}
        match value:
            case Enum():
                member = value.value if isinstance(value, Flag) else value.name
                return {"enum": [*class_name(kind), member]}
            case Sharded():
                return {"sharded": value.key}
            case Tensor() if is_sharded(value):
                raise CheckpointError(
                    f"{path} is sharded, and lies in an object that cannot be resharded. Have "
                    "state_dict() return it within dicts, lists and tuples alone."
                )
            case Tensor() if value.is_nested and value.layout is torch.jagged:
                parts = [getattr(value, name)() for name in ("values", "offsets", "lengths")]
                return {"jagged": items([*parts, cast(Any, value)._ragged_idx])}
            case Tensor():
                check_holds_values(path, value)
                if kind in (Tensor, nn.Parameter):
                    return self._tensor(value, path)
            case np.ndarray() if kind is np.ndarray and value.dtype.kind == "O":
                return {"objects": [items(value.flat), value.shape]}
            case np.ndarray() | np.generic() if value.dtype.hasobject or value.dtype.names:
                raise _refusal(path, f"{kind.__qualname__} of {value.dtype}")
            case np.generic():
                array = np.asarray(value)  # in the text, as a history may hold thousands
                return {"number": [array.tobytes().hex(), array.dtype.str]}
            case np.ndarray() if kind is np.ndarray:
                return {"array": self._array(value)}
            case np.ma.MaskedArray() if kind is np.ma.MaskedArray:
                return {"masked_array": items([value.data, value.mask, value.fill_value])}
            case bytes() | bytearray() if kind in (bytes, bytearray):
                return {kind.__name__: base64.b64encode(value).decode()}
            case complex() if kind is complex:
                return {"complex": items([value.real, value.imag])}
            case range():
                return {"range": [value.start, value.stop, value.step]}
            case torch.dtype():
                return {"dtype": dtype_name(value)}
            case list() if kind is list:
                return items(value)
            case deque() if kind is deque:
                return {"deque": [items(value), value.maxlen]}
            case defaultdict() if not _is_factory(value.default_factory):
                raise _refusal(path, f"defaultdict of {value.default_factory!r}", dict)
            case defaultdict() if kind is defaultdict:
                factory = value.default_factory
                return {"defaultdict": [factory and factory.__name__, *pairs(value)]}
            case tuple() if hasattr(kind, "_fields") and not getattr(value, "__dict__", None):
                return {"namedtuple": [*class_name(kind), items(value)]}
            case _ if tensordict.is_tensordict(value) and (own := tensordict.take_apart(value)):
                return {"tensordict": [*map(one, own)]}
        plain = instances.plain_value(value)
        try:
            attributes = instances.attributes_of(value, plain, self._packages)
        except TypeError:
            raise _refusal(
                path, kind.__qualname__, None if plain is None else type(plain)
            ) from None
        return {"instance": [*class_name(kind), one(plain), one(attributes)]}

    def _tensor(self, tensor: Tensor, path: str) -> Any:
        try:
            dtype_name(tensor.dtype)
        except CheckpointError as error:
            raise CheckpointError(f"{path} cannot be saved: {error}") from None
        # Kernels round differently on another layout, so an exact resume needs this one.
        order = None if tensor.is_contiguous() else tensor.dim_order()
        self.tensors.append(tensor.permute(order) if order else tensor)
        number, position = len(self.tensors) - 1, self._positions.get(tensor.device)
        tag = "cuda_tensor" if is_accelerator(tensor.device) else "tensor"
        node: Any = {tag: [number, position] if position else number}
        node = {"permuted": [node, np.argsort(order).tolist()]} if order else node
        return {"parameter": [node, tensor.requires_grad]} if type(tensor) is nn.Parameter else node

    def _array(self, array: Any) -> list[Any]:
        self.tensors.append(torch.from_numpy(np.frombuffer(array.tobytes(), "u1").copy()))
        return [len(self.tensors) - 1, array.dtype.str, array.shape]


def _refusal(path: str, what: str, base: type | None = None) -> CheckpointError:
    advice = (
        f"a plain {base.__name__} in its place, and load_state_dict() rebuild it."
        if base
        else "numbers, text, containers, dataclasses, enums, arrays or tensors. A generator, a "
        "module or a scheduler needs a name of its own in state=."
    )
    return CheckpointError(
        f"{path} is a {what}, which cannot be saved without pickle. Have state_dict() "
        f"return {advice}"
    )


def decode(
    text: bytes,
    tensor: Callable[[int], Tensor],
    packages: Collection[str] = (),
    placement: Placement | None = None,
) -> Any:
    """Rebuild what `encode` stored. Tensors that were on a GPU are noted in `placement`."""
    places = placement or Placement()
    # It searches all classes, and a history may name one many times.
    find: Callable[..., Any] = cache(find_class)

    def rebuild(node: dict[str, Any]) -> Any:
        ((tag, body),) = node.items()
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(zip(*body, strict=True)))
        if tag in _COLLECTIONS or tag in _FROM_TEXT:
            return (_COLLECTIONS | _FROM_TEXT)[tag](body)
        match tag:
            case "float":
                return float(body)
            case "enum":
                kind = find(Enum, *body[:2])
                return kind(body[2]) if issubclass(kind, Flag) else _member(kind, body[2])
            case "tensor":
                return tensor(body)
            case "cuda_tensor":
                number, position = body if isinstance(body, list) else (body, 0)
                return places.send(tensor(number), places.gpu_at(position))
            case "gpu":
                return places.gpu_at(body)
            case "permuted":
                return places.inherit(body[0].permute(body[1]).detach(), body[0])
            case "parameter":
                return places.inherit(nn.Parameter(*body), body[0])
            case "array" | "scalar":
                raw, dtype = tensor(body[0]).numpy(), np.dtype(body[1])
                # Format 1 has empty text of width 0, which NumPy cannot read from a buffer.
                array = np.frombuffer(raw, dtype) if dtype.itemsize else np.zeros((), dtype)
                return array.reshape(body[2]) if tag == "array" else array.reshape(())[()]
            case "sharded":
                return Sharded(str(body))
            case "jagged":
                values, offsets, lengths, dimension = body
                return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, dimension)
            case "objects":
                return np.fromiter(body[0], object, len(body[0])).reshape(body[1])
            case "tensordict":
                return tensordict.put_together(*body)
            case "number":
                return np.frombuffer(bytes.fromhex(body[0]), body[1])[0]
            case "masked_array":
                return np.ma.MaskedArray(body[0], body[1], fill_value=body[2])
            case "bytes":
                return base64.b64decode(body)
            case "bytearray":
                return bytearray(base64.b64decode(body))
            case "complex":
                return complex(*body)
            case "range":
                return range(*body)
            case "dtype":
                return torch_dtype(body)
            case "deque":
                return deque(*body)
            case "defaultdict":
                return defaultdict(_FACTORIES[body[0]], zip(*body[1:], strict=True))
            case "namedtuple":
                return tuple.__new__(find(tuple, *body[:2]), body[2])
            case "instance":
                module, name, plain, attributes = body
                kind = find(object if plain is None else type(plain), module, name)
                return places.inherit(
                    instances.put_together(kind, plain, attributes, packages), plain
                )
        raise ValueError(f"unknown tag {tag!r}")

    return json.loads(text, object_hook=rebuild)


def _member(kind: type[Enum], name: str) -> Enum:
    if name not in kind.__members__:
        raise CheckpointError(f"the saved state holds {kind.__name__}.{name}, which is gone")
    return kind[name]


def _is_factory(factory: object) -> bool:
    return any(factory is known for known in _FACTORIES.values())
