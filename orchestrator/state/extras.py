"""What may stand in `state=`, besides modules and optimizers."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from orchestrator.errors import CheckpointError
from orchestrator.state.listed import Listed
from orchestrator.state.rng import RandomState


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class MainRankState:
    """A base class for objects in `state=` whose differences between ranks do not matter.

    At another world size, every rank then gets rank 0's, where it would otherwise start afresh.
    """


@dataclass
class _Adapted:
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], Any]


def as_stateful(name: str, value: Any) -> Stateful:
    # By the class, since a dict with `__getattr__` seems to have any method.
    if isinstance(value, dict) and not hasattr(type(value), "state_dict"):
        return _Adapted(lambda: dict(value), lambda saved: _refill(value, saved))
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
    """State that means something else at another world size, even if all ranks had the same."""
    return isinstance(value, DataLoader | RandomState)


def load_document(value: Stateful, state: Any) -> None:
    value.load_state_dict(state)
    if isinstance(value, DataLoader):
        # StatefulDataLoader draws a seed when it rebuilds its iterator. This makes it do so now,
        # before the RNG is restored, and not in the first step.
        value.state_dict()


def _refill(live: dict[Any, Any], saved: dict[Any, Any]) -> None:
    saved = _keeping_parameters(live, saved)
    live.clear()
    live.update(saved)


@torch.no_grad()
def _keeping_parameters(live: Any, saved: Any) -> Any:
    """An optimizer holds on to them."""
    if isinstance(live, Tensor) and live.requires_grad and live.is_leaf:
        return live.copy_(saved) if getattr(saved, "shape", None) == live.shape else saved
    if isinstance(live, dict) and isinstance(saved, dict):
        for key in saved.keys() & live.keys():
            saved[key] = _keeping_parameters(live[key], saved[key])
    elif type(saved) in (list, tuple) and type(live) is type(saved) and len(live) == len(saved):
        return type(saved)(map(_keeping_parameters, live, saved))
    return saved
