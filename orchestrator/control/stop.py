"""What the coordinator knows of requests to end the job, or to place it again."""

from dataclasses import dataclass
from enum import Enum


class Cut(Enum):
    """Why the ranks are to end once a state is safe, for the job to be placed again."""

    STOP = "stop"
    RESIZE = "resize"


@dataclass
class Stop:
    """A request from outside the ranks that the job should end."""

    is_requested: bool = False
    is_polled: bool = False  # whether the job ever asks
    can_restart: bool = False
    has_more_room: bool = False  # for more ranks than it has

    def ends_attempt(self, is_signalled: bool) -> Cut | None:
        """At a save or a snapshot. A job that asks is left to stop in its own way."""
        if self.is_requested or is_signalled:
            return Cut.STOP if self.can_restart and not self.is_polled else None
        return Cut.RESIZE if self.has_more_room else None
