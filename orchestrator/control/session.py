"""A rank's side of its plans: run each step when the coordinator releases it."""

import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from orchestrator.control.messages import (
    HOLD_SECONDS,
    PULSE_SECONDS,
    Arrive,
    Await,
    Failed,
    Failure,
    Finished,
    Join,
    Leave,
    Link,
    Pulse,
    Timeline,
    Verdict,
)
from orchestrator.control.plan import Plan, Step, Thread, World
from orchestrator.errors import CheckpointError, DamageError, describe
from orchestrator.storage import Location
from orchestrator.storage.nodes import Pooled
from orchestrator.util.threads import in_background, usable_cores

Item = TypeVar("Item")


class Job:
    """The work behind a plan: one method for each step, under the step's name.

    A method's return value is its report. `told` holds the decisions of the steps before it.
    """

    def __init__(self, session: "Session") -> None:
        self.session = session
        self.told: dict[str, Any] = {}
        self.timeline: Timeline | None = None  # so far, for a step that wants it
        self.abandoned = False

    def plan(self) -> Plan:
        raise NotImplementedError

    def arrive(self) -> Any:
        return None

    def wind_up(self, failed: bool) -> None:
        """Called once the plan has ended. It cannot change the outcome."""

    def progressing(self, items: Iterable[Item]) -> Iterator[Item]:
        """Each item counts as progress, so slow work is not taken for a hang."""
        for item in items:
            if self.abandoned:
                raise CheckpointError("the plan has failed elsewhere")
            self.session.work += 1
            yield item


class Session:
    """One Checkpointer's conversation with the coordinator."""

    def __init__(self, link: Link, world: World, run: str, timeout: float) -> None:
        self.link = link
        self.rank = link.rank
        self.world = world
        self.timeout = timeout
        # This rank's share of its machine, as far as it helps storage.
        self.cores = min(8, max(1, usable_cores() // link.nodes.count(link.nodes[link.rank])))
        self.work = 0
        self.calls = 0
        self.sender = (link.next_session(), link.rank)
        self.threads = {threading.get_ident(): "training thread"}
        self.stragglers: list[Future[None]] = []  # workers that outlived their failed plans
        self._closed = threading.Event()
        self.ask(Join(*self.sender, run, timeout, world.mains))
        in_background(self._pulse)

    def ask(self, message: Join | Await | Pulse | Leave) -> Any:
        return self.link.ask(message, self.timeout + HOLD_SECONDS)

    def start(self, job: Job) -> "Flight":
        """Run the job's training-thread steps, and leave the rest running."""
        self.calls += 1
        flight = Flight(self, self.calls, job)
        flight.take_off()
        return flight

    def run(self, job: Job) -> Any:
        return self.start(job).wait()

    def pool(
        self, here: Location, folders: Mapping[str, str], elsewhere: str | None = None
    ) -> Location:
        """For reading: `here` or, with node-local disks, all that the nodes have of it."""
        if not self.world.mains or not here.is_on_node:
            return here
        return Pooled(tuple(self.link.reach(folders, elsewhere)))

    def spell(self, location: Location) -> str:
        """A path as it stands in a plan, which is the same on every rank."""
        return "<node-local path>" if self.world.mains else repr(str(location))

    def leave(self, reason: str) -> None:
        self._closed.set()
        with suppress(CheckpointError):  # with the coordinator gone, nobody is left to tell
            self.link.ask(Leave(*self.sender, reason), HOLD_SECONDS)

    def _pulse(self) -> None:
        wants_stacks = False
        while not self._closed.wait(min(self.timeout / 10, PULSE_SECONDS)):
            stacks = self._stacks() if wants_stacks else None
            with suppress(CheckpointError):  # the next step's own wait reports it
                wants_stacks = self.ask(Pulse(*self.sender, self.work, stacks))

    def _stacks(self) -> str:
        frames = sys._current_frames()
        return "".join(
            f" {name}:\n{''.join(traceback.format_stack(frames[ident], limit=8))}"
            for ident, name in list(self.threads.items())
            if ident in frames
        ).rstrip()


class Flight:
    """One plan, from its call to its end."""

    def __init__(self, session: Session, call: int, job: Job) -> None:
        self.job = job
        self.has_raised = False
        self._session = session
        self._plan = job.plan()
        self._sender = (*session.sender, call)
        self._steps = [s for s in self._plan.steps if session.rank in session.world.ranks(s.who)]
        self._worker: Future[None] | None = None
        self._cause: BaseException | None = None
        self._outcome: Future[Verdict] = Future()

    def take_off(self) -> None:
        self._arrive()
        for step in self._steps[1:]:
            if step.thread is Thread.BACKGROUND:
                self._worker = self._worker or in_background(self._work)
            elif not self._run(step):
                self._watch()
                if (failure := self._outcome.result().failure) and failure.at_call:
                    self.wait()  # raises
                return
        if self._worker:
            in_background(self._watch)
        else:
            self._watch()

    def done(self) -> bool:
        return self._outcome.done()

    def wait(self) -> Any:
        verdict = self._outcome.result()
        if verdict.failure:
            self.has_raised = True
            kind = DamageError if verdict.failure.is_damage else CheckpointError
            raise kind(verdict.failure.message) from self._cause
        return verdict.decisions[self._plan.result]

    def _arrive(self) -> None:
        link = self._session.link
        try:
            # A straggler still holds memory that this plan is about to use.
            if wait(self._session.stragglers, self._session.timeout).not_done:
                raise CheckpointError("an earlier call is still stuck on storage")
            self._session.stragglers.clear()
            link.tell(Arrive(*self._sender, self._plan, self.job.arrive()))
        except Exception as error:
            # Arriving with a plan that cannot go on makes the others fail now, not at the deadline.
            self._cause = error
            link.tell(Arrive(*self._sender, self._plan, None, describe(error)))

    def _work(self) -> None:
        self._session.threads[threading.get_ident()] = "background thread"
        try:
            for step in self._steps:
                if step.thread is Thread.BACKGROUND and not self._run(step):
                    break
        finally:
            del self._session.threads[threading.get_ident()]

    def _run(self, step: Step) -> bool:
        """Wait for the step's release and run it. False if the plan has failed."""
        try:
            verdict = self._await(step.name)
            if verdict.failure:
                return False
            self.job.told.update(verdict.decisions)
            self.job.timeline = verdict.timeline
            report = getattr(self.job, step.name)()
            self._session.link.tell(Finished(*self._sender, step.name, report))
        except BaseException as error:
            self._cause = error
            is_damage = isinstance(error, DamageError)
            self._session.link.tell(Failed(*self._sender, step.name, describe(error), is_damage))
            if not isinstance(error, Exception):
                self.job.abandoned = True
                raise
            return False
        return True

    def _watch(self) -> None:
        """Learn the outcome apart from the worker, which may be stuck on a dead disk."""
        verdict = self._await(None)
        if verdict.failure:
            self.job.abandoned = True
            if self._worker:
                self._session.stragglers += wait([self._worker], HOLD_SECONDS).not_done
        try:
            winding = in_background(lambda: self.job.wind_up(failed=bool(verdict.failure)))
            wait([winding], HOLD_SECONDS)
        finally:
            self._outcome.set_result(verdict)

    def _await(self, step: str | None) -> Verdict:
        verdict: Verdict | None = None
        while verdict is None:
            if step and self.job.abandoned:
                return Verdict({}, Failure("the plan has failed elsewhere"))
            try:
                verdict = self._session.ask(Await(*self._sender, step))
            except CheckpointError as error:
                return Verdict({}, Failure(f"{self._plan.call} failed: {error}"))
        return verdict
