"""How a run's saves are going, as its coordinator sees them. For `status` and the metrics."""

import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from orchestrator.control.call import Call
from orchestrator.control.dag import Step
from orchestrator.save.reports import Committed


@dataclass
class Health:
    run: str
    opened_at: float = field(default_factory=time.time)
    step: int | None = None
    committed_at: float | None = None
    stall: float | None = None
    time_to_commit: float | None = None
    slowest_rank: int | None = None
    failure: str | None = None
    failed_at: float | None = None
    failures: int = 0
    durations: dict[str, float] = field(default_factory=dict)  # of each step of a save
    in_flight: list[Call] = field(default_factory=list)
    _counts: Counter[str] = field(default_factory=Counter)

    def watch(self, call: Call, passed: str | None) -> None:
        if call.ended and call in self.in_flight:
            self.in_flight.remove(call)
        elif not call.ended and call not in self.in_flight:
            self.in_flight.append(call)
        if call.ended and (failure := call.failure):
            self._note_failure(failure.message)
        if passed and "commit" in call.steps:  # a save or an export
            self.durations[passed] = call.duration(passed)
            reports = call.reports[passed]
            if isinstance(reports[0], Committed):
                self._note_commit(reports.values(), call.progressed_at - call.began_at)

    def abort(self, failure: str | None) -> None:
        """The job is over, and what is in flight will never end."""
        if self.in_flight and failure:
            self._note_failure(failure)

    def take_counts(self) -> Counter[str]:
        """What has been counted since the last time."""
        counts, self._counts = +self._counts, Counter()
        return counts

    def report(self) -> dict[str, Any]:
        now = time.time()
        commit = self.committed_at and {
            "step": self.step,
            "age_seconds": now - self.committed_at,
            "stall_seconds": self.stall,
            "commit_seconds": self.time_to_commit,
            "slowest_rank": self.slowest_rank,
        }
        failure = self.failed_at and {"message": self.failure, "age_seconds": now - self.failed_at}
        return {
            "run": self.run,
            "last_commit": commit,
            "failures": self.failures,
            "last_failure": failure,
            "in_flight": [
                {"call": call.dag.call, "steps": [_state(call, step) for step in call.dag.steps]}
                for call in self.in_flight
            ],
        }

    def _note_failure(self, message: str) -> None:
        self.failure, self.failed_at = message, time.time()
        self.failures += 1
        self._counts["failures"] += 1

    def _note_commit(self, mains: Collection[Committed], seconds: float) -> None:
        first, *_ = mains
        self.step, self.committed_at, self.time_to_commit = first.step, time.time(), seconds
        self.stall, self.slowest_rank = first.stall, first.slowest_rank
        self._counts.update(
            saves=1,
            written_bytes=sum(main.written_bytes for main in mains),
            reused_bytes=sum(main.reused_bytes for main in mains),
        )


def _state(call: Call, step: Step) -> dict[str, Any]:
    state, seconds, late = "pending", None, []
    if step.name in call.decisions:
        state = "done"
        seconds = call.duration(step.name)
    elif step.name in call.failures:
        state = "failed"
    elif step.name not in call.remaining:
        state = "cancelled"
    elif step in call.running():
        state, late = "running", call.pending_ranks(step)
        seconds = time.monotonic() - call.released_at[step.name]
    return {
        "name": step.name,
        "who": step.on.value,
        "after": list(step.after),
        "state": state,
        "seconds": seconds,
        "finished": sorted(call.finished_at[step.name]),
        "waiting_for": late,
    }
