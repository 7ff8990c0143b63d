"""Tells whether training is between a backward pass and the optimizer's step that will use it."""

import operator
import weakref
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from orchestrator.engines.plain import Engine
from orchestrator.libraries.wrappers import is_dtensor

_SAMPLES = 4  # of each optimizer's gradients


class Accumulation:
    """Many loops keep a step's gradients until the next begins, so only newer ones are pending."""

    def __init__(self) -> None:
        self.has_stepped = False  # the caller resets it
        self._engines: list[Engine] = []
        self._scalers: list[Any] = []
        self._optimizers: list[Any] = []
        self._hooks: dict[Optimizer, RemovableHandle] = {}
        self._used: list[tuple[weakref.ref[Tensor], int]] = []  # samples, with their versions
        self._last_step: str | None = None  # "eager" or "compiled", if there was one since `watch`
        self._scaler_states: list[object] = []

    def watch(
        self, engines: Iterable[Engine], optimizers: Iterable[Any], others: Iterable[Any]
    ) -> None:
        """Call it at each of the loop's calls. `others` may hold loss scalers."""
        self._engines = list(engines)
        self._scalers = [
            s for s in others if isinstance(s, torch.amp.GradScaler) and s.is_enabled()
        ]
        self._optimizers = [each for given in optimizers for each in _stepped_by(given)]
        for optimizer in self._hooks.keys() - self._optimizers:
            self._hooks.pop(optimizer).remove()
        for optimizer in self._optimizers - self._hooks.keys():
            self._hooks[optimizer] = optimizer.register_step_post_hook(self._after_step)
            self._mark_used()
        # A scaler that was updated with no step has skipped one. Each update makes a new dict.
        states = [scaler._per_optimizer_states for scaler in self._scalers]
        is_updated = any(map(operator.is_not, states, self._scaler_states))
        if self._last_step == "compiled" or (is_updated and not self._last_step):
            self._mark_used()
        self._scaler_states, self._last_step = states, None

    def close(self) -> None:
        self.watch((), (), ())

    def is_pending(self) -> bool:
        return self.is_pending_in_engine() or self.is_pending_in_parameters()

    def is_pending_in_engine(self) -> bool:
        return any(engine.holds_gradients() for engine in self._engines)

    def is_pending_in_parameters(self) -> bool:
        new = (
            gradient
            for gradient in self._samples()
            if not any(used() is gradient and at == gradient._version for used, at in self._used)
        )
        # To read a value on XLA would run the graph early.
        return any(each.device.type == "xla" or values_of(each).any() for each in new)

    def has_overflowed(self) -> bool:
        """It is the only sign of a skipped step if we were not given the scaler."""
        gradients = (
            each for o in self._optimizers for each in _gradients_of(o) if each.device.type != "xla"
        )
        return not self._scalers and any(not values_of(g).isfinite().all() for g in gradients)

    def _after_step(self, *_: object) -> None:
        self.has_stepped, self._last_step = True, "compiled"
        if not torch.compiler.is_compiling():  # weak references would break the graph
            self._last_step = "eager"
            self._mark_used()

    def _mark_used(self) -> None:
        self._used = [(weakref.ref(each), each._version) for each in self._samples()]

    def _samples(self) -> Iterator[Tensor]:
        for optimizer in self._optimizers:
            yield from islice(_gradients_of(optimizer), _SAMPLES)


def values_of(gradient: Any) -> Tensor:
    """This rank's."""
    local = gradient.to_local() if is_dtensor(gradient) else gradient
    values: Tensor = local._values() if local.is_sparse else local
    return values


def _gradients_of(optimizer: Any) -> Iterator[Tensor]:
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return (each.grad for each in parameters if each.grad is not None)


def _stepped_by(optimizer: Any) -> list[Optimizer]:
    """The optimizer if its steps run hooks, and else those that it wraps."""
    if not runs_step_hooks(optimizer):
        return [
            each for each in getattr(optimizer, "__dict__", {}).values() if runs_step_hooks(each)
        ]
    # A step that is replayed from a CUDA graph runs none.
    return [] if any(group.get("capturable") for group in optimizer.param_groups) else [optimizer]


def runs_step_hooks(optimizer: Any) -> bool:
    """A wrapper that skips `Optimizer.__init__` does not."""
    is_hooked = getattr(getattr(type(optimizer), "step", None), "hooked", False)
    return is_hooked and "_optimizer_step_post_hooks" in vars(optimizer)
