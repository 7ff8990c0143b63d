"""The coordinator from outside: as its driver runs it, and as `orchestrator status` asks it."""

import time
from contextlib import suppress
from itertools import count
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError

from orchestrator.actors.agents import AgentPool
from orchestrator.actors.cluster import DriverContext
from orchestrator.actors.coordinator import COORDINATOR, CoordinatorActor, Events, JobAttempt
from orchestrator.actors.nodes import Node, get_while_starting
from orchestrator.control.messages import DEFAULT_TIMEOUT
from orchestrator.control.rpc import Endpoint
from orchestrator.errors import CheckpointError
from orchestrator.monitoring.goodput import Recovery

_ANSWER_SECONDS = 5.0
_LATE_SECONDS = 2.0  # the driver checks several times a second
_TIMEOUT_SECONDS = 5


class Supervision:
    def __init__(self, job: str, prefix: str, driver: DriverContext) -> None:
        self.events: Events | None = None  # the last of this attempt
        self._job, self._prefix, self._driver = job, prefix, driver
        self._numbers = count()
        self._actor: Any = None
        self._checking: Any = None

    @property
    def actor(self) -> Any:
        if not self._actor:
            # Beside the driver, and so off the pools that may be taken away.
            self._actor = CoordinatorActor.options(
                name=f"{self._prefix}/{next(self._numbers)}/{COORDINATOR}",
                scheduling_strategy=Node.here().affinity(),
            ).remote(self._job, self._driver)
        return self._actor

    def begin(self, attempt: JobAttempt, recovery: Recovery | None, timeout: float) -> Endpoint:
        self._checking = None
        beginning = self.actor.begin.remote(attempt, recovery)
        endpoint: Endpoint = get_while_starting(
            [beginning], lambda _: "the coordinator", (), timeout
        )[0]
        return endpoint

    def check(self, should_stop: bool, can_grow: bool) -> Events | None:
        """Returns the previous check's answer without waiting. Raises if it has died."""
        events: Events | None = None
        if self._checking:
            if not ray.wait([self._checking], timeout=0)[0]:
                return None
            try:
                events = ray.get(self._checking)
            except RayError as error:
                raise CheckpointError("the coordinator died") from error
        self.events = events or self.events
        self._checking = self.actor.check.remote(should_stop, can_grow)
        return events

    def failed_at(self, noticed_at: float) -> float:
        """Return the last sign of life before a failure. A crash is noticed as it happens."""
        if self._actor:  # the ranks may have heard of a lost node before the driver has
            with suppress(RayError):
                self.events = ray.get(self._actor.check.remote(False, False), timeout=1)
        alive_at = self.events.alive_at if self.events else noticed_at
        return alive_at if alive_at < noticed_at - _LATE_SECONDS else noticed_at

    def is_stop_overdue(self, asked_at: float) -> bool:
        if not (events := self.events):
            return time.time() > asked_at + DEFAULT_TIMEOUT
        return time.time() > max(asked_at, events.progressed_at) + events.stop_timeout

    def serve_agents(self, pool: AgentPool, attempt: JobAttempt, events: Events) -> None:
        """Start the agents once the ranks need them, and end those that nothing needs any more."""
        is_needed = events.wants_agents or pool.is_in_use
        if is_needed and not events.has_agents and (started := pool.start(attempt.nodes)):
            self.actor.provide.remote(attempt.number, started)
        if events.has_snapshot:
            pool.retire_all_but(attempt.nodes)

    def step(self) -> int | None:
        """A number that changes as the job saves or keeps later steps."""
        with suppress(RayError):
            return int(ray.get(self.actor.step.remote(), timeout=_ANSWER_SECONDS))
        return None

    def end(self, failure: str | None, recovery: Recovery) -> None:
        self.events = None
        try:
            ray.get(self.actor.end.remote(failure, recovery), timeout=_ANSWER_SECONDS)
        except RayError:
            ray.kill(self._actor)
            self._actor = None

    def close(self, failure: str | None) -> None:
        try:
            if self._actor:
                ray.get(self._actor.shut_down.remote(failure), timeout=_ANSWER_SECONDS)
        except RayError as error:
            if not isinstance(error, RayActorError):  # which is how a gentle end shows
                ray.kill(self._actor)


def live_runs() -> tuple[list[dict[str, Any]], list[str]]:
    """A report for each open Checkpointer, and the names of coordinators that did not answer."""
    asked: dict[str, Any] = {}
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if actor["name"].endswith(f"/{COORDINATOR}"):
            with suppress(ValueError, AttributeError):  # gone just now, or someone else's
                asked[actor["name"]] = ray.get_actor(**actor).status.remote()
    if asked:
        ray.wait(list(asked.values()), num_returns=len(asked), timeout=_TIMEOUT_SECONDS)
    runs, silent = [], []
    for name, answer in sorted(asked.items()):
        try:
            runs += ray.get(answer, timeout=0)
        except GetTimeoutError:
            silent.append(name)
        except RayError:
            continue
    return runs, silent
