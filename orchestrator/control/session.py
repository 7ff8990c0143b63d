"""One Checkpointer's conversation with the coordinator."""

import logging
import sys
import threading
import traceback
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from orchestrator.control.link import Link
from orchestrator.control.messages import (
    POLL_SECONDS,
    Heartbeat,
    HeartbeatReply,
    Join,
    Leave,
    Message,
    Position,
    heartbeat_interval,
)
from orchestrator.control.pace import StepClock, count_collectives
from orchestrator.control.world import RankInfo
from orchestrator.errors import WAIT_LONGER, CheckpointError, describe
from orchestrator.util.threads import Runtime

log = logging.getLogger("orchestrator")

_FRAMES = 12
_CALLS = str(PurePath(__file__).parents[1] / "run/calls.py")  # where every public call begins
_GRACE_SECONDS = 3.0


class Session:
    """Sends heartbeats from its start until `leave`. `runner.start` runs a plan within it."""

    def __init__(
        self,
        link: Link,
        runtime: Runtime,
        rank: RankInfo,
        number: int,
        run: str,
        timeout: float,
        step_timeout: float | None = None,
        is_supervised: bool = False,
    ) -> None:
        """`is_supervised` says that a driver of ours ends this process if it is stuck."""
        self._step_timeout, self._is_supervised = step_timeout, is_supervised
        self.link, self.runtime, self.rank, self.timeout = link, runtime, rank, timeout
        self.number, self.sender = number, (number, rank.index)
        self.plans_started = 0
        self.calls_passed = 0  # of `maybe_save`, as `SyncPointClient` counts them
        self.stuck_steps: list[Future[bool]] = []  # threads that outlived their failed calls
        # For the heartbeats:
        self.progress = 0
        self.blocked_on: list[int] = []  # the calls that training is waiting for
        self.clock = StepClock(runtime.now, self._set_alarm)
        self.training_threads = {"training thread": threading.get_ident()}
        self.threads: dict[str, int] = {}  # those of steps in the background
        self._has_left: Future[None] = Future()
        try:
            self.request(Join(*self.sender, run, timeout, rank.world.mains, step_timeout))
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
        reply, is_owed = HeartbeatReply(), False
        interval, limit = heartbeat_interval(self.timeout, self._step_timeout), self._step_timeout
        patience = limit + interval if limit else self.timeout + POLL_SECONDS
        while not self.runtime.wait([self._has_left], 0 if is_owed else self._pause(interval)):
            if reply.is_timed or self.clock.read():
                self._set_alarm()
            heartbeat, is_owed = self._heartbeat(reply.wants_stacks), False
            try:
                reply = self.link.request(heartbeat, patience)
            except Exception as error:  # the next step's own wait reports it, if that ever comes
                if limit and (pace := self.clock.read()) and pace.idle > limit:
                    cause = describe(error).removesuffix(WAIT_LONGER).rstrip()
                    self.runtime.abort(f"a step is past step_timeout, and {cause}")
                continue
            is_owed = reply.wants_stacks and not heartbeat.position
            for notice in reply.notices:
                log.warning("%s", notice)
            if reply.abort:
                self.runtime.abort(reply.abort)
        if limit:
            self.runtime.cancel_alarm()

    def _pause(self, interval: float) -> float:
        """Heartbeats come faster around the time for a warning, so that it is not late."""
        pace = self.clock.read()
        is_near = pace and pace.limit and -interval < pace.idle - pace.limit < _GRACE_SECONDS
        return min(interval, 1) if is_near else interval

    def _set_alarm(self) -> None:
        """Unless a driver will, end the process after the others have had their say."""
        if not (limit := self._step_timeout) or self._has_left.done():
            return
        interval = heartbeat_interval(self.timeout, limit)
        seconds = limit if self._is_supervised else limit + 2 * interval + _GRACE_SECONDS
        self.runtime.set_alarm(seconds, exits=not self._is_supervised)

    def _heartbeat(self, with_stacks: bool) -> Heartbeat:
        stacks, position = None, None
        if with_stacks:
            stacks = _format_stacks(self.threads)
            stack = _format_stacks(self.training_threads, is_waiting=bool(self.blocked_on))
            position = Position(stack, count_collectives())
        blocked_on, pace = tuple(self.blocked_on), self.clock.read()
        return Heartbeat(*self.sender, self.progress, blocked_on, stacks, position, pace)


def _format_stacks(threads: Mapping[str, int], is_waiting: bool = False) -> str:
    """Of a thread that waits for other ranks, only the user's frames say anything."""
    frames, text = sys._current_frames(), ""
    for name, ident in list(threads.items()):
        stack = traceback.extract_stack(frames[ident]) if ident in frames else []
        while is_waiting and any(frame.filename == _CALLS for frame in stack):
            stack.pop()
        text += f" {name}:\n{''.join(traceback.format_list(stack[-_FRAMES:]))}" if stack else ""
    return text.rstrip()
