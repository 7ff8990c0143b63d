"""The coordinator's part in agreeing on a sync point: a later call at which all ranks meet.

`control/checks.py` has the ranks' part.
"""

from dataclasses import dataclass, field
from enum import Enum

from orchestrator.control.messages import CHECK, Failure, Leave, Propose, Reply
from orchestrator.control.world import World


class RestartReason(Enum):
    """Why the ranks are to end once a state is safe, for the job to be placed again."""

    STOP = "stop"
    RESIZE = "resize"


@dataclass
class Stop:
    """A request from outside the ranks that the job should end."""

    is_requested: bool = False
    is_polled: bool = False  # whether the job ever asks
    can_restart: bool = False
    can_grow: bool = False  # whether the cluster has capacity for more ranks

    def ends_attempt(self, is_signalled: bool) -> RestartReason | None:
        """At a save or a snapshot. A job that asks is left to stop in its own way."""
        if self.is_requested or is_signalled:
            return RestartReason.STOP if self.can_restart and not self.is_polled else None
        return RestartReason.RESIZE if self.can_grow else None


@dataclass
class _Wanted:
    since: float
    checks: dict[int, int] = field(default_factory=dict)  # that each rank has passed
    reply: Reply | None = None


class SyncPoints:
    def __init__(self, world: World, stop: Stop, timeout: float) -> None:
        self._world, self._stop, self._timeout = world, stop, timeout
        self._wanted: dict[int, _Wanted] = {}  # by number
        self._latest = 0
        self.left: dict[int, int] = {}  # the checks that such ranks have passed
        self._has_told_of_stop = False

    def propose(self, message: Propose, now: float) -> bool:
        """Returns whether a waiting rank may now have an answer."""
        if is_new := message.point > self._latest:
            self._want(now)
        if wanted := self._wanted.get(message.point):
            wanted.checks[message.rank] = message.checks
        return is_new or bool(wanted and len(wanted.checks) == self._world.size)

    def leave(self, message: Leave, now: float) -> None:
        if not self.left:  # a rank that checks more often than this one did must fail
            self._want(now)
        self.left[message.rank] = message.checks
        for wanted in self._wanted.values():
            wanted.checks.setdefault(message.rank, message.checks)

    def is_wanted(self, point: int, now: float) -> bool:
        if self._stop.is_requested and not self._has_told_of_stop:
            self._has_told_of_stop = True
            self._want(now)
        return point <= self._latest

    def reply_to(self, message: Propose, now: float) -> Reply | None:
        if not (wanted := self._wanted.get(message.point)):
            return Reply({}, Failure("the other ranks have long gone on without this one"))
        if not wanted.reply and len(wanted.checks) == self._world.size:
            wanted.reply = Reply({CHECK: max(wanted.checks.values()) + 1})
        if not wanted.reply and now - wanted.since > self._timeout:
            late = [rank for rank in range(self._world.size) if rank not in wanted.checks]
            reason = (
                f"timed out after {self._timeout:g} s, waiting for {self._world.name(late)}. Every "
                "rank must make this call. To wait longer, raise Checkpointer(timeout=...)."
            )
            wanted.reply = Reply({}, Failure(reason))
        return wanted.reply

    def _want(self, now: float) -> None:
        self._latest += 1
        self._wanted[self._latest] = _Wanted(now, dict(self.left))
        # A rank is behind by at most its own, one for a stop and one for a rank that has left.
        self._wanted.pop(self._latest - 4, None)
