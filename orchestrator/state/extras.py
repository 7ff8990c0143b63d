"""Gives the entries of `state=` state dicts to save and load."""

import random
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, is_dataclass
from functools import partial
from inspect import isbuiltin
from typing import Any, NamedTuple, Protocol, TypeGuard, cast, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Sampler

from orchestrator.errors import CheckpointError, describe
from orchestrator.libraries.tensordict import is_tensorclass, is_tensordict
from orchestrator.state import codec
from orchestrator.state.generators import RandomState
from orchestrator.state.instances import get_attributes, set_attributes
from orchestrator.state.loaders import Placed
from orchestrator.state.placement import devices_in, distinct_gpus

_UNEQUAL = "__list__"  # the key of the states of a list whose items differ
_MUTABLE = (Tensor, np.ndarray, dict, list, set, deque)

_Keys = tuple[Any, ...]  # a path into nested dicts


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class MainRankState:
    """A base class for objects in `state=` whose differences between ranks do not matter.

    At another world size, every rank then gets rank 0's, where the restore would be refused.
    """


@dataclass
class _Adapted:
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], Any]


def as_stateful(name: str, value: Any, known: Stateful | None = None) -> Stateful:
    """Wrap an entry of `state=` if it needs that. `known` is its wrapper from the last call."""
    # By the class, since a dict with `__getattr__` seems to have any method.
    if isinstance(value, dict) and not hasattr(type(value), "state_dict"):
        live = known if isinstance(known, LiveDict) and known.value is value else LiveDict(value)
        return live.note_new_values()
    if isinstance(value, torch.Generator):
        return _Adapted(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return _Adapted(value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return _Adapted(value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Adapted(lambda: bits.state, lambda saved: setattr(bits, "state", saved))
    if _is_stateful(value):
        return value
    if isinstance(value, list | tuple) and value and all(map(_is_stateful, value)):
        return Listed(name, list(value)) if len(value) > 1 else as_stateful(name, value[0])
    if _is_mutable(value):
        return _Adapted(lambda: value, partial(_fill, value))
    raise CheckpointError(
        f"state[{name!r}] is a {type(value).__name__}, which lacks state_dict() and "
        "load_state_dict(). Give its class those, or make it a dataclass. Put a plain value into a "
        f"dict, which is updated in place: {{{name!r}: {{...}}}}"
    )


def _is_stateful(value: object) -> TypeGuard[Stateful]:
    """A `TensorDict` counts as data, since its own `load_state_dict` cannot change its size."""
    return isinstance(value, Stateful) and not (is_tensordict(value) or is_tensorclass(type(value)))


def is_of_another_generator(state: Any, value: Stateful) -> bool:
    """Whether `value` is a `torch.Generator`, and `state` that of one on another kind of device."""
    is_generator = isinstance(getattr(value.state_dict, "__self__", None), torch.Generator)
    live = value.state_dict() if is_generator else None
    return isinstance(live, Tensor) and isinstance(state, Tensor) and live.shape != state.shape


def belongs_to_rank(value: object) -> bool:
    """Whether the state means something else at another world size, even if all ranks agree.

    An iterator over data counts its position in this rank's share. A mere container does not.
    """
    return not isinstance(value, MainRankState) and any(
        isinstance(item, RandomState | Sampler)
        or (isinstance(item, Iterable) and not _is_container(item))
        for item in items_of(value)
    )


def _is_container(value: object) -> bool:
    """Whether it is a collection, or a list of optimizers or schedulers as torchtitan has them."""
    lists = (each for each in getattr(value, "__dict__", {}).values() if isinstance(each, list))
    firsts = (each[0] for each in lists if each)
    return isinstance(value, Collection) or any(
        isinstance(f, Optimizer | LRScheduler) for f in firsts
    )


def gpus_of(value: Stateful) -> list[torch.device]:
    """List the GPUs that an entry of `state=` holds tensors on, without calling its methods."""
    held = [getattr(item, "__dict__", None) for item in items_of(value)]
    return distinct_gpus(devices_in([value.value] if isinstance(value, LiveDict) else held))


def load_state(value: Stateful, state: Any) -> None:
    if isinstance(state, Placed):
        state.load_into(value)
    else:
        value.load_state_dict(state)
    for item in items_of(value):
        if isinstance(item, DataLoader):
            # StatefulDataLoader draws a seed when it rebuilds its iterator. This makes it do so
            # now, before the RNG is restored, and not in the first step.
            cast(Stateful, item).state_dict()


def label_of(entry: str) -> str:
    """Name an entry of non-tensor state for a message, such as `state['loader']`."""
    kind, _, name = entry.partition("/")
    return f"{kind}[{name!r}]" if name else kind


@contextmanager
def naming(call: str, advice: str = "") -> Iterator[None]:
    """Name the call in any error of a user's method, which would not say which entry failed."""
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"{call} failed: {describe(error)}{advice}") from error


@dataclass
class Listed:
    """A list in `state=`, with an object such as a scheduler for each part of a model.

    Items that agree are stored as one, so they resume in a list of any length, or alone.
    """

    name: str
    items: list[Any]

    def order_like(self, optimizers: Sequence[Any]) -> None:
        """Sort the items like their optimizers, so that a saved position tells whose it was."""
        places = {id(optimizer): place for place, optimizer in enumerate(optimizers)}
        self.items.sort(key=lambda item: places.get(id(getattr(item, "optimizer", None)), 0))

    def state_dict(self) -> Any:
        states = [item.state_dict() for item in self.items]
        return states[0] if codec.are_equal(states, f"state[{self.name!r}]") else as_one(states)

    def load_state_dict(self, state: Any) -> None:
        for item, own in zip(self.items, states_in(state, len(self.items)), strict=True):
            item.load_state_dict(deepcopy(own))


def items_of(value: Any) -> list[Any]:
    return value.items if isinstance(value, Listed) else [value]


def as_one(states: list[Any]) -> Any:
    return {_UNEQUAL: states} if len(states) > 1 else states[0]


def states_in(state: Any, count: int) -> list[Any]:
    """Split a list's state into the states that were saved or, if those agreed, `count` of them."""
    is_list = type(state) is dict and state.keys() == {_UNEQUAL}
    return state[_UNEQUAL] if is_list else [state] * count


class Refill(NamedTuple):
    state: dict[Any, Any]
    in_place: Collection[_Keys]


class LiveDict:
    """A plain dict in `state=`. A save records which of its values a load must fill in place.

    The script may hold a value under a name of its own, as in `{"losses": losses}`. Such a value
    must be filled in place. One that the script replaces may have begun as an alias of something
    else, as in `{"best": model.state_dict()}`, and must not be.
    """

    def __init__(self, value: dict[Any, Any]) -> None:
        self.value = value
        self._first: dict[_Keys, Any] = {}

    def note_new_values(self) -> "LiveDict":
        for path, each in _mutable_values(self.value):
            self._first.setdefault(path, _identity(each))
        return self

    def never_replaced(self) -> list[_Keys]:
        return [path for path, _ in _mutable_values(self.value, (), self._first)]

    def state_dict(self) -> dict[Any, Any]:
        return dict(self.value)

    @torch.no_grad()
    def load_state_dict(self, saved: dict[Any, Any] | Refill) -> None:
        state, in_place = saved if isinstance(saved, Refill) else (saved, ())
        merged = _merged(self.value, state, (), set(in_place))
        self.value.clear()
        self.value.update(merged)


def _is_mutable(value: object) -> bool:
    return isinstance(value, _MUTABLE) or _is_record(value)


def _is_record(value: object) -> bool:
    """Whether the value is all in its attributes."""
    return (is_dataclass(type(value)) or is_tensordict(value)) and not isinstance(value, _MUTABLE)


@torch.no_grad()
def _fill(live: Any, saved: Any) -> None:
    if _merged(live, saved, (), {()}) is not live:
        shapes = " of another shape or dtype" if type(live) is type(saved) else ""
        raise CheckpointError(
            f"a {type(saved).__name__}{shapes} was saved, which cannot fill this one in place (put "
            "it into a dict, whose values can be replaced)"
        )


def _mutable_values(
    table: dict[Any, Any], path: _Keys = (), first: dict[_Keys, Any] | None = None
) -> Iterator[tuple[_Keys, Any]]:
    """Yield the mutable values in nested dicts. With `first`, yield only those never replaced."""
    for key, value in table.items() if len(path) < 8 else ():  # a dict may contain itself
        if _is_mutable(value) and isinstance(key, str | int):
            at = (*path, key)
            if first is None or _is_same(first.get(at), value):
                yield at, value
                yield from _mutable_values(value, at, first) if isinstance(value, dict) else ()


def _identity(value: Any) -> Any:
    """Identify a value without keeping it alive. If a list's id is reused, nobody held the list."""
    with suppress(TypeError):
        return weakref.ref(value)
    return id(value)


def _is_same(identity: Any, value: Any) -> bool:
    return identity() is value if callable(identity) else bool(identity == id(value))


def _merged(live: Any, saved: Any, path: _Keys, in_place: set[_Keys]) -> Any:
    """Return what takes the place of `live`: either `live`, filled in place, or `saved`."""
    is_kept = path in in_place and type(live) is type(saved)
    if live is saved:
        return live
    if is_tensordict(live) and is_kept and (live.is_memmap() or live.is_shared()):
        return live.update_(saved)  # others may see that memory
    if _is_record(live) and is_kept:
        attributes = get_attributes(saved)
        if not is_tensordict(live):  # a field may be a parameter
            attributes = _merged(get_attributes(live), attributes, (), set())
        getattr(live, "__dict__", {}).clear()
        set_attributes(live, attributes)
        return live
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
    if not is_kept or not isbuiltin(
        getattr(live, "clear", None)
    ):  # a frozen container overrides that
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
