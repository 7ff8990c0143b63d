"""The driver's side of the coordinator, which lasts as long as the job unless it fails itself."""

from contextlib import suppress
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from orchestrator.actors.coordinator import COORDINATOR, CoordinatorActor, JobAttempt, News
from orchestrator.actors.nodes import Node
from orchestrator.actors.starting import get_while_starting
from orchestrator.control.keepers import Keepers
from orchestrator.errors import CheckpointError
from orchestrator.monitoring.recoveries import Recovery

_ANSWER_SECONDS = 5.0


class Supervision:
    def __init__(self, job: str, prefix: str) -> None:
        self._job, self._prefix = job, prefix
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
            ).remote(self._job)
        return self._actor

    def begin(self, attempt: JobAttempt, recovery: Recovery | None, timeout: float) -> None:
        self._checking = None
        beginning = self.actor.begin.remote(attempt, recovery)
        get_while_starting([beginning], lambda _: "the coordinator", (), timeout)

    def check(self, should_stop: bool, has_more_room: bool) -> News | None:
        """It never waits, and so answers the question before. Raises if the attempt must end."""
        news: News | None = None
        if self._checking:
            if not ray.wait([self._checking], timeout=0)[0]:
                return None
            try:
                news = ray.get(self._checking)
            except RayError as error:
                raise CheckpointError("the coordinator died") from error
        if news and news.deadlock:
            raise CheckpointError(news.deadlock)
        self._checking = self.actor.check.remote(should_stop, has_more_room)
        return news

    def provide(self, attempt: int, keepers: Keepers) -> None:
        self.actor.provide.remote(attempt, keepers)

    def step(self) -> int | None:
        """A number that changes as the job saves or keeps later steps."""
        with suppress(RayError):
            return int(ray.get(self.actor.step.remote(), timeout=_ANSWER_SECONDS))
        return None

    def end(self, failure: str | None, recovery: Recovery) -> None:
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
