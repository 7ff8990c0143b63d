"""Decides which device each restored tensor of non-tensor state goes to, and moves them together.

A checkpoint names a GPU by its position among the models' GPUs, since its index differs by rank and
from one job to the next.
"""

from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from orchestrator.libraries.wrappers import is_sharded
from orchestrator.tensors.streams import is_accelerator
from orchestrator.tensors.uploads import to_devices_together

_CPU = torch.device("cpu")
_LISTS = (list, tuple, deque)
# The limits of a search in the user's objects, which may hold a data set.
_MOST_VALUES, _MOST_OF_ONE = 4096, 256


def distinct_gpus(devices: Iterable[torch.device]) -> list[torch.device]:
    """List the devices that have a generator of their own to save, in the order that they come."""
    return [each for each in dict.fromkeys(devices) if each.type not in ("cpu", "meta", "xla")]


def devices_in(value: Any) -> Iterator[torch.device]:
    """Yield the devices of the tensors near the top of nested dicts and lists."""
    found = [value]
    for each in found:
        if isinstance(each, Tensor):
            yield each.device
        elif isinstance(each, (dict, *_LISTS)):
            items = dict.values(each) if isinstance(each, dict) else each
            found += islice(items, min(_MOST_OF_ONE, _MOST_VALUES - len(found)))


class Placement:
    """The devices that are due to tensors on the host, which stay there until `move`."""

    def __init__(self, gpus: Sequence[torch.device] = ()) -> None:
        self._gpus = gpus
        self._due: Any = WeakIdKeyDictionary()

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Tensor) and value in self._due

    def gpu_at(self, position: int) -> torch.device:
        """Give the GPU at a saved position, the last one if there are fewer now, or the CPU."""
        return self._gpus[min(position, len(self._gpus) - 1)] if self._gpus else _CPU

    def send(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Return a tensor with these values that will be on `device` after `move`."""
        if not is_accelerator(device):
            self._due.pop(tensor, None)
            return tensor.to(device)
        self._due[tensor] = device
        return tensor

    def inherit(self, view: Any, tensor: object) -> Any:
        """Have a view of `tensor` go to the device in its place. Return the view."""
        return self.send(view, self._due.pop(tensor)) if tensor in self else view

    def follow(self, saved: Any, live: Any, weights: Container[int]) -> None:
        """Send each tensor in `saved` to where its counterpart in `live` is.

        Two kinds of initial value say nothing about that: an empty stand-in on the host, and an
        alias of a weight (by its address in `weights`), which a copy on the host often replaces.
        """
        pairs: Iterable[tuple[Any, Any]] = ()
        if is_sharded(saved):  # it was made where it belongs
            return
        if isinstance(saved, Tensor) and isinstance(live, Tensor):
            if is_accelerator(live.device) and (saved in self or live.data_ptr() not in weights):
                self.send(saved, live.device)
            elif live.is_cpu and live.shape == saved.shape:
                self.send(saved, _CPU)
        elif isinstance(saved, Mapping) and isinstance(live, Mapping):
            pairs = ((saved[key], live[key]) for key in saved if key in live)
        elif isinstance(saved, _LISTS) and isinstance(live, _LISTS):
            pairs = zip(saved, live, strict=False)
        for pair in pairs:
            self.follow(*pair, weights)

    def move(self) -> None:
        """Move the tensors in place, so that whatever holds one has it on its device."""
        due = dict(self._due)
        self._due.clear()
        with torch.inference_mode(False):
            for tensor, copy in zip(due, to_devices_together(due.items()), strict=True):
                tensor.data = copy
