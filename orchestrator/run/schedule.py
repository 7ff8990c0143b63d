"""When the next save or snapshot is due. Every rank counts steps, but rank 0's clock decides."""

import math
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.manifest import Uptime
from orchestrator.util.units import parse_seconds

Due = Literal["save", "snapshot"]

_UNTRIED_SECONDS = 6 * 3600  # the time to its first failure that a job is credited with
_BACKGROUND_SHARE = 0.1  # of the time in the background, what is taken to come out of training


@dataclass(frozen=True)
class Interval:
    """By steps or by seconds. With neither, it follows from the cost of saves and from failures."""

    steps: int | None = None
    seconds: float | None = None

    @classmethod
    def parse(cls, name: str, value: Any) -> "Interval":
        if value is None:
            return cls(seconds=math.inf)
        text = str(value.total_seconds()) + "s" if isinstance(value, timedelta) else str(value)
        if (text := text.strip().lower()) == "auto":
            return cls()
        if re.fullmatch(r"[0-9]{1,18}", text) and int(text):
            return cls(steps=int(text))
        if seconds := parse_seconds(text):
            return cls(seconds=seconds)
        raise CheckpointError(
            f"{name}={value!r} is not understood; give a whole number of steps from 1 up, a time "
            "such as '30s', '10min' or '1.5h', or 'auto'"
        )


@dataclass
class Cadence:
    steps: int | None  # as in `Interval`, like the next
    seconds: float | None
    last_step: int | None = None
    since: int | None = None  # the step after which a multiple counts
    last_at: float = 0.0
    cost: float | None = None
    is_busy: bool = False

    def is_due(self, step: int, now: float, between_failures: float) -> bool:
        if step == self.last_step:
            return False
        if self.steps:  # a multiple counts although the loop has stepped over it
            if self.since is None or self.since >= step:
                self.since = max(step - 1, 0)
            return step // self.steps > self.since // self.steps
        if self.is_busy:  # to wait for the last one would stall training
            return False
        if self.seconds:
            return now - self.last_at >= self.seconds
        # Young's interval, at which saving costs as much as failures do. The first one measures.
        return self.cost is None or now - self.last_at >= (2 * self.cost * between_failures) ** 0.5


class Schedule:
    def __init__(
        self, saves: Interval, snapshots: Interval, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._cadences: dict[Due, Cadence] = {
            "save": Cadence(saves.steps, saves.seconds),
            "snapshot": Cadence(snapshots.steps, snapshots.seconds),
        }
        self._clock = clock
        self._began_at, self._failures = clock(), _restarts()
        for cadence in self._cadences.values():
            cadence.last_at = self._began_at

    @property
    def steps(self) -> tuple[int | None, ...]:
        return tuple(cadence.steps for cadence in self._cadences.values())

    @property
    def has_snapshots(self) -> bool:
        return self._cadences["snapshot"].seconds != math.inf

    def due(self, step: int, by_clock: bool = True) -> Due | None:
        seconds = (now := self._clock()) - self._began_at
        between = seconds / self._failures if self._failures else max(seconds, _UNTRIED_SECONDS)
        cadences = ((kind, own) for kind, own in self._cadences.items() if own.steps or by_clock)
        return next((kind for kind, own in cadences if own.is_due(step, now, between)), None)

    def mark(self, kind: Due, step: int) -> None:
        """A save stands for a snapshot too."""
        for each in {kind, "snapshot"}:
            cadence = self._cadences[each]
            cadence.last_step, cadence.since, cadence.last_at = step, step, self._clock()

    def is_saved(self, step: int) -> bool:
        return self._cadences["save"].last_step == step

    def measure(self, kind: Due, stall: float, outcome: Future[Any]) -> None:
        cadence, began_at = self._cadences[kind], self._clock()

        def finish(_: object) -> None:
            cadence.cost = stall + _BACKGROUND_SHARE * (self._clock() - began_at)
            cadence.is_busy = False

        cadence.is_busy = True
        outcome.add_done_callback(finish)

    def resume(self, step: int, committed: int, uptime: Uptime) -> None:
        """`committed` is behind `step` after a restore from memory."""
        self.mark("save", step)
        saves = self._cadences["save"]
        if committed < step:  # or restarts that come often enough would put off saving for ever
            saves.last_step, saves.since, saves.last_at = committed, committed, -1e18
        if uptime.seconds:
            self._began_at = self._clock() - uptime.seconds
            self._failures = max(uptime.failures, _restarts())

    def uptime(self, is_stopping: bool) -> Uptime:
        """For a job that goes on from here, which takes a failure unless this is a stop."""
        return Uptime(round(self._clock() - self._began_at, 3), self._failures + (not is_stopping))


def _restarts() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0)
