"""When the next save or snapshot is due. Every rank counts steps, but rank 0's clock decides."""

import math
import os
import re
import statistics
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.manifest import Uptime
from orchestrator.util.units import parse_seconds

Due = Literal["save", "snapshot"]

_UNTRIED_SECONDS = 6 * 3600  # the time to its first failure that a job is credited with
_LEAST_SHARE = 0.1  # of the time in the background, what is taken to come out of training
_QUIET_STEPS = 15
_BUDGET = 0.02  # the share of training for automatic snapshots, with a margin below 3%


@dataclass(frozen=True)
class Interval:
    """By steps or by seconds. With neither, it follows from the cost."""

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


class Cost:
    """What the last save or snapshot has taken from training, by the steps beside it."""

    def __init__(self) -> None:
        self.is_busy = False
        self._quiet: deque[float] = deque(maxlen=_QUIET_STEPS)  # the lengths of the other steps
        self._beside, self._steps_beside = 0.0, 0  # in seconds, and in steps
        self._is_beside = False  # the step that is under way
        self._stall, self._background = 0.0, math.nan

    @property
    def is_known(self) -> bool:
        return not math.isnan(self._background)

    @property
    def least(self) -> float:
        return self._stall + _LEAST_SHARE * self._background

    @property
    def measured(self) -> float:
        """Steps vary by themselves, so this stays within what the background can have taken."""
        most = self._stall + self._background
        if self._is_beside or not self._quiet:
            return most
        lost = self._beside - self._steps_beside * statistics.median(self._quiet)
        return min(max(lost, self.least), most)

    def begin(self, stall: float) -> None:
        self._stall, self._beside, self._steps_beside = stall, 0.0, 0
        self.is_busy = self._is_beside = True

    def end(self, background: float) -> None:
        self._background, self.is_busy = background, False

    def add_step(self, seconds: float) -> None:
        if self._is_beside:
            self._beside, self._steps_beside = self._beside + seconds, self._steps_beside + 1
        else:
            self._quiet.append(seconds)
        self._is_beside = self.is_busy


@dataclass
class Cadence:
    steps: int | None  # as in `Interval`, like the next
    seconds: float | None
    automatic: Callable[[Cost], float]  # gives the interval
    last_step: int | None = None
    since: int | None = None  # the step after which a multiple counts
    last_at: float = 0.0
    cost: Cost = field(default_factory=Cost)

    def is_due(self, step: int, now: float) -> bool:
        if step == self.last_step:
            return False
        if self.steps:  # a multiple counts although the loop has stepped over it
            if self.since is None or self.since >= step:
                self.since = max(step - 1, 0)
            return step // self.steps > self.since // self.steps
        if self.cost.is_busy:  # to wait for the last one would stall training
            return False
        if self.seconds:
            return now - self.last_at >= self.seconds
        # The first one measures the cost.
        return not self.cost.is_known or now - self.last_at >= self.automatic(self.cost)


class Schedule:
    def __init__(
        self, saves: Interval, snapshots: Interval, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._cadences: dict[Due, Cadence] = {
            "save": Cadence(saves.steps, saves.seconds, self._youngs_interval),
            "snapshot": Cadence(
                snapshots.steps, snapshots.seconds, lambda cost: cost.measured / _BUDGET
            ),
        }
        self._clock = clock
        self._stepped_at: float | None = None
        self._began_at, self._failures = clock(), _restarts()
        for cadence in self._cadences.values():
            cadence.last_at = self._began_at

    @property
    def steps(self) -> tuple[int | None, ...]:
        return tuple(cadence.steps for cadence in self._cadences.values())

    @property
    def has_snapshots(self) -> bool:
        return self._cadences["snapshot"].seconds != math.inf

    def add_step(self) -> None:
        """Call it once at each step, before `due`."""
        now = self._clock()
        if self._stepped_at is not None:
            for cadence in self._cadences.values():
                cadence.cost.add_step(now - self._stepped_at)
        self._stepped_at = now

    def due(self, step: int, by_clock: bool = True) -> Due | None:
        cadences = ((kind, own) for kind, own in self._cadences.items() if own.steps or by_clock)
        return next((kind for kind, own in cadences if own.is_due(step, self._clock())), None)

    def skip_snapshot(self, step: int) -> None:
        """Wait for the next multiple. One that is due by the clock stays due."""
        self._cadences["snapshot"].since = step

    def mark(self, kind: Due, step: int) -> None:
        """A save stands for a snapshot too."""
        for each in {kind, "snapshot"}:
            cadence = self._cadences[each]
            cadence.last_step, cadence.since, cadence.last_at = step, step, self._clock()

    def is_saved(self, step: int) -> bool:
        return self._cadences["save"].last_step == step

    def measure(self, kind: Due, stall: float, outcome: Future[Any]) -> None:
        cost, began_at = self._cadences[kind].cost, self._clock()
        cost.begin(stall)
        outcome.add_done_callback(lambda _: cost.end(self._clock() - began_at))

    def resume(self, step: int, committed: int, uptime: Uptime) -> None:
        """`committed` is behind `step` after a restore from a snapshot."""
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

    def _youngs_interval(self, cost: Cost) -> float:
        """Return the interval at which saving costs as much as failures do."""
        age = self._clock() - self._began_at
        between = age / self._failures if self._failures else max(age, _UNTRIED_SECONDS)
        return math.sqrt(2 * cost.least * between)


def _restarts() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0)
