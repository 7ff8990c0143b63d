"""A rank's own view of its steps, which its heartbeats carry to the coordinator.

A step is the time between two calls of the Checkpointer, so timing one takes no message.
"""

import statistics
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

_LEAST_SECONDS = 10.0
_OF_USUAL, _OF_LONGEST = 10, 1.5  # a step is far too long past both of these multiples
_STEPS_TO_LEARN = 3

Collectives = dict[tuple[str, int, int], int]  # by a process group's name, first rank and size


class Pace(NamedTuple):
    step: int | None  # the last that the rank has named
    idle: float  # seconds since its last call, or 0 while it is in one
    usual: float | None  # None until it has made a few steps
    longest: float

    @property
    def limit(self) -> float | None:
        """The time after which a step is worth a warning."""
        if self.usual is None:
            return None
        return max(_LEAST_SECONDS, _OF_USUAL * self.usual, _OF_LONGEST * self.longest)


class StepClock:
    def __init__(self, now: Callable[[], float], on_start: Callable[[], None]) -> None:
        self._now, self._on_start = now, on_start
        self._callers: set[int] = set()  # the threads that are in a call
        self._training_thread = threading.get_ident()
        self._left_at = now()
        self._step: int | None = None
        self._steps = 0
        self._is_running = False
        self._seconds = self._longest = 0.0  # of this step so far, and of any pause
        self._recent: deque[float] = deque(maxlen=31)

    def enter(self, is_wait: bool) -> None:
        """Training goes on while another thread waits for a save, so that is no call."""
        if is_wait and threading.get_ident() != self._training_thread:
            return
        self._training_thread = threading.get_ident()
        if not self._callers:
            self._seconds += (pause := self._now() - self._left_at)
            if self._steps:  # the first step's compile does not come again
                self._longest = max(self._longest, pause)
        self._callers.add(threading.get_ident())

    def leave(self) -> None:
        if threading.get_ident() in self._callers:
            self._left_at = self._now()
            self._callers.discard(threading.get_ident())

    def start(self) -> None:
        """Note that training is about to begin. What comes before that may take any time."""
        if not self._is_running:
            self._is_running = True
            self._on_start()

    def note(self, step: int) -> None:
        if step != self._step:
            if self._steps:
                self._recent.append(self._seconds)
            self._step, self._steps, self._seconds = step, self._steps + 1, 0.0
            self.start()

    def read(self) -> Pace | None:
        if not self._is_running:
            return None
        usual = statistics.median([*self._recent]) if self._steps >= _STEPS_TO_LEARN else None
        idle = 0 if self._callers else self._now() - self._left_at
        return Pace(self._step, idle, usual, self._longest)


def count_collectives() -> Collectives:
    """Ask each of this process's groups how many collectives it has entered."""
    c10d, counts = sys.modules.get("torch.distributed.distributed_c10d"), Collectives()
    for group, ranks in [*c10d._world.pg_group_ranks.items()] if c10d else ():
        with suppress(RuntimeError, ValueError):  # its back end keeps no count, or it is gone
            counts[group.group_name, min(ranks), len(ranks)] = (
                group._get_sequence_number_for_group()
            )
    return counts
