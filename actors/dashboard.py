"""Shows each DAG step as a named task. The ranks do the work; the task only lasts as long."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import ray

from orchestrator.control.call import Call
from orchestrator.errors import CheckpointError

# For actors' methods whose calls would bury the DAG's steps.
hidden_task: Callable[[Any], Any] = ray.method(enable_task_events=False)

# Ray keeps and exports metrics for each name of a task for ever, which costs 400 KiB for a save.
_MOST_LABELS = 20
# Each task also leaves a few hundred bytes, so later calls show only steps that are slow or fail.
_SLOW_SECONDS = 1.0
# Submitting a task takes milliseconds, for which no rank gets an answer. So tasks start and end
# this much later than their steps, when training has mostly stopped waiting.
_DELAY_SECONDS = 0.25


class StepTasks:
    """Lives in the coordinator actor, whose method `dag_step` is the task."""

    def __init__(self) -> None:
        self._keys = count()
        self._labels: set[str] = set()
        self._running: dict[tuple[Call, str], asyncio.Future[str | None]] = {}
        self._outcomes: dict[int, asyncio.Future[str | None]] = {}
        self._shown: set[asyncio.Task[None]] = set()
        self._delayed: deque[Callable[[], object]] = deque()

    def follow(self, call: Call) -> None:
        if not (label := call.dag.label):
            return
        if len(self._labels) < _MOST_LABELS:
            self._labels.add(label)
        if is_late := label not in self._labels:
            label = label.partition("-")[0]  # without the step's number
        running = [step.name for step in call.running()]
        for name in call.steps:
            if name in running and (call, name) not in self._running:
                outcome = self._running[call, name] = asyncio.get_running_loop().create_future()
                self._delay(partial(self._show, f"{label}/{name}", outcome, is_late))
            elif name not in running and (call, name) in self._running:
                failure = None if name in call.decisions else call.failure
                outcome = self._running.pop((call, name))
                self._delay(partial(outcome.set_result, failure.message if failure else None))

    async def last(self, key: int) -> None:
        if failure := await self._outcomes.pop(key):
            raise CheckpointError(failure)

    async def finish(self, failure: str) -> None:
        while self._delayed:
            self._run_oldest()
        while self._running:
            self._running.popitem()[1].set_result(failure)
        await asyncio.gather(*self._shown)

    def _delay(self, action: Callable[[], object]) -> None:
        self._delayed.append(action)
        asyncio.get_running_loop().call_later(_DELAY_SECONDS, self._run_oldest)

    def _run_oldest(self) -> None:
        if self._delayed:
            self._delayed.popleft()()

    def _show(self, name: str, outcome: asyncio.Future[str | None], unless_quick: bool) -> None:
        self._outcomes[key := next(self._keys)] = outcome
        shown = asyncio.create_task(self._submit(name, key, unless_quick))
        self._shown.add(shown)
        shown.add_done_callback(self._shown.discard)

    async def _submit(self, name: str, key: int, unless_quick: bool) -> None:
        outcome = self._outcomes[key]
        await asyncio.wait([outcome], timeout=_SLOW_SECONDS if unless_quick else 0)
        if unless_quick and outcome.done() and not outcome.result():
            del self._outcomes[key]
            return
        with suppress(Exception):  # the ranks raise it; unread, Ray would log it once more
            await ray.get_runtime_context().current_actor.dag_step.options(name=name).remote(key)
