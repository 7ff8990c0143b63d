"""Holds the questions that a coordinator cannot answer yet."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from orchestrator.control.coordinator import Coordinator
from orchestrator.control.messages import Message

Respond = Callable[[Any], None]

# Long, for each "not yet" costs a message for every rank. But a rank remarks on 30 s of silence.
_HOLD_SECONDS = 20.0


class _Held(NamedTuple):
    message: Message
    respond: Respond
    until: float


class Questions:
    """It has no thread. A change costs one look at each topic, however many ranks wait on it."""

    def __init__(self, coordinator: Coordinator) -> None:
        self.coordinator = coordinator
        self._held: dict[object, deque[_Held]] = defaultdict(deque)  # by topic, oldest first

    def ask(self, message: Message, respond: Respond | None) -> None:
        if not respond:
            changed = self.coordinator.receive(message)
        else:
            answer, changed = self.coordinator.handle(message)
            if answer is None:
                self._hold(message, respond)
            else:
                respond(answer)
        while changed:
            changed = self._look_again()

    def tick(self) -> None:
        """Call it a few times a second. It answers "not yet" to what has been held for long."""
        while self._look_again():
            pass

    def dismiss(self) -> None:
        while self._held:
            for held in self._held.popitem()[1]:
                held.respond(None)

    def _hold(self, message: Message, respond: Respond) -> None:
        timeout = self.coordinator.schedulers[message.session].timeout
        until = self.coordinator.clock() + min(timeout / 2, _HOLD_SECONDS)
        self._held[message.topic].append(_Held(message, respond, until))

    def _look_again(self) -> bool:
        """Returns whether that has itself changed something, as a time-out does."""
        now, has_changed = self.coordinator.clock(), False
        for topic, queue in list(self._held.items()):
            while queue:
                answer, changed = self.coordinator.answer(queue[0].message)
                has_changed |= changed
                if answer is None and now < queue[0].until:
                    break
                queue.popleft().respond(answer)
            if not queue:
                del self._held[topic]
        return has_changed
