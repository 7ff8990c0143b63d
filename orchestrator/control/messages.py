"""The messages between a rank and its coordinator. None of them carries tensor bytes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.control.dag import Dag
from orchestrator.control.pace import Collectives, Pace

DEFAULT_TIMEOUT = 600  # of a Checkpointer
POLL_SECONDS = 2.0  # the longest wait for what should come at once, and the pace of asking again
HEARTBEAT_SECONDS = 5.0  # the longest between two signs of life

SYNC_CALL = "sync call"  # among the decisions of the answer to `Propose`

# By step: when it was released, and each rank that finished it and when, in milliseconds.
Timeline = dict[str, tuple[int, list[tuple[int, int]]]]


def heartbeat_interval(timeout: float, step_timeout: float | None) -> float:
    return min(HEARTBEAT_SECONDS, timeout / 10, (step_timeout or timeout) / 5)


@dataclass(frozen=True)
class Message:
    session: int  # which of this rank's Checkpointers speaks; they open in the same order
    rank: int

    @property
    def topic(self) -> object:
        """Requests on one topic can all be answered from the same moment on."""
        return self.session, self.rank, type(self)


@dataclass(frozen=True)
class Join(Message):
    run: str
    timeout: float
    mains: tuple[int, ...]
    step_timeout: float | None = None


@dataclass(frozen=True)
class Arrive(Message):
    call: int
    dag: Dag
    report: Any
    failure: str | None = None


@dataclass(frozen=True)
class Finished(Message):
    call: int
    step: str
    report: Any


@dataclass(frozen=True)
class Failed(Message):
    call: int
    step: str
    reason: str
    is_damage: bool = False


@dataclass(frozen=True)
class Poll(Message):
    """Asks for a step's release or, with no step, the call's end. Answered by a `Reply`."""

    call: int
    step: str | None

    @property
    def topic(self) -> object:
        return self.session, self.call, self.step


@dataclass(frozen=True)
class Abandon(Message):
    """Ends a call now, even one at which the rank has not arrived. Answered by that end."""

    call: int
    dag: Dag
    reason: str


class Position(NamedTuple):
    """Where a rank's training is just now."""

    stack: str
    collectives: Collectives


@dataclass(frozen=True)
class Heartbeat(Message):
    """A sign of life. Answered by a `HeartbeatReply`."""

    progress: int  # grows while the rank moves bytes
    blocked_on: tuple[int, ...]  # the calls that training is waiting for
    stacks: str | None = None  # of its background threads, if the coordinator has asked
    position: Position | None = None  # with those
    pace: Pace | None = None  # None before training, and in a driver's workers


@dataclass(frozen=True)
class Listen(Message):
    """Answered once the sync point with this number is wanted. See `control/sync_point.py`."""

    point: int

    @property
    def topic(self) -> object:
        return self.session, type(self), self.point


@dataclass(frozen=True)
class Propose(Message):
    """Asks for that sync point, after so many calls. A `Reply` says at which call it is."""

    point: int
    calls_passed: int

    @property
    def topic(self) -> object:
        return self.session, type(self), self.point


@dataclass(frozen=True)
class Leave(Message):
    reason: str
    calls_passed: int = 0


@dataclass(frozen=True)
class Hello:
    """From a worker that may be busy for a while before it joins, so that its death is noticed."""

    rank: int


@dataclass(frozen=True)
class KeepAlive:
    """The only message on a rank's second connection, which breaks if either node is lost."""

    rank: int


@dataclass(frozen=True)
class Failure:
    message: str
    is_damage: bool = False
    # Whether no rank can have returned from the call yet. If one may have, all raise later.
    at_call: bool = True


@dataclass(frozen=True)
class Reply:
    decisions: dict[str, Any]
    failure: Failure | None = None
    timeline: Timeline | None = None


@dataclass(frozen=True)
class HeartbeatReply:
    wants_stacks: bool = False  # with the next heartbeat
    notices: tuple[str, ...] = ()  # of long waits, for this rank to log
    is_timed: bool = False  # whether training has begun, so that `step_timeout` applies
    abort: str | None = None  # why this process is to end


@dataclass(frozen=True)
class Goodbye:
    """From a coordinator that ends with rank 0, with the answers that a rank may still need."""

    reason: str
    endings: dict[tuple[int, int], Reply]  # by session and call
    calls_passed: dict[int, int]  # by session: how many rank 0 has passed


@dataclass(frozen=True)
class Abort:
    """From the coordinator, to ranks that are stuck in a collective."""

    reason: str
