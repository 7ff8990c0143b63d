"""Finds the coordinator of the process that opens a Checkpointer."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import orchestrator
from orchestrator.control.coordinator import LocalLink
from orchestrator.control.messages import Link
from orchestrator.errors import CheckpointError

_of_thread: ContextVar[Link | None] = ContextVar("link", default=None)
_of_process: list[Link] = []


@contextmanager
def linked(link: Link) -> Iterator[None]:
    """Make this thread a rank. Threads with no link of their own use the process's latest."""
    token = _of_thread.set(link)
    _of_process.append(link)
    try:
        yield
    finally:
        _of_process.remove(link)
        _of_thread.reset(token)


def find_link(timeout: float) -> Link:
    if link := _of_thread.get() or next(reversed(_of_process), None):
        return link
    size = _world_size()
    if size == 1:
        return LocalLink()
    joined: Link | None = orchestrator._join_ray_workers(timeout) if "ray" in sys.modules else None
    if joined:
        return joined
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
