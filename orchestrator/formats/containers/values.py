"""What `torch.save` was given, as plain Python values. Tensors stay in the file."""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.errors import parsing
from orchestrator.formats import limits
from orchestrator.formats.containers import pickles
from orchestrator.formats.containers.pickles import Stub
from orchestrator.formats.containers.torch_zip import Archive, ZipTensor
from orchestrator.tensors.pieces import Readable

_COLLECTIONS = {pickles.Tuple: tuple, pickles.Set: set, list: list}
_MOST_VALUES = 20 * limits.TENSORS  # counting one as often as it is referred to


@dataclass(frozen=True)
class Opaque:
    """An object that only its own code could rebuild, which we never run."""

    class_name: str


def value_of(archive: Archive, node: Any, special: Callable[[Stub], Any] = lambda _: None) -> Any:
    """Convert a node of `archive.root` to a plain value. `special` may convert objects first."""
    with parsing(archive.file):
        return _Converter(archive, special).convert(node, 0)


class _Converter:
    def __init__(self, archive: Archive, special: Callable[[Stub], Any]) -> None:
        self._archive, self._special = archive, special
        self._tensors: dict[ZipTensor, Readable] = {}  # so that a tie is one object
        self._done: dict[int, tuple[Any, Any, int]] = {}  # the node, its value and its count
        self._count = 0

    def convert(self, node: Any, depth: int) -> Any:
        self._count += 1
        if not isinstance(node, dict | list | Stub):
            return node
        if id(node) in self._done:
            self._count += self._done[id(node)][2]
        elif depth > limits.NESTING:
            raise ValueError(f"it contains itself, or nests past the limit of {limits.NESTING}")
        else:
            before = self._count
            self._done[id(node)] = (node, self._convert(node, depth + 1), self._count - before)
        if self._count > _MOST_VALUES:
            raise ValueError(f"it is past the limit of {_MOST_VALUES:,} values")
        return self._done[id(node)][1]

    def _convert(self, node: Any, depth: int) -> Any:
        if isinstance(node, dict):
            return {self.convert(k, depth): self.convert(v, depth) for k, v in node.items()}
        if isinstance(node, list):
            return _COLLECTIONS[type(node)](self.convert(each, depth) for each in node)
        if (value := self._special(node)) is not None:
            return value
        if node.arguments and (tensor := self._archive.tensor(node)):
            return self._tensors.setdefault(tensor, tensor.stored("a tensor"))
        if _is_module(node):
            return self.convert(_state_dict(node), depth)
        return self._object(node, lambda inner: self.convert(inner, depth))

    def _object(self, node: Stub, convert: Callable[[Any], Any]) -> Any:
        package, arguments = node.name.partition(".")[0], node.arguments
        match package.replace("__builtin__", "builtins"), node.name.rpartition(".")[2]:
            case (pickles.KEY, _):
                return convert(arguments[0])
            case ("_codecs", "encode") if arguments:  # bytes, in protocol 2
                return arguments[0].encode("latin-1")
            case ("builtins", "set" | "frozenset") if arguments:
                return set(convert(arguments[0]))
            case ("collections", "Counter") if arguments:
                return Counter(convert(arguments[0]))
            case ("argparse", "Namespace") if node.state:
                return Namespace(**convert(node.state))
            case ("numpy", "scalar") if arguments and (dtype := _numbers(arguments[0])):
                return np.frombuffer(convert(arguments[1]), dtype)[0]
            case ("numpy", "_reconstruct") if node.state and (dtype := _numbers(node.state[2])):
                _, shape, _, is_by_column, data = node.state
                array = np.frombuffer(convert(data), dtype).copy()
                return array.reshape(shape, order="F" if is_by_column else "C")
        return Opaque(node.name) if node.items is None else convert(node.items)


def _numbers(dtype: Stub) -> str | None:
    code = dtype.arguments[0]
    return f"{dtype.state[1]}{code}" if code[0] in "biufc" else None


def _is_module(node: Any) -> bool:
    state = node.state if isinstance(node, Stub) else None
    return isinstance(state, dict) and state.keys() >= {"_parameters", "_buffers", "_modules"}


def _state_dict(root: Stub) -> dict[str, Any]:
    """Return the state dict of a module that was pickled whole."""
    found: dict[str, Any] = {}
    pending = [("", root.state)]
    for _ in range(limits.TENSORS):
        if not pending:
            return found
        prefix, state = pending.pop()
        if prefix.count(".") > limits.NESTING:
            break
        unsaved = state.get("_non_persistent_buffers_set", [])
        unsaved = unsaved.arguments[0] if isinstance(unsaved, Stub) else unsaved
        for name, node in (state["_parameters"] | state["_buffers"]).items():
            if node is not None and name not in unsaved:
                found[prefix + name] = node
        children = reversed(state["_modules"].items())
        pending += [(f"{prefix}{name}.", each.state) for name, each in children if _is_module(each)]
    raise ValueError("its modules contain themselves, or are past the limit in number")
