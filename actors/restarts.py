"""Whether another attempt follows, and whether it counts."""

from dataclasses import dataclass

from orchestrator.actors.cluster import say
from orchestrator.actors.outcomes import Ending
from orchestrator.actors.placement import NoCapacity
from orchestrator.actors.program import MissingProgram
from orchestrator.errors import UnusableAccelerator, describe

# SIGTERMs in a row with no step between them. Then something is wrong, and they count.
_MOST_IDLE_STOPS = 5
_SIGTERM = "a rank got SIGTERM"
_FINAL = (NoCapacity, MissingProgram, UnusableAccelerator)


@dataclass
class Restarts:
    most: int
    used: int = 0
    attempt: int = 0
    is_stopped: bool = False  # the driver, which is final
    is_draining: bool = False  # a node of this attempt
    _idle_stops: int = 0
    _step: int | None = None

    @property
    def are_allowed(self) -> bool:
        return self.most > 0

    @property
    def are_left(self) -> bool:
        return self.used < self.most

    @property
    def most_attempts(self) -> int:
        """Unless more come free."""
        return self.attempt + 1 + self.most - self.used

    def after(self, ending: Ending, step: int | None) -> str | None:
        """The cause of the next attempt, or None if the job ends."""
        error = ending.error
        is_final = self.is_stopped or isinstance(error, _FINAL)
        if is_final or not (error or ending.has_stopped):
            return None
        self._idle_stops = self._idle_stops + 1 if step == self._step else 0
        self._step = step
        if cause := self._free_cause(ending):
            say(f"restarting after {cause}")
        elif self.are_left and isinstance(error, Exception | None):
            cause, self.used = describe(error) if error else _SIGTERM, self.used + 1
            say(f"restart {self.used} of {self.most} after {cause}")
        else:
            return None
        self.attempt, self.is_draining = self.attempt + 1, False
        return cause

    def _free_cause(self, ending: Ending) -> str | None:
        if self.is_draining and self.are_allowed:
            return "a node was drained"
        if ending.is_rolled_back and self._idle_stops < _MOST_IDLE_STOPS:
            return "the run was rolled back"
        if ending.is_resized:
            return "the cluster gained capacity for more ranks"
        is_free = ending.has_stopped and self.are_allowed and self._idle_stops < _MOST_IDLE_STOPS
        return _SIGTERM if is_free else None
