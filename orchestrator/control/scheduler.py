"""The state machine that releases steps. It has no threads, no clock and no Ray."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orchestrator.control.call import Call
from orchestrator.control.messages import (
    Arrive,
    Failed,
    Failure,
    Finished,
    Heartbeat,
    Leave,
    Message,
    Poll,
    Reply,
)
from orchestrator.control.plan import ARRIVE, Plan, Thread, World
from orchestrator.errors import describe

Watch = Callable[[Call], None]  # told whenever a call begins, passes a step or fails


@dataclass
class _Liveness:
    heard_at: float
    work: int = 0
    stacks: str | None = None


class Scheduler:
    """Runs the plans of one Checkpointer."""

    def __init__(self, world: World, timeout: float, watch: Watch = lambda call: None) -> None:
        self.world = world
        self.timeout = timeout
        self.changes = 0  # grows whenever a waiting rank may have an answer
        self.memory: dict[str, Any] = {}  # for the steps' decisions
        self._watch = watch
        self._calls: dict[int, Call] = {}
        self._liveness: dict[int, _Liveness] = {}
        self._left: dict[int, str] = {}

    @property
    def is_closed(self) -> bool:
        return len(self._left) == self.world.size

    def receive(self, message: Message, now: float) -> None:
        rank = message.rank
        if rank not in self._liveness:
            self._liveness[rank] = _Liveness(now)
        liveness = self._liveness[rank]
        liveness.heard_at = now
        match message:
            case Poll():
                pass
            case Finished() if message.call in self._calls:
                self._record(self._calls[message.call], message.step, rank, message.report, now)
            case Arrive():
                self._arrive(message, now)
            case Failed() if message.call in self._calls:
                self._blame(self._calls[message.call], message)
            case Heartbeat():
                for call in self._calls.values():
                    if message.work != liveness.work and call.awaits(rank):
                        call.progressed_at = now
                liveness.work, liveness.stacks = message.work, message.stacks
            case Leave():
                self._left[rank] = message.reason
                for call in self._calls.values():
                    self._fail_if_abandoned(call)

    def answer(self, message: Message, now: float) -> Any:
        """The reply to a message that was received, or None while the rank has to wait."""
        for call in self._calls.values():
            if not call.ended and now - call.progressed_at > self.timeout:
                self._time_out(call, now)
        if isinstance(message, Poll):
            return self._reply_to(message) if message.call in self._calls else None
        if isinstance(message, Heartbeat):
            return any(
                now - call.progressed_at > self.timeout / 3 and call.awaits(message.rank)
                for call in self._calls.values()
            )
        return True

    def deadlock(self, now: float) -> str | None:
        """Trouble that no rank can raise, because it holds the ranks inside a collective."""
        for call in self._calls.values():
            if call.failure and call.in_collective and now - call.progressed_at > self.timeout:
                return call.failure.message
        if silent := self.silent_ranks(now, 1.5 * self.timeout):
            return (
                f"{self.world.name(silent)} froze: no sign of life for over {self.timeout:g} s. "
                "If such pauses are expected, raise Checkpointer(timeout=...)."
            )
        return None

    def silent_ranks(self, now: float, seconds: float) -> list[int]:
        return [
            rank
            for rank, liveness in self._liveness.items()
            if rank not in self._left and now - liveness.heard_at > seconds
        ]

    def _arrive(self, message: Arrive, now: float) -> None:
        rank, number = message.rank, message.call
        if number not in self._calls:
            self._calls[number] = Call(message.plan, self.world, now, now)
            self._watch(self._calls[number])
        call = self._calls[number]
        if message.failure:
            self._blame(call, Failed(message.session, rank, number, ARRIVE, message.failure))
        if message.plan != call.plan:
            self._refuse(call, rank, message.plan)
        self._fail_if_abandoned(call)
        self._record(call, ARRIVE, rank, message.report, now)

    def _refuse(self, call: Call, rank: int, plan: Plan) -> None:
        others = self.world.name(list(call.reports[ARRIVE]))
        how = "with another model or settings" if plan.call == call.plan.call else "instead"
        self._fail(
            call,
            f"was called by {others}, but {self.world.name([rank])} called {plan.call} {how}. "
            f"Every rank must reach {ARRIVE!r} with the same calls in the same order.",
        )

    def _record(self, call: Call, name: str, rank: int, report: Any, now: float) -> None:
        call.in_collective.discard(rank)
        if call.ended:
            return
        call.progressed_at = call.finished_at[name][rank] = now
        step, reports = call.plan[name], call.reports[name]
        reports[rank] = report
        if len(reports) < len(self.world.ranks(step.who)):
            return
        try:
            call.decide(name, step.decide(reports, self.world, self.memory), now)
        except Exception as error:
            self._fail(call, f"failed at {name!r}: {describe(error)}")
        else:
            self.changes += 1
            self._watch(call)

    def _reply_to(self, question: Poll) -> Reply | None:
        call, rank = self._calls[question.call], question.rank
        if question.step is None and call.ended:
            call.notified.add(rank)
            if len(call.notified) == self.world.size and not call.in_collective:
                del self._calls[question.call]
        if call.failure:
            return Reply({}, call.failure)
        if question.step is None:
            result = call.plan.result
            return Reply({result: call.decisions[result].for_rank(rank)}) if call.ended else None
        if question.step not in call.released_at:
            return None
        step = call.plan[question.step]
        if step.collective:
            call.in_collective.add(rank)
        decisions = {name: call.decisions[name].for_rank(rank) for name in step.after}
        return Reply(decisions, None, call.timeline() if step.wants_timeline else None)

    def _fail_if_abandoned(self, call: Call) -> None:
        if not self._left or call.ended:
            return
        for step in call.plan.steps:
            for rank in self._left.keys() & call.pending_ranks(step):
                who = self.world.name([rank])
                self._fail(call, f"cannot pass {step.name!r}: {who} {self._left[rank]}")

    def _time_out(self, call: Call, now: float) -> None:
        step = call.running()[0]
        late = call.pending_ranks(step)
        hint = "Every rank must make this call. " if step.name == ARRIVE else ""
        text = (
            f"timed out at {step.name!r}: no progress for {self.timeout:g} s, waiting for "
            f"{self.world.name(late)}. {hint}To wait longer, raise Checkpointer(timeout=...)."
        )
        for rank in late[:3]:
            liveness = self._liveness.get(rank)
            if liveness is None:
                text += f"\nRank {rank} has not opened this Checkpointer."
            elif now - liveness.heard_at > self.timeout / 2:
                text += f"\nRank {rank} has been silent for {now - liveness.heard_at:.0f} s."
            elif liveness.stacks:
                text += f"\nRank {rank} is at:\n{liveness.stacks}"
        self._fail(call, text)

    def _blame(self, call: Call, failed: Failed) -> None:
        call.in_collective.discard(failed.rank)
        where = f"{failed.step!r} on {self.world.name([failed.rank])}"
        self._fail(call, f"failed at {where}: {failed.reason}", failed.is_damage)

    def _fail(self, call: Call, reason: str, is_damage: bool = False) -> None:
        if call.ended:
            return
        last = [each for each in call.plan.steps if each.thread is Thread.TRAINING][-1]
        at_call = last.name == ARRIVE or last.name not in call.released_at
        call.failure = Failure(f"{call.plan.call} {reason}", is_damage, at_call)
        call.ended = True
        self.changes += 1
        self._watch(call)
