"""Takes the ranks' messages within the coordinator actor, and ignores those of past attempts."""

import asyncio

from orchestrator.control.coordinator import Coordinator
from orchestrator.control.messages import POLL_SECONDS, Message
from orchestrator.control.questions import Questions, Respond
from orchestrator.control.sockets import Port, serve

_TICK_SECONDS = 0.1


class Inbox:
    def __init__(self) -> None:
        self._attempt = 0
        self._questions: Questions | None = None  # None between attempts
        self._serving: asyncio.Task[Port] | None = None

    async def port(self, host: str) -> Port:
        self._serving = self._serving or asyncio.create_task(serve(host, self.ask))
        return await self._serving

    def open(self, attempt: int, coordinator: Coordinator) -> None:
        self.close()
        self._attempt, self._questions = attempt, Questions(coordinator)
        self._tick(self._questions)

    def close(self) -> None:
        if self._questions:
            self._questions.dismiss()
        self._questions = None

    def ask(self, attempt: int, message: Message, respond: Respond | None) -> None:
        if self._questions and attempt == self._attempt:
            self._questions.ask(message, respond)
        elif respond:
            asyncio.get_running_loop().call_later(POLL_SECONDS, respond, None)

    def _tick(self, questions: Questions) -> None:
        if questions is self._questions:
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick, questions)
            questions.tick()
