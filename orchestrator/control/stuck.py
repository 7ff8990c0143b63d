"""The coordinator's watch for a step that takes far too long, and for the ranks that hold it up."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from orchestrator.control.messages import Heartbeat, heartbeat_interval
from orchestrator.control.world import World
from orchestrator.util.units import format_seconds

_LOOK_SECONDS = 0.2  # between two passes over all ranks
_SETTLE_SECONDS = 0.5  # for messages that wait unread, as after a pause of the coordinator
_LATE_SECONDS = 1.0  # for a heartbeat
_MOST_STACKS = 4
_MAY_BE_FINE = (
    "If this is an evaluation or a compile, nothing is wrong, and pauses of this length will not "
    "be reported again. To have a stuck job restart, set Checkpointer(step_timeout=...)."
)
_WAS_FINE = (
    "If this is an evaluation or a compile, raise step_timeout. If training is over, close the "
    "Checkpointer before other work."
)


class _Heard(NamedTuple):
    heartbeat: Heartbeat
    at: float


class Stuck(NamedTuple):
    step: int | None  # the last that every rank has reached
    seconds: float
    culprits: list[int]  # empty if nothing tells the ranks apart
    stacks: list[tuple[list[int], str]]  # each with its ranks, and the odd ones first
    summary: str
    text: str

    def report(self) -> dict[str, Any]:
        stacks = [{"ranks": ranks, "stack": stack} for ranks, stack in self.stacks]
        facts = {"step": self.step, "seconds": self.seconds, "culprits": self.culprits}
        return facts | {"message": self.summary, "stacks": stacks}


class StepWatch:
    """It has no clock of its own. Call `look` often."""

    def __init__(self, world: World, timeout: float, step_timeout: float | None) -> None:
        self.seconds = 0.0  # for which some rank is known to have made no step
        self.is_running = False
        self.wants_stacks = False
        self.is_stuck = False
        self.ending: Stuck | None = None  # once a step has outlasted `step_timeout`
        self._world, self._timeout, self._step_timeout = world, timeout, step_timeout or math.inf
        self._interval = heartbeat_interval(timeout, step_timeout)
        self._heard: dict[int, _Heard] = {}
        self._looked_at = self._excused_at = -math.inf
        self._past_since: dict[float, float] = {}  # by each limit that the step is past
        self._limit = timeout
        self._notice: str | None = None

    def hear(self, heartbeat: Heartbeat, now: float) -> None:
        self._heard[heartbeat.rank] = _Heard(heartbeat, now)

    def forget(self, rank: int) -> None:
        self._heard.pop(rank, None)

    def look(self, now: float, is_arriving: bool) -> None:
        """`is_arriving` says that a call is waiting for some rank to make it."""
        if now - self._looked_at < _LOOK_SECONDS:
            return
        self._looked_at = now
        paces = [pace for each in self._heard.values() if (pace := each.heartbeat.pace)]
        self.is_running = bool(paces)
        if not (is_arriving or self._silent(now)) and any(not pace.idle for pace in paces):
            self._excused_at = now  # the others may wait for that call, which has its own time-out
        self._limit = max((pace.limit or self._timeout for pace in paces), default=self._timeout)
        times = [self._without_a_step(each, now) for each in self._heard.values() if paces]
        self.seconds = max((known for known, _ in times), default=0)
        feared = max((most for _, most in times), default=0)
        self.wants_stacks = feared > min(self._limit, self._step_timeout)
        limits = (limit for limit in (self._limit, self._step_timeout) if self.seconds > limit)
        self._past_since = {limit: self._past_since.get(limit, now) for limit in limits}
        was_stuck = self.is_stuck
        self.is_stuck = any(self._is_sure(limit, now) for limit in self._past_since)
        if not self.ending and self._is_sure(self._step_timeout, now):
            self.ending = self.describe(now)
            self._notice = self.ending.text
        elif self.is_stuck and not was_stuck and not self.ending:
            self._notice = self.describe(now).text

    def take_notice(self) -> str | None:
        """Give what is to be logged, to the first who asks."""
        notice, self._notice = self._notice, None
        return notice

    def is_overdue_again(self) -> bool:
        return bool(self.ending and self.seconds > self.ending.seconds + self._step_timeout)

    def describe(self, now: float) -> Stuck:
        beats = {rank: each.heartbeat for rank, each in sorted(self._heard.items())}
        paces, silent = [each.pace for each in beats.values() if each.pace], self._silent(now)
        alike: dict[str, list[int]] = defaultdict(list)
        for rank, beat in beats.items():
            if beat.position and rank not in silent:
                alike[beat.position.stack].append(rank)
        culprits, fault = self._blame(beats, silent, [*alike.values()])
        stacks = sorted(
            ((ranks, stack) for stack, ranks in alike.items()),
            key=lambda each: ({*each[0]}.isdisjoint(culprits), len(each[0])),
        )
        step = min((pace.step for pace in paces if pace.step is not None), default=None)
        usual = max((pace.usual for pace in paces if pace.usual is not None), default=None)
        summary = f"training has made no step for {self.seconds:.0f} s"
        summary += "" if step is None else f" since step {step}"
        if is_over := self.seconds > self._step_timeout:
            summary += f", which is past step_timeout ({self._step_timeout:g} s)"
        elif usual is not None:
            summary += f", where a step usually takes {format_seconds(usual)}"
        summary += f": {self._world.name(culprits)} {fault}." if culprits else "."
        lines = [summary]
        lines += (f"Stack of {self._world.name(r)}:\n{stack}" for r, stack in stacks[:_MOST_STACKS])
        if others := [rank for ranks, _ in stacks[_MOST_STACKS:] for rank in ranks]:
            lines.append(f"Other stacks are those of {self._world.label(others)}.")
        lines += [_WAS_FINE] if is_over else [_MAY_BE_FINE] * (self._step_timeout == math.inf)
        return Stuck(step, self.seconds, culprits, stacks, summary, "\n".join(lines))

    def _without_a_step(self, heard: _Heard, now: float) -> tuple[float, float]:
        """Give the least and the most seconds for which a rank has made no step."""
        pace, silence = heard.heartbeat.pace, now - heard.at
        idle = max(min(pace.idle, heard.at - self._excused_at), 0) if pace else 0
        return max(idle, silence - self._interval), idle + silence

    def _silent(self, now: float) -> list[int]:
        longest = self._interval + _LATE_SECONDS
        return sorted(rank for rank, each in self._heard.items() if now - each.at > longest)

    def _is_sure(self, limit: float, now: float) -> bool:
        """Whether the step is past the limit, and each rank has said where it is, if it can."""
        if (waited := now - self._past_since.get(limit, now)) < _SETTLE_SECONDS:
            return False
        told = sum(bool(each.heartbeat.position) for each in self._heard.values())
        have_all_told = told + len(self._silent(now)) >= len(self._heard)
        return have_all_told or waited >= self._interval + _LATE_SECONDS

    def _blame(
        self, beats: Mapping[int, Heartbeat], silent: list[int], alike: list[list[int]]
    ) -> tuple[list[int], str]:
        """Name the ranks that hold up the others, by the best evidence there is."""
        if silent:
            return silent, "gave no sign of life, as when native code holds the GIL"
        if behind := self._behind(beats):
            return behind, "did not enter the collective that others are in"
        timed = {rank: beat.pace.idle for rank, beat in beats.items() if beat.pace}
        if len(late := [r for r, idle in timed.items() if idle > self.seconds / 2]) < len(timed):
            return late, "did not finish the step"
        smallest, *others = sorted(alike, key=len) or [[]]
        is_odd = others and len(smallest) < len(others[0]) and not self._world.workers
        return smallest if is_odd else [], "stopped at another place in the code than the others"

    def _behind(self, beats: Mapping[int, Heartbeat]) -> list[int]:
        """A rank that waits in one group is behind in others, so those that wait nowhere count."""
        counts: dict[object, dict[int, int]] = defaultdict(dict)
        for rank, beat in beats.items():
            for group, count in beat.position.collectives.items() if beat.position else ():
                counts[group, *self._world.places_of(rank)][rank] = count
        behind, ahead = set[int](), set[int]()
        for by_rank in counts.values():
            least, most = min(by_rank.values()), max(by_rank.values())
            behind.update(rank for rank, count in by_rank.items() if count < most)
            ahead.update(rank for rank, count in by_rank.items() if count > least)
        return sorted(behind - ahead or behind)
