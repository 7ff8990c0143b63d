"""Tells what has started this process, and so where its coordinator is.

This is the one place that chooses among the launchers. The code below it is given a `RankContext`.
"""

import os
import sys

from orchestrator.control.context import RankContext
from orchestrator.errors import CheckpointError

DEFAULT_TIMEOUT = 600


def find_context(timeout: float) -> RankContext:
    if context := RankContext.active():
        return context
    size = _world_size()
    if size == 1:
        return RankContext.alone()
    if "ray" in sys.modules:
        from orchestrator.actors.ray_train import join_workers

        if context := join_workers(timeout):
            return context
    raise CheckpointError(
        f"this process is one of {size} ranks, but has no coordinator. Start the job with "
        "`orchestrator run --ranks N SCRIPT` in place of torchrun, with orchestrator.launch(), "
        "or with Ray Train."
    )


def _world_size() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    return int(os.environ.get("WORLD_SIZE") or 1)
