"""One Checkpointer's conversation with the coordinator."""

import logging
import sys
import threading
import traceback
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from orchestrator.control.link import Link
from orchestrator.control.messages import (
    HEARTBEAT_SECONDS,
    POLL_SECONDS,
    Heartbeat,
    HeartbeatReply,
    Join,
    Leave,
    Message,
)
from orchestrator.control.world import RankInfo
from orchestrator.errors import CheckpointError, describe
from orchestrator.util.threads import Runtime

log = logging.getLogger("orchestrator")


class Session:
    """Sends heartbeats from its start until `leave`. `runner.start` runs a plan within it."""

    def __init__(
        self, link: Link, runtime: Runtime, rank: RankInfo, number: int, run: str, timeout: float
    ) -> None:
        self.link, self.runtime, self.rank, self.timeout = link, runtime, rank, timeout
        self.number, self.sender = number, (number, rank.index)
        self.plans_started = 0
        self.calls_passed = 0  # of `maybe_save`, as `SyncPointClient` counts them
        self.stuck_steps: list[Future[bool]] = []  # threads that outlived their failed calls
        # For the heartbeats:
        self.progress = 0
        self.blocked_on: list[int] = []  # the calls that training is waiting for
        self.threads = {"training thread": threading.get_ident()}
        self._has_left: Future[None] = Future()
        try:
            self.request(Join(*self.sender, run, timeout, rank.world.mains))
        except Exception as error:
            raise CheckpointError(f"could not open the Checkpointer: {describe(error)}") from error
        self.runtime.spawn(self._send_heartbeats)

    @property
    def has_left(self) -> bool:
        return self._has_left.done()

    def request(self, message: Message) -> Any:
        return self.link.request(message, self.timeout + POLL_SECONDS)

    def leave(self, reason: str) -> None:
        """The other ranks' calls that need this one then fail at once, giving `reason`."""
        with suppress(Exception):  # it has left already, or nobody is left to tell
            self._has_left.set_result(None)
            self.link.request(Leave(*self.sender, reason, self.calls_passed), POLL_SECONDS)

    def _send_heartbeats(self) -> None:
        reply, interval = HeartbeatReply(), min(self.timeout / 10, HEARTBEAT_SECONDS)
        while not self.runtime.wait([self._has_left], interval):
            stacks = self._stacks() if reply.wants_stacks else None
            heartbeat = Heartbeat(*self.sender, self.progress, tuple(self.blocked_on), stacks)
            with suppress(Exception):  # the next step's own wait reports it
                reply = self.request(heartbeat)
                for notice in reply.notices:
                    log.warning("%s", notice)

    def _stacks(self) -> str:
        frames = sys._current_frames()
        return "".join(
            f" {name}:\n{''.join(traceback.format_stack(frames[ident], limit=8))}"
            for name, ident in list(self.threads.items())
            if ident in frames
        ).rstrip()
