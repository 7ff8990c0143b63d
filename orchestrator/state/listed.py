"""A list in `state=`: an object for each part of a model, as schedulers are."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from orchestrator.state import codec

_UNEQUAL = "__list__"


@dataclass
class Listed:
    """Items that agree are stored as one, so they resume in a list of any length, or alone."""

    name: str
    items: list[Any]

    def order_like(self, optimizers: Sequence[Any]) -> None:
        """So that a scheduler's place in a checkpoint tells whose it was."""
        places = {id(optimizer): place for place, optimizer in enumerate(optimizers)}
        self.items.sort(key=lambda item: places.get(id(getattr(item, "optimizer", None)), 0))

    def state_dict(self) -> Any:
        states = [item.state_dict() for item in self.items]
        return states[0] if are_equal(states, self.name) else as_one(states)

    def load_state_dict(self, state: Any) -> None:
        for item, own in zip(self.items, states_in(state, len(self.items)), strict=True):
            item.load_state_dict(deepcopy(own))


def items_of(value: Any) -> list[Any]:
    return value.items if isinstance(value, Listed) else [value]


def as_one(states: list[Any]) -> Any:
    return {_UNEQUAL: states} if len(states) > 1 else states[0]


def states_in(state: Any, count: int) -> list[Any]:
    """As many as were saved or, if those agreed, `count` of them."""
    is_list = type(state) is dict and state.keys() == {_UNEQUAL}
    return state[_UNEQUAL] if is_list else [state] * count


def are_equal(states: Sequence[Any], name: str) -> bool:
    return len({codec.encode(state, f"state[{name!r}]").digest() for state in states}) == 1
