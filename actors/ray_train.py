"""Turns Ray Train's notice of preemption into a stop, after which Ray Train starts new workers."""

import sys
from contextlib import suppress

from orchestrator.control.context import RankContext
from orchestrator.errors import CheckpointError


def heed_preemption(context: RankContext) -> None:
    leave = context.release

    def release(reason: str) -> None:
        leave(reason)
        if context.has_stopped and _train_context():  # a return would mark the run as finished
            raise CheckpointError("training has stopped early, so Ray Train must start it again")

    context.is_preempted, context.release = _is_preempted, release


def _is_preempted() -> bool:
    """Read in place, since `ray.train.get_preemption_info` is a barrier with no time-out."""
    notices = getattr(_train_context(), "preemption_context", None)  # older versions give none
    return getattr(notices, "preemption_info", None) is not None


def _train_context() -> object:
    with suppress(KeyError, RuntimeError, AttributeError):  # not under Ray Train
        return sys.modules["ray.train.v2._internal.execution.context"].get_train_context()
    return None
