"""Persistent buffers that training changes, such as running means, as this rank has them.

The model's tensors hold the first rank's. Unless DDP broadcasts those, each rank needs its own.
"""

import weakref
from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor

from orchestrator.engines.plain import Weight
from orchestrator.state.unsaved_buffers import BUDGET, sample_of
from orchestrator.tensors.info import BUFFER


class OwnBuffers:
    """Of one model, from one save to the next."""

    def __init__(self) -> None:
        self._unchanged: dict[str, tuple[weakref.ref[Tensor], str]] = {}

    def look(self, weights: Iterable[Weight], changed: Collection[str] = ()) -> None:
        """Take them as they are now for the model's first values, but for the `changed` ones."""
        buffers = (each for each in whole_buffers(weights) if each[0] not in changed)
        self._unchanged = {name: (weakref.ref(each), _sign(each)) for name, each in buffers}

    def changed(self, weights: Iterable[Weight]) -> dict[str, Tensor]:
        """The smallest come first in the budget."""
        found, room = {}, BUDGET
        for name, buffer in sorted(whole_buffers(weights), key=lambda each: each[1].nbytes):
            first = self._unchanged.get(name)
            if not first or first[0]() is not buffer or first[1] != _sign(buffer):
                self._unchanged.pop(name, None)
                if (room := room - buffer.nbytes) >= 0:
                    found[name] = buffer
        return found


def whole_buffers(weights: Iterable[Weight]) -> Iterator[tuple[str, Tensor]]:
    for weight in weights:
        if weight.info.role == BUFFER and type(buffer := weight.member) is Tensor:
            is_dense = buffer.layout is torch.strided and buffer.numel()
            if is_dense and weight.is_live and buffer.device.type not in ("meta", "xla"):
                yield weight.info.name, buffer


def _sign(buffer: Tensor) -> str:
    """Batch norm's kernel moves no version, and a sample may miss a write to a queue."""
    return repr((0 if buffer.is_inference() else buffer._version, sample_of(buffer)))
