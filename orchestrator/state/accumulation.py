"""Tells whether training is in the middle of gradient accumulation, and saves those gradients."""

import operator
import signal
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from orchestrator.engines.plain import Engine
from orchestrator.errors import CheckpointError
from orchestrator.libraries.optimizers import has_queued_gradients, is_offloading, queue_gradients
from orchestrator.libraries.wrappers import is_dtensor, walk
from orchestrator.state.subclasses import local_of
from orchestrator.tensors.host_memory import to_host_together

_SAMPLES = 4  # of each optimizer's gradients

GRADIENTS = "gradients"


class Accumulation:
    def __init__(self) -> None:
        self.has_stepped = False  # the caller resets it
        self.offloading: list[Any] = []  # optimizers that take each gradient during the backward
        self._engines: list[Engine] = []
        self._watchers: dict[Optimizer, _Watcher] = {}
        self._scaler_states: list[Any] = []

    def watch(
        self, engines: Iterable[Engine], optimizers: Sequence[Any], others: Iterable[Any]
    ) -> None:
        """Note what happened since the training loop's last call. `others` may hold scalers."""
        self._engines = list(engines)
        self.offloading = [*filter(is_offloading, (getattr(o, "optimizer", o) for o in optimizers))]
        wanted = {each for given in optimizers for each in _stepped_by(given)}
        for optimizer in self._watchers.keys() - wanted:
            self._watchers.pop(optimizer).close()
        for optimizer in wanted - self._watchers.keys():
            self._watchers[optimizer] = _Watcher(optimizer, self._after_eager_step)
        # A scaler that was updated with no step has skipped one. Each update makes a new dict.
        scalers = (s for s in others if isinstance(s, torch.amp.GradScaler) and s.is_enabled())
        states = [scaler._per_optimizer_states for scaler in scalers]
        has_stepped = any(watcher.has_stepped for watcher in self._watchers.values())
        has_skipped = any(map(operator.is_not, states, self._scaler_states)) and not has_stepped
        for watcher in self._watchers.values():
            if watcher.was_compiled or has_skipped:
                watcher.mark_used()
            watcher.has_stepped = watcher.was_compiled = False
        self._scaler_states = states
        self.has_stepped |= has_stepped

    def close(self) -> None:
        self.watch((), (), ())

    def is_pending(self) -> bool:
        if self.is_pending_in_engine() or any(map(has_queued_gradients, self.offloading)):
            return True
        return any(watcher.is_pending() for watcher in self._watchers.values())

    def is_pending_in_engine(self) -> bool:
        return any(engine.holds_gradients() for engine in self._engines)

    def is_in_step(self) -> bool:
        """Whether a signal handler may be calling us from within an optimizer's step.

        A step that has raised never reports its end, and an `except` block may save after it.
        """
        has_begun = any(watcher.is_in_step for watcher in self._watchers.values())
        return has_begun and sys.exception() is None and has_own_signal_handler()

    def take_steps(self) -> int | None:
        """Return the most steps that an optimizer has made since the last call, and reset that."""
        steps = max((watcher.steps for watcher in self._watchers.values()), default=None)
        self.forget_steps()
        return steps

    def forget_steps(self) -> None:
        for watcher in self._watchers.values():
            watcher.is_in_step, watcher.steps = False, 0

    def has_overflowed(self) -> bool:
        """Whether a gradient is not finite: without the scaler, the only sign of a skipped step."""
        gradients = (each for optimizer in self._watchers for each in _gradients_of(optimizer))
        values = (_values_of(each) for each in gradients if each.device.type != "xla")
        if self._scaler_states:
            return False
        return not all(to_host_together([each.isfinite().all() for each in values]))

    def discard(self) -> None:
        for optimizer in (each for each in self.offloading if each.queue):
            optimizer.queue.clear()
            optimizer.zero_grad()
        for optimizer, watcher in self._watchers.items():
            if watcher.is_pending():
                optimizer.zero_grad()

    def _after_eager_step(self) -> None:
        """Mark gradients as used again: a GAN's generator leaves some in the discriminator."""
        for watcher in self._watchers.values():
            if watcher.has_stepped:
                watcher.mark_used()


