"""Work on daemon threads.

`concurrent.futures` joins its threads at exit, so a single read from a dead mount would keep a
process that has already failed from ending.
"""

import _thread
import atexit
import faulthandler
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable
from concurrent.futures import Future, wait
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_EXIT_SECONDS = 2.0
_running: set[object] = set()  # one mark for each thread
os.register_at_fork(after_in_child=_running.clear)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def default_workers() -> int:
    return min(4, usable_cores())


def spawn(work: Callable[[], Result], is_endless: bool = False) -> Future[Result]:
    """The process's exit gives the thread a moment to end, unless it `is_endless`."""
    future: Future[Result] = Future()
    # `Thread.start` waits for the thread to run, which costs a save's stall milliseconds each time.
    if is_endless:
        _thread.start_new_thread(_run_into, (future, work))
    else:
        _thread.start_new_thread(_run_thread, ([(future, work)],))
    return future


def _run_thread(jobs: list[tuple[Future[Result], Callable[[], Result]]]) -> None:
    _running.add(mark := object())
    _run_into(*jobs.pop())  # popped, so that what the work holds is freed before the mark goes
    _running.discard(mark)


@atexit.register
def _let_threads_end() -> None:
    """A thread that is inside torch when Python shuts down aborts the process, even to free."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while _running and time.monotonic() < deadline:
        time.sleep(0.005)


def abort(reason: str) -> NoReturn:
    """End the process, since no exception reaches a thread that is inside a collective."""
    print(f"error: {reason}", file=sys.stderr, flush=True)
    os._exit(1)


_alarms: set[object] = set()


def _cancel_alarm() -> None:
    """Also before a fork, since the child would wait for the alarm's thread as it exits."""
    if _alarms:  # or it may be the program's own
        _alarms.clear()
        faulthandler.cancel_dump_traceback_later()


os.register_at_fork(before=_cancel_alarm)


class Runtime:
    """Every way in which a rank's side of a call starts a thread, waits, or ends the process.

    Simulations put a fake clock behind it.
    """

    def spawn(self, work: Callable[[], Result], is_endless: bool = False) -> Future[Result]:
        return spawn(work, is_endless)

    def wait(self, futures: Collection[Future[Any]], timeout: float | None = None) -> bool:
        """Whether all were done in time."""
        return not wait(futures, timeout).not_done

    def now(self) -> float:
        return time.monotonic()

    def abort(self, reason: str) -> None:
        abort(reason)

    def set_alarm(self, seconds: float, exits: bool) -> None:
        """Print all threads' stacks unless this is called again in time. That takes no GIL."""
        _alarms.add(self)
        faulthandler.dump_traceback_later(seconds, file=2, exit=exits)

    def cancel_alarm(self) -> None:
        _cancel_alarm()


def prefetch_map(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int, ahead: int = 1
) -> Generator[Result, None, None]:
    """Like `map`, on `workers` threads that each stay at most `ahead` items before the consumer."""
    if workers <= 1:
        yield from map(work, items)
        return
    queue: SimpleQueue[tuple[Future[Result], Item] | None] = SimpleQueue()

    def serve() -> None:
        while job := queue.get():
            if job[0].set_running_or_notify_cancel():
                _run_into(job[0], work, job[1])

    servers: list[Future[None]] = []
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            if len(servers) < workers:  # in the caller's context, where a step reports progress
                servers.append(spawn(partial(copy_context().run, serve)))
            pending.append(Future())
            queue.put((pending[-1], item))
            if len(pending) > workers * ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
        for _ in servers:
            queue.put(None)
        # Work still running could write into memory that the caller is about to reuse.
        # Once Python is shutting down, it has stopped for good.
        for server in () if sys.is_finalizing() else servers:
            server.result()


def _run_into(future: Future[Result], work: Callable[..., Result], *arguments: object) -> None:
    try:
        future.set_result(work(*arguments))
    except BaseException as error:
        future.set_exception(error)
