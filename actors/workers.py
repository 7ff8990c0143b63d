"""Gives a coordinator to Ray actors that something else has started, such as Ray Train."""

import sys
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import ray
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from orchestrator.actors.coordinator import COORDINATOR, CoordinatorActor
from orchestrator.actors.link import Contacts, get_answer
from orchestrator.actors.nodes import Node
from orchestrator.control.context import RankContext

_START_SECONDS = 30  # for the coordinator's process


class Worker(NamedTuple):
    """One rank's process."""

    node: str  # Ray's id
    pid: int
    started_at: float


# Each with the handle that keeps its coordinator alive.
_joined: dict[tuple[Worker, ...], tuple[RankContext, Any]] = {}


def join_workers(
    workers: tuple[Worker, ...], rank: int, meeting: str, timeout: float
) -> RankContext | None:
    """For the Checkpointer whose ranks have just met. None if they are in several clusters.

    A coordinator takes seconds to start, so the same processes keep theirs. Sessions are numbered
    after the meeting, so that a rank that has missed a Checkpointer cannot speak in another.
    """
    if workers not in _joined:
        known = {node.id: node for node in map(Node.of, ray.nodes())}
        if not all(worker.node in known for worker in workers):
            return None
        nodes = tuple(known[worker.node] for worker in workers)
        coordinator = CoordinatorActor.options(
            name=f"workers-{xxh3_64_hexdigest(repr(workers).encode())}/{COORDINATOR}",
            namespace="orchestrator",  # the workers may belong to several Ray jobs
            get_if_exists=True,
        ).remote("Ray Train" if "ray.train" in sys.modules else "Ray actors")
        get_answer(coordinator.register.remote(nodes), timeout + _START_SECONDS)
        contacts = Contacts(coordinator, 0, tuple(node.name for node in nodes))
        _joined[workers] = contacts.context_of(rank), coordinator
    numbers = count(xxh3_64_intdigest(meeting.encode()))
    return replace(_joined[workers][0], session_numbers=numbers)
