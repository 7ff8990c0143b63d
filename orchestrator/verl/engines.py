"""What the plug-in runs in verl's workers."""

import threading
from collections.abc import Iterator
from typing import Any

from verl.utils.device import get_device_name

import orchestrator

ACTOR, CRITIC = "actor", "critic"

# verl's workers are async, but each step is a plain method, which the event loop cannot interrupt.
# So they need not take this lock.
_lock = threading.Lock()


def attach_engines(worker: Any) -> bool:
    """Attach the actor and the critic. Return whether they have a gradient scaler."""
    has_scaler = False
    for name, engine in _engines_of(worker):
        state = {"scheduler": engine.lr_scheduler, "scaler": engine.scaler}
        state = {key: value for key, value in state.items() if value is not None}
        orchestrator.attach(name, engine.module, engine.optimizer, state=state, lock=_lock)
        has_scaler |= "scaler" in state
    return has_scaler


def place_optimizers(worker: Any) -> None:
    """A restore puts an optimizer's state beside its weights, which verl may have offloaded."""
    for _, engine in _engines_of(worker):
        if engine.is_param_offload_enabled != engine.is_optimizer_offload_enabled:
            device = "cpu" if engine.is_optimizer_offload_enabled else get_device_name()
            engine.to(device, model=False, optimizer=True, grad=False)


def _engines_of(worker: Any) -> Iterator[tuple[str, Any]]:
    for role, own in worker.worker_dict.items():
        if role == CRITIC:
            yield CRITIC, own.engine
        elif getattr(own, ACTOR, None):  # the reference model is never trained
            yield ACTOR, own.actor.engine
