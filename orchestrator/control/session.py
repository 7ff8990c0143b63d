"""A rank's side of its plans: run each step when the coordinator releases it."""

import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from orchestrator.control.messages import (
    HEARTBEAT_SECONDS,
    POLL_SECONDS,
    Arrive,
    Failed,
    Failure,
    Finished,
    Heartbeat,
    Join,
    Leave,
    Link,
    Poll,
    Reply,
    Timeline,
)
from orchestrator.control.plan import Plan, Step, Thread, World
from orchestrator.errors import CheckpointError, DamageError, describe
from orchestrator.storage import Location
from orchestrator.storage.nodes import Pooled
from orchestrator.util.threads import spawn, usable_cores

Item = TypeVar("Item")


class Job:
    """The work behind a plan: one method for each step, under the step's name.

    A method's return value is its report. `results` holds the decisions of the steps before it.
    """

    def __init__(self, session: "Session") -> None:
        self.session = session
        self.results: dict[str, Any] = {}
        self.timeline: Timeline | None = None  # so far, for a step that wants it
        self.abandoned = False

    def plan(self) -> Plan:
        raise NotImplementedError

    def arrive(self) -> Any:
        return None

    def clean_up(self, failed: bool) -> None:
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
        self.stuck_steps: list[Future[None]] = []  # workers that outlived their failed plans
        self._closed = threading.Event()
        self.request(Join(*self.sender, run, timeout, world.mains))
        spawn(self._send_heartbeats)

    def request(self, message: Join | Poll | Heartbeat | Leave) -> Any:
        return self.link.request(message, self.timeout + POLL_SECONDS)

    def start(self, job: Job) -> "CallFuture":
        """Run the job's training-thread steps, and leave the rest running."""
        self.calls += 1
        flight = CallFuture(self, self.calls, job)
        flight.start()
        return flight

    def run(self, job: Job) -> Any:
        return self.start(job).wait()

    def pool(
        self, here: Location, folders: Mapping[str, str], elsewhere: str | None = None
    ) -> Location:
        """For reading: `here` or, with node-local disks, all that the nodes have of it."""
        if not self.world.mains or not here.is_node_local:
            return here
        return Pooled(tuple(self.link.reach(folders, elsewhere)))

    def format_path(self, location: Location) -> str:
        """A path as it stands in a plan, which is the same on every rank."""
        return "<node-local path>" if self.world.mains else repr(str(location))

    def leave(self, reason: str) -> None:
        self._closed.set()
        with suppress(CheckpointError):  # with the coordinator gone, nobody is left to tell
            self.link.request(Leave(*self.sender, reason), POLL_SECONDS)

    def _send_heartbeats(self) -> None:
        wants_stacks = False
        while not self._closed.wait(min(self.timeout / 10, HEARTBEAT_SECONDS)):
            stacks = self._stacks() if wants_stacks else None
            with suppress(CheckpointError):  # the next step's own wait reports it
                wants_stacks = self.request(Heartbeat(*self.sender, self.work, stacks))

    def _stacks(self) -> str:
        frames = sys._current_frames()
        return "".join(
            f" {name}:\n{''.join(traceback.format_stack(frames[ident], limit=8))}"
            for ident, name in list(self.threads.items())
            if ident in frames
        ).rstrip()


class CallFuture:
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
        self._outcome: Future[Reply] = Future()

    def start(self) -> None:
        self._arrive()
        for step in self._steps[1:]:
            if step.thread is Thread.BACKGROUND:
                self._worker = self._worker or spawn(self._work)
            elif not self._run(step):
                self._watch()
                if (failure := self._outcome.result().failure) and failure.at_call:
                    self.wait()  # raises
                return
        if self._worker:
            spawn(self._watch)
        else:
            self._watch()

    def done(self) -> bool:
        return self._outcome.done()

    def wait(self) -> Any:
        reply = self._outcome.result()
        if reply.failure:
            self.has_raised = True
            kind = DamageError if reply.failure.is_damage else CheckpointError
            raise kind(reply.failure.message) from self._cause
        return reply.decisions[self._plan.result]

    def _arrive(self) -> None:
        link = self._session.link
        try:
            # A straggler still holds memory that this plan is about to use.
            if wait(self._session.stuck_steps, self._session.timeout).not_done:
                raise CheckpointError("an earlier call is still stuck on storage")
            self._session.stuck_steps.clear()
            link.send(Arrive(*self._sender, self._plan, self.job.arrive()))
        except Exception as error:
            # Arriving with a plan that cannot go on makes the others fail now, not at the deadline.
            self._cause = error
            link.send(Arrive(*self._sender, self._plan, None, describe(error)))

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
            reply = self._poll(step.name)
            if reply.failure:
                return False
            self.job.results.update(reply.decisions)
            self.job.timeline = reply.timeline
            report = getattr(self.job, step.name)()
            self._session.link.send(Finished(*self._sender, step.name, report))
        except BaseException as error:
            self._cause = error
            is_damage = isinstance(error, DamageError)
            self._session.link.send(Failed(*self._sender, step.name, describe(error), is_damage))
            if not isinstance(error, Exception):
                self.job.abandoned = True
                raise
            return False
        return True

    def _watch(self) -> None:
        """Learn the outcome apart from the worker, which may be stuck on a dead disk."""
        reply = self._poll(None)
        if reply.failure:
            self.job.abandoned = True
            if self._worker:
                self._session.stuck_steps += wait([self._worker], POLL_SECONDS).not_done
        try:
            winding = spawn(lambda: self.job.clean_up(failed=bool(reply.failure)))
            wait([winding], POLL_SECONDS)
        finally:
            self._outcome.set_result(reply)

    def _poll(self, step: str | None) -> Reply:
        reply: Reply | None = None
        while reply is None:
            if step and self.job.abandoned:
                return Reply({}, Failure("the plan has failed elsewhere"))
            try:
                reply = self._session.request(Poll(*self._sender, step))
            except CheckpointError as error:
                return Reply({}, Failure(f"{self._plan.call} failed: {error}"))
        return reply
