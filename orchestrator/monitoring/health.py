"""How a job's runs are going, as its coordinator sees them from one attempt to the next."""

import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from orchestrator.control.call import Call
from orchestrator.control.dag import Step
from orchestrator.control.messages import DEFAULT_TIMEOUT
from orchestrator.control.stuck import Stuck
from orchestrator.formats.ours.run import SaveAttempt
from orchestrator.monitoring.goodput import Goodput, Recovery
from orchestrator.restore.choosing import Choice
from orchestrator.run.opening import Introduction
from orchestrator.save.reports import Committed, CommittedSnapshot, Paused
from orchestrator.tiers.snapshots import WholeSnapshot

_MOST_RUNS = 100
_MOST_RECOVERIES = 20
_LEAST_STOP_SECONDS = 20.0  # schedulers often kill a job 30 s after SIGTERM
_STOP_STEPS = 3


@dataclass
class Health:
    run: str
    opened_at: float = field(default_factory=time.time)
    devices: list[str] = field(default_factory=list)  # of each rank's models, on opening
    watched_at: float = 0  # when a call last moved on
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
    snapshot_step: int | None = None
    snapshot_at: float | None = None
    snapshot_stall: float | None = None
    is_in_memory: bool = False  # that snapshot, so that the job's end would lose it
    goodput: Goodput = field(default_factory=lambda: Goodput(time.monotonic()))
    recovery: Recovery | None = None  # the one that this run's next restore ends
    trained: int = 0  # the newest step that the run is known to have reached
    step_seconds: float = 0  # on average, up to its last save or snapshot
    step_age: float = 0  # for how long some rank has made no step
    stuck: Stuck | None = None
    _trained_at: float = field(default_factory=time.monotonic)
    _stored: int = 0
    _choice: Choice | None = None  # of the restore under way
    _counts: Counter[str] = field(default_factory=Counter)

    @property
    def steps_at_risk(self) -> int:
        """Those that storage does not have, as of the last save or snapshot."""
        return max(self.trained - self._stored, 0)

    @property
    def useful_share(self) -> float:
        """The goodput. A step that is stuck counts against it for as long as that lasts."""
        return self.goodput.share(time.monotonic(), self.step_age if self.stuck else 0)

    def note_steps(self, age: float, stuck: Stuck | None) -> None:
        self.step_age, self.stuck = age, stuck

    def watch(self, call: Call, passed: str | None) -> None:
        self.watched_at = time.monotonic()
        if call.ended and call in self.in_flight:
            self.in_flight.remove(call)
        elif not call.ended and call not in self.in_flight:
            self.in_flight.append(call)
        if call.ended and (failure := call.failure):
            self._note_failure(failure.message)
        if not passed:
            return
        if "commit" in call.steps:  # a save or an export
            self.durations[passed] = call.duration(passed)
        reports, took = call.reports[passed], call.progressed_at - call.began_at
        match reports[0]:
            case Introduction():
                self.devices = [reports[rank].devices for rank in sorted(reports)]
            case Paused(step=int(step)):
                stall = max(paused.stall for paused in reports.values())
                self.goodput.pause(step, stall, "commit" in call.steps, time.monotonic())
                self._note_step(step)
            case CommittedSnapshot(step=step, stall=stall):
                self.snapshot_step, self.snapshot_at, self.snapshot_stall = step, time.time(), stall
                self.is_in_memory = "commit_in_memory" in call.steps
            case Committed():
                self._note_commit(reports.values(), took)
            case Choice() as choice:
                self._note_choice(choice, took)
            case _ if passed == "apply" and self._choice:
                self._note_restore(self._choice)

    def abort(self, failure: str | None, ago: float) -> None:
        """The ranks are gone since `ago` seconds, and what is in flight will never end."""
        if failure and any(call.dag.label for call in self.in_flight):
            self._note_failure(failure)
        self.in_flight.clear()
        self.note_steps(0, None)
        self.goodput.stop(time.monotonic() - ago)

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
        snapshot = self.snapshot_at and {
            "step": self.snapshot_step,
            "age_seconds": now - self.snapshot_at,
            "stall_seconds": self.snapshot_stall,
        }
        return {
            "run": self.run,
            "devices": self.devices,
            "last_commit": commit,
            "last_snapshot": snapshot,
            "steps_at_risk": self.steps_at_risk,
            "goodput": self.useful_share,
            "stuck": self.stuck and self.stuck.report(),
            "failures": self.failures,
            "last_failure": failure,
            "in_flight": [
                {"call": call.dag.call, "steps": [_state(call, step) for step in call.dag.steps]}
                for call in self.in_flight
            ],
        }

    def _note_step(self, step: int) -> None:
        if step > self.trained:
            self.step_seconds = (time.monotonic() - self._trained_at) / (step - self.trained)
        self.trained, self._trained_at = step, time.monotonic()

    def _note_failure(self, message: str) -> None:
        self.failure, self.failed_at = message, time.time()
        self.failures += 1
        self._counts["failures"] += 1

    def _note_choice(self, choice: Choice, seconds: float) -> None:
        self._choice, self._stored = choice, choice.committed.step if choice.committed else 0
        if self.recovery and "setup" not in self.recovery.seconds:
            self.recovery.end_phase("setup", ago=seconds)
        if choice.candidate is None:
            self._note_restore(choice)

    def _note_restore(self, choice: Choice) -> None:
        source = choice.candidate
        step = source.step if isinstance(source, WholeSnapshot | SaveAttempt) else 0
        if not isinstance(source, WholeSnapshot):
            self._stored = step
        # A restore in the middle of training, as of the best weights, takes no time back.
        if self.recovery or not self.trained:
            self.trained, self._trained_at = step, time.monotonic()
            self.goodput.resume(step, time.monotonic())
        if recovery := self.recovery:
            recovery.end_phase("restore")
            recovery.step, self.recovery = step, None
            if source:
                recovery.tier = source.tier if isinstance(source, WholeSnapshot) else "storage"

    def _note_commit(self, mains: Collection[Committed], seconds: float) -> None:
        first, *_ = mains
        self.step, self.committed_at, self.time_to_commit = first.step, time.time(), seconds
        self.stall, self.slowest_rank, self._stored = first.stall, first.slowest_rank, first.step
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


