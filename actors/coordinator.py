"""The coordinator as a Ray actor."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray

from orchestrator.actors.dashboard import StepTasks
from orchestrator.actors.metrics import Metrics
from orchestrator.control.call import Call
from orchestrator.control.coordinator import Coordinator as Sessions
from orchestrator.control.health import Health
from orchestrator.control.protocol import HOLD_SECONDS, PULSE_SECONDS, Join, Message
from orchestrator.control.scheduler import Watch

COORDINATOR = "coordinator"  # how its name ends, by which `status` finds it
_ROUND_SECONDS = 1.0

# These calls are many, and would bury the DAG's steps in the dashboard.
_unlisted: Callable[[Any], Any] = ray.method(enable_task_events=False)


class Coordinator:
    """Asynchronous, so that a thousand waiting ranks cost no threads."""

    def __init__(self, job: str, size: int, restarts: int) -> None:
        self._job = job
        self._size = size
        self._restarts = restarts
        self._nodes: dict[int, str] = {}
        self._sessions: Sessions | None = None
        self._rounds: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._health: dict[int, Health] = {}  # by session
        self._metrics = Metrics(restarts)
        self._tasks = StepTasks(self._metrics)

    def __repr__(self) -> str:
        return f"{self._job} {COORDINATOR}"

    @_unlisted
    async def enrol(self, nodes: dict[int, str]) -> dict[int, str]:
        """Learn where some ranks run. Returns all that is known, waiting a little for the rest."""
        self._nodes |= nodes
        if len(self._nodes) < self._size:
            await self._next_change(HOLD_SECONDS)
        elif not self._sessions:
            in_order = tuple(self._nodes[rank] for rank in range(self._size))
            self._sessions = Sessions(in_order, self._watch)
            self._rounds = asyncio.create_task(self._make_rounds(self._sessions))
            self._announce()
        return self._nodes

    @_unlisted
    async def handle(self, message: Message) -> Any:
        assert self._sessions
        deadline = time.monotonic() + HOLD_SECONDS
        while True:
            answer, changed = self._sessions.handle(message)
            if changed:
                self._announce()
            if answer is not None or time.monotonic() >= deadline:
                return answer
            await self._next_change(deadline - time.monotonic())

    @_unlisted
    async def check(self, should_stop: bool) -> tuple[str | None, bool]:
        """For the driver: any deadlock, and whether the job heeds a request to stop."""
        assert self._sessions
        self._sessions.stop.is_requested |= should_stop
        return self._sessions.deadlock(), self._sessions.stop.is_heeded

    @_unlisted
    async def status(self) -> list[dict[str, Any]]:
        if not self._sessions:
            return []
        return [
            self._health[session].report()
            | {
                "job": self._job,
                "restarts": self._restarts,
                "nodes": list(self._sessions.nodes),
                "silent_ranks": scheduler.silent_ranks(time.monotonic(), 3 * PULSE_SECONDS),
            }
            for session, scheduler in self._sessions.schedulers.items()
        ]

    async def dag_step(self, key: int) -> None:
        await self._tasks.last(key)

    @_unlisted
    async def retire(self, failure: str | None) -> None:
        """End gently, because only then does Ray send the last task states and metrics."""
        if self._rounds:
            self._rounds.cancel()
            await asyncio.wait([self._rounds])
        for health in self._health.values():
            health.abort(failure)
            self._metrics.publish(health, is_open=False)
        await self._tasks.finish(failure or "the job has ended")
        ray.actor.exit_actor()

    def _watch(self, join: Join) -> Watch:
        health = self._health[join.session] = Health(join.run)

        def watch(call: Call) -> None:
            health.watch(call)
            self._tasks.follow(join.run, call)

        return watch

    async def _make_rounds(self, sessions: Sessions) -> None:
        ids = {node.rpartition("/")[2] for node in sessions.nodes}
        while True:
            for session, health in list(self._health.items()):
                is_open = session in sessions.schedulers
                self._metrics.publish(health, is_open)
                if not is_open:
                    del self._health[session]
            with suppress(Exception):  # the next round asks again
                draining = await asyncio.to_thread(draining_nodes)
                sessions.stop.is_requested |= any(node[:8] in ids for node in draining)
            await asyncio.sleep(_ROUND_SECONDS)

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _next_change(self, seconds: float) -> None:
        changed = self._changed
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await changed.wait()


def draining_nodes() -> list[str]:
    """Ray has no public way to ask."""
    return list(ray._private.state.state.get_draining_nodes())


_options: Any = {"num_cpus": 0, "max_concurrency": 100_000}
CoordinatorActor: Any = ray.remote(**_options)(Coordinator)
