"""Runs a rank's share of a plan: each step when the coordinator releases it."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Generic, TypeVar

from orchestrator.control.dag import BACKGROUND, TRAINING
from orchestrator.control.messages import (
    POLL_SECONDS,
    Abandon,
    Arrive,
    Failed,
    Failure,
    Finished,
    Message,
    Poll,
    Reply,
)
from orchestrator.control.plan import Plan, Results, Task
from orchestrator.control.session import Session
from orchestrator.errors import CheckpointError, DamageError, describe
from orchestrator.util.collector import without_collector
from orchestrator.util.waiting import reporting_progress, retrying_for, wait_with_notices

R = TypeVar("R")

_CANCELLED = "the call has failed elsewhere"


class CallFuture(Generic[R]):
    """The end of a call. Unless that has failed, keeping it keeps nothing of the plan alive."""

    def __init__(self, session: Session, number: int) -> None:
        self.number = number
        self.outcome: Future[R] = Future()
        self.raised_on: set[int] = set()  # threads
        self._session = session
        self.caller = threading.get_ident()

    @classmethod
    def failed(cls, session: Session, error: Exception) -> "CallFuture[R]":
        """For a call that could not start."""
        future = cls(session, 0)
        future.outcome.set_exception(error)
        return future

    def done(self) -> bool:
        return self.outcome.done()

    def has_failed(self) -> bool:
        return self.done() and self.outcome.exception() is not None

    def is_unseen(self) -> bool:
        """By this thread, if it is a failure."""
        return threading.get_ident() not in self.raised_on

    def join(self) -> None:
        with self.blocking():
            self._session.runtime.wait([self.outcome])

    def result(self) -> R:
        self.join()
        if self.has_failed():
            self.raised_on.add(threading.get_ident())
        return self.outcome.result()

    @contextmanager
    def blocking(self) -> Iterator[None]:
        """Have heartbeats say that this call holds training up, unless another thread waits."""
        blocked_on = self._session.blocked_on if threading.get_ident() == self.caller else []
        blocked_on.append(self.number)
        try:
            yield
        finally:
            blocked_on.remove(self.number)


@without_collector
def start(
    session: Session, plan: Plan[R], track: Callable[[CallFuture[R]], object] = lambda future: None
) -> tuple[CallFuture[R], Results]:
    """Run the steps of the training thread, and leave the others running.

    `track` is given the future before any step runs. That ends even if this call is interrupted.
    """
    runner = _Runner(session, plan)
    try:
        track(runner.future)
        failure = runner.start()
    except BaseException as error:
        runner.interrupt(error)
        raise
    if failure and failure.at_call:
        runner.future.result()  # raises
    return runner.future, runner.results


@without_collector
def run(session: Session, plan: Plan[R]) -> R:
    """Like `start`, but to the end. Ctrl-C stops every step before it is passed on."""
    runner = _Runner(session, plan)
    try:
        runner.start()
        runner.future.join()
    except BaseException as error:
        runner.interrupt(error)
        raise
    return runner.future.result()


class _Runner(Generic[R]):
    """A background step gets a thread once this rank has finished the steps that lead to it."""

    def __init__(self, session: Session, plan: Plan[R]) -> None:
        rank = session.rank
        session.plans_started += 1
        self.future: CallFuture[R] = CallFuture(session, session.plans_started)
        self._session = session
        self._runtime = session.runtime
        self._plan = plan
        self._sender = (*session.sender, self.future.number)
        self._tasks = [t for t in plan.tasks if rank.index in rank.world.ranks(t.step.on)]
        self.results = Results()
        self._lock = threading.Lock()  # for the next three
        self._unfinished = {task.step.name for task in self._tasks}
        self._unstarted = [task for task in self._tasks if task.step.thread is BACKGROUND]
        self._threads: list[Future[bool]] = []
        self._is_cancelled = False
        self._ending: Reply | None = None  # once it is known
        self._cause: BaseException | None = None

    def start(self) -> Failure | None:
        """Returns the call's failure, if that is known by the time that training may go on."""
        arrival, *others = (task for task in self._tasks if task.step.thread is TRAINING)
        with self.future.blocking():
            if self._arrive(arrival) and all(map(self._run, others)) and self._threads:
                for task in (task for task in self._tasks if task.is_dropped):
                    del self.results.values[task.step.name]
                # Apart from the steps' threads, which may get stuck on a dead disk.
                self._runtime.spawn(self._end)
                return None
            return self._end()

    def interrupt(self, error: BaseException) -> None:
        """End the call now. The exception may have come from a signal, at any line."""
        try:
            self._abandon(describe(error))
            failure = self._end()
            # Where other ranks learn of it only at their next call, this one must raise there too.
            is_alone = self._session.rank.world.size == 1
            if failure and (failure.at_call or is_alone):
                self.future.raised_on.add(self.future.caller)
        finally:
            with suppress(InvalidStateError):
                self.future.outcome.set_exception(CheckpointError(_CANCELLED))

    def _arrive(self, task: Task) -> bool:
        dag = self._plan.dag
        try:
            self._wait_for_stuck_steps()
            self._send(Arrive(*self._sender, dag, self._execute(task)))
            self._start_successors(task)
        except Exception as error:
            # Arriving with a plan that cannot go on makes the others fail now, not at the deadline.
            self._cause = error
            self._send(Arrive(*self._sender, dag, None, describe(error)))
            return False
        return True

    def _wait_for_stuck_steps(self) -> None:
        """Such a step may yet write to the run's folder, or into the tensors of a restore."""
        stuck, timeout = self._session.stuck_steps, self._session.timeout
        what = "an earlier call that is stuck on storage"
        if stuck and not wait_with_notices(partial(self._runtime.wait, stuck), what, timeout):
            raise CheckpointError("an earlier call is still stuck on storage")
        stuck.clear()

    def _run(self, task: Task) -> bool:
        """Wait for the step's release and run it. False if it has failed, or was cancelled."""
        name = task.step.name
        try:
            if not task.is_local and self._await_release(task).failure:
                return False
            self._send(Finished(*self._sender, name, self._execute(task)))
            self._start_successors(task)
        except BaseException as error:
            if task.step.thread is TRAINING and not isinstance(error, Exception):
                raise
            self._cause = self._cause or error
            self._send(Failed(*self._sender, name, describe(error), isinstance(error, DamageError)))
            return False
        return True

    def _await_release(self, task: Task) -> Reply:
        if not task.head_start:
            return self._poll(task.step.name)
        polling = self._runtime.spawn(partial(self._poll, task.step.name))
        task.head_start(self.results)
        self._runtime.wait([polling])
        return polling.result()

    def _execute(self, task: Task) -> Any:
        """Returns the report for the coordinator."""
        timeout = self._session.timeout
        with reporting_progress(self._on_progress), retrying_for(timeout, limit=timeout):
            self.results.values[task.step.name] = task.run(self.results)
        return task.report(self.results)

    def _on_progress(self) -> None:
        if self._is_cancelled:
            raise CheckpointError(_CANCELLED)
        self._session.progress += 1

    def _start_successors(self, finished: Task) -> None:
        with self._lock:
            self._unfinished.remove(finished.step.name)
            for task in [t for t in self._unstarted if self._unfinished.isdisjoint(t.ancestors)]:
                self._unstarted.remove(task)
                self._threads.append(self._runtime.spawn(partial(self._run_in_background, task)))

    def _run_in_background(self, task: Task) -> bool:
        name = f"background thread of {task.step.name!r}"
        self._session.threads[name] = threading.get_ident()
        try:
            return self._run(task)
        finally:
            self._session.threads.pop(name, None)

    def _send(self, message: Message) -> None:
        try:
            self._session.link.send(message)
        except Exception as error:
            self._lose_link(error)

    def _poll(self, step: str | None) -> Reply:
        """Wait for a step's release or, with no step, the call's end."""
        reply: Reply | None = None
        while reply is None:
            if step and self._is_cancelled:
                return Reply({}, Failure(_CANCELLED))
            try:
                reply = self._ending or self._session.request(Poll(*self._sender, step))
            except Exception as error:
                self._lose_link(error)
        self.results.decisions.update(reply.decisions)
        self.results.timeline = reply.timeline or self.results.timeline
        return reply

    def _lose_link(self, error: Exception) -> None:
        self._cause = self._cause or error
        self._abandon(describe(error))

    def _abandon(self, reason: str) -> None:
        """Stop this rank's steps, and try to tell the others, so that they need not time out."""
        self._is_cancelled = True
        ending, dag = None, self._plan.dag
        if not self._ending:
            with suppress(Exception):
                message = Abandon(*self._sender, dag, reason)
                ending = self._session.link.request(message, POLL_SECONDS)
        self._ending = self._ending or ending or Reply({}, Failure(f"{dag.call} failed: {reason}"))

    def _end(self) -> Failure | None:
        """An interrupted call may come here twice."""
        self._ending = self._poll(None)
        failure, outcome = self._ending.failure, self.future.outcome
        with suppress(InvalidStateError):
            try:
                if failure:
                    self._cancel_steps()
                self._clean_up(has_failed=bool(failure))
                if failure:
                    kind = DamageError if failure.is_damage else CheckpointError
                    raise kind(failure.message) from self._cause
                result = self._plan.result.read(self.results)
            except Exception as error:
                outcome.set_exception(error.with_traceback(None))
            else:
                outcome.set_result(result)
        return failure

    def _cancel_steps(self) -> None:
        with self._lock:
            self._is_cancelled, self._unstarted = True, []
        self._runtime.wait(self._threads, POLL_SECONDS)
        self._session.stuck_steps += [thread for thread in self._threads if not thread.done()]

    def _clean_up(self, has_failed: bool) -> None:
        """On threads, for the disk may be dead."""
        threads = []
        for cleanup in self._plan.cleanups:
            is_due = has_failed or not cleanup.only_on_failure
            if is_due and cleanup.needs <= self.results.values.keys():
                with suppress(RuntimeError):  # no thread to be had; the outcome must still stand
                    threads.append(self._runtime.spawn(partial(cleanup.run, self.results)))
        self._runtime.wait(threads, POLL_SECONDS)
