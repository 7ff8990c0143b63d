"""A rank's way to its coordinator. It carries messages, and nothing else."""

import threading
from collections.abc import Callable
from typing import Any, Protocol

from orchestrator.control.coordinator import Coordinator
from orchestrator.control.messages import POLL_SECONDS, Message
from orchestrator.errors import CheckpointError
from orchestrator.util.waiting import wait_with_notices


class Link(Protocol):
    """One rank's messages arrive in the order in which they were sent."""

    def send(self, message: Message) -> None:
        """Without waiting."""

    def request(self, message: Message, timeout: float) -> Any:
        """The answer, or None for "not yet". Raises CheckpointError if the coordinator is gone."""


def wait_for_answer(is_answered: Callable[[float], object], timeout: float) -> None:
    if not wait_with_notices(is_answered, "the coordinator to answer", timeout):
        raise CheckpointError(
            f"the coordinator has not answered for {timeout:g} s. To wait longer, raise "
            "Checkpointer(timeout=...)."
        )


class LocalLink:
    """To a coordinator in this process. Ranks that are threads may share one."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        # Held by itself and not through the condition, whose `with` Ctrl-C could leave half done.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)

    def send(self, message: Message) -> None:
        with self._lock:
            self._handle(message)

    def request(self, message: Message, timeout: float) -> Any:
        with self._lock:
            answer = self._handle(message)
            if answer is None:
                self._changed.wait(POLL_SECONDS)
            return answer

    def _handle(self, message: Message) -> Any:
        answer, changed = self._coordinator.handle(message)
        if changed:
            self._changed.notify_all()
        return answer
