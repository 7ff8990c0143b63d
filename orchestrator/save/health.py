"""How a run's saves are going, as its coordinator sees them. For `status` and the metrics."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from orchestrator.control.call import Call
from orchestrator.control.plan import Step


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

    def watch(self, call: Call) -> None:
        if call.ended and call in self.in_flight:
            self.in_flight.remove(call)
        elif not call.ended and call not in self.in_flight:
            self.in_flight.append(call)
        if call.failure:
            self._note_failure(call.failure.message)
        elif call.plan.result == "commit" and call.decisions:
            passed = next(reversed(call.decisions))
            self.durations[passed] = call.duration(passed)
            if passed == "commit":
                self._note_commit(call)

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
                {"call": call.plan.call, "steps": [_state(call, step) for step in call.plan.steps]}
                for call in self.in_flight
            ],
        }

    def _note_failure(self, message: str) -> None:
        self.failure, self.failed_at = message, time.time()
        self.failures += 1
        self._counts["failures"] += 1

    def _note_commit(self, call: Call) -> None:
        if (step := call.reports["commit"][0].step) is None:
            return
        self.step, self.committed_at = step, time.time()
        self.stall = max(call.reports.get("carry_on", call.reports["snapshot"]).values())
        self.time_to_commit = call.progressed_at - call.began_at
        self.slowest_rank = next(reversed(call.finished_at["write_shards"]))
        tallies = [written.tally for written in call.reports["write_shards"].values()]
        tallies += call.reports["write_main"].values()
        self._counts.update(
            saves=1,
            written_bytes=sum(tally.written for tally in tallies),
            reused_bytes=sum(tally.reused for tally in tallies),
        )


def _state(call: Call, step: Step) -> dict[str, Any]:
    state, seconds, late = "pending", None, []
    if step.name in call.decisions:
        state = "done"
        seconds = call.duration(step.name)
    elif step.name in call.released_at:
        state, late = "running", call.pending_ranks(step)
        seconds = time.monotonic() - call.released_at[step.name]
    return {
        "name": step.name,
        "who": step.who.value,
        "after": list(step.after),
        "state": state,
        "seconds": seconds,
        "finished": sorted(call.finished_at[step.name]),
        "waiting_for": late,
    }
