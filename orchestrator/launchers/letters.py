"""What ranks without Ray put into each other's mailboxes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from orchestrator.control.messages import Message, Reply


class Question(NamedTuple):
    """For the coordinator."""

    number: int | None  # None if no answer is wanted
    message: Message


class Errand(NamedTuple):
    """For a rank on another node, whose disk the sender reads."""

    number: int
    work: Callable[[], Any]


class Answer(NamedTuple):
    number: int
    value: Any
    error: BaseException | None = None


class Gone(NamedTuple):
    """From the rank itself, or from the neighbour that saw it die."""

    rank: int
    reason: str
    # From rank 0, by session and call: the ends that the receiver has not yet asked for.
    endings: Mapping[tuple[int, int], Reply] = {}
    checks: Mapping[int, int] = {}  # likewise, by session: how many it has passed


class Abort(NamedTuple):
    reason: str
