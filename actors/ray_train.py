"""Gives a coordinator to Ray workers that something else has started, such as Ray Train."""

import os
import sys
import time
from contextlib import suppress
from typing import Any

import ray

from orchestrator.actors.coordinator import COORDINATOR, CoordinatorActor
from orchestrator.actors.link import Contacts, get_answer
from orchestrator.actors.nodes import Node
from orchestrator.control.context import RankContext
from orchestrator.errors import CheckpointError, format_ranks
from orchestrator.util.logs import log_to_stdout
from orchestrator.util.waiting import wait_with_notices

_START_SECONDS = 30  # for the coordinator's process

_joined: dict[str, tuple[RankContext, Any]] = {}  # each with the handle that keeps its actor alive


def join_workers(rank: int, size: int, timeout: float) -> RankContext:
    # A group's rendezvous is the one thing that its workers share and that others do not.
    job = ray.get_runtime_context().get_job_id()
    group = f"{job}-{os.getenv('MASTER_ADDR')}:{os.getenv('MASTER_PORT')}"
    if group not in _joined:
        log_to_stdout()
        named = CoordinatorActor.options(name=f"train-{group}/{COORDINATOR}", get_if_exists=True)
        coordinator = named.remote("Ray Train")
        nodes = _wait_for_all(coordinator, {rank: Node.here()}, size, timeout)
        _joined[group] = Contacts(coordinator, 0, nodes).context_of(rank), coordinator
    return _joined[group][0]


def is_preempted() -> bool:
    """Read in place, since `ray.train.get_preemption_info` is a barrier with no time-out."""
    with suppress(KeyError, RuntimeError, AttributeError):  # no Ray Train, or one without notices
        context = sys.modules["ray.train.v2._internal.execution.context"].get_train_context()
        return context.preemption_context.preemption_info is not None
    return False


def _wait_for_all(
    coordinator: Any, own: dict[int, Node], size: int, timeout: float
) -> tuple[str, ...]:
    nodes = dict(own)

    def are_all_here(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            registering = coordinator.register.remote(own, size)
            nodes.update(get_answer(registering, timeout + _START_SECONDS))
            if len(nodes) == size or time.monotonic() > deadline:
                return len(nodes) == size

    def absent() -> str:
        return format_ranks(set(range(size)) - nodes.keys())

    if not wait_with_notices(are_all_here, lambda: f"{absent()} to open a Checkpointer", timeout):
        raise CheckpointError(
            f"{absent()} did not open a Checkpointer within {timeout:g} s. Every rank must; "
            "to wait longer, raise Checkpointer(timeout=...)."
        )
    return tuple(nodes[rank].name for rank in range(size))
