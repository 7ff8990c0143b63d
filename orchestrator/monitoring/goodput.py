"""Goodput: the share of wall time that went into steps that were kept."""

from collections import deque
from typing import NamedTuple


class _Mark(NamedTuple):
    step: int
    useful: float  # the seconds of training behind it


class Goodput:
    """Training time counts at once. A restore takes back what came after the restored step."""

    def __init__(self, now: float) -> None:
        self._opened_at = now
        self._useful = 0.0
        self._since: float | None = now  # None while nothing trains
        self._recent: deque[_Mark] = deque(maxlen=8)
        self._saved: deque[_Mark] = deque(maxlen=1000)

    def share(self, now: float) -> float:
        wall = now - self._opened_at
        return min(self._useful_at(now) / wall, 1.0) if wall > 0 else 1.0

    def pause(self, step: int, stall: float, is_saved: bool, now: float) -> None:
        """Training goes on, after it has stalled for a save or a snapshot."""
        self._useful, self._since = self._useful_at(now - stall), now
        (self._saved if is_saved else self._recent).append(_Mark(step, self._useful))

    def stop(self, now: float) -> None:
        self._useful, self._since = self._useful_at(now), None

    def resume(self, step: int, now: float) -> None:
        for marks in (self._recent, self._saved):
            while marks and marks[-1].step > step:
                marks.pop()
        last = (marks[-1].useful for marks in (self._recent, self._saved) if marks)
        self._useful, self._since = max(last, default=0.0), now

    def _useful_at(self, now: float) -> float:
        return self._useful + (0 if self._since is None else max(now - self._since, 0))