class _Watcher:
    """Follows one optimizer's steps. Only gradients newer than its last step count as pending.

    Many loops keep a step's gradients until the next step begins.
    """

    def __init__(self, optimizer: Optimizer, after_eager_step: Callable[[], None]) -> None:
        self.has_stepped = self.was_compiled = False  # since the loop's last call
        self._optimizer, self._after_eager_step = optimizer, after_eager_step
        # A step that is replayed from a CUDA graph runs no hook.
        self._may_be_replayed = any(group.get("capturable") for group in optimizer.param_groups)
        self.is_in_step, self.steps = False, 0
        self._hooks = (
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        )
        self.mark_used()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def mark_used(self) -> None:
        self._used = [_UsedGradient(each) for each in self._samples()]

    def is_pending(self) -> bool:
        new = (
            gradient
            for gradient in (() if self._may_be_replayed else self._samples())
            if not any(used.is_still(gradient) for used in self._used)
        )
        # To read a value on XLA would run the graph early.
        return any(each.device.type == "xla" or _values_of(each).any() for each in new)

    def _before_step(self, *_: object) -> None:
        self.is_in_step = True

    def _after_step(self, *_: object) -> None:
        self.is_in_step = False
        self.has_stepped, self.was_compiled = True, torch.compiler.is_compiling()
        self._may_be_replayed = not self.was_compiled and is_capturing()
        if not self.was_compiled:  # weak references would break the graph, and a count recompile it
            self.steps += 1
            self._after_eager_step()

    def _samples(self) -> Iterator[Tensor]:
        return islice(_gradients_of(self._optimizer), _SAMPLES)


class _UsedGradient:
    """A gradient as it was at the optimizer's step.

    At each forward pass or state dict, FSDP1 makes new views of its flat gradient, and may write to
    other parts of that. So a view is known by its values.
    """

    def __init__(self, gradient: Tensor) -> None:
        self._tensor, self._version = weakref.ref(gradient), gradient._version
        is_view = gradient._base is not None and type(gradient) is Tensor
        self._view = (gradient.data_ptr(), gradient.detach().sum()) if is_view else None

    def is_still(self, gradient: Tensor) -> bool:
        if self._tensor() is gradient and self._version == gradient._version:
            return True
        if not self._view or gradient._base is None or self._view[0] != gradient.data_ptr():
            return False
        return gradient.detach().sum().equal(self._view[1])


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def runs_step_hooks(optimizer: Any) -> bool:
    """Whether `step` runs hooks. That of a wrapper that skips `Optimizer.__init__` does not."""
    is_hooked = getattr(getattr(type(optimizer), "step", None), "hooked", False)
    return is_hooked and "_optimizer_step_post_hooks" in vars(optimizer)


def _stepped_by(optimizer: Any) -> list[Optimizer]:
    """List the optimizers of a container, or itself if its steps run hooks, or what it wraps."""
    wrapped = getattr(optimizer, "__dict__", {}).values()
    if listed := [o for each in wrapped if type(each) is list for o in each if runs_step_hooks(o)]:
        return listed
    return [optimizer] if runs_step_hooks(optimizer) else [*filter(runs_step_hooks, wrapped)]


def _gradients_of(optimizer: Any) -> Iterator[Tensor]:
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return (each.grad for each in parameters if each.grad is not None)


def _values_of(gradient: Any) -> Any:
    """Give this rank's values of a gradient, which may be sharded or sparse."""
    local = local_of(gradient)
    return local._values() if local.is_sparse else local


class PendingGradients:
    """The accumulated gradients. The state is empty between steps, and None if out of our reach."""

    def __init__(self, accumulation: Accumulation, engines: Mapping[str, Engine]) -> None:
        self._accumulation, self._engines = accumulation, engines

    def state_dict(self) -> dict[str, Any] | None:
        if not self._accumulation.is_pending():
            return {}
        pending = {name: each for name, each in self._parameters() if each.grad is not None}
        if (
            self._accumulation.is_pending_in_engine()
            or not self._engines  # the model is hidden in some Stateful
            or any(p.grad is None for each in self._accumulation.offloading for p in each.queue)
            or not all(engine.takes_gradients for engine in self._engines.values())
            or not all(map(_has_plain_gradient, pending.values()))
        ):
            return None
        return {name: local_of(each.grad).detach() for name, each in pending.items()}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._accumulation.discard()
        parameters = dict(self._parameters()) if state else {}
        for name, saved in state.items():
            if name not in parameters or local_of(parameters[name]).shape != saved.shape:
                raise CheckpointError(f"{name!r} had a gradient, and is not sharded as it was then")
            parameters[name].grad = gradient = torch.empty_like(parameters[name])
            local_of(gradient).copy_(saved)
        for optimizer in self._accumulation.offloading if state else ():
            queue_gradients(optimizer)

    def _parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        for model, engine in self._engines.items():
            for prefix, module in walk(engine.module):
                for name, parameter in module.named_parameters(recurse=False):
                    yield f"{model}/{prefix}{name}", parameter


def _has_plain_gradient(parameter: Any) -> bool:
    gradient = parameter.grad
    is_placed_alike = not is_dtensor(gradient) or gradient.placements == parameter.placements
    return is_placed_alike and not gradient.is_sparse and gradient.dtype == parameter.dtype


def has_own_signal_handler() -> bool:
    """Whether the program handles a signal, and so may call us between any two of its lines."""
    handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    packages = {str(getattr(each, "__module__", "")).partition(".")[0] for each in handlers}
    return bool(packages - {"_signal", "orchestrator", "ray", "torch"})
