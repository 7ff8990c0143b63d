"""The coordinator's record of one plan in flight."""

from dataclasses import replace
from typing import Any

from orchestrator.control.dag import ARRIVE, TRAINING, Dag, Decision, Step
from orchestrator.control.messages import Failure, Reply, Timeline
from orchestrator.control.world import World
from orchestrator.util.waiting import NOTICE_SECONDS


class Call:
    """A plan in flight. It ends once, alike for every rank, when no useful step is left."""

    def __init__(self, dag: Dag, world: World, now: float) -> None:
        self.dag = dag
        self.world = world
        self.steps = {step.name: step for step in dag.steps}
        self.began_at = self.progressed_at = now
        self.notice_after = NOTICE_SECONDS
        self.released_at = {ARRIVE: now}
        self.reports: dict[str, dict[int, Any]] = {name: {} for name in self.steps}
        self.finished_at: dict[str, dict[int, float]] = {name: {} for name in self.steps}
        self.decisions: dict[str, Decision[Any]] = {}  # of the steps that have passed
        self.failures: dict[str, Failure] = {}  # by step
        self.remaining = set(self.steps)  # neither passed nor cancelled
        self.notified: set[int] = set()  # the ranks that know of the end
        self.in_collective: set[int] = set()  # the ranks that went in and have not come out
        self._shared_replies: dict[tuple[str, ...], Reply] = {}

    @property
    def ended(self) -> bool:
        return not self.remaining

    @property
    def failure(self) -> Failure | None:
        """All that has failed so far, as one."""
        if not self.failures:
            return None
        first, *others = self.failures.values()
        lines = [first.message, *(f"Also, {other.message}" for other in others)]
        if self.dag.milestone and self.dag.milestone[0] in self.decisions:
            lines.append(self.dag.milestone[1])
        return replace(first, message="\n".join(lines))

    def decide(self, name: str, decision: Decision[Any], now: float) -> None:
        self.decisions[name] = decision
        self.remaining.remove(name)
        for step in self.dag.steps:
            if step.name in self.remaining and all(each in self.decisions for each in step.after):
                self.released_at.setdefault(step.name, now)

    def fail(self, name: str, reason: str, is_damage: bool) -> None:
        """Cancels the steps that were only needed for the outcomes behind this one."""
        last = [step.name for step in self.dag.steps if step.thread is TRAINING][-1]
        at_call = last == ARRIVE or last not in self.released_at
        self.failures[name] = Failure(f"{self.dag.call} {reason}", is_damage, at_call)
        self.remaining &= self.dag.still_wanted(self.failures)

    def running(self) -> list[Step]:
        return [self.steps[name] for name in self.released_at if name in self.remaining]

    def pending_ranks(self, step: Step) -> list[int]:
        done = self.reports[step.name]
        return [rank for rank in self.world.ranks(step.on) if rank not in done]

    def awaits(self, rank: int) -> bool:
        return any(
            rank in self.world.ranks(step.on) and rank not in self.reports[step.name]
            for step in self.running()
        )

    def reply(self, rank: int, names: tuple[str, ...]) -> Reply:
        """Those decisions. Ranks that have none of their own share one object, pickled once."""
        is_own = any(rank in self.decisions[name].by_rank for name in names)
        if is_own or not (reply := self._shared_replies.get(names)):
            reply = Reply({name: self.decisions[name].for_rank(rank) for name in names})
        return reply if is_own else self._shared_replies.setdefault(names, reply)

    def ending(self, rank: int) -> Reply:
        if self.failures:
            return Reply({}, self.failure)
        return self.reply(rank, self.dag.decisions)

    def duration(self, name: str) -> float:
        """Of a step that has passed."""
        return max(self.finished_at[name].values()) - self.released_at[name]

    def timeline(self) -> Timeline:
        def offset(moment: float) -> int:
            return round(1000 * (moment - self.began_at))

        def ends(name: str, start: float) -> list[tuple[int, int]]:
            # A local step may end on one rank before the last rank has let it begin.
            return [(rank, offset(max(at, start))) for rank, at in self.finished_at[name].items()]

        return {name: (offset(at), ends(name, at)) for name, at in self.released_at.items()}
