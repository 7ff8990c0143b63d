"""Where the time of each restart went."""

import time
from dataclasses import dataclass, field
from typing import Any

# Ending the old ranks; finding room; starting ranks; the job's own code up to `restore`; that.
PHASES = ("stop", "place", "start", "setup", "restore")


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