class JobHistory:
    def __init__(self) -> None:
        self.runs: dict[str, Health] = {}  # the one that was opened last comes last
        self.recoveries: list[Recovery] = []
        self._of_session: dict[int, Health] = {}  # in this attempt
        self._awaited: list[Health] = []  # those that a restart should open again
        self._recovering: Recovery | None = None
        self._began_at = time.time()
        self._timeout: float = DEFAULT_TIMEOUT  # of the Checkpointer that was opened last

    @property
    def has_snapshot(self) -> bool:
        """Of this attempt."""
        return any((health.snapshot_at or 0) > self._began_at for health in self.runs.values())

    def idle_seconds(self) -> float:
        """Return how long ago any call last began, passed a step or moved bytes."""
        healths = self.runs.values()
        moments = [call.progressed_at for health in healths for call in health.in_flight]
        return time.monotonic() - max([0, *moments, *(health.watched_at for health in healths)])

    def stop_timeout(self, open_sessions: Collection[int]) -> float:
        """Return for how long a job that is to stop may go without progress.

        With a snapshot in memory, ending the ranks loses little, and a SIGKILL all of it.
        """
        healths = self.runs.values()
        if not any(each.is_in_memory and (open_sessions or each.steps_at_risk) for each in healths):
            return self._timeout
        step = max(health.step_seconds for health in healths)
        return min(self._timeout, max(_LEAST_STOP_SECONDS, _STOP_STEPS * step))

    def begin(self, recovery: Recovery | None) -> None:
        self._began_at, self._recovering = time.time(), recovery
        self._note(recovery)

    def end(self, failure: str | None, recovery: Recovery | None) -> None:
        """The ranks are gone. With `recovery`, others are to come."""
        for health in self.runs.values():
            health.abort(failure, time.time() - recovery.began_at if recovery else 0)
        self._awaited = [*self.runs.values()][-1:] if recovery else []
        self._of_session, self._recovering = {}, None
        self._note(recovery)

    def open(self, session: int, run: str, timeout: float) -> Health:
        self._timeout = timeout
        health = self.runs[run] = self.runs.pop(run, Health(run))
        if not any(health is other for other in self._of_session.values()):
            health.recovery = self._recovering
        self._of_session[session], self._awaited = health, []
        if len(self.runs) > _MOST_RUNS:
            del self.runs[next(iter(self.runs))]
        return health

    def of_session(self, session: int) -> Health:
        return self._of_session[session]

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
