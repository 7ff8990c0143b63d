"""`attach`, by which a worker says what it holds, and how our calls take turns with its own."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.errors import CheckpointError
from orchestrator.launchers import node_of_ray_actor
from orchestrator.state.given import Given, Named

_LOCKS = (type(threading.Lock()), asyncio.Lock)
_RETRY_SECONDS = 0.002


@dataclass
class Attached:
    """What this process has attached."""

    given: dict[str, Given] = field(default_factory=dict)  # by name
    locks: dict[str, Any] = field(default_factory=dict)
    trained_in: dict[str, str] = field(default_factory=dict)  # the run of an earlier Checkpointer
    # Of an async actor. Ray runs our calls beside it, and the actor's own methods on it.
    loop: asyncio.AbstractEventLoop | None = None

    def in_turn(self, call: Callable[[], object]) -> None:
        """Make the call once no step is under way. On an event loop, that is after this returns."""
        if not (lock := next(iter(self.locks.values()), None)):
            call()
        elif self.loop:
            asyncio.run_coroutine_threadsafe(_when_free(lock, call), self.loop)
        else:
            with lock:
                call()


attached = Attached()


def attach(
    name: str,
    model: Any = None,
    optimizer: Any = None,
    *,
    state: Mapping[str, Any] | None = None,
    lock: Any = None,
) -> None:
    """In a Ray actor: say what it holds, for a driver's `Checkpointer(workers=...)`.

    The actors that attach one name form a group. They hold one model, however they shard it. An
    actor may attach several names, and a name that it attaches again replaces the earlier one.

    Args:
        name: The model's name in the checkpoint, such as "policy".
        model: As for `Checkpointer`, like `optimizer` and `state`.
        lock: In an actor that is async or threaded, the `threading.Lock` or `asyncio.Lock` that it
            holds during each step. Saves and restores take it too.
    """
    if not isinstance(name, str) or not name or "/" in name or "." in name:
        raise CheckpointError(
            "the first argument of attach() is a name without a dot or a slash, as in "
            f"attach('policy', model, optimizer), and not {name!r:.80}"
        )
    if not node_of_ray_actor():
        raise CheckpointError(
            "attach() is for Ray actors. Give what the driver holds to its Checkpointer, as model, "
            "optimizer or state."
        )
    if lock is not None and not isinstance(lock, _LOCKS):
        kind = type(lock).__name__
        raise CheckpointError(f"lock= must be a threading.Lock or an asyncio.Lock, not a {kind}")
    if lock and any(lock is not other for n, other in attached.locks.items() if n != name):
        raise CheckpointError(
            "a save covers everything that an actor has attached, so pass the same lock to each "
            "attach()"
        )
    loop = asyncio._get_running_loop()
    if isinstance(lock, asyncio.Lock) and not loop:
        raise CheckpointError("an asyncio.Lock needs an async actor; give a threading.Lock")
    Named.of({name: (given := Given(model, optimizer, state))})
    attached.given[name], attached.loop = given, loop
    attached.trained_in.pop(name, None)
    attached.locks.pop(name, None)
    attached.locks.update({name: lock} if lock else {})


async def _when_free(lock: Any, call: Callable[[], object]) -> None:
    if isinstance(lock, asyncio.Lock):
        await lock.acquire()
    else:  # its holder may be a task of this loop, so the loop must go on
        while not lock.acquire(blocking=False):
            await asyncio.sleep(_RETRY_SECONDS)
    try:
        call()
    finally:
        lock.release()
