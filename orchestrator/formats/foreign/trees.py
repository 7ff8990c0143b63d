"""Nested dicts and lists, as people hand them to `torch.save` and `dcp.save`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from orchestrator.tensors.pieces import Readable

Path = Sequence[Any]
Lazy = Mapping[str, Callable[[], Any]]


def is_tensor(value: object) -> bool:
    return hasattr(value, "fill") and isinstance(getattr(value, "dtype", None), str)


def walk(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each container and each tensor with its path, parents first."""
    if isinstance(node, dict | list | tuple):
        yield path, node
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            if not isinstance(value, int | float | str):
                yield from walk(value, (*path, key))
    elif is_tensor(node):
        yield path, node


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def map_tensors(function: Callable[[Readable], Any], node: Any) -> Any:
    if isinstance(node, dict):
        return type(node)({key: map_tensors(function, value) for key, value in node.items()})
    if isinstance(node, list | tuple):
        return type(node)(map_tensors(function, each) for each in node)
    return function(node) if is_tensor(node) else node


def lazy(values: Mapping[Any, Any]) -> Lazy:
    return {str(name): partial(values.get, name) for name in values}


def nest(leaves: Sequence[tuple[Path, Callable[[], Any]]]) -> Lazy:
    """Undo DCP's flattening. In its paths, a number is an index into a list."""
    entries: dict[str, list[tuple[Path, Callable[[], Any]]]] = {}
    for (first, *rest), read in leaves:
        entries.setdefault(str(first), []).append((rest, read))
    return {name: partial(_put_together, found) for name, found in entries.items()}


def _put_together(leaves: Sequence[tuple[Path, Callable[[], Any]]]) -> Any:
    if not leaves[0][0]:
        return leaves[0][1]()
    inner = {name: read() for name, read in nest(leaves).items()}
    return [inner[n] for n in sorted(inner, key=int)] if type(leaves[0][0][0]) is int else inner
