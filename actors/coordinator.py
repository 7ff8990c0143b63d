"""The coordinator as a Ray actor."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Any

import ray

from orchestrator.actors.dashboard import StepTasks, hidden_task
from orchestrator.actors.metrics import Metrics
from orchestrator.actors.remote_disk import is_name_of
from orchestrator.control.call import Call
from orchestrator.control.coordinator import Coordinator as Sessions
from orchestrator.control.messages import HEARTBEAT_SECONDS, POLL_SECONDS, Join, Message
from orchestrator.control.scheduler import Watch
from orchestrator.errors import printable
from orchestrator.monitoring.health import Health
from orchestrator.util.threads import spawn

COORDINATOR = "coordinator"  # how its name ends, by which `status` finds it
_TICK_SECONDS = 1.0


class Coordinator:
    """Asynchronous, so that a thousand waiting ranks cost no threads."""

    def __init__(self, job: str, size: int, restarts: int) -> None:
        self._job = job
        self._size = size
        self._restarts = restarts
        self._nodes: dict[int, str] = {}
        self._sessions: Sessions | None = None
        self._changed = asyncio.Event()
        self._health: dict[int, Health] = {}  # by session
        self._metrics = Metrics(restarts)
        self._tasks = StepTasks()

    def __repr__(self) -> str:
        return f"{self._job} {COORDINATOR}"

    @hidden_task
    async def register(self, nodes: dict[int, str]) -> dict[int, str]:
        """Learn where some ranks run. Returns all that is known, waiting a little for the rest."""
        self._nodes |= nodes
        if len(self._nodes) < self._size:
            await self._next_change(POLL_SECONDS)
        elif not self._sessions:
            in_order = tuple(self._nodes[rank] for rank in range(self._size))
            self._sessions = Sessions(in_order, self._watch)
            self._drain_check = spawn(partial(_stop_if_draining, self._sessions))
            self._tick()
            self._notify()
        return self._nodes

    @hidden_task
    async def handle(self, message: Message) -> Any:
        assert self._sessions
        deadline = time.monotonic() + POLL_SECONDS
        while True:
            answer, changed = self._sessions.handle(message)
            if changed:
                self._notify()
            if answer is not None or time.monotonic() >= deadline:
                return answer
            await self._next_change(deadline - time.monotonic())

    @hidden_task
    async def check(self, should_stop: bool) -> tuple[str | None, bool]:
        """For the driver: any deadlock, and whether the job polls for a request to stop."""
        assert self._sessions
        if should_stop:
            self._sessions.stop.is_requested = True
        return self._sessions.deadlock(), self._sessions.stop.is_polled

    @hidden_task
    async def status(self) -> list[dict[str, Any]]:
        if not self._sessions:
            return []
        return [
            self._health[session].report()
            | {
                "job": self._job,
                "restarts": self._restarts,
                "nodes": list(self._sessions.nodes),
                "silent_ranks": scheduler.silent_ranks(time.monotonic(), 3 * HEARTBEAT_SECONDS),
            }
            for session, scheduler in self._sessions.schedulers.items()
        ]

    async def dag_step(self, key: int) -> None:
        await self._tasks.last(key)

    @hidden_task
    async def shut_down(self, failure: str | None) -> None:
        """End gently, because only then does Ray send the last task states and metrics."""
        while self._health:
            _, health = self._health.popitem()
            health.abort(failure)
            self._metrics.publish(health, is_open=False)
        await self._tasks.finish(failure or "the job has ended")
        ray.actor.exit_actor()

    def _watch(self, join: Join) -> Watch:
        health = self._health[join.session] = Health(printable(join.run))

        def watch(call: Call, passed: str | None) -> None:
            health.watch(call, passed)
            self._tasks.follow(call)

        return watch

    def _tick(self) -> None:
        """A callback and not a task, which would complain when Ray ends the actor."""
        assert self._sessions
        for session, health in list(self._health.items()):
            is_open = session in self._sessions.schedulers
            self._metrics.publish(health, is_open)
            if not is_open:
                del self._health[session]
        if self._sessions.stop.is_polled and self._drain_check.done():
            self._drain_check = spawn(partial(_stop_if_draining, self._sessions))
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _next_change(self, seconds: float) -> None:
        changed = self._changed
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await changed.wait()


def _stop_if_draining(sessions: Sessions) -> None:
    draining = ray._private.state.state.get_draining_nodes()  # Ray has no public way to ask
    if any(is_name_of(node, node_id) for node_id in draining for node in sessions.nodes):
        sessions.stop.is_requested = True


_options: Any = {"num_cpus": 0, "max_concurrency": 100_000}
CoordinatorActor: Any = ray.remote(**_options)(Coordinator)
