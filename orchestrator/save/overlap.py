"""Copies while training goes on. The optimizers' next step waits until the copy is done."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from orchestrator.errors import CheckpointError
from orchestrator.state.optimizer_set import OptimizerSet
from orchestrator.tensors.info import FROZEN, MOMENT
from orchestrator.tensors.live import LiveTensor
from orchestrator.util.threads import spawn

T = TypeVar("T")


def guarded_keys(tensors: Sequence[LiveTensor], optimizers: Sequence[OptimizerSet]) -> set[str]:
    """The tensors that stay as they are until a step of one of these optimizers.

    A model that none of them trains, such as an EMA, could change at any time.
    """
    guarded = [e for e in optimizers if all(_runs_step_hooks(p.optimizer) for p in e.optimizers)]
    trained = set().union(*(part.trained_keys() for each in guarded for part in each.optimizers))
    names = {optimizer.name for optimizer in guarded}
    models = {key.partition("/")[0] for key in trained}
    return trained | {
        info.key
        for info in (live.info for live in tensors)
        if (info.role == MOMENT and info.component in names)
        or (info.role == FROZEN and info.component in models)
    }


def _runs_step_hooks(optimizer: Any) -> bool:
    """A wrapper that skips `Optimizer.__init__` does not."""
    is_hooked = getattr(getattr(type(optimizer), "step", None), "hooked", False)
    return is_hooked and "_optimizer_step_pre_hooks" in vars(optimizer)


class StepGuard:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = list(filter(_runs_step_hooks, optimizers))
        self._process = os.getpid()
        self._hooks: list[RemovableHandle] = []
        self._copying: list[Future[Any]] = []

    def hold(self, copy: Callable[[], T], views: Sequence[tuple[str, Tensor]]) -> Future[T]:
        """Run `copy` in the background. It fails if one of `views` is seen to change meanwhile."""
        if not self._hooks:
            self._hooks = [
                o.register_step_pre_hook(lambda *_: self.wait()) for o in self._optimizers
            ]
        versions = [view._version for _, view in views]

        def copy_and_check() -> T:
            result = copy()
            for (key, view), version in zip(views, versions, strict=True):
                if view._version != version:
                    raise CheckpointError(
                        f"{key!r} changed before the optimizer's next step. With overlap=True, "
                        "change weights only after that step, or save with overlap=False."
                    )
            return result

        self._copying = [spawn(copy_and_check)]
        return self._copying[0]

    def wait(self) -> None:
        if os.getpid() == self._process:  # a forked child has no copying thread
            wait(self._copying)

    def remove(self) -> None:
        self.wait()
        for hook in self._hooks:
            hook.remove()
