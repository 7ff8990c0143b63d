"""The metrics that Ray exports, each under the prefix `ray_orchestrator_`.

Their labels are the run's path and the name of a DAG step or a phase, so the series are few.
"""

import time
from collections.abc import Collection

from ray.util.metrics import Counter, Gauge

from orchestrator.monitoring.goodput import PHASES
from orchestrator.monitoring.health import Health, JobHistory

_GAUGES = {
    "open": "1 while a Checkpointer has this run open.",
    "last_committed_step": "The training step of the newest commit.",
    "last_commit_age_seconds": "Time since the newest commit, or since the run was opened.",
    "last_failure_timestamp_seconds": "When a save, export or restore last failed.",
    "stall_seconds": "How long the last save held up its slowest rank.",
    "commit_seconds": "From the last save's call to its commit.",
    "slowest_rank": "The rank that was last to write its shards in the last save.",
    "restarts": "How many of its restarts this job has used up.",
    "last_snapshot_step": "The training step of the newest snapshot.",
    "last_snapshot_age_seconds": "Time since the newest snapshot.",
    "steps_at_risk": "Steps that storage does not have, as of the last save or snapshot.",
    "step_age_seconds": "For how long some rank has made no step.",
    "stuck": "1 while a step takes far longer than the run's steps do.",
    "stuck_rank": "The first of the ranks that hold up that step, or -1.",
    "goodput": "The share of wall time that went into steps that were kept.",
}
_COUNTERS = {
    "saves": "Committed saves.",
    "failures": "Failed saves, exports and restores.",
    "written_bytes": "Bytes written.",
    "reused_bytes": "Bytes linked from the previous checkpoint.",
}


class Metrics:
    def __init__(self) -> None:
        self._closed: dict[str, float] = {}  # the runs that were published as such, and when
        self._gauges = {n: Gauge(f"orchestrator_{n}", t, ("run",)) for n, t in _GAUGES.items()}
        self._counters = {
            name: Counter(f"orchestrator_{name}", text, ("run",))
            for name, text in _COUNTERS.items()
        }
        self._durations = Gauge(
            "orchestrator_dag_step_seconds", "The DAG step's last duration.", ("run", "dag_step")
        )
        self._phases = Gauge(
            "orchestrator_restart_seconds", "A phase of the last restart.", ("run", "phase")
        )

    def publish(self, live: Collection[Health], history: JobHistory, restarts: int) -> None:
        """Call it again and again: Ray exports each value of a gauge only once."""
        open_runs, last = {health.run for health in live}, history.recoveries[-1:]
        for run, health in history.runs.items():
            if run in open_runs or self._closed.get(run) != health.watched_at:
                self._publish(health, run in open_runs, restarts)
            for recovery in last if run in open_runs else ():
                for phase in PHASES:
                    self._phases.set(
                        recovery.seconds.get(phase, 0), {"run": _label(run), "phase": phase}
                    )
        self._closed = {r: h.watched_at for r, h in history.runs.items() if r not in open_runs}

    def _publish(self, health: Health, is_open: bool, restarts: int) -> None:
        since = health.committed_at or health.opened_at
        stuck = health.stuck if is_open else None
        values = {
            "open": int(is_open),
            "restarts": restarts,
            "last_commit_age_seconds": time.time() - since if is_open else 0,
            "last_committed_step": health.step,
            "last_failure_timestamp_seconds": health.failed_at,
            "stall_seconds": health.stall,
            "commit_seconds": health.time_to_commit,
            "slowest_rank": health.slowest_rank,
            "last_snapshot_step": health.snapshot_step,
            "last_snapshot_age_seconds": health.snapshot_at and time.time() - health.snapshot_at,
            "steps_at_risk": health.steps_at_risk,
            "goodput": health.useful_share,
            "step_age_seconds": health.step_age if is_open else 0,
            "stuck": int(bool(stuck)),
            "stuck_rank": stuck.culprits[0] if stuck and stuck.culprits else -1,
        }
        for name, value in values.items():
            if value is not None:
                self._gauges[name].set(value, {"run": _label(health.run)})
        for name, count in health.take_counts().items():
            self._counters[name].inc(count, {"run": _label(health.run)})
        for step, seconds in health.durations.items():
            self._durations.set(seconds, {"run": _label(health.run), "dag_step": step})


def _label(run: str) -> str:
    """Ray's metrics take nothing but ASCII."""
    return run.encode("ascii", "backslashreplace").decode()
