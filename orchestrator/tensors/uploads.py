"""Streams values to GPUs through a small ring of pinned memory, while further ones are read."""

import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from orchestrator.tensors.devices import boxed
from orchestrator.tensors.host_memory import staging
from orchestrator.tensors.pieces import CHUNK_BYTES
from orchestrator.tensors.regions import Box
from orchestrator.tensors.streams import (
    accelerators_of,
    current_stream,
    has_streams,
    side_stream,
    using,
)

_SPARE_SLOTS = 2  # beyond one for each thread, so that none has to wait for a copy
_ALIGNMENT = 64


@dataclass
class _Slot:
    """Pinned memory for one large chunk or many small ones. A GPU is waited for once for all."""

    memory: Tensor
    used: int = 0  # bytes
    users: int = 0  # the threads that fill parts of it, and the ring while it hands those out
    copied: dict[torch.device, Any] = field(default_factory=dict)  # an event for each GPU


class Ring:
    """Lends pinned memory to any thread, and copies from it on the side stream of each GPU."""

    def __init__(self, memory: Iterable[Tensor]) -> None:
        self._free: SimpleQueue[_Slot] = SimpleQueue()
        for each in memory:
            self._free.put(_Slot(each))
        self._open: _Slot | None = None
        self._taking, self._counting = threading.Lock(), threading.Lock()

    @contextmanager
    def filling(self, target: Tensor) -> Iterator[Tensor]:
        """Give a host tensor to fill in place of `target`, which has at most `CHUNK_BYTES`.

        It has the target's dtype, since torch would make a cast in memory that is not pinned.
        """
        if target.is_cpu:
            yield target
        elif not has_streams(device := target.device):
            yield (values := torch.empty(target.shape, dtype=target.dtype, device="cpu"))
            with self._taking:  # MPS takes calls from only one thread at a time
                target.copy_(values)
        else:
            slot, memory = self._take(target.nbytes, device)
            try:
                yield (values := memory.view(target.dtype).view(target.shape))
                with using(side_stream(device)), torch.inference_mode(target.is_inference()):
                    target.copy_(values, non_blocking=True)
            finally:
                self._release(slot)

    def _take(self, size: int, device: torch.device) -> tuple[_Slot, Tensor]:
        with self._taking:
            if not (slot := self._open) or slot.used + size > CHUNK_BYTES:
                if slot:
                    self._open = None
                    self._release(slot)
                self._open = slot = self._next_slot()
            with self._counting:
                slot.users += 1
                slot.copied[device] = None
            start, slot.used = slot.used, slot.used + size + -size % _ALIGNMENT
            return slot, slot.memory[start : start + size]

    def _next_slot(self) -> _Slot:
        """Take the slot whose copies were queued first, once those are done."""
        slot = self._free.get()
        for device, event in slot.copied.items():
            with using(side_stream(device)):
                event.synchronize()
        return _Slot(slot.memory, users=1)

    def _release(self, slot: _Slot) -> None:
        with self._counting:
            slot.users -= 1
            if not slot.users:
                slot.copied = {gpu: side_stream(gpu).record_event() for gpu in slot.copied}
                self._free.put(slot)


@contextmanager
def uploading(targets: Iterable[Tensor], threads: int = 1) -> Iterator[Ring]:
    """Lend a ring for filling `targets`. Its copies are done on leaving, even after an error."""
    gpus = [*filter(has_streams, accelerators_of(targets))]
    slots: list[Tensor] = []
    with ExitStack() as stack:
        while gpus and len(slots) < threads + _SPARE_SLOTS:
            slots += stack.enter_context(staging(gpus[0])).split(CHUNK_BYTES)
        for gpu in gpus:
            stack.enter_context(_after_queued_work(gpu))
        yield Ring(slots)


@contextmanager
def _after_queued_work(gpu: torch.device) -> Iterator[None]:
    """This thread's stream may have yet to zero a new target, or to finish with its memory."""
    stream = side_stream(gpu)
    stream.wait_stream(current_stream(gpu))
    try:
        yield
    finally:
        with using(stream):
            stream.synchronize()


def to_devices_together(tensors: Collection[tuple[Tensor, torch.device]]) -> list[Tensor]:
    """Copy each host tensor to its device, in its own layout, without a wait for each."""
    hosts = [tensor.detach().as_subclass(Tensor) for tensor, _ in tensors]
    copies = [torch.empty_like(h, device=d) for h, (_, d) in zip(hosts, tensors, strict=True)]
    with uploading(copies) as ring:
        for host, copy in zip(hosts, copies, strict=True):
            whole = Box.whole(tuple(host.shape))
            for box, target in boxed(whole, copy, whole.size):
                with ring.filling(target) as values:
                    values.copy_(host[box.slices_in(whole)])
    return copies
