"""Takes an instance of a user's class apart, and puts it together without running its code.

It is stored as the value of its built-in base and its attributes. Its class is found among those
that this process has defined, so a checkpoint never causes an import.
"""

import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from types import MemberDescriptorType
from typing import Any

import numpy as np
from torch import Tensor

from orchestrator.errors import CheckpointError
from orchestrator.libraries.tensordict import is_tensorclass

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


def class_name(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


def find_class(base: type, module: str, name: str) -> Any:
    at_top = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(at_top, type) and at_top.__qualname__ == name and issubclass(at_top, base):
        return at_top  # which spares a search through all classes
    named = [kind for kind in (base, *_descendants(base)) if kind.__qualname__ == name]
    if base is object:  # many libraries have a dataclass called Batch or Config
        named = [kind for kind in named if _may_have_moved(module, kind.__module__)]
    if not named:
        raise CheckpointError(f"the saved state needs {module}.{name}; import it before restore()")
    # A script's classes move between modules when it is imported instead of run.
    return ([kind for kind in named if kind.__module__ == module] or named)[-1]


def _may_have_moved(old: str, new: str) -> bool:
    packages = {module.partition(".")[0] for module in (old, new)}
    return len(packages) == 1 or not packages.isdisjoint(["__main__", "__mp_main__"])


def plain_value(value: Any) -> Any:
    """Convert an instance to its built-in base, or return None if it has none."""
    return next((plain(value) for base, plain in _BASES.items() if isinstance(value, base)), None)


def attributes_of(value: Any, plain: Any, packages: Collection[str]) -> dict[str, Any] | None:
    """Give an instance's attributes, or None if they are its items.

    Raises TypeError if a restore could not put the instance together.
    """
    kind = type(value)
    if not _can_make(kind, object if plain is None else type(plain), packages):
        raise TypeError
    _make(kind, plain)  # which fails for a class written in C
    return None if kind.__dictoffset__ and vars(value) is value else get_attributes(value)


def get_attributes(value: Any) -> dict[str, Any]:
    attributes = dict(vars(value)) if type(value).__dictoffset__ else {}
    for name, slot in _slots_of(type(value)).items():
        with suppress(AttributeError):  # it is not set
            attributes[name] = slot.__get__(value)
    return attributes


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    slots = _slots_of(type(value))
    for name, each in attributes.items():
        if name in slots:
            slots[name].__set__(value, each)
        elif type(value).__dictoffset__:
            vars(value)[name] = each
        else:
            raise CheckpointError(f"the saved {type(value).__name__} has {name!r}, which is gone")


def _slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    owners = (vars(each) for each in kind.__mro__ if vars(each).get("__slots__"))
    return {n: s for own in owners for n, s in own.items() if isinstance(s, MemberDescriptorType)}


def put_together(kind: type, plain: Any, attributes: Any, packages: Collection[str]) -> Any:
    base = object if plain is None else type(plain)
    if not (base is object or base in _BASES) or not _can_make(kind, base, packages):
        name = ".".join(class_name(kind))
        raise CheckpointError(f"the saved state holds a {name}, which is not plain data")
    value = _make(kind, plain)
    if attributes is None:
        object.__setattr__(value, "__dict__", value)
    else:
        _check_has_fields(kind, attributes)
        set_attributes(value, attributes)
    return value


def _can_make(kind: type, base: type, packages: Collection[str]) -> bool:
    own = [each for each in kind.__mro__ if each not in base.__mro__]
    if any("__del__" in vars(each) for each in own):
        return False
    is_known = kind.__module__.partition(".")[0] in packages and bool(kind.__dictoffset__)
    return is_dataclass(kind) or ((base is not object or is_known) and not _slots_of(kind))


def _check_has_fields(kind: type, attributes: Collection[str]) -> None:
    """Refuse a dataclass that has gained a field since, unless the class has a value for it."""
    if is_dataclass(kind) and not is_tensorclass(kind):
        for field in (each for each in fields(kind) if each.init and each.name not in attributes):
            if field.default is MISSING or field.name in _slots_of(kind):
                raise CheckpointError(
                    f"the saved {kind.__name__} has no {field.name!r}. Give that field a plain "
                    "default, or leave the entry out with restore(skip=...)."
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
