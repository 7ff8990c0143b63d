"""Waits for processes to start. On a node that is lost meanwhile, Ray would wait for ever."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from orchestrator.actors.nodes import Node, live_nodes
from orchestrator.errors import CheckpointError, format_list
from orchestrator.util.waiting import wait_with_notices

_LOOK_SECONDS = 1.0


class NodeLost(CheckpointError):
    """Before any of the job's own code has run."""


def get_while_starting(
    calls: list[Any], who: Callable[[list[int]], str], nodes: Collection[Node], timeout: float
) -> list[Any]:
    """`who` names those behind some of the calls, by their indices."""

    def check_nodes(suspects: Collection[Node]) -> None:
        if lost := set(nodes) - live_nodes(suspects):
            raise NodeLost(f"{format_list([n.name for n in lost])} was lost as the ranks started")

    def is_done(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with suppress(GetTimeoutError):
                ray.get(calls, timeout=_LOOK_SECONDS)  # unlike `wait`, it ends at a failure
                return True
            check_nodes(suspects=())
        return False

    def late() -> str:
        _, pending = ray.wait(calls, num_returns=len(calls), timeout=0)
        return who([calls.index(call) for call in pending])

    try:
        if wait_with_notices(is_done, lambda: f"{late()} to start", timeout):
            return list(ray.get(calls))
    except RayError as error:
        check_nodes(suspects=nodes)
        cause = getattr(error, "cause", None)
        reason = cause if isinstance(cause, CheckpointError) else error  # ours need no traceback
        raise CheckpointError(f"the ranks could not start: {reason}") from None
    raise CheckpointError(f"the ranks could not start: {late()} took over {timeout:g} s")
