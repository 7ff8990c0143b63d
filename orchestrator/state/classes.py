"""Instances of users' classes, as a plain value and their attributes.

A class is found among those that this process has defined, so a checkpoint never causes an import.
An instance is made by its built-in base, so none of the class's own code runs.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from orchestrator.errors import CheckpointError

FACTORIES: dict[str | None, Any] = {None: None} | {
    kind.__name__: kind
    for kind in (bool, int, float, str, list, tuple, set, dict, Counter, OrderedDict, deque)
}

# For each base, most special first: how to get the plain value out of an instance.
_BASES: dict[type, Callable[[Any], Any]] = {
    OrderedDict: lambda value: OrderedDict(OrderedDict.items(value)),
    defaultdict: lambda value: defaultdict(value.default_factory, dict.items(value)),
    dict: lambda value: dict(dict.items(value)),
    list: list.copy,
    deque: lambda value: deque(value, value.maxlen),
    set: set,
    frozenset: frozenset,
    tuple: lambda value: tuple(tuple.__iter__(value)),
    str: str.__str__,
    bytes: lambda value: bytes(memoryview(value)),
    int: int.__int__,
    float: float.__float__,
    np.ndarray: lambda value: np.ndarray.view(value, np.ndarray),
    Tensor: lambda value: Tensor.as_subclass(value, Tensor).detach(),
}


def name_of(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


def is_factory(factory: object) -> bool:
    return any(factory is known for known in FACTORIES.values())


def find(base: type, module: str, name: str) -> Any:
    named = [kind for kind in (base, *_descendants(base)) if kind.__qualname__ == name]
    if not named:
        raise CheckpointError(f"the saved state needs {module}.{name}; import it before restore()")
    # A script's classes move between modules when it is imported instead of run.
    return ([kind for kind in named if kind.__module__ == module] or named)[-1]


def plain_value(value: Any) -> Any:
    """As its built-in base, or None if it has none."""
    return next((plain(value) for base, plain in _BASES.items() if isinstance(value, base)), None)


def attributes_of(value: Any, plain: Any, packages: Collection[str]) -> dict[str, Any] | None:
    """None if they are its items. Raises TypeError if it could not be put together."""
    kind = type(value)
    if not _can_make(kind, object if plain is None else type(plain), packages):
        raise TypeError
    _make(kind, plain)  # which fails for a class written in C
    attributes = vars(value) if kind.__dictoffset__ else {}
    return None if attributes is value else dict(attributes)


def put_together(kind: type, plain: Any, attributes: Any, packages: Collection[str]) -> Any:
    base = object if plain is None else type(plain)
    if not (base is object or base in _BASES) or not _can_make(kind, base, packages):
        name = ".".join(name_of(kind))
        raise CheckpointError(f"the saved state holds a {name}, which is not plain data")
    value = _make(kind, plain)
    if attributes is None:
        object.__setattr__(value, "__dict__", value)
    elif attributes:
        vars(value).update(attributes)
    return value


def _can_make(kind: type, base: type, packages: Collection[str]) -> bool:
    own = [each for each in kind.__mro__ if each not in base.__mro__]
    if any(vars(each).get("__slots__") or "__del__" in vars(each) for each in own):
        return False
    return base is not object or (
        kind.__module__.partition(".")[0] in packages and bool(kind.__dictoffset__)
    )


def _make(kind: Any, plain: Any) -> Any:
    base: Any = type(plain)
    if plain is None:
        return object.__new__(kind)
    if base is Tensor:
        return plain.as_subclass(kind)
    if base is np.ndarray:
        return plain.view(kind)
    if base in (frozenset, tuple, str, bytes, int, float):
        return base.__new__(kind, plain)
    value = base.__new__(kind)
    if isinstance(plain, dict):
        if isinstance(plain, defaultdict):
            defaultdict.__init__(value, plain.default_factory)
        for key, item in plain.items():
            base.__setitem__(value, key, item)
    else:
        base.__init__(value, plain, *([plain.maxlen] if base is deque else []))
    return value


def _descendants(base: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(base)
    for kind in children:
        yield kind
        yield from _descendants(kind)
