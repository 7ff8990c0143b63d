"""What the coordinator knows of one plan in flight."""

from dataclasses import dataclass, field
from typing import Any

from orchestrator.control.messages import Failure, Timeline
from orchestrator.control.plan import ARRIVE, Decision, Plan, Step, World


@dataclass(eq=False)
class Call:
    """It ends once, the same way for every rank."""

    plan: Plan
    world: World
    began_at: float
    progressed_at: float
    reports: dict[str, dict[int, Any]] = field(default_factory=dict)
    finished_at: dict[str, dict[int, float]] = field(default_factory=dict)
    released_at: dict[str, float] = field(default_factory=dict)
    decisions: dict[str, Decision] = field(default_factory=dict)
    failure: Failure | None = None
    ended: bool = False
    notified: set[int] = field(default_factory=set)
    # Ranks that went into a collective and have not come out.
    in_collective: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.released_at[ARRIVE] = self.began_at
        for step in self.plan.steps:
            self.reports[step.name], self.finished_at[step.name] = {}, {}

    def decide(self, name: str, decision: Decision, now: float) -> None:
        self.decisions[name] = decision
        self.ended = len(self.decisions) == len(self.plan.steps)
        for step in self.plan.steps:
            if all(needed in self.decisions for needed in step.after):
                self.released_at.setdefault(step.name, now)

    def running(self) -> list[Step]:
        return [self.plan[name] for name in self.released_at if name not in self.decisions]

    def pending_ranks(self, step: Step) -> list[int]:
        done = self.reports[step.name]
        return [rank for rank in self.world.ranks(step.who) if rank not in done]

    def awaits(self, rank: int) -> bool:
        return not self.ended and any(
            rank in self.world.ranks(step.who) and rank not in self.reports[step.name]
            for step in self.running()
        )

    def duration(self, name: str) -> float:
        """Of a step that is done."""
        return max(self.finished_at[name].values()) - self.released_at[name]

    def timeline(self) -> Timeline:
        def offset(moment: float) -> int:
            return round(1000 * (moment - self.began_at))

        return {
            name: (offset(start), [(r, offset(at)) for r, at in self.finished_at[name].items()])
            for name, start in self.released_at.items()
        }
