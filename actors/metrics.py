"""The metrics that Ray exports, each under the prefix `ray_orchestrator_`.

Their labels are the run's path and the DAG step's name, so the number of series is bounded.
"""

import time

from ray.util.metrics import Counter, Gauge

from orchestrator.monitoring.health import Health

_GAUGES = {
    "open": "1 while a Checkpointer has this run open.",
    "last_committed_step": "The training step of the newest commit.",
    "last_commit_age_seconds": "Time since the newest commit, or since the run was opened.",
    "last_failure_timestamp_seconds": "When a save, export or restore last failed.",
    "stall_seconds": "How long the last save held up its slowest rank.",
    "commit_seconds": "From the last save's call to its commit.",
    "slowest_rank": "The rank that was last to write its shards in the last save.",
    "restarts": "How often this job has been restarted.",
}
_COUNTERS = {
    "saves": "Committed saves.",
    "failures": "Failed saves, exports and restores.",
    "written_bytes": "Bytes written.",
    "reused_bytes": "Bytes linked from the previous checkpoint.",
}


class Metrics:
    def __init__(self, restarts: int) -> None:
        self._restarts = restarts
        self._gauges = {n: Gauge(f"orchestrator_{n}", t, ("run",)) for n, t in _GAUGES.items()}
        self._counters = {
            name: Counter(f"orchestrator_{name}", text, ("run",))
            for name, text in _COUNTERS.items()
        }
        self._durations = Gauge(
            "orchestrator_dag_step_seconds", "The DAG step's last duration.", ("run", "dag_step")
        )

    def publish(self, health: Health, is_open: bool) -> None:
        """Call it again and again: Ray exports each value of a gauge only once."""
        since = health.committed_at or health.opened_at
        values = {
            "open": int(is_open),
            "restarts": self._restarts,
            "last_commit_age_seconds": time.time() - since if is_open else 0,
            "last_committed_step": health.step,
            "last_failure_timestamp_seconds": health.failed_at,
            "stall_seconds": health.stall,
            "commit_seconds": health.time_to_commit,
            "slowest_rank": health.slowest_rank,
        }
        for name, value in values.items():
            if value is not None:
                self._gauges[name].set(value, {"run": health.run})
        for name, count in health.take_counts().items():
            self._counters[name].inc(count, {"run": health.run})
        for step, seconds in health.durations.items():
            self._durations.set(seconds, {"run": health.run, "dag_step": step})
