"""Work on daemon threads.

`concurrent.futures` joins its threads at exit, so a single read from a dead mount would keep a
process that has already failed from ending.
"""

import _thread
import os
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def default_workers() -> int:
    return min(4, usable_cores())


def spawn(work: Callable[[], Result]) -> Future[Result]:
    future: Future[Result] = Future()
    # `Thread.start` waits for the thread to run, which costs a save's stall milliseconds each time.
    _thread.start_new_thread(_run_into, (future, work))
    return future


class Runtime:
    """Every way in which a rank's side of a call starts a thread, or waits for one.

    Simulations put a fake clock behind it.
    """

    def spawn(self, work: Callable[[], Result]) -> Future[Result]:
        return spawn(work)

    def wait(self, futures: Collection[Future[Any]], timeout: float | None = None) -> bool:
        """Whether all were done in time."""
        return not wait(futures, timeout).not_done


def prefetch_map(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Generator[Result, None, None]:
    """Like `map`, on `workers` threads that stay only a few items ahead of the consumer."""
    if workers <= 1:
        yield from map(work, items)
        return
    queue: SimpleQueue[tuple[Future[Result], Item] | None] = SimpleQueue()

    def serve() -> None:
        while job := queue.get():
            if job[0].set_running_or_notify_cancel():
                _run_into(job[0], work, job[1])

    servers = [spawn(serve) for _ in range(workers)]
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(Future())
            queue.put((pending[-1], item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
        for _ in servers:
            queue.put(None)
        # Work still running could write into memory that the caller is about to reuse.
        for server in servers:
            server.result()


def _run_into(future: Future[Result], work: Callable[..., Result], *arguments: object) -> None:
    try:
        future.set_result(work(*arguments))
    except BaseException as error:
        future.set_exception(error)
