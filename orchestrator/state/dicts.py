"""A plain dict in `state=`.

The script may hold one of its values under a name of its own, as in `{"losses": losses}`. Such a
value must be filled in place. One that the script replaces may have begun as an alias of something
else, as in `{"best": model.state_dict()}`, and must not be. A save records which is which.
"""

import weakref
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from inspect import isbuiltin
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

Path = tuple[Any, ...]  # keys, from the outermost dict on

_MUTABLE = (Tensor, np.ndarray, dict, list, set, deque)


class Refill(NamedTuple):
    state: dict[Any, Any]
    in_place: Collection[Path]


class LiveDict:
    def __init__(self, value: dict[Any, Any]) -> None:
        self.value = value
        self._first: dict[Path, Any] = {}

    def note_new_values(self) -> "LiveDict":
        for path, each in _mutable_values(self.value):
            self._first.setdefault(path, _identity(each))
        return self

    def never_replaced(self) -> list[Path]:
        return [path for path, _ in _mutable_values(self.value, (), self._first)]

    def state_dict(self) -> dict[Any, Any]:
        return dict(self.value)

    @torch.no_grad()
    def load_state_dict(self, saved: dict[Any, Any] | Refill) -> None:
        state, in_place = saved if isinstance(saved, Refill) else (saved, ())
        merged = _merged(self.value, state, (), set(in_place))
        self.value.clear()
        self.value.update(merged)


def _mutable_values(
    table: dict[Any, Any], path: Path = (), first: dict[Path, Any] | None = None
) -> Iterator[tuple[Path, Any]]:
    """Given `first`, only those that are still the same objects."""
    for key, value in table.items() if len(path) < 8 else ():  # a dict may contain itself
        if isinstance(value, _MUTABLE) and isinstance(key, str | int):
            at = (*path, key)
            if first is None or _is_same(first.get(at), value):
                yield at, value
                yield from _mutable_values(value, at, first) if isinstance(value, dict) else ()


def _identity(value: Any) -> Any:
    """It keeps nothing alive. If a list's id is reused, nobody held the first list either."""
    with suppress(TypeError):
        return weakref.ref(value)
    return id(value)


def _is_same(identity: Any, value: Any) -> bool:
    return identity() is value if callable(identity) else bool(identity == id(value))


def _merged(live: Any, saved: Any, path: Path, in_place: set[Path]) -> Any:
    """What is to stand in the place of `live`: itself, filled, or else `saved`."""
    is_kept = path in in_place and type(live) is type(saved)
    if isinstance(live, Tensor | np.ndarray):
        fits = getattr(saved, "shape", None) == live.shape
        # An optimizer holds on to a parameter.
        is_parameter = isinstance(live, Tensor) and live.requires_grad and live.is_leaf
        if fits and is_parameter:
            return cast(Tensor, live).copy_(saved)
        if fits and is_kept and live.dtype == saved.dtype:
            with suppress(ValueError, RuntimeError):  # it is read-only or expanded
                live[...] = saved
                return live
        return saved
    if isinstance(live, dict) and isinstance(saved, dict):
        for key in saved.keys() & live.keys():
            saved[key] = _merged(live[key], saved[key], (*path, key), in_place)
    elif type(saved) in (list, tuple) and type(live) is type(saved) and len(live) == len(saved):
        saved = type(saved)(_merged(*pair, (), set()) for pair in zip(live, saved, strict=True))
    if not is_kept or not isbuiltin(live.clear):  # a frozen container overrides that
        return saved
    live.clear()
    if isinstance(live, dict):
        for key, value in saved.items():
            live[key] = value
    else:
        (live.update if isinstance(live, set) else live.extend)(saved)
    if hasattr(live, "__dict__") and vars(live) is not live:
        vars(live).update(vars(saved))
    return live
