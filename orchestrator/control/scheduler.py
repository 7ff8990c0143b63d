"""The state machine that releases steps. It has no threads, no clock and no Ray."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.control.call import Call
from orchestrator.control.dag import ARRIVE, Dag, Decision, DecisionContext, Step
from orchestrator.control.messages import (
    HEARTBEAT_SECONDS,
    Abandon,
    Arrive,
    Failed,
    Finished,
    Heartbeat,
    HeartbeatReply,
    Leave,
    Listen,
    Message,
    Poll,
    Propose,
    Reply,
)
from orchestrator.control.stuck import StepWatch
from orchestrator.control.sync_point import Stop, SyncPoints
from orchestrator.control.world import CALLERS
from orchestrator.errors import describe
from orchestrator.util.collector import without_collector
from orchestrator.util.waiting import NOTICE_SECONDS

# Told whenever a call begins, fails at a step, or passes one, which is then named.
Watch = Callable[[Call, str | None], None]


@dataclass
class _Liveness:
    heard_at: float
    progress: int = 0
    stacks: str | None = None


class Scheduler:
    """Runs the plans of one Checkpointer."""

    def __init__(
        self,
        context: DecisionContext,
        timeout: float,
        watch: Watch,
        step_timeout: float | None = None,
    ) -> None:
        self.steps = StepWatch(context.world, timeout, step_timeout)
        self.world = context.world
        self.timeout = timeout
        self.changes = 0  # grows whenever a waiting rank may have an answer
        self.left: dict[int, str] = {}  # why, by rank
        self._context = context
        self._watch = watch
        self._calls: dict[int, Call] = {}
        self._latest_call = 0
        # A rank that has been told of a failure may have other threads that still wait for it.
        self._last_failed = 0, Reply({})
        self.sync_points = SyncPoints(self.world, context.memory(Stop), timeout)
        self._liveness: dict[int, _Liveness] = {}

    @property
    def is_closed(self) -> bool:
        return len(self.left) == self.world.size

    def receive(self, message: Message, now: float) -> None:
        rank = message.rank
        if rank not in self._liveness:
            self._liveness[rank] = _Liveness(now)
            self.steps.hear(Heartbeat(message.session, rank, 0, ()), now)  # it may send no other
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
            case Abandon() if message.call in self._calls or message.call > self._latest_call:
                self._abandon(self._call_of(message, now), message)
            case Heartbeat():
                for call in self._calls.values():
                    if message.progress != liveness.progress and call.awaits(rank):
                        call.progressed_at = now
                stacks = message.position and f"{message.position.stack}\n{message.stacks}".rstrip()
                liveness.progress, liveness.stacks = message.progress, stacks
                if rank not in self.left:
                    self.steps.hear(message, now)
            case Listen():
                self._context.memory(Stop).is_polled = True
            case Propose():
                self.changes += self.sync_points.propose(message, now)
            case Leave():
                self.left[rank] = message.reason
                self.sync_points.leave(message, now)
                self.steps.forget(rank)
                self.changes += 1
                for call in self._calls.values():
                    self._fail_if_abandoned(call)

    def answer(self, message: Message, now: float) -> Any:
        """The reply to a message that was received, or None while the rank has to wait."""
        for call in self._calls.values():
            while not call.ended and now - call.progressed_at > self.timeout:
                self._time_out(call, call.running()[0], now)
        if isinstance(message, Poll) and message.call == self._last_failed[0]:
            return self._last_failed[1]
        if isinstance(message, Poll):
            return self._reply_to(message) if message.call in self._calls else None
        if isinstance(message, Abandon):
            return self._end_of(message) if message.call in self._calls else None
        if isinstance(message, Listen):
            return self.sync_points.is_wanted(message.point, now) or None
        if isinstance(message, Propose):
            return self.sync_points.reply_to(message, now)
        if isinstance(message, Heartbeat):
            return self._reply_to_heartbeat(message, now)
        return True

    def deadlock(self, now: float) -> str | None:
        """Trouble that no rank can raise, because it holds the ranks inside a collective."""
        for call in self._calls.values():
            is_held = call.in_collective and now - call.progressed_at > self.timeout
            if is_held and (failure := call.failure):
                return failure.message
        if ending := self.look_at_steps(now).ending:
            return ending.summary
        if silent := self.silent_ranks(now, 1.5 * self.timeout):
            return (
                f"{self.world.name(silent)} froze: no sign of life for over {self.timeout:g} s. "
                "If such pauses are expected, raise Checkpointer(timeout=...)."
            )
        return None

    def look_at_steps(self, now: float) -> StepWatch:
        self.steps.look(now, any(ARRIVE in call.remaining for call in self._calls.values()))
        return self.steps

    def silent_ranks(self, now: float, seconds: float) -> list[int]:
        return [
            rank
            for rank, liveness in self._liveness.items()
            if rank not in self.left and now - liveness.heard_at > seconds
        ]

    def silence(self, now: float) -> float:
        """Return how long ago the job last lived: by its steps, or by a missed heartbeat."""
        if self.steps.ending:
            return self.steps.seconds
        silent = self.silent_ranks(now, min(self.timeout / 2, 2 * HEARTBEAT_SECONDS))
        return max((now - self._liveness[rank].heard_at for rank in silent), default=0)

    def endings_for(self, rank: int) -> dict[int, Reply]:
        """Of the calls that have ended, for a coordinator that cannot stay to be asked."""
        return {number: call.ending(rank) for number, call in self._calls.items() if call.ended}

    def _call_of(self, message: Arrive | Abandon, now: float) -> Call:
        if (number := message.call) not in self._calls:
            self._calls[number] = Call(message.dag, self.world, now)
            self._latest_call = max(self._latest_call, number)
            self._watch(self._calls[number], None)
        return self._calls[number]

    def _arrive(self, message: Arrive, now: float) -> None:
        rank, number, call = message.rank, message.call, self._call_of(message, now)
        if message.failure:
            self._blame(call, Failed(message.session, rank, number, ARRIVE, message.failure))
        if message.dag != call.dag:
            self._refuse(call, rank, message.dag)
        self._fail_if_abandoned(call)
        self._record(call, ARRIVE, rank, message.report, now)

    def _abandon(self, call: Call, message: Abandon) -> None:
        call.in_collective.discard(message.rank)
        who = self.world.name([message.rank])
        for name in call.steps:
            if name in call.remaining:
                self._fail(call, name, f"was abandoned at {name!r} by {who}: {message.reason}")

    def _refuse(self, call: Call, rank: int, dag: Dag) -> None:
        others = self.world.name(list(call.reports[ARRIVE]))
        how = "with another model or settings" if dag.call == call.dag.call else "instead"
        self._fail(
            call,
            ARRIVE,
            f"was called by {others}, but {self.world.name([rank])} called {dag.call} {how}. "
            f"Every rank must reach {ARRIVE!r} with the same calls in the same order.",
        )

    def _record(self, call: Call, name: str, rank: int, report: Any, now: float) -> None:
        call.in_collective.discard(rank)
        if name not in call.remaining:
            return
        call.progressed_at = call.finished_at[name][rank] = now
        step, reports = call.steps[name], call.reports[name]
        reports[rank] = report
        if len(reports) < len(self.world.ranks(step.on)):
            return
        try:
            decide = without_collector(step.decide) if step.decide else None
            decision = decide(reports, self._context) if decide else Decision()
        except Exception as error:
            reason = self.world.explain_numbers(describe(error))
            self._fail(call, name, f"failed at {name!r}: {reason}")
        else:
            call.decide(name, decision, now)
            self.changes += 1
            self._watch(call, name)

    def _reply_to(self, poll: Poll) -> Reply | None:
        call, rank = self._calls[poll.call], poll.rank
        if poll.step is None:
            return self._end_of(poll) if call.ended else None
        if poll.step not in call.remaining:
            return Reply({}, call.failure)
        if poll.step not in call.released_at:
            return None
        step = call.steps[poll.step]
        if step.collective:
            call.in_collective.add(rank)
        reply = call.reply(rank, step.decisions)
        return replace(reply, timeline=call.timeline()) if step.wants_timeline else reply

    def _end_of(self, request: Poll | Abandon) -> Reply:
        call = self._calls[request.call]
        call.notified.add(request.rank)
        if len(call.notified) == self.world.size and not call.in_collective:
            del self._calls[request.call]
            if call.failures:
                self._last_failed = request.call, call.ending(request.rank)
        return call.ending(request.rank)

    def _reply_to_heartbeat(self, heartbeat: Heartbeat, now: float) -> HeartbeatReply:
        steps, is_caller = self.look_at_steps(now), CALLERS in self.world.places_of(heartbeat.rank)
        wants_stacks = steps.wants_stacks
        notices = [notice] if is_caller and (notice := steps.take_notice()) else []
        for number, call in self._calls.items():
            idle, age = now - call.progressed_at, now - call.began_at
            wants_stacks |= idle > self.timeout / 3 and call.awaits(heartbeat.rank)
            # A long write in the background is nobody's wait, as long as it moves.
            is_a_wait = number in heartbeat.blocked_on or idle >= NOTICE_SECONDS
            if is_a_wait and age >= call.notice_after and not call.ended:
                call.notice_after = 2 * age  # and only the first rank to ask gets to say it
                notices.append(self._notice(call, age, idle))
        # The user's driver has the restarts in hand, and gets to hear of its workers' end first.
        is_spared = self.world.workers and is_caller and not steps.is_overdue_again()
        has_driver = self._context.memory(Stop).has_driver
        abort = steps.ending.summary if steps.ending and not (is_spared or has_driver) else None
        return HeartbeatReply(wants_stacks, tuple(notices), steps.is_running, abort)

    def _notice(self, call: Call, age: float, idle: float) -> str:
        awaited = " and ".join(
            f"{self.world.name(call.pending_ranks(step))} at {step.name!r}"
            for step in call.running()
        )
        return (
            f"{call.dag.call} is waiting for {awaited} ({age:.0f} s so far). The last progress "
            f"was {idle:.0f} s ago; it fails after {self.timeout:g} s without any."
        )

    def _fail_if_abandoned(self, call: Call) -> None:
        for step in call.dag.steps if self.left and not call.ended else ():
            for rank in self.left.keys() & call.pending_ranks(step):
                who = self.world.name([rank])
                self._fail(call, step.name, f"cannot pass {step.name!r}: {who} {self.left[rank]}")

    def _time_out(self, call: Call, step: Step, now: float) -> None:
        late = call.pending_ranks(step)
        hint = "Every rank must make this call. " if step.name == ARRIVE else ""
        if hint and self.world.workers:
            hint = "A worker takes the call once it has finished its own tasks. "
        text = (
            f"timed out at {step.name!r}: no progress for {self.timeout:g} s, waiting for "
            f"{self.world.name(late)}. {hint}To wait longer, raise Checkpointer(timeout=...)."
        )
        for rank in late[:3]:
            liveness, label = self._liveness.get(rank), self.world.label([rank])
            who = label[0].upper() + label[1:]
            if liveness is None:
                text += f"\n{who} has not opened this Checkpointer."
            elif now - liveness.heard_at > self.timeout / 2:
                text += f"\n{who} has been silent for {now - liveness.heard_at:.0f} s."
            elif liveness.stacks:
                text += f"\n{who} is at:\n{liveness.stacks}"
        self._fail(call, step.name, text)

    def _blame(self, call: Call, failed: Failed) -> None:
        call.in_collective.discard(failed.rank)
        where = f"{failed.step!r} on {self.world.name([failed.rank])}"
        self._fail(call, failed.step, f"failed at {where}: {failed.reason}", failed.is_damage)

    def _fail(self, call: Call, step: str, reason: str, is_damage: bool = False) -> None:
        """What goes wrong in a step that is already cancelled is only an echo."""
        if not call.ended and (step in call.remaining or step in call.decisions):
            call.fail(step, reason, is_damage)
            self.changes += 1
            self._watch(call, None)
