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
_SAMPLES = 7
_QUIET_STEPS = 15
_BUDGET = 0.025  # the share of training for automatic snapshots, with a margin below 3%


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


@dataclass
class _Sample:
    """One save or snapshot, and the steps that it ran beside."""

    stall: float
    background: float | None = None  # once it has ended
    steps: int = 0
    seconds: float = 0  # of those steps, with the stall
    is_open: bool = True  # whether the step under way is one of them

    @property
    def least(self) -> float:
        return self.stall + _LEAST_SHARE * (self.background or 0)

    def cost(self, usual_step: float | None) -> float:
        """Steps vary by themselves, so this stays within what the background can have taken."""
        most = self.stall + (self.background or 0)
        if self.is_open or usual_step is None:
            return most
        return min(max(self.seconds - self.steps * usual_step, self.least), most)


class Cost:
    """What the last saves or snapshots have taken from training."""

    def __init__(self) -> None:
        self.samples: deque[_Sample] = deque(maxlen=_SAMPLES)
        self._quiet: deque[float] = deque(maxlen=_QUIET_STEPS)  # the lengths of the other steps

    @property
    def is_busy(self) -> bool:
        return bool(self.samples) and self.samples[-1].background is None

    def typical(self) -> float:
        usual_step = statistics.median(self._quiet) if self._quiet else None
        return statistics.median_low(each.cost(usual_step) for each in self.samples)

    def add_step(self, seconds: float) -> None:
        if self.samples and (last := self.samples[-1]).is_open:
            last.steps, last.seconds = last.steps + 1, last.seconds + seconds
            last.is_open = self.is_busy
        else:
            self._quiet.append(seconds)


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
        return not self.cost.samples or now - self.last_at >= self.automatic(self.cost)


class Schedule:
    def __init__(
        self, saves: Interval, snapshots: Interval, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._cadences: dict[Due, Cadence] = {
            "save": Cadence(saves.steps, saves.seconds, self._youngs_interval),
            "snapshot": Cadence(
                snapshots.steps, snapshots.seconds, lambda cost: cost.typical() / _BUDGET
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
        sample, began_at = _Sample(stall), self._clock()

        def finish(_: object) -> None:
            sample.background = self._clock() - began_at

        self._cadences[kind].cost.samples.append(sample)
        outcome.add_done_callback(finish)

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
        return math.sqrt(2 * cost.samples[-1].least * between)


def _restarts() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT") or 0)
