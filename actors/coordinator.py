"""The coordinator as a Ray actor."""

import asyncio
from contextlib import suppress
from typing import Any

import ray

from orchestrator.control.coordinator import Coordinator
from orchestrator.control.protocol import HOLD_SECONDS, Message


@ray.remote(num_cpus=0, max_concurrency=100_000)
class CoordinatorActor:
    """Asynchronous, so that a thousand waiting ranks cost no threads."""

    def __init__(self, run: str, size: int) -> None:
        self._run = run
        self._size = size
        self._nodes: dict[int, str] = {}
        self._coordinator: Coordinator | None = None
        self._changed = asyncio.Event()

    def __repr__(self) -> str:
        return f"{self._run} coordinator"

    async def enrol(self, nodes: dict[int, str]) -> dict[int, str]:
        """Learn where some ranks run. Returns all that is known, waiting a little for the rest."""
        self._nodes |= nodes
        if len(self._nodes) < self._size:
            await self._next_change(HOLD_SECONDS)
        elif not self._coordinator:
            self._coordinator = Coordinator(tuple(self._nodes[rank] for rank in range(self._size)))
            self._announce()
        return self._nodes

    async def handle(self, message: Message) -> Any:
        assert self._coordinator
        clock = asyncio.get_running_loop().time
        deadline = clock() + HOLD_SECONDS
        while True:
            answer, changed = self._coordinator.handle(message)
            if changed:
                self._announce()
            if answer is not None or clock() >= deadline:
                return answer
            await self._next_change(deadline - clock())

    async def deadlock(self) -> str | None:
        return self._coordinator.deadlock() if self._coordinator else None

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _next_change(self, seconds: float) -> None:
        changed = self._changed
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await changed.wait()
