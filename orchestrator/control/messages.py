"""The messages between a rank and its coordinator. None of them carries tensor bytes."""

from dataclasses import dataclass
from typing import Any

from orchestrator.control.dag import Dag

# The longest that a coordinator holds a question before it answers "not yet".
POLL_SECONDS = 2.0
HEARTBEAT_SECONDS = 5.0  # the longest between two signs of life

# By step: when it was released, and each rank that finished it and when, in milliseconds.
Timeline = dict[str, tuple[int, list[tuple[int, int]]]]


@dataclass(frozen=True)
class Message:
    session: int  # which of this rank's Checkpointers speaks; they open in the same order
    rank: int


@dataclass(frozen=True)
class Join(Message):
    run: str
    timeout: float
    mains: tuple[int, ...]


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


@dataclass(frozen=True)
class Abandon(Message):
    """Ends a call now, even one at which the rank has not arrived. Answered by that end."""

    call: int
    dag: Dag
    reason: str


@dataclass(frozen=True)
class Heartbeat(Message):
    """A sign of life. Answered by a `HeartbeatReply`."""

    progress: int  # grows while the rank moves bytes
    blocked_on: tuple[int, ...]  # the calls that training is waiting for
    stacks: str | None


@dataclass(frozen=True)
class Leave(Message):
    reason: str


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
