"""Where a job's time went: into steps that were kept, or into restarts."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# From the last sign of life until the failure is known; ending the old ranks; placing new ones;
# starting them; the job's own code up to `restore`; and that call.
PHASES = ("notice", "stop", "place", "start", "setup", "restore")


class _Mark(NamedTuple):
    step: int
    useful: float  # the seconds of training behind it


class Goodput:
    """Training time counts at once. A restore takes back what came after the restored step."""

    def __init__(self, now: float) -> None:
        self._opened_at = now
        self._useful = 0.0
        self._since: float | None = now  # None while nothing trains
        self._recent: deque[_Mark] = deque(maxlen=8)
        self._saved: deque[_Mark] = deque(maxlen=1000)

    def share(self, now: float, stuck_for: float = 0) -> float:
        wall = now - self._opened_at
        return min(self._useful_at(now - stuck_for) / wall, 1.0) if wall > 0 else 1.0

    def pause(self, step: int, stall: float, is_saved: bool, now: float) -> None:
        """Training goes on, after it has stalled for a save or a snapshot."""
        self._useful, self._since = self._useful_at(now - stall), now
        (self._saved if is_saved else self._recent).append(_Mark(step, self._useful))

    def stop(self, now: float) -> None:
        self._useful, self._since = self._useful_at(now), None

    def resume(self, step: int, now: float) -> None:
        for marks in (self._recent, self._saved):
            while marks and marks[-1].step > step:
                marks.pop()
        last = (marks[-1].useful for marks in (self._recent, self._saved) if marks)
        self._useful, self._since = max(last, default=0.0), now

    def _useful_at(self, now: float) -> float:
        return self._useful + (0 if self._since is None else max(now - self._since, 0))


@dataclass
class Recovery:
    cause: str
    seconds: dict[str, float] = field(default_factory=dict)  # of the phases that have ended
    # By the wall clock, which the driver shares with the coordinator beside it.
    began_at: float = field(default_factory=time.time)
    standbys: int = 0  # the ranks that were taken over by one
    step: int | None = None
    tier: str | None = None

    def end_phase(self, phase: str, ago: float = 0) -> None:
        """It began when the one before ended. A phase that is tried again adds up."""
        elapsed = time.time() - ago - self.began_at - sum(self.seconds.values())
        self.seconds[phase] = self.seconds.get(phase, 0) + max(elapsed, 0)

    def summary(self) -> str:
        source = f" from {self.tier}" if self.tier else ""
        phases = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in self.seconds.items())
        return f"back at step {self.step}{source} in {sum(self.seconds.values()):.1f} s ({phases})"

    def report(self) -> dict[str, Any]:
        return {
            "cause": self.cause,
            "age_seconds": time.time() - self.began_at,
            "seconds": sum(self.seconds.values()),
            "phases": dict(self.seconds),
            "standbys": self.standbys,
            "step": self.step,
            "tier": self.tier,
        }
