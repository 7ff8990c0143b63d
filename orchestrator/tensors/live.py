"""Tensors of the running job: this rank's pieces, and where they belong in the whole model."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from orchestrator.errors import CheckpointError
from orchestrator.tensors.info import TensorInfo
from orchestrator.tensors.regions import Box, Region, Shape, boxes_of, fits, overlap

Pieces = list[tuple[Region, Tensor]]  # views of live memory; a span's view is one-dimensional

T = TypeVar("T", bound=Tensor)

# It holds a plain tuple, so that `torch.load` still takes a tensor that was saved with it.
_DECLARED = "_orchestrator_place"


@dataclass(slots=True)
class LiveTensor:
    """A tensor of the training state, and this rank's pieces of it."""

    info: TensorInfo
    pieces: Pieces


class Block(NamedTuple):
    """A box of the local tensor, and where it starts in the whole."""

    box: Box
    start: Shape


class Place(NamedTuple):
    """Where a rank's tensor belongs in the whole model, if its own name and shape do not say."""

    name: str | None = None
    shape: Shape | None = None  # None if the local tensor is the whole
    blocks: tuple[Block, ...] = ()

    def move(self, pieces: Pieces, local_shape: Shape) -> Pieces:
        """Turn pieces of the local tensor into pieces of the whole."""
        moved: Pieces = []
        for region, view in pieces:
            for box, at in boxes_of(region, local_shape):
                values = view if box is region else view[at : at + prod(box.size)].view(box.size)
                for block in self.blocks:
                    if common := overlap(box, block.box):
                        shift = map(operator.sub, common.start, block.box.start)
                        target = Box((*map(operator.add, block.start, shift),), common.size)
                        moved.append((target, values[common.slices_in(box)]))
        return moved


def declare(
    tensor: T,
    name: str | None = None,
    shape: Sequence[int] | None = None,
    offset: Sequence[int] | None = None,
) -> T:
    """Say what a parameter or buffer that was sharded by hand is in the whole model. Returns it.

    Call it after sharding and after moving the model, since both may replace the tensor.

    Args:
        name: Its name in the whole model's state dict.
        shape: The shape of the whole tensor, of which this one is a box.
        offset: Where that box starts.
    """
    if not isinstance(tensor, Tensor):
        raise CheckpointError(f"declare() takes a parameter or buffer, not {type(tensor).__name__}")
    if name is not None and not (isinstance(name, str) and all(name.split("."))):
        raise CheckpointError(f"declare() needs a name such as 'experts.3.weight', not {name!r}")
    if (shape is None) != (offset is None):
        raise CheckpointError("declare() needs both shape and offset, or neither")
    local = tuple(getattr(tensor, "ds_shape", tensor.shape))  # ZeRO-3 empties its parameters
    if shape is not None:
        shape, offset = _integers("shape", shape), _integers("offset", offset)
        if not fits(Box(offset, local), shape) or len(offset) != len(local):
            raise CheckpointError(
                f"a tensor of shape {list(local)} at offset {list(offset)} does not lie in one of "
                f"shape {list(shape)}. Give declare() one offset for each axis, or a name alone."
            )
    setattr(tensor, _DECLARED, (name, shape, offset, local))
    return tensor


def declared_place(tensor: object) -> Place | None:
    if not (declared := getattr(tensor, _DECLARED, None)):
        return None
    name, shape, offset, local = declared
    if shape is None:
        return Place(name)
    return Place(name, shape, (Block(Box.whole(local), offset),))


def _integers(argument: str, values: Any) -> Shape:
    try:
        return tuple(map(operator.index, values if hasattr(values, "__iter__") else [values]))
    except TypeError:
        raise CheckpointError(f"declare()'s {argument} must be integers, not {values!r}") from None
