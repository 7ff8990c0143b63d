"""The state machine that releases steps. It has no threads, no clock and no Ray."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.control.plan import ARRIVE, Decision, Plan, Step, Thread, World
from orchestrator.control.protocol import (
    Arrive,
    Await,
    Failed,
    Failure,
    Finished,
    Leave,
    Message,
    Pulse,
    Verdict,
)
from orchestrator.errors import describe, name_ranks


@dataclass
class _Call:
    """One plan in flight. It ends once, the same way for every rank."""

    plan: Plan
    moved_at: float
    reports: dict[str, dict[int, Any]] = field(default_factory=dict)
    decisions: dict[str, Decision] = field(default_factory=dict)
    failure: Failure | None = None
    told: set[int] = field(default_factory=set)
    # Ranks that went into a collective and have not come out.
    in_collective: set[int] = field(default_factory=set)

    @property
    def ended(self) -> bool:
        return self.failure is not None or len(self.decisions) == len(self.plan.steps)

    def is_released(self, step: Step) -> bool:
        return all(name in self.decisions for name in step.after)

    def running(self) -> list[Step]:
        return [s for s in self.plan.steps if s.name not in self.decisions and self.is_released(s)]


@dataclass
class _Vitals:
    heard_at: float
    work: int = 0
    stacks: str | None = None


class Scheduler:
    """Runs the plans of one Checkpointer."""

    def __init__(self, world: World, timeout: float) -> None:
        self.world = world
        self.timeout = timeout
        self.changes = 0  # grows whenever a waiting rank may have an answer
        self._calls: dict[int, _Call] = {}
        self._memory: dict[str, Any] = {}
        self._vitals: dict[int, _Vitals] = {}
        self._left: dict[int, str] = {}

    @property
    def is_deserted(self) -> bool:
        return len(self._left) == self.world.size

    def receive(self, message: Message, now: float) -> None:
        rank = message.rank
        vitals = self._vitals.setdefault(rank, _Vitals(now))
        vitals.heard_at = now
        match message:
            case Arrive(call=number, plan=plan, report=report, failure=failure):
                call = self._calls.setdefault(number, _Call(plan, now))
                if failure:
                    self._blame(call, Failed(message.session, rank, number, ARRIVE, failure))
                self._check_arrival(call, rank, plan)
                self._record(call, ARRIVE, rank, report, now)
            case Finished(call=number, step=step, report=report) if number in self._calls:
                self._record(self._calls[number], step, rank, report, now)
            case Failed(call=number) if number in self._calls:
                self._blame(self._calls[number], message)
            case Pulse(work=work, stacks=stacks):
                if work != vitals.work:
                    for call in self._awaiting(rank):
                        call.moved_at = now
                vitals.work, vitals.stacks = work, stacks
            case Leave(reason=reason):
                self._left[rank] = reason
                for call in self._calls.values():
                    self._fail_if_abandoned(call)

    def answer(self, message: Message, now: float) -> Any:
        """The reply to a message that was received, or None while the rank has to wait."""
        for call in self._calls.values():
            if not call.ended and now - call.moved_at > self.timeout:
                self._fail(call, self._explain_timeout(call, now))
        match message:
            case Await(call=number, step=step, rank=rank):
                return self._verdict(number, step, rank) if number in self._calls else None
            case Pulse(rank=rank):
                return any(now - call.moved_at > self.timeout / 3 for call in self._awaiting(rank))
        return True

    def deadlock(self, now: float) -> str | None:
        """Trouble that no rank can raise, because it holds the ranks inside a collective."""
        for call in self._calls.values():
            if call.failure and call.in_collective and now - call.moved_at > self.timeout:
                return call.failure.message
        silent = [
            rank
            for rank, vitals in self._vitals.items()
            if rank not in self._left and now - vitals.heard_at > 1.5 * self.timeout
        ]
        if silent:
            return (
                f"{self.world.name(silent)} froze: no sign of life for over {self.timeout:g} s. "
                "If such pauses are expected, raise Checkpointer(timeout=...)."
            )
        return None

    def _check_arrival(self, call: _Call, rank: int, plan: Plan) -> None:
        if plan != call.plan:
            others = name_ranks(call.reports.get(ARRIVE, ()))
            how = "with another kind of model" if plan.call == call.plan.call else "instead"
            self._fail(
                call,
                f"was called by {others}, but {self.world.name([rank])} called {plan.call} {how}. "
                "Every rank must make the same calls in the same order.",
            )
        self._fail_if_abandoned(call)

    def _record(self, call: _Call, name: str, rank: int, report: Any, now: float) -> None:
        call.in_collective.discard(rank)
        if call.ended:
            return
        call.moved_at = now
        step = call.plan[name]
        reports = call.reports.setdefault(name, {})
        reports[rank] = report
        if len(reports) < len(self.world.ranks(step.who)):
            return
        try:
            call.decisions[name] = step.decide(reports, self.world, self._memory)
        except Exception as error:
            self._fail(call, f"failed at {name!r}: {describe(error)}")
        self.changes += 1

    def _verdict(self, number: int, name: str | None, rank: int) -> Verdict | None:
        call = self._calls[number]
        if name is None:
            if not call.ended:
                return None
            needed: Sequence[str] = [call.plan.result]
            call.told.add(rank)
            if len(call.told) == self.world.size and not call.in_collective:
                del self._calls[number]
        elif not call.failure:
            step = call.plan[name]
            if not call.is_released(step):
                return None
            needed = step.after
            if step.collective:
                call.in_collective.add(rank)
        if call.failure:
            return Verdict({}, call.failure)
        return Verdict({name: call.decisions[name].for_rank(rank) for name in needed})

    def _owing(self, call: _Call, step: Step) -> list[int]:
        done = call.reports.get(step.name, {})
        return [rank for rank in self.world.ranks(step.who) if rank not in done]

    def _awaiting(self, rank: int) -> list[_Call]:
        return [
            call
            for call in self._calls.values()
            if not call.ended
            and any(
                rank in self.world.ranks(step.who) and rank not in call.reports.get(step.name, {})
                for step in call.running()
            )
        ]

    def _fail_if_abandoned(self, call: _Call) -> None:
        if not self._left or call.ended:
            return
        for step in call.plan.steps:
            for rank in self._left.keys() & self._owing(call, step):
                who = self.world.name([rank])
                self._fail(call, f"cannot pass {step.name!r}: {who} {self._left[rank]}")

    def _explain_timeout(self, call: _Call, now: float) -> str:
        step = call.running()[0]
        late = self._owing(call, step)
        hint = "Every rank must make this call. " if step.name == ARRIVE else ""
        text = (
            f"timed out at {step.name!r}: no progress for {self.timeout:g} s, waiting for "
            f"{self.world.name(late)}. {hint}To wait longer, raise Checkpointer(timeout=...)."
        )
        for rank in late[:3]:
            vitals = self._vitals.get(rank)
            if vitals is None:
                text += f"\nRank {rank} has not opened this Checkpointer."
            elif now - vitals.heard_at > self.timeout / 2:
                text += f"\nRank {rank} has been silent for {now - vitals.heard_at:.0f} s."
            elif vitals.stacks:
                text += f"\nRank {rank} is at:\n{vitals.stacks}"
        return text

    def _blame(self, call: _Call, failed: Failed) -> None:
        call.in_collective.discard(failed.rank)
        where = f"{failed.step!r} on {self.world.name([failed.rank])}"
        self._fail(call, f"failed at {where}: {failed.reason}", failed.is_damage)

    def _fail(self, call: _Call, reason: str, is_damage: bool = False) -> None:
        if not call.ended:
            last = [step for step in call.plan.steps if step.thread is Thread.TRAINING][-1]
            at_call = not (last.after and call.is_released(last))
            call.failure = Failure(f"{call.plan.call} {reason}", is_damage, at_call)
            self.changes += 1
