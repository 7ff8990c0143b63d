"""Works out which model, and which of its weights, another tool's optimizer has trained.

Names are the evidence for the model. For state that is saved by position, shapes and order are.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from orchestrator.errors import CheckpointError
from orchestrator.formats.foreign import trees
from orchestrator.formats.foreign.progress import Member, SavedOptimizer
from orchestrator.formats.source import Model, Source
from orchestrator.tensors.derived import Reshape
from orchestrator.tensors.regions import Shape

_STATISTICS = ("running_mean", "running_var")  # of batch norms: floats, but never trained
_MOMENTS = ("exp_avg", "momentum_buffer")
_MOST_TRIES = 500_000

Counts = tuple[int, ...]  # how many members of each group have their weight
Choices = tuple[Any, ...]  # (the earlier ones, member, name), or nothing

# These words do not tell one model or optimizer from another.
_GENERIC = re.compile(r"optimizer|optim|opt|scheduler|sched|lr|model|net|state|dict")


class UncertainError(CheckpointError):
    """The optimizer state may belong to these weights, but another assignment also fits."""


class Positions:
    def __init__(self, optimizer: SavedOptimizer) -> None:
        self._optimizer = optimizer
        self._shapes = {member: _shape_of(own) for member, own in optimizer.state.items()}
        # FSDP1 keeps even the state of its original parameters flat.
        self._is_flat = all(len(shape) == 1 for shape in self._shapes.values() if shape)

    @property
    def has_state(self) -> bool:
        return bool(self._shapes)

    def fit(self, members: Sequence[Member], shapes: Sequence[Shape]) -> bool:
        return len(members) == len(shapes) and all(
            self._shapes.get(member) in (None, self._as_saved(shape))
            for member, shape in zip(members, shapes, strict=True)
        )

    def in_shape(self, shapes: Mapping[str, Shape]) -> SavedOptimizer | None:
        """Return the named optimizer with flat state reshaped, or None if a size differs."""
        state = {member: dict(slots) for member, slots in self._optimizer.state.items()}
        for name in shapes.keys() & state.keys():
            slots, size = state[name], prod(shapes[name])
            for slot, value in slots.items():
                if not trees.is_tensor(value):
                    continue
                if slot in _MOMENTS and prod(value.shape) != size:
                    return None
                if self._is_flat and value.shape == (size,) != shapes[name]:
                    slots[slot] = Reshape(value, shapes[name])
        return replace(self._optimizer, state=state)

    def in_model_order(
        self, weights: Mapping[str, Shape], unstepped: bool = False
    ) -> dict[Member, str] | None:
        """Name the members, if there is one way for each group to list `weights` in order.

        Members that have no state are passed over, unless `unstepped`.
        """
        groups = self._optimizer.groups
        queues = [[m for m in group.members if unstepped or m in self._shapes] for group in groups]
        spare = Counter(map(self._as_saved, weights.values()))
        spare.subtract(filter(None, self._shapes.values()))
        ways: dict[Counts, list[Choices]] = {(0,) * len(queues): [()]}
        tries = 0
        for left, (name, shape) in zip(range(len(weights), 0, -1), weights.items(), strict=True):
            before, ways = ways, {}
            for counts, found in before.items():
                if spare[self._as_saved(shape)] > 0 and sum(map(len, queues)) - sum(counts) < left:
                    ways[counts] = (ways.get(counts, []) + found)[:2]
                for group, (queue, count) in enumerate(zip(queues, counts, strict=True)):
                    if self.fit(queue[count : count + 1], [shape]):
                        after = (*counts[:group], count + 1, *counts[group + 1 :])
                        taken = [(earlier, queue[count], name) for earlier in found]
                        ways[after] = (ways.get(after, []) + taken)[:2]
            if (tries := tries + len(before) * len(queues)) > _MOST_TRIES:
                raise UncertainError("too many weights have the same shapes to tell them apart")
        readings = [_unrolled(choices) for choices in ways.get(tuple(map(len, queues)), [])]
        for first, other in pairwise(readings):
            member = next(member for member in first if first[member] != other[member])
            raise UncertainError(
                f"its entry {member} fits both {first[member]!r} and {other[member]!r}"
            )
        return readings[0] if readings else None

    def by_shape_alone(self, weights: Mapping[str, Shape]) -> dict[Member, str] | None:
        """Name the members by their shapes alone, for weights whose order is lost."""
        found = {
            m: [n for n, shape in weights.items() if self.fit([m], [shape])] for m in self._shapes
        }
        if not all(found.values()):
            return None
        for member, (first, *others) in found.items():
            if others:
                raise UncertainError(f"its entry {member} fits both {first!r} and {others[0]!r}")
        return {member: name for member, (name,) in found.items()}

    def _as_saved(self, shape: Shape) -> Shape:
        return (prod(shape),) if self._is_flat and shape else shape


def trainable_in(model: Model) -> dict[str, Shape]:
    """Return the shapes of the weights that may have been trained, in order, and a tie once."""
    found: dict[int, tuple[str, Shape]] = {}
    for name, tensor in model.tensors.items():
        if "F" in tensor.dtype and name not in model.buffers and not name.endswith(_STATISTICS):
            found.setdefault(id(tensor), (name, tensor.shape))
    return dict(found.values())


def _shape_of(slots: Mapping[str, Any]) -> Shape | None:
    """Return a parameter's shape, as far as its optimizer state shows it."""
    shapes = {name: t.shape for name, t in slots.items() if trees.is_tensor(t) and t.shape}
    if shapes.keys() >= {"exp_avg_sq_row", "exp_avg_sq_col"}:  # transformers' Adafactor
        return (*shapes["exp_avg_sq_row"], shapes["exp_avg_sq_col"][-1])
    with suppress(ValueError):
        return np.broadcast_shapes(*shapes.values()) or None
    return tuple(max(shapes.values(), key=prod))


def _unrolled(choices: Choices) -> dict[Member, str]:
    names = {}
    while choices:
        choices, member, name = choices
        names[member] = name
    return names


def words_in(name: str) -> set[str]:
    """Return a name's telling words: `g` for both `netG` and `optimizer_G_state_dict`."""
    words = map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+", name))
    return {word for word in words if not _GENERIC.fullmatch(word)}


def lookalikes_of(source: Source, model: Model) -> dict[str, Model]:
    """Return the source's models with the names and shapes of `model`, such as an EMA copy."""
    shapes = {name: tensor.shape for name, tensor in model.tensors.items()}
    return {
        name: other
        for name, other in source.models.items()
        if shapes == {name: tensor.shape for name, tensor in other.tensors.items()}
    }


def owners_of(optimizer: str, lookalikes: dict[str, Model]) -> list[Model]:
    """Return the `lookalikes` that the optimizer is named after, or all if it names none."""
    own = words_in(optimizer)
    alike = [model for name, model in lookalikes.items() if words_in(name) == own]
    within = [model for name, model in lookalikes.items() if set() < words_in(name) <= own]
    return alike or within or list(lookalikes.values())
