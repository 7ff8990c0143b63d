"""A job's runs and recoveries, across its attempts."""

import time
from collections.abc import Collection, Iterable
from typing import Any

from orchestrator.monitoring.health import Health
from orchestrator.monitoring.recoveries import Recovery

_MOST_RUNS = 100
_MOST_RECOVERIES = 20


class History:
    def __init__(self) -> None:
        self.runs: dict[str, Health] = {}  # the one that was opened last comes last
        self.recoveries: list[Recovery] = []
        self._of_session: dict[int, Health] = {}  # in this attempt
        self._awaited: list[Health] = []  # those that a restart should open again
        self._recovering: Recovery | None = None
        self._began_at = time.time()

    @property
    def has_snapshot(self) -> bool:
        """Of this attempt."""
        return any((health.snapshot_at or 0) > self._began_at for health in self.runs.values())

    def begin(self, recovery: Recovery | None) -> None:
        self._began_at, self._recovering = time.time(), recovery
        self._note(recovery)

    def end(self, failure: str | None, recovery: Recovery | None) -> None:
        """The ranks are gone. With `recovery`, others are to come."""
        for health in self.runs.values():
            health.abort(failure)
        self._awaited = [*self.runs.values()][-1:] if recovery else []
        self._of_session, self._recovering = {}, None
        self._note(recovery)

    def open(self, session: int, run: str) -> Health:
        health = self.runs[run] = self.runs.pop(run, Health(run))
        if not any(health is other for other in self._of_session.values()):
            health.recovery = self._recovering
        self._of_session[session], self._awaited = health, []
        if len(self.runs) > _MOST_RUNS:
            del self.runs[next(iter(self.runs))]
        return health

    def run_of(self, session: int) -> str:
        return self._of_session[session].run

    def live(self, open_sessions: Iterable[int]) -> Collection[Health]:
        healths = (*(self._of_session[session] for session in open_sessions), *self._awaited)
        return {health.run: health for health in healths}.values()

    def take_recovered(self) -> Recovery | None:
        """The recovery that has ended since the last time."""
        if not (recovery := self._recovering) or recovery.step is None:
            return None
        self._recovering = None
        return recovery

    def report(self) -> dict[str, Any]:
        return {
            "is_restarting": bool(self._awaited),
            "recoveries": [recovery.report() for recovery in self.recoveries],
        }

    def _note(self, recovery: Recovery | None) -> None:
        """The driver tells of each twice: as it begins, and once its ranks are up."""
        if recovery:
            others = [each for each in self.recoveries if each.began_at != recovery.began_at]
            self.recoveries = [*others, recovery][-_MOST_RECOVERIES:]
