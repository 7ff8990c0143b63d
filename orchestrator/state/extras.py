"""What may stand in `state=`, besides modules and optimizers."""

import random
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler

from orchestrator.errors import CheckpointError, describe
from orchestrator.state.dicts import LiveDict
from orchestrator.state.listed import Listed, items_of
from orchestrator.state.loaders import Placed
from orchestrator.state.rng import RandomState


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
    """`known` is what stood for this entry before."""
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
    if isinstance(value, Stateful):
        return value
    if isinstance(value, list | tuple) and value and all(isinstance(v, Stateful) for v in value):
        return Listed(name, list(value)) if len(value) > 1 else as_stateful(name, value[0])
    raise CheckpointError(
        f"state[{name!r}] is a {type(value).__name__}, which lacks state_dict() and "
        f"load_state_dict(). Put it into a dict, which is updated in place: {{{name!r}: {{...}}}}"
    )


def belongs_to_rank(value: object) -> bool:
    """State that means something else at another world size, even if all ranks had the same.

    What yields data counts its position in this rank's share. A mere container does not.
    """
    return not isinstance(value, MainRankState) and any(
        isinstance(item, RandomState | Sampler)
        or (isinstance(item, Iterable) and not isinstance(item, Collection))
        for item in items_of(value)
    )


def load_document(value: Stateful, state: Any) -> None:
    if isinstance(state, Placed):
        state.load_into(value)
    else:
        value.load_state_dict(state)
    for item in items_of(value):
        if isinstance(item, DataLoader):
            # StatefulDataLoader draws a seed when it rebuilds its iterator. This makes it do so
            # now, before the RNG is restored, and not in the first step.
            cast(Stateful, item).state_dict()


def label_of(document: str) -> str:
    """Such as `state['loader']`."""
    kind, _, name = document.partition("/")
    return f"{kind}[{name!r}]" if name else kind


@contextmanager
def naming(call: str, advice: str = "") -> Iterator[None]:
    """Around a user's method, whose own error would not say which entry it is about."""
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"{call} failed: {describe(error)}{advice}") from error
