"""Copies while training goes on. The optimizers' next step waits until the copy is done."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from orchestrator.errors import CheckpointError, CheckpointWarning
from orchestrator.libraries.optimizers import inner_optimizers, is_offloading
from orchestrator.state.accumulation import is_capturing, runs_step_hooks
from orchestrator.state.optimizer_set import OptimizerSet
from orchestrator.tensors.devices import raw_array
from orchestrator.tensors.fingerprints import sample_view
from orchestrator.tensors.host_memory import to_host_together
from orchestrator.tensors.info import FROZEN, MOMENT
from orchestrator.tensors.live import LiveTensor
from orchestrator.tensors.streams import accelerators_of
from orchestrator.util.threads import spawn

T = TypeVar("T")

_OLDER_GRAPH = (
    "overlap=True has no effect, since an older CUDA graph could hold the optimizer's step. "
    "Open the Checkpointer, with overlap=True, before you capture."
)


def guarded_keys(
    tensors: Sequence[LiveTensor], optimizers: Sequence[OptimizerSet], guard: "StepGuard"
) -> set[str]:
    """The tensors that stay as they are until a step of one of these optimizers.

    A model that none of them trains, such as an EMA, could change at any time.
    """
    unguarded = {e.name for e in optimizers for p in e.optimizers if not guard.watch(p.optimizer)}
    guarded = [each for each in optimizers if each.name not in unguarded]
    trained = set().union(*(part.trained_keys() for each in guarded for part in each.optimizers))
    names = {optimizer.name for optimizer in guarded}
    models = {key.partition("/")[0] for key in trained}
    return trained | {
        info.key
        for info in (live.info for live in tensors)
        if (info.role == MOMENT and info.component in names)
        or (info.role == FROZEN and info.component in models)
    }


def changed_too_soon(key: str) -> CheckpointError:
    return CheckpointError(
        f"{key!r} changed before the optimizer's next step. With overlap=True, change weights "
        "only after that step, or save with overlap=False."
    )


class Samples:
    """A few values of each tensor, since a change through `.data` leaves its version as it was."""

    def __init__(self, copies: Iterable[tuple[str, Tensor, Tensor]]) -> None:
        """Each as its key, the live tensor, and the one that it is to be copied into."""
        self._keys, self._copies, self._samples = [], [], []
        for key, live, copy in copies:
            self._keys.append(key)
            self._copies.append(copy)
            self._samples.append(sample_view(live).clone())

    def read(self) -> None:
        """Bring the samples to the host. Call it inside the fence."""
        self._samples = to_host_together(self._samples)

    def check(self) -> None:
        for key, sample, copy in zip(self._keys, self._samples, self._copies, strict=True):
            if not np.array_equal(raw_array(sample), raw_array(sample_view(copy))):
                raise changed_too_soon(key)


def _is_on_gpu(optimizer: Optimizer) -> bool:
    return bool(accelerators_of(t for group in optimizer.param_groups for t in group["params"][:1]))


def _has_cuda_graphs() -> bool:
    """torch keeps no list of them, but they leave a stream or a memory pool of their own behind."""
    if torch.cuda.graph.default_capture_stream is not None:
        return True
    with suppress(RuntimeError, AttributeError):  # only torch's own allocator lists its pools
        segments = torch.cuda.memory_snapshot() if torch.cuda.is_initialized() else []
        return any(any(segment["segment_pool_id"]) for segment in segments)
    return False


class StepGuard:
    def __init__(self) -> None:
        self._process = os.getpid()
        self._hooks: dict[int, RemovableHandle] = {}  # by the id of an optimizer, like the next two
        self._has_stepped: set[int] = set()
        self._may_be_replayed: set[int] = set()
        self._copying: list[Future[Any]] = []

    def watch(self, optimizer: Optimizer) -> bool:
        """Whether its next step will wait. One that is replayed from a CUDA graph runs no hook."""
        if is_offloading(optimizer):  # which changes a weight only after an inner step has begun
            waiting = [self.watch(inner) for inner in inner_optimizers(optimizer)]
            return all(waiting)
        if not runs_step_hooks(optimizer):
            return False
        if (key := id(optimizer)) not in self._hooks:
            self._hooks[key] = optimizer.register_step_pre_hook(self._before_step)
            # SGD needs no flag to be captured, which may have been done before there was a hook.
            if _is_on_gpu(optimizer) and _has_cuda_graphs():
                self._may_be_replayed.add(key)
                warnings.warn(_OLDER_GRAPH, CheckpointWarning, stacklevel=1)
        if key in self._may_be_replayed or any(g.get("capturable") for g in optimizer.param_groups):
            return False
        return key in self._has_stepped or not _is_on_gpu(optimizer)

    def hold(self, copy: Callable[[], T], views: Sequence[tuple[str, Tensor]]) -> Future[T]:
        """Run `copy` in the background. It fails if one of `views` is seen to change meanwhile."""
        versions = [view._version for _, view in views]

        def copy_and_check() -> T:
            result = copy()
            for (key, view), version in zip(views, versions, strict=True):
                if view._version != version:
                    raise changed_too_soon(key)
            return result

        self._copying = [spawn(copy_and_check)]
        return self._copying[0]

    def wait(self) -> None:
        if os.getpid() == self._process:  # a forked child has no copying thread
            wait(self._copying)

    def remove(self) -> None:
        self.wait()
        for hook in self._hooks.values():
            hook.remove()

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        self.wait()
        (self._may_be_replayed if is_capturing() else self._has_stepped).add(id(optimizer))
